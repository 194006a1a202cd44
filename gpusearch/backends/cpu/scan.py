"""Probes on the CPU, and the choice of kernel for each span. The kernels' hits are the same."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT, Scan, Span
from gpusearch.backends.cpu import edge_plan, edges, lanes, popcount, scoring
from gpusearch.backends.cpu.blocks import FEWEST_TILES
from gpusearch.backends.cpu.tiles import TILE
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

_WORTH_A_THREAD = 1 << 26  # Bit comparisons that take about as long as waking one.

# Picoseconds for each template, measured with AVX-512 and AVX2. Only their ratios matter.
_NARROWING = 16 // lanes.WIDTH
_POPCOUNT_COST = 27 if lanes.COUNTS_WORDS else 85 * _NARROWING  # For each word and shift.
_LOAD_COST, _TRANSPOSE_COST = 180, 560 * _NARROWING  # For each word, to get it ready for a kernel.
_LINE_COST, _SHIFT_COST = 0.7 * _NARROWING, 200 * _NARROWING  # In the edge scan.

_NO_BINS = Bins(np.empty(0, np.float32), overlaps=0)


class CpuScan(Scan):
    """`run(work, threads=)` calls `work` on up to so many threads. See `CpuBackend`."""

    def __init__(
        self,
        run: Callable[..., None],
        edge_scan: bool | None,
        matcher: Matcher,
        probes: Templates,
        bit_comparisons_per_scan: int,
    ) -> None:
        self.bit_comparisons_per_scan = bit_comparisons_per_scan
        self._run, self._edge_scan, self._matcher, self._probes = run, edge_scan, matcher, probes

    def hits(self, spans: Sequence[Span], limits: np.ndarray, capacity: int) -> np.ndarray | None:
        hits = np.empty(capacity, HIT)
        found = self._scan(spans, limits, hits, _NO_BINS, _NO_BINS.empty(0))
        return hits[:found] if found <= capacity else None

    def tally(self, spans: Sequence[Span], bins: Bins, counts: np.ndarray) -> None:
        self._scan(spans, np.full(len(counts), np.inf, np.float32), np.empty(0, HIT), bins, counts)

    def _scan(
        self,
        spans: Sequence[Span],
        limits: np.ndarray,
        hits: np.ndarray,
        bins: Bins,
        counts: np.ndarray,
    ) -> int:
        matcher, found = self._matcher, np.zeros(1, np.int64)
        constants, gains = matcher.constants.view(np.uint32), matcher.gains.view(np.uint32)
        rule = matcher.shifts, constants, gains, matcher.gates(limits), limits
        query = scoring.Query(*rule, hits, found, bins.edges, int(bins.step), counts)
        by_edges, by_popcount = [], []
        for span, taken in zip(spans, np.zeros((len(spans), 1), np.int64), strict=True):
            task = span.block.codes, span.block.masks, *map(int, span[1:]), taken, query
            if self._wants_edge_scan(span):
                by_edges.append((*task, span.block.tiles, self._plan))
            else:
                by_popcount.append((*task, self._rotations))

        def work() -> None:
            words, shifts = matcher.layout.row_bytes // 4, len(matcher.shifts)
            for scan, tasks, workspace in (
                (edges.scan, by_edges, lambda: edges.workspace(self._plan)),
                (popcount.scan, by_popcount, partial(popcount.workspace, words, shifts)),
            ):
                space = workspace() if tasks else None
                for task in tasks:
                    scan(*task, space)

        pairs = len(limits) * sum(span.stop - span.start for span in spans)
        self._run(
            work, threads=pairs * len(matcher.shifts) * matcher.layout.bits // _WORTH_A_THREAD
        )
        return int(found[0])

    @cached_property
    def _rotations(self) -> np.ndarray:
        return self._matcher.rotations(self._probes).view(np.uint32)

    @cached_property
    def _plan(self) -> edge_plan.Plan:
        return edge_plan.plan(self._probes, self._matcher)

    def _wants_edge_scan(self, span: Span) -> bool:
        """Also has the span's block keep its tiles, once that would pay."""
        block, rows = span.block, span.stop - span.start
        if not self._matcher.shifts_are_rolls or self._edge_scan is False:
            return False
        is_recurring = block.is_recurring(rows)
        if not self._edge_scan and len(block.codes) < FEWEST_TILES * TILE:
            return False
        probes, shifts, words = len(self._probes), len(self._matcher.shifts), block.codes.shape[1]
        sharing = min(probes, edges.PROBES_PER_NEW_TILE)
        by_popcount = words * (shifts * _POPCOUNT_COST + _LOAD_COST / sharing)
        transposing = words * _TRANSPOSE_COST / sharing
        is_hopeless = not (is_recurring or len(block.tiles)) and 2 * transposing > by_popcount
        if (is_hopeless and not self._edge_scan) or not self._plan.fits_counters:
            return False
        by_edges = self._plan.cost / probes * _LINE_COST + shifts * _SHIFT_COST
        if is_recurring and (self._edge_scan or by_edges < by_popcount):
            block.keep_tiles(self._plan.shape, self._run)
        by_edges += 0 if len(block.tiles) else transposing
        touched = -(-span.stop // TILE) - span.start // TILE
        return self._edge_scan or touched * TILE * by_edges < rows * by_popcount
