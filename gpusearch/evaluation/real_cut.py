"""Bin-miss on real eyes alone, at one cut of a score for all probes.

Distractors are easier to prune than real eyes, so they flatter any rate at a given penetration.
The cut depends on only the highest thousandth of the impostor scores, so no others are kept, and
a probe's templates are listed only down to the lowest of those.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.metrics import Rate, error_rate
from gpusearch.evaluation.truth import Truth
from gpusearch.indexes import Shortlist
from gpusearch.search.indexing import BoundIndex, Progress
from gpusearch.search.resident import Resident
from gpusearch.templates import Templates

PAIRS_FOR_EACH_PASS = 1000
_FIRST_DEPTH, _GROWTH = 64, 8
_MOST_GATHERED = 1 << 14  # Real templates that are worth copying out from among distractors.

# Lists at least the rows that score above a floor, or returns None for a probe that falls back.
Lister = Callable[[Templates, float], Iterable[Shortlist | None]]


@dataclass(frozen=True)
class RealCut:
    """The lowest cut that passes at most 0.1% of real impostor pairs. A tie with it fails."""

    bin_miss: Rate
    cut: float | None  # Higher is likelier. None if all the pairs that have a score may pass.
    impostor_pairs: int
    impostors_passed: int
    fallback: float  # The share of mated probes that fell back, and so are not in the figure.


def cut_exact(resident: Resident, truth: Truth, progress: Progress) -> RealCut | None:
    """The figure for the exact score, negated so that higher is likelier."""
    truth.check_current(resident.snapshot)
    real = np.flatnonzero(truth.is_real)
    is_gathered = len(real) <= _MOST_GATHERED
    spans = [resident.gather(real)] if is_gathered else resident.everything

    def above(probes: Templates, floor: float) -> Iterator[Shortlist]:
        found = resident.query(probes).closest(spans, k=None, limits=-floor)
        for hits in np.split(found, found["probe"].searchsorted(np.arange(1, len(probes)))):
            yield Shortlist(real[hits["row"]] if is_gathered else hits["row"], -hits["score"])

    return _cut(above, truth, truth.is_real, progress, resident.matcher.batch_size)


def cut_index(index: BoundIndex, truth: Truth, progress: Progress) -> RealCut | None:
    """The figure for an index's own score, among the templates that it knows."""
    truth.check_current(index.resident.snapshot)
    count = len(index.resident.snapshot)

    def above(probe: Templates, floor: float) -> list[Shortlist | None]:
        size = max(count // 100, _FIRST_DEPTH)
        while True:
            found = index.shortlist(probe, size)
            if found is None or found.scores is None or not len(found.scores) == size < count:
                return [found]
            if found.scores.min() <= floor:
                return [found]
            size *= _GROWTH

    is_counted = truth.is_real.copy()
    is_counted[index.unindexed] = False
    return _cut(above, truth, is_counted, progress, batch_size=1)


def _cut(
    above: Lister, truth: Truth, is_counted: np.ndarray, progress: Progress, batch_size: int
) -> RealCut | None:
    """Returns None if there are no scores, or no pairs to score."""
    mates = truth.count_mates(is_counted)
    impostors, probes = np.count_nonzero(is_counted) - mates, np.flatnonzero(mates)
    highest = _Highest(int(impostors[probes].sum()) // PAIRS_FOR_EACH_PASS + 1)
    best_mates: dict[int, float] = {}

    def shortlists() -> Iterator[Shortlist | None]:
        done = 0
        while done < len(probes):
            progress(done / len(probes))
            # The floor is low at first. A batch this small still lists less than is kept.
            batch = probes[done : done + min(done // 2 + 1, batch_size)]
            yield from above(truth.probes[batch], highest.floor)
            done += len(batch)

    for probe, found in zip(probes.tolist(), shortlists(), strict=True):
        if found is None:
            continue
        if found.scores is None and len(found.positions):
            return None
        scores = np.empty(0) if found.scores is None else found.scores.astype(float)
        is_mate = truth.is_mate(probe, found.positions)
        best_mates[probe] = scores[is_mate].max(initial=-np.inf)
        highest.add(scores[is_counted[found.positions] & ~is_mate])

    served = np.array(list(best_mates), int)
    if not (pairs := int(impostors[served].sum())):
        return None
    scores, allowed = highest.falling(), pairs // PAIRS_FOR_EACH_PASS
    cut = float(scores[allowed]) if allowed < len(scores) else -np.inf
    is_passed = np.array(list(best_mates.values())) > cut
    return RealCut(
        bin_miss=error_rate(~is_passed, truth.subjects(served)),
        cut=cut if np.isfinite(cut) else None,
        impostor_pairs=pairs,
        impostors_passed=int(np.count_nonzero(scores > cut)),
        fallback=(len(probes) - len(served)) / len(truth.mated),
    )


class _Highest:
    """The `count` highest scores of a stream. None of them is below `floor`, which only rises."""

    def __init__(self, count: int) -> None:
        self.floor = -np.inf
        self._count, self._parts, self._held = count, [np.empty(0)], 0

    def add(self, scores: np.ndarray) -> None:
        self._parts.append(scores[scores > self.floor])
        self._held += len(self._parts[-1])
        if self._held > 1.25 * self._count:  # Selecting again for every few would take long.
            kept = np.partition(np.concatenate(self._parts), -self._count)[-self._count :]
            self.floor, self._parts, self._held = float(kept[0]), [kept], self._count

    def falling(self) -> np.ndarray:
        return np.sort(np.concatenate(self._parts))[::-1]
