"""Daugman's model of impostor scores: a binomial at one shift, and the best of several."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betainc

from gpusearch.evaluation.accuracy.bootstrap import ratio

FEWEST_PAIRS = 100
_SCORES = np.linspace(0, 1, 2001)


@dataclass(frozen=True)
class Binomial:
    mean: float
    degrees_of_freedom: float
    shifts: int  # Those tried.
    effective_shifts: float  # As many independent ones would give the mean best score.

    def share_below(self, scores: np.ndarray, shifts: float = 1) -> np.ndarray:
        """The share of pairs whose best of so many independent shifts is at most each score."""
        tosses = self.degrees_of_freedom
        # The half spreads each count over the scores on both sides of it, which keeps the mean.
        heads = np.clip(np.asarray(scores, float) * tosses - 0.5, -1 + 1e-9, tosses - 1e-9)
        once = betainc(tosses - heads, heads + 1, 1 - self.mean)
        return -np.expm1(shifts * np.log1p(-np.minimum(once, 1 - 1e-16)))

    def lower_by(self, score: float, factor: float) -> float:
        """The score that `factor` times as many pairs reach as reach this one."""
        shares = self.share_below(_SCORES, self.effective_shifts)
        logs = np.log(np.maximum(shares, 1e-300))
        wanted = np.interp(score, _SCORES, logs) + np.log(factor)
        return min(float(np.interp(wanted, logs, _SCORES)), score)


def fit(edges: np.ndarray, unshifted: np.ndarray, best_mean: float, shifts: int) -> Binomial | None:
    """Fit to a histogram of impostors at shift 0, and to their mean at the best of `shifts`."""
    mean, variance = map(float, moments(edges, unshifted))
    if unshifted.sum() < FEWEST_PAIRS or np.count_nonzero(unshifted) < 2 or not 0 < mean < 1:
        return None
    model = Binomial(mean, mean * (1 - mean) / variance, shifts, shifts)
    tries = np.geomspace(shifts, 1, 200)
    above = 1 - model.share_below(_SCORES)
    means = np.trapezoid(above ** tries[:, None], _SCORES)
    return replace(model, effective_shifts=float(np.interp(best_mean, means, tries)))


def moments(edges: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of histograms, along their last axis."""
    ends = np.r_[edges[0], edges, edges[-1]].astype(float)
    centres, total = (ends[:-1] + ends[1:]) / 2, counts.sum(axis=-1)
    mean = ratio(counts @ centres, total)
    return mean, np.maximum(ratio(counts @ centres**2, total) - mean**2, 0)
