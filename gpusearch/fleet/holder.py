"""A device of this machine, with the rows that it keeps loaded."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from gpusearch.backends.contract import Backend, Span
from gpusearch.backends.jobs import Job, Ready, take
from gpusearch.fleet.budget import Budget
from gpusearch.fleet.contract import Lane
from gpusearch.fleet.source import Source
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates


class Holder:
    power = 1.0

    def __init__(self, backend: Backend, budget: Budget, card: int | None = None) -> None:
        self.backend, self.budget, self.room, self.card = backend, budget, budget.room, card
        self._loading = threading.Lock()  # Many threads verify, but each upload would pin buffers.

    def hold(self, source: Source) -> Any:
        source.verify(keep_mapped=self.card is None or not self.budget.is_limited)
        with self._loading:
            return self.backend.load(source.read(), source.release)

    def gather(self, picks: Sequence[tuple[Any, np.ndarray]]) -> Any:
        return self.backend.gather(picks)

    def ready(self, matcher: Matcher, probes: Templates) -> Ready:
        return Ready(self.backend, matcher, probes, self.budget.capacity)

    def prepare(self, matcher: Matcher, probes: Templates) -> Lane:
        return LocalJobRunner(self.ready(matcher, probes))

    def close(self) -> None:
        self.backend.close()


class LocalJobRunner:
    """Runs jobs for one batch of probes on a device of this process."""

    def __init__(self, ready: Ready) -> None:
        self.ready = ready

    def __call__(self, job: Job, spans: Sequence[Span], stop: threading.Event) -> np.ndarray:
        return job.run(self.ready, Backlog(spans, stop).windows(self.ready.most_rows))


class Backlog:
    """Rows that wait to be scanned. Threads may share them, and each gets rising ones."""

    def __init__(self, spans: Sequence[Span], stop: threading.Event) -> None:
        self._waiting, self._stop, self._lock = deque(spans), stop, threading.Lock()

    def windows(self, rows: int) -> Iterator[list[Span]]:
        while not self._stop.is_set():
            with self._lock:
                window = take(self._waiting, rows)
            if not window:
                return
            yield window
        raise CancelledError
