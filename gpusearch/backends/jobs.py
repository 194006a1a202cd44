"""What can be asked of probes that are ready on a device, and how partial answers are merged.

A job holds only plain values, so it can be sent to another machine.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpusearch.backends.bins import MOST_EDGES, Bins
from gpusearch.backends.contract import HIT, Backend, Span
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

CAPACITY = 1 << 20  # Hits that one scan may return.

# Spans in the order of their rows, in groups. One need not be loaded before the last is done with.
Windows = Iterable[Sequence[Span]]


class Ready:
    """A batch of at most `matcher.batch_size` probes on one device."""

    def __init__(
        self, backend: Backend, matcher: Matcher, probes: Templates, capacity: int = CAPACITY
    ) -> None:
        self.scan, self.probes = backend.prepare(matcher, probes), len(probes)
        self.capacity = max(capacity, len(probes))  # A single row must always fit.
        work = len(probes) * len(matcher.shifts) * 8 * matcher.layout.row_bytes
        self.most_rows = -(-self.scan.bit_comparisons_per_scan // work)  # For one scan.


class Job(Protocol):
    def run(self, ready: Ready, windows: Windows) -> np.ndarray: ...

    def merge(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """From two or more answers on different rows, the answer on all of them."""


@dataclass(frozen=True)
class Pairs:
    """The hit of every comparable pair, in any order."""

    def run(self, ready: Ready, windows: Windows) -> np.ndarray:
        limits, parts = np.full(ready.probes, np.inf, np.float32), []
        for window in windows:
            for spans in slices(window, ready.capacity // ready.probes):
                hits = ready.scan.hits(spans, limits, ready.probes * count_rows(spans))
                assert hits is not None
                parts.append(hits)
        return parts[0] if len(parts) == 1 else join(parts)

    def merge(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return join(parts)


@dataclass(frozen=True)
class Tally:
    """The comparable pairs, counted by probe, overlap and score."""

    bins: Bins

    def run(self, ready: Ready, windows: Windows) -> np.ndarray:
        assert len(self.bins.edges) <= MOST_EDGES
        bins = self.bins._replace(edges=np.array(self.bins.edges, np.float32))
        counts = bins.empty(ready.probes)
        for window in windows:
            for spans in slices(window, ready.most_rows):
                ready.scan.tally(spans, bins, counts)
        return counts

    def merge(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return sum(parts[1:], parts[0])


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    as_bytes = [part.view(np.uint8) for part in parts]  # Faster than as records.
    return np.concatenate(as_bytes or [np.empty(0, np.uint8)]).view(HIT)


def count_rows(spans: Iterable[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def take(waiting: deque[Span], rows: int) -> list[Span]:
    """Remove and return the first so many rows."""
    taken = []
    while waiting and rows:
        span = waiting.popleft()
        if (cut := span.start + rows) < span.stop:
            waiting.appendleft(span._replace(start=cut))
            span = span._replace(stop=cut)
        taken.append(span)
        rows -= span.stop - span.start
    return taken


def slices(spans: Iterable[Span], rows: int) -> Iterator[list[Span]]:
    waiting = deque(spans)
    while waiting:
        yield take(waiting, rows)
