"""One worker process, from its start to its loss: a Ray actor, as its driver sees it."""

import itertools
import logging
import pickle
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import gpusearch
from gpusearch.cluster.cargo import Cargo
from gpusearch.cluster.connection import POLL_SECONDS, Connection
from gpusearch.cluster.seats import Seat
from gpusearch.cluster.station import PROTOCOL, Census, Station
from gpusearch.errors import ClusterError, CorruptGalleryError, DeviceError

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 30  # A worker answers heartbeats even while it searches, unless it is frozen.
START_SECONDS = 60
SEAT_SECONDS = 10  # For a node's resources to come free. Ray takes five to end a frozen worker.
_ORDERS = 16  # At once.
# Longer arguments go through Ray's object store, which is slower and may spill them to a disk.
_CHUNK_BYTES = 96_000


class LostError(Exception):
    """The process has gone, with all that it held."""


class Link:
    """Starts a worker, or raises `ClusterError`, `DeviceError` or `LostError`."""

    def __init__(self, connection: Connection, seat: Seat, stop: threading.Event) -> None:
        self.seat, self.loss = seat, ""
        self._connection = connection
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._counter, self._orders = itertools.count(), set[int]()
        self._numbers, self._delivered = WeakKeyDictionary[Cargo, int](), WeakSet[Cargo]()
        self._actor: Any = None
        self._heart = threading.Thread(target=self._beat, name="gpusearch-heartbeat", daemon=True)
        try:
            self._take_seat(stop)
            self.name, self.power = self.call(Station.open, seat, stop=stop, seconds=START_SECONDS)
        except BaseException:
            self.close()
            raise
        self._heart.start()

    def call(
        self, method: Callable[..., Any], *arguments: Any, stop: threading.Event, seconds: float = 0
    ) -> Any:
        """Call a method of the worker's `Station`. Any limit in `seconds` makes it urgent."""
        with self._lock:
            self._orders.add(number := next(self._counter))
        try:
            order = pickle.dumps((number, method, arguments), PROTOCOL)
            chunks = (order[at : at + _CHUNK_BYTES] for at in range(0, len(order), _CHUNK_BYTES))
            reply = self._exchange("urgent" if seconds else "ordinary", chunks, stop, seconds)
        finally:
            with self._lock:
                self._orders.remove(number)  # If it still runs, the next heartbeat stops it.
        result, error, notices = pickle.loads(reply)
        for level, notice in notices:
            log.log(level, "On %s: %s", self.seat, notice)
        if error is not None:
            raise self._located(error)
        return result

    def deliver(self, cargo: Collection[Cargo], stop: threading.Event) -> list[int]:
        """See that the worker holds these, and return the numbers that it knows them by."""
        with self._lock:
            numbers = [self._numbers.setdefault(item, next(self._counter)) for item in cargo]
            lacking = {self._numbers[item]: item for item in cargo if item not in self._delivered}
        if named := {number: item.by_name() for number, item in lacking.items() if item.file}:
            for number in self.call(Station.hold, self._census(), named, stop=stop):
                if (file := lacking[number].file) and file.path.exists():
                    raise ClusterError(
                        f"{self.seat} cannot find {file.path.absolute()}; "
                        "every node needs the gallery at the same path"
                    )
                del named[number]
        for number in sorted(lacking.keys() - named.keys()):
            self.call(Station.hold, self._census(), {number: lacking[number].by_value()}, stop=stop)
        with self._lock:
            self._delivered.update(lacking.values())
        return numbers

    def close(self, reason: str = "was closed") -> None:
        self.loss = self.loss or reason
        self._is_over.set()
        # A beat that came after Ray's shutdown would start a cluster.
        if self._heart.is_alive() and self._heart is not threading.current_thread():
            self._heart.join(BEAT_SECONDS)
        with self._lock:
            actor, self._actor = self._actor, None
        if actor is not None:
            self._connection.parting(lambda ray: ray.kill(actor))

    def _take_seat(self, stop: threading.Event) -> None:
        def is_alive(ray: ModuleType) -> bool:
            return any(node["Alive"] and node["NodeID"] == self.seat.node for node in ray.nodes())

        deadline, errors = time.monotonic() + SEAT_SECONDS, self._connection.ray.exceptions
        while True:
            self._actor = self._connection.of_head(lambda ray: _start(ray, self.seat), stop)
            try:
                version = self._exchange("version", (), stop, START_SECONDS)
                break
            except LostError as lost:
                if not isinstance(lost.__cause__, errors.ActorUnschedulableError):
                    raise
            if not self._connection.of_head(is_alive, stop):
                raise ClusterError(f"{self.seat} has left the cluster")
            if time.monotonic() > deadline:
                raise ClusterError(_refusal(self.seat))
            stop.wait(2 * POLL_SECONDS)
        if version != gpusearch.__version__:
            raise ClusterError(
                f"{self.seat} has {f'gpusearch {version}' if version else 'no gpusearch'}; "
                f"install gpusearch {gpusearch.__version__} where its Ray is installed"
            )

    def _exchange(self, method: str, arguments: Any, stop: threading.Event, seconds: float) -> Any:
        errors = self._connection.ray.exceptions
        if (actor := self._actor) is None:
            raise LostError(self.loss)
        future = getattr(actor, method).remote(*arguments).future()
        # Counting polls, since by the clock all workers would be late once a driver was suspended.
        for polls in itertools.count(1):
            if wait([future], POLL_SECONDS).done:
                break
            if self.loss:
                raise LostError(self.loss)
            if stop.is_set():
                raise CancelledError
            if 0 < seconds < polls * POLL_SECONDS:
                raise LostError(f"has not answered for {seconds} s")
        try:
            return future.result()
        except errors.RayTaskError as error:
            cause = f"{type(error.cause).__name__}: {error.cause}".partition("\n")[0]
            raise ClusterError(
                f"gpusearch fails on {self.seat} ({cause}); install it afresh"
            ) from error
        except errors.RayError as error:
            raise LostError(self.loss or "has died") from error

    def _beat(self) -> None:
        with suppress(CancelledError):
            while not self._is_over.wait(BEAT_SECONDS):
                try:
                    self.call(
                        Station.tidy, self._census(), stop=self._is_over, seconds=SILENCE_SECONDS
                    )
                except (LostError, ClusterError) as error:
                    self.close(str(error))

    def _census(self) -> Census:
        with self._lock:
            return Census({*self._numbers.values(), *self._orders}, next(self._counter))

    def _located(self, error: Exception) -> Exception:
        if isinstance(error, CorruptGalleryError | DeviceError):
            return type(error)(f"on {self.seat}, {error}")
        if isinstance(error, MemoryError):
            return ClusterError(f"{self.seat} is out of memory; give a --memory-limit")
        if isinstance(error, OSError):
            return ClusterError(f"{self.seat} cannot read {error.filename}: {error.strerror}")
        return error


