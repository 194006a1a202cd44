"""Histograms of all impostor pairs, and Daugman's table of false matches by bits compared."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap
from gpusearch.evaluation.accuracy.curves import GRID
from gpusearch.evaluation.accuracy.pairs import Pairs
from gpusearch.evaluation.stages import divide
from gpusearch.scoring import Matcher
from gpusearch.search.indexing import Progress

STAGES = 3  # Of progress: the search's own rule, the table's other rules, and no shift.
# Degrees of freedom go as the square of a spread, which even the grid's bins can distort.
FINE_GRID = np.union1d(GRID, (np.arange(3500, 6500) / 10_000).astype(np.float32))
_RULES = "raw", "sqrt"
_OVERLAPS = 10
_CRITERIA = np.arange(0, 501, 5) / 1000  # All of them are on the grid.


@dataclass(frozen=True)
class OverlapTable:
    """False matches under one rule, among the pairs in each range of bits compared."""

    score: str
    bits: list[tuple[int, int]]  # The least and the most of each range that has pairs.
    pairs: list[int]
    criteria: list[float]
    false_matches: list[list[int]]  # By criterion, then range.


@dataclass(frozen=True)
class Impostors:
    by_group: np.ndarray  # In the bins of the edges that were asked for.
    best: np.ndarray  # In those of `GRID`.
    unshifted: np.ndarray  # In those of `FINE_GRID`.
    tables: list[OverlapTable]


def count(
    pairs: Pairs,
    bootstrap: Bootstrap,
    edges: np.ndarray,
    sample: np.ndarray,
    stages: Iterator[Progress],
) -> Impostors:
    """Count under the search's own matcher at `edges`. The `sample` shows what overlaps occur."""
    own, layout = pairs.matcher, pairs.matcher.layout
    step = _round_up(int(sample["bits"].max(initial=own.min_bits)) // _OVERLAPS + 1)

    def total(rule: str, max_shift: int, bins: Bins, progress: Progress) -> np.ndarray:
        matcher = Matcher(layout, score=rule, max_shift=max_shift, min_bits=own.min_bits)
        counted = pairs.impostors(matcher, bins, progress)
        return sum((counts.sum(axis=0) for _, counts in counted), bins.empty(1)[0])

    fine, coarse = Bins(edges, step, _OVERLAPS), Bins(GRID, step, _OVERLAPS)
    by_group, by_overlap = np.zeros((bootstrap.groups, len(edges) + 1)), fine.empty(1)[0]
    for probes, counts in pairs.impostors(own, fine, next(stages)):
        by_group += bootstrap.fold(probes, counts.sum(axis=1))
        by_overlap += counts.sum(axis=0)
    on_grid = to_grid(edges, by_overlap)

    by_rule, progress = {own.score: on_grid}, next(stages)
    missing = [rule for rule in _RULES if rule != own.score]
    for rule, part in zip(missing, divide(progress, len(missing)), strict=True):
        by_rule[rule] = total(rule, own.max_shift, coarse, part)
    (unshifted,) = total(own.score, 0, Bins(FINE_GRID), next(stages))
    tables = [_table(rule, by_rule[rule], step, own) for rule in _RULES]
    return Impostors(by_group, on_grid.sum(axis=0), unshifted, tables)


def to_grid(edges: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Merge bins, along the last axis, into those of the grid. `edges` must include it."""
    return np.add.reduceat(counts, np.r_[0, edges.searchsorted(GRID) + 1], axis=-1)


def _table(rule: str, counts: np.ndarray, step: int, matcher: Matcher) -> OverlapTable:
    kept = np.flatnonzero(counts.any(axis=1))
    ends = np.r_[step * np.arange(_OVERLAPS), matcher.layout.bits + 1]
    ends = ends.clip(matcher.min_bits, matcher.layout.bits + 1).tolist()
    running = counts[kept].cumsum(axis=1)
    return OverlapTable(
        score=rule,
        bits=[(ends[column], ends[column + 1] - 1) for column in kept],
        pairs=running[:, -1].tolist(),
        criteria=_CRITERIA.tolist(),
        false_matches=running[:, GRID.searchsorted(_CRITERIA.astype(np.float32))].T.tolist(),
    )


def _round_up(bits: int) -> int:
    """To a number that reads well in a heading: 137 gives 150."""
    unit = max(10 ** (len(str(bits)) - 1) // 2, 1)
    return -(-bits // unit) * unit
