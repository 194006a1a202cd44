"""The rows that no device has room for. They pass through, a window at a time, in every search.

All devices draw windows from one backlog, so each takes as much as it is fast enough for: the CPU
most when there are few probes and the bus is the limit, and the cards most when there are many.
"""

import mmap
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import closing, suppress
from functools import cache, partial

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.jobs import Job, Ready, count_rows
from gpusearch.fleet.contract import Lane
from gpusearch.fleet.holder import Backlog, Holder
from gpusearch.fleet.source import Source
from gpusearch.fleet.together import together
from gpusearch.parallel import parallel_map
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

_CARD_STAGERS = 3  # One thread cannot fill pinned buffers as fast as the bus empties them.
_WHOLE_ROWS = 512  # The CPU pays for a whole tile, however few of its rows are wanted.
_SHARED_PACE = 8  # Shared windows are shorter, since everyone waits for the slowest device's last.

# Opened only once it is needed, since the CPU's kernels take a while to load.
Taker = Callable[[], Holder]


class Streamer:
    """Its blocks are sources. With `keep_mapped`, their pages are left for the system to drop."""

    def __init__(self, takers: Sequence[Taker], pool: Executor, *, keep_mapped: bool) -> None:
        self._takers, self._pool, self._keep_mapped = takers, pool, keep_mapped

    def admit(self, source: Source) -> None:
        source.verify(keep_mapped=self._keep_mapped)

    def prepare(self, matcher: Matcher, probes: Templates) -> Lane:
        @cache
        def ready_on(taker: Taker) -> Ready:
            return taker().ready(matcher, probes)

        def lane(job: Job, spans: Sequence[Span], stop: threading.Event) -> np.ndarray:
            backlog, takers = Backlog(spans, stop), self._takers
            size = spans[0].block.template_bytes
            if is_short := count_rows(spans) * size <= takers[0]().budget.window:
                takers = takers[:1]

            def draw(taker: Taker) -> np.ndarray:
                holder, ready = taker(), ready_on(taker)
                pace = ready.most_rows // (_SHARED_PACE if len(takers) > 1 else 1)
                rows = max(min(holder.budget.window // size, pace), 1)
                windows = backlog.windows(rows - rows % _WHOLE_ROWS or rows)
                with closing(self._staged(holder, windows, ahead=not is_short)) as staged:
                    return job.run(ready, staged)

            parts = together(self._pool, [partial(draw, taker) for taker in takers], stop)
            return job.merge(parts) if len(parts) > 1 else parts[0]

        return lane

    def _staged(
        self, holder: Holder, windows: Iterator[list[Span]], *, ahead: bool
    ) -> Generator[list[Span], None, None]:
        """Load the windows. Working `ahead` overlaps the disk and the bus with the scans."""

        def stage(window: list[Span]) -> tuple[list[Span], list[Source]]:
            sources = [span.block.cut(span.start, span.stop) for span in window]
            fetched = (_fetched(source.read(keep_mapped=self._keep_mapped)) for source in sources)
            blocks = list(map(holder.backend.load, fetched))
            loaded = zip(blocks, sources, window, strict=True)
            return [Span(b, 0, len(s), span.offset + span.start) for b, s, span in loaded], sources

        threads = 1 if holder.card is None else _CARD_STAGERS
        staged = parallel_map(stage, windows, threads=threads) if ahead else map(stage, windows)
        try:
            for spans, sources in staged:
                yield spans
                for source in () if self._keep_mapped else sources:
                    source.release()
        finally:
            if isinstance(staged, Generator):  # Merely closed, it would let uploads outlast it.
                with suppress(CancelledError):
                    staged.throw(CancelledError)


def _fetched(templates: Templates) -> Templates:
    """Touch every page, so that it is not the scan that waits for the disk."""
    for plane in templates.codes, templates.masks:
        plane.reshape(-1)[:: mmap.PAGESIZE].max(initial=0)
    return templates
