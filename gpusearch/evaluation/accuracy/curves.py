"""Misses against false matches as the threshold moves, for pairs and for searches alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.accuracy.binomial import Binomial
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap, Estimate, estimate, ratio

FEWEST_ERRORS = 3  # The rule of three: n trials cannot show that a rate is below 3 / n.
# Thresholds that every histogram has: thousandths where scores crowd, and hundredths beyond.
GRID = (np.r_[-500:0:10, 0:600, 600:1001:10] / 1000).astype(np.float32)
_EXACT = 440  # Scores that become thresholds, in each of the two places that decide figures.


@dataclass(frozen=True)
class OperatingPoint:
    """The miss rate, FNMR or FNIR, at the laxest threshold within a target FMR or FPIR."""

    target: float
    threshold: float
    miss_rate: Estimate
    misses: int
    false_matches: int
    extrapolated: bool  # The data cannot resolve the target, so a model set the threshold.


@dataclass(frozen=True)
class Det:
    """Both rates at each threshold where one of them changes."""

    thresholds: list[float]
    false_rates: list[float]
    miss_rates: list[float]
    resolution: float  # The lowest false rate that the data can resolve.


def choose_edges(mated: np.ndarray, non_mated: np.ndarray, targets: Sequence[float]) -> np.ndarray:
    """The grid, and thresholds at which binning loses nothing. `non_mated` may be a sample."""
    parts = [GRID, np.unique(mated)[-_EXACT:]]
    if len(mated) and len(non_mated):
        mated, non_mated = np.sort(mated), np.sort(non_mated)
        scores = np.union1d(mated, non_mated)
        accepted = (kind.searchsorted(scores, "right") / len(kind) for kind in (mated, non_mated))
        crossing = int(np.searchsorted(sum(accepted), 1))
        parts.append(scores[max(crossing - _EXACT // 2, 0) :][:_EXACT])
        parts.append(just_below(non_mated[[_allowed(rate, len(non_mated)) for rate in targets]]))
    edges = np.unique(np.concatenate(parts))
    return edges[np.isfinite(edges)]


def just_below(scores: np.ndarray) -> np.ndarray:
    """The highest thresholds that reject these scores. Infinity, which is no score, stays."""
    return np.where(np.isfinite(scores), np.nextafter(scores, np.float32("-inf")), scores)


class Curve:
    """`mated` has the score of each of `probes`; `non_mated` is a histogram for each group."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        edges: np.ndarray,
        probes: np.ndarray,
        mated: np.ndarray,
        non_mated: np.ndarray,
    ) -> None:
        self._bootstrap, self._edges, self._probes, self._mated = bootstrap, edges, probes, mated
        self._subjects = bootstrap.count_subjects(probes)
        hits = bootstrap.totals(bootstrap.histogram(probes, mated, edges).cumsum(axis=1))
        false = bootstrap.totals(non_mated.cumsum(axis=1))
        self._false, self._trials = false[0, :-1].astype(int), int(false[0, -1])
        # By draw and edge.
        self._miss_rates = ratio(hits[:, -1:] - hits[:, :-1], hits[:, -1:])
        self._false_rates = ratio(false[:, :-1], false[:, -1:])
        self._miss_rates[false[:, -1] == 0] = np.nan

    def det(self) -> Det:
        false, miss = self._false_rates[0], self._miss_rates[0]
        kept = np.r_[True, (np.diff(false) != 0) | (np.diff(miss) != 0)]
        columns = (column[kept].tolist() for column in (self._edges, false, miss))
        thresholds, false_rates, miss_rates = columns
        return Det(thresholds, false_rates, miss_rates, min(FEWEST_ERRORS / self._trials, 1))

    def equal_error(self) -> tuple[Estimate, float]:
        """The EER as FVC2000 defines it, and its threshold.

        It is the mean of both rates at the better of the two thresholds around their crossing.
        """
        false, miss, draws = self._false_rates, self._miss_rates, np.arange(len(self._miss_rates))
        before = _last(false <= miss)
        is_equal = false[draws, before] == miss[draws, before]
        after = np.minimum(before + ~is_equal, len(self._edges) - 1)
        rates = [(false[draws, side] + miss[draws, side]) / 2 for side in (before, after)]
        threshold = self._edges[(after if rates[1][0] <= rates[0][0] else before)[0]]
        return self._estimate(np.minimum(*rates)), float(threshold)

    def at(self, target: float, model: Binomial | None) -> OperatingPoint:
        places = _last(self._false_rates <= target)
        threshold = float(self._edges[places[0]])
        if extrapolated := _allowed(target, self._trials) < FEWEST_ERRORS:
            threshold = min(threshold, self._extrapolate(target, model))
            rate = self._bootstrap.rate(self._probes, self._mated > threshold)
        else:  # Each draw has its own threshold, so the interval covers the doubt in that too.
            rate = self._estimate(self._miss_rates[np.arange(len(places)), places])
        misses = int(np.count_nonzero(self._mated > threshold))
        false = int(self._false[self._edges.searchsorted(np.float32(threshold))])
        return OperatingPoint(target, threshold, rate, misses, false, extrapolated)

    def _extrapolate(self, target: float, model: Binomial | None) -> float:
        """Follow the model's slope down from each of the closest false matches, to an edge."""
        if model is None:
            return math.inf
        score = math.inf
        for anchor in self._false.searchsorted(np.arange(FEWEST_ERRORS) + 1):
            if anchor < len(self._edges) and (factor := target / self._false_rates[0, anchor]) < 1:
                score = min(score, model.lower_by(float(self._edges[anchor]), factor))
        return float(self._edges[_last(self._edges <= score)])

    def _estimate(self, draws: np.ndarray) -> Estimate:
        return estimate(draws, self._subjects, trials=len(self._mated))


def _allowed(rate: float, trials: int) -> int:
    return math.floor(round(rate * trials, 6))


def _last(holds: np.ndarray) -> np.ndarray:
    """The last edge at which something holds that, once it fails, fails for all later ones."""
    return np.maximum(holds.sum(axis=-1) - 1, 0)