def _refusal(seat: Seat) -> str:
    if seat.gpus:
        taken, remedy = "GPUs or CPUs" if seat.cpus else "GPUs", "use --device cpu"
    elif seat.cpus:
        taken, remedy = "CPUs", "leave out --threads, to share them"
    else:
        return f"{seat} takes no worker; see Ray's logs there"
    return f"another job has reserved the {taken} of {seat}; wait for it, or {remedy}"


def _start(ray: ModuleType, seat: Seat) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A local class travels by value, so that even a node without gpusearch can say so.
    class Gpusearch:
        def version(self) -> str | None:
            import importlib.util

            if not importlib.util.find_spec("gpusearch"):
                return None
            return getattr(importlib.import_module("gpusearch"), "__version__", None)

        @ray.method(concurrency_group="urgent")
        def urgent(self, *chunks: bytes) -> bytes:
            if not hasattr(self, "station"):  # The first order is urgent, and comes alone.
                from gpusearch.cluster import station

                self.station = station.Station()
            return self.station.answer(b"".join(chunks))

        def ordinary(self, *chunks: bytes) -> bytes:
            return self.station.answer(b"".join(chunks))

    pinned = NodeAffinitySchedulingStrategy(seat.node, soft=False, _fail_on_unavailable=True)
    # Ray's own restarts are off: a driver must know of each, to deliver the cargo again.
    return ray.remote(
        num_cpus=seat.cpus,
        num_gpus=seat.gpus,
        scheduling_strategy=pinned,
        max_concurrency=_ORDERS,
        concurrency_groups={"urgent": 1},
        enable_task_events=False,
    )(Gpusearch).remote()
