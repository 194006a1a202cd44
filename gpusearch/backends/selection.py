"""Exact top-k from scans that know only a limit. A GPU may do the same steps by itself.

Rows are scanned in slices that grow. Each probe's k-th best score so far is its limit for the next
slice, so that a device reports few hits and no probes-by-gallery matrix exists.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpusearch.backends.contract import NearestRequest, Span
from gpusearch.backends.jobs import Ready, Windows, count_rows, join, slices, take

CHEAP_HITS = 4096  # Sifting so many takes about as long as calling for another scan.
GROWTH = 4  # From one slice to the next, at least.
_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Closest:
    """Each probe's `k` closest rows within its limit, as `rank` orders them."""

    k: int | None
    limits: np.ndarray | float = np.inf
    deleted: np.ndarray | None = None  # Rising rows to leave out.

    def run(self, ready: Ready, windows: Windows) -> np.ndarray:
        return self.submit(ready, windows)()

    def submit(self, ready: Ready, windows: Windows) -> Callable[[], np.ndarray]:
        """Start the first window, if the device works asynchronously. The result does the rest."""
        selection = _Selection(self, ready)
        parts = (spans for window in windows for spans in slices(window, ready.most_rows))
        # In a list, so that the first window's memory is released once it has been scanned.
        pending = [selection.submit_spans(next(parts, []))]

        def finish_job() -> np.ndarray:
            pending.pop()()
            for spans in parts:
                selection.submit_spans(spans)()
            return selection.get_ranked_hits()

        return finish_job

    def merge(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return rank(parts, self.k)


class _Selection:
    """The hits and limits of a `Closest` job so far."""

    def __init__(self, job: Closest, ready: Ready) -> None:
        self._k, self._ready = job.k, ready
        self._deleted_rows = _NO_ROWS if job.deleted is None else job.deleted
        self._limits = np.full(ready.probes, job.limits, np.float32)
        self._parts: list[np.ndarray] = []
        self._ranked_hits: np.ndarray | None = None  # The device's last result.
        self._scanned_count = self._sifted_count = 0
        # A first slice without limits yields a hit for each pair. A later one yields k for each
        # multiple of the rows before it.
        self._slice_rows, self._growth = ready.most_rows, GROWTH
        if job.k is not None:
            self._slice_rows = max(job.k, CHEAP_HITS // (2 * ready.probes), 32)
            self._growth = max(GROWTH, 2 * CHEAP_HITS // (ready.probes * job.k))

    def submit_spans(self, spans: Sequence[Span]) -> Callable[[], None]:
        self._tighten_limits()
        wait_for_hits = None
        if self._k is not None and spans:
            progress = self._deleted_rows, self._scanned_count, self._ready.capacity
            request = NearestRequest(self._k, self._limits, *progress)
            wait_for_hits = self._ready.scan.submit_nearest(spans, request)

        def finish_spans() -> None:
            self._ranked_hits = wait_for_hits() if wait_for_hits else None
            if self._ranked_hits is None:
                self._scan_slices(deque(spans))
            else:
                self._parts.append(self._ranked_hits)
                self._scanned_count += count_rows(spans)

        return finish_spans

    def get_ranked_hits(self) -> np.ndarray:
        if len(self._parts) == 1 and self._parts[0] is self._ranked_hits:
            return self._parts[0]
        return rank(self._parts, self._k)

    def _scan_slices(self, waiting: deque[Span]) -> None:
        ready = self._ready
        while waiting:
            spans = take(waiting, self._slice_rows)
            row_count = count_rows(spans)
            capacity = min(ready.capacity, row_count * ready.probes)
            hits = ready.scan.hits(spans, self._limits, capacity)
            if hits is None:
                waiting.extendleft(reversed(spans))
                self._slice_rows = max(row_count // (2 * GROWTH), 1)
                continue
            self._scanned_count += row_count
            fitting_rows = row_count * (ready.capacity // max(len(hits), 1))
            self._slice_rows = max(min(self._scanned_count * self._growth, fitting_rows), 1)
            self._parts.append(self._remove_deleted(hits))
            self._tighten_limits()

    def _tighten_limits(self) -> None:
        # Sifting again for a few new hits would hardly change the limits.
        if self._k is not None and 4 * sum(map(len, self._parts)) > 5 * self._sifted_count:
            self._parts = [_sift(join(self._parts), self._k, self._limits)]
            self._sifted_count = len(self._parts[0])

    def _remove_deleted(self, hits: np.ndarray) -> np.ndarray:
        """Always copies, because `hits` may be a view of a buffer of the scan's whole capacity."""
        if not len(self._deleted_rows):
            return join([hits])
        indices = self._deleted_rows.searchsorted(hits["row"])
        return hits.compress(self._deleted_rows.take(indices, mode="clip") != hits["row"])


def rank(parts: Sequence[np.ndarray], k: int | None) -> np.ndarray:
    """Merge hits in the order of probe, score and row, and keep each probe's first `k`."""
    hits = join(parts)
    order = np.argsort(_ordered(hits["score"]) << 32 | hits["row"])  # One key sorts fastest.
    order = order[hits["probe"][order].astype(np.uint16).argsort(kind="stable")]
    return hits.take(order if k is None else order[_places(hits["probe"][order]) < k])


def _sift(hits: np.ndarray, k: int, limits: np.ndarray) -> np.ndarray:
    """Drop the hits beyond each probe's k-th score, and tighten its limit to match."""
    probes, scores = hits["probe"].astype(np.int64), _ordered(hits["score"])
    keys, counts = np.sort((probes << 32) + scores), np.bincount(probes, minlength=len(limits))
    full, worst = np.flatnonzero(counts >= k), np.full(len(limits), 1 << 31)
    worst[full] = keys[(counts.cumsum() - counts)[full] + min(k, len(hits)) - 1] - (full << 32)
    # Rows still to come were enrolled later, so they would lose a tie.
    last = _mirror(worst[full].astype(np.int32)).view(np.float32)
    limits[full] = np.nextafter(last, np.float32("-inf"))
    return hits.compress(scores <= worst[probes])


def _ordered(scores: np.ndarray) -> np.ndarray:
    return _mirror(scores.view(np.int32)).astype(np.int64)


def _mirror(words: np.ndarray) -> np.ndarray:
    """As integers, floats sort rightly once the negative ones are reversed. Twice undoes it."""
    return words ^ (words >> 31 & 0x7FFFFFFF)


def _places(probes: np.ndarray) -> np.ndarray:
    """The place of each hit among those of its probe, given the probes in order."""
    counts = np.bincount(probes)
    return np.arange(len(probes)) - np.repeat(counts.cumsum() - counts, counts)
