"""The worker's own side: an ordinary fleet, which takes its orders from a driver."""

import logging
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.jobs import Job
from gpusearch.cluster.cargo import Parcel, Stretch
from gpusearch.cluster.seats import Seat
from gpusearch.fleet import Query, Source, open_fleet
from gpusearch.fleet.holder import Holder
from gpusearch.fleet.pieces import Block

# Under this one, arrays come out as writable copies.
PROTOCOL = 4

Batch = tuple[bytes, bytes]  # A matcher and its probes, pickled.


class Reply(NamedTuple):
    result: Any
    error: Exception | None
    notices: list[tuple[int, str]]  # What was logged since the last reply, with its level.


class Census(NamedTuple):
    """Cargo and orders have rising numbers. Of those before `until`, only these are wanted."""

    wanted: set[int]
    until: int

    def unwanted(self, numbered: dict[int, Any]) -> list[int]:
        return [n for n in list(numbered) if n < self.until and n not in self.wanted]


class Station(logging.Handler):
    """Each order calls one of its methods. Several may run at once."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, tuple[Any, Block]] = {}
        self._stops: dict[int, threading.Event] = {}
        self._recent: dict[Batch, Query] = {}  # Several jobs often share probes.
        self._loading, self._notices = threading.Lock(), SimpleQueue[tuple[int, str]]()
        self._matcher = lru_cache(16)(pickle.loads)  # Devices keep tables for each.
        (log := logging.getLogger("gpusearch")).setLevel(logging.INFO)
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._notices.put((record.levelno, record.getMessage()))

    def answer(self, order: bytes) -> bytes:
        number, result, failure, notices = -1, None, None, []
        try:
            number, method, arguments = pickle.loads(order)
            result = method(self, *arguments, self._stops.setdefault(number, threading.Event()))
        except Exception as error:
            (failure := error).add_note(f"On the worker:\n{traceback.format_exc()}")
        self._stops.pop(number, None)
        try:
            while True:
                notices.append(self._notices.get_nowait())
        except Empty:
            return pickle.dumps(Reply(result, failure, notices), PROTOCOL)

    def open(self, seat: Seat, stop: threading.Event) -> tuple[str, float]:
        """Returns the name and the power of its device."""
        self._fleet = open_fleet(seat.device, threads=seat.threads, memory_limit=seat.memory_limit)
        paces = (m.backend.pace for m in self._fleet.members if isinstance(m, Holder))
        return self._fleet.name, float(sum(paces))

    def tidy(self, census: Census, stop: threading.Event) -> None:
        self._recent = {}
        for number in census.unwanted(self._held):
            self._held.pop(number, None)
        for number in census.unwanted(self._stops):
            self._stops.get(number, threading.Event()).set()

    def hold(self, census: Census, parcels: dict[int, Parcel], stop: threading.Event) -> list[int]:
        """Returns those whose files are not there."""
        self.tidy(census, stop)  # Replaced shards are let go before their successors load.
        with self._loading:
            opened, missing = {}, []
            for number in sorted(parcels.keys() - list(self._held)):
                try:
                    opened[number] = parcels[number](self._fleet.threads)
                except (FileNotFoundError, NotADirectoryError):
                    missing.append(number)
            sources = {n: thing for n, thing in opened.items() if isinstance(thing, Source)}
            blocks = dict(zip(sources, self._fleet.load([*sources.values()]), strict=True))
            self._held.update({n: (thing, blocks.get(n, [])) for n, thing in opened.items()})
            return missing

    def search(
        self,
        jobs: Sequence[tuple[Batch, Job]],
        entries: Sequence[tuple[int, Stretch]],
        stop: threading.Event,
    ) -> dict[int, np.ndarray | None]:
        """The answer of each job that has rows here, by its place."""
        answers = {}
        for place, own in groupby(entries, lambda entry: entry[1].job):
            batch, job = jobs[place]
            if (query := self._recent.pop(batch, None)) is None:
                query = self._fleet.query(self._matcher(batch[0]), pickle.loads(batch[1]))
            answers[place] = query.run(job, self._spans(own), stop)
            self._recent = {batch: query}
        return answers

    def ask(
        self, entries: Sequence[tuple[int, tuple[int, Callable[[Any], Any]]]], stop: threading.Event
    ) -> dict[int, Any]:
        """Put questions to what it holds. Each has a place among the answers."""
        return {place: question(self._held[number][0]) for number, (place, question) in entries}

    def visit(self, call: Callable[..., Any], entries: object, stop: threading.Event) -> Any:
        return call(self._fleet)

    def _spans(self, entries: Iterable[tuple[int, Stretch]]) -> list[Span]:
        located = [(self._held[number][1], rows, first) for number, (_, rows, first) in entries]
        picks = [(block, rows) for block, rows, _ in located if not isinstance(rows, range)]
        gathered, spans, done = self._fleet.gather(picks), [], 0
        for block, rows, first in located:
            if not isinstance(rows, range):
                block, rows, done = gathered, range(done, done + len(rows)), done + len(rows)
            spans.append(Span(block, rows.start, rows.stop, first - rows.start))
        return spans
