"""A member of a fleet on another machine. It outlives its process, and even its node."""

import logging
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.jobs import Job
from gpusearch.cluster.cargo import Cargo, Gathered, Rows, stretches
from gpusearch.cluster.connection import Connection, HeadError
from gpusearch.cluster.link import Link, LostError
from gpusearch.cluster.seats import Seat
from gpusearch.cluster.station import PROTOCOL, Batch, Station
from gpusearch.errors import ClusterError, DeviceError, InputError, NoRoomError
from gpusearch.fleet.contract import Lane
from gpusearch.fleet.source import BITS, Source
from gpusearch.fleet.together import together
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

log = logging.getLogger(__name__)

ATTEMPTS = 3  # At one order. It may well be the order that kills the worker.

# Cargo, and what an order says about it.
Entries = Sequence[tuple[Cargo, Any]]


class Worker:
    """`crew` holds all workers of the cluster. With `may_fall_back`, the CPU replaces a card."""

    room = inf  # Its own fleet streams what does not fit.
    card: int | None = None
    power = 1.0

    def __init__(
        self,
        connection: Connection,
        crew: Sequence["Worker"],
        pool: Executor,
        seat: Seat,
        *,
        may_fall_back: bool,
    ) -> None:
        self.seat, self.name = seat, ""
        self.farewell = ""  # Why it is gone for good, if it is.
        self._connection, self._crew, self._pool = connection, crew, pool
        self._may_fall_back, self._is_closed = may_fall_back, False
        self._link: Link | None = None
        self._lock, self._heirs = threading.Lock(), WeakKeyDictionary[Cargo, Worker]()

    def start(self, stop: threading.Event, attempts: int = ATTEMPTS) -> None:
        try:
            self._link = link = Link(self._connection, self.seat, stop)
        except DeviceError as error:
            self._fall_back(error)
            self.start(stop)
        except LostError as loss:
            if attempts == 1:
                raise ClusterError(
                    f"a worker cannot start on {self.seat}: it {loss}; see Ray's logs there"
                ) from loss
            self.start(stop, attempts - 1)
        else:
            self.name, self.power = link.name, link.power
            if self._is_closed:
                link.close()

    def hold(self, source: Source) -> Rows:
        """The rows are delivered with the first order that needs them."""
        return Rows(source)

    def gather(self, picks: Sequence[tuple[Rows, np.ndarray]]) -> Gathered:
        return Gathered(picks)

    def prepare(self, matcher: Matcher, probes: Templates) -> Lane:
        batch = packed(matcher, probes)

        def lane(job: Job, spans: Sequence[Span], stop: threading.Event) -> np.ndarray:
            replies = self.order(Station.search, ([(batch, job)],), [*stretches(spans, 0)], stop)
            (answer,) = merged([job], replies)
            assert answer is not None
            return answer

        return lane

    def order(
        self, method: Callable[..., Any], common: tuple, entries: Entries, stop: threading.Event
    ) -> list[Any]:
        """Returns its reply or, if it is gone, those of its heirs."""
        for _ in range(ATTEMPTS):
            if (link := self._living(stop)) is None:
                return self._pass_on(method, common, entries, stop)
            try:
                numbers = link.deliver([cargo for cargo, _ in entries], stop)
                numbered = [(n, said) for n, (_, said) in zip(numbers, entries, strict=True)]
                return [link.call(method, *common, numbered, stop=stop)]
            except LostError as loss:
                link.close(str(loss))
            except DeviceError as error:
                self._fall_back(error)
                link.close("has lost its card")
        raise ClusterError(
            f"the worker on {self.seat} was lost {ATTEMPTS} times in one search; "
            "if it runs out of memory, give a --memory-limit"
        )

    def close(self) -> None:
        self._is_closed = True
        if self._link:
            self._link.close()

    def _living(self, stop: threading.Event) -> Link | None:
        with self._lock:
            if self._is_closed:
                raise InputError("this searcher is closed")
            if self._link and self._link.loss:
                self._connection.check()
                log.warning("The worker on %s %s. Starting another.", self.seat, self._link.loss)
                try:
                    self.start(stop)
                except HeadError:
                    raise
                except ClusterError as error:
                    # With hardly any power, it is given no new rows.
                    self._link, self.farewell, self.power = None, str(error), 1e-30
                    log.warning("Other nodes take over its rows: %s", error)
            return self._link

    def _pass_on(
        self, method: Callable[..., Any], common: tuple, entries: Entries, stop: threading.Event
    ) -> list[Any]:
        shares = defaultdict(list)
        with self._lock:
            if not (survivors := [worker for worker in self._crew if not worker.farewell]):
                raise ClusterError(f"no worker is left to search the gallery: {self.farewell}")
            for cargo, said in entries:
                if cargo not in self._heirs:
                    heirs = [*self._heirs.values()]
                    self._heirs[cargo] = min(
                        survivors, key=lambda w: (heirs.count(w) + 1) / w.power
                    )
                shares[self._heirs[cargo]].append((cargo, said))
        orders = [partial(heir.order, method, common, own, stop) for heir, own in shares.items()]
        return [reply for replies in together(self._pool, orders, stop) for reply in replies]

    def _fall_back(self, error: DeviceError) -> None:
        if not (self.seat.gpus and (self._may_fall_back or isinstance(error, NoRoomError))):
            raise error
        if self.seat.device != "cpu":
            log.warning("Searching on a CPU: %s", error)
        self.seat = self.seat._replace(device="cpu")


def packed(matcher: Matcher, probes: Templates) -> Batch:
    """Without their ids and labels, which a worker has no use for."""
    bits = Templates(probes.layout, {name: probes.columns[name] for name in BITS})
    return pickle.dumps(matcher, PROTOCOL), pickle.dumps(bits, PROTOCOL)


def merged(
    jobs: Sequence[Job], replies: Sequence[dict[int, np.ndarray]]
) -> list[np.ndarray | None]:
    answers = []
    for place, job in enumerate(jobs):
        parts = [reply[place] for reply in replies if place in reply]
        answers.append(job.merge(parts) if len(parts) > 1 else parts[0] if parts else None)
    return answers
