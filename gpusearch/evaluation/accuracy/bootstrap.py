"""Intervals by resampling subjects, since the errors of one person are not independent."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpusearch.evaluation.metrics import TAIL, clopper_pearson

REPLICATES = 1000
# More subjects are dealt at random into this many groups. Groups are as independent as their
# subjects, so the variance is the same, and memory does not grow.
MOST_GROUPS = 1000
_FEWEST_SUBJECTS = 5  # Draws of fewer say nothing.


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # At 95%. None for want of subjects.


class Bootstrap:
    """Seeded draws of the probes' subjects. Draw 0, the first row of any result, is the data."""

    def __init__(self, subjects: np.ndarray, seed: int) -> None:
        random = np.random.default_rng(seed)
        names, self._subjects = np.unique(subjects, return_inverse=True)
        self.groups = size = min(len(names), MOST_GROUPS)
        self._groups = random.permutation(len(names))[self._subjects] % size
        draws = random.multinomial(size, np.full(size, 1 / size), REPLICATES)
        self._weights = np.vstack([np.ones(size), draws])

    def subjects(self, probes: np.ndarray) -> np.ndarray:
        """A number for the subject of each of these probes."""
        return self._subjects[probes]

    def fold(self, probes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sum by group the rows of `values`, each of which belongs to one of `probes`."""
        places = self._groups[probes], np.arange(len(probes))
        return csr_array((np.ones(len(probes)), places), (self.groups, len(probes))) @ values

    def histogram(self, probes: np.ndarray, scores: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Count scores by group, in the bins that `Bins(edges)` has."""
        counts = np.zeros((self.groups, len(edges) + 1))
        np.add.at(counts, (self._groups[probes], edges.searchsorted(scores)), 1)
        return counts

    def totals(self, folded: np.ndarray) -> np.ndarray:
        """Sum the groups as each draw has them."""
        return np.tensordot(self._weights, folded, 1)

    def means(self, probes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The mean in each draw. NaN where a draw has none of these probes."""
        sums, counts = self.totals(self.fold(probes, np.c_[values, np.ones(len(values))])).T
        return ratio(sums, counts)

    def mean(self, probes: np.ndarray, values: np.ndarray) -> Estimate:
        return estimate(self.means(probes, values), self.count_subjects(probes))

    def rate(self, probes: np.ndarray, is_counted: np.ndarray) -> Estimate:
        subjects = self.count_subjects(probes)
        return estimate(self.means(probes, is_counted), subjects, trials=len(probes))

    def count_subjects(self, probes: np.ndarray) -> int:
        return len(np.unique(self._subjects[probes]))


def estimate(draws: np.ndarray, subjects: int, *, trials: int | None = None) -> Estimate:
    """The percentile interval of a figure, given its value in each draw.

    With few errors or none that is too narrow, so a rate's covers that of independent `trials` too.
    """
    value, others = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
    if subjects < (2 if trials else _FEWEST_SUBJECTS) or not len(others):
        return Estimate(value, None)
    ends = [value, *np.quantile(others, [TAIL, 1 - TAIL]).tolist()]
    if trials:
        ends += clopper_pearson(value, trials)
    return Estimate(value, (min(ends), max(ends)))


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.nan)
