"""Error rates and their intervals, from the outcome of each probe."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

TAIL = 0.025  # Outside each end of a 95% interval.


@dataclass(frozen=True)
class Rate:
    """The share of probes that erred, with its 95% interval."""

    rate: float
    low: float
    high: float
    errors: int
    probes: int


def error_rate(is_error: np.ndarray, subjects: np.ndarray) -> Rate:
    """Clopper and Pearson's interval, for as many independent probes as these are worth."""
    rate = float(is_error.mean())
    trials = _effective_trials(is_error, subjects)
    return Rate(rate, *clopper_pearson(rate, trials), int(is_error.sum()), len(is_error))


def clopper_pearson(rate: float, trials: float) -> tuple[float, float]:
    """The 95% interval of a rate in independent trials."""
    errors, successes = rate * trials, (1 - rate) * trials
    low = betaincinv(errors, successes + 1, TAIL) if errors else 0
    high = betaincinv(errors + 1, successes, 1 - TAIL) if successes else 1
    return float(low), float(high)


def _effective_trials(is_error: np.ndarray, subjects: np.ndarray) -> float:
    """Fewer than there are probes, in so far as errors gather in the same subjects.

    A bootstrap over subjects sees the same variance, but has no width when there are no errors.
    """
    count, rate = len(is_error), float(is_error.mean())
    excess = np.bincount(np.unique(subjects, return_inverse=True)[1], is_error - rate)
    if len(excess) == 1:
        return 1
    variance = len(excess) / (len(excess) - 1) * float(excess @ excess) / count**2
    return min(count, rate * (1 - rate) / variance) if variance else count


def gamma(penetration: float, bin_miss: float) -> float:
    return math.sqrt((1 - penetration) * (1 - bin_miss))


def cmc(ranks: np.ndarray, last: int) -> list[float]:
    """The share of probes with a mate within rank 1, 2, ... Rank 0 means that none was found."""
    found = np.bincount(ranks, minlength=last + 1)[1 : last + 1]
    return (found.cumsum() / len(ranks)).tolist()


def mate_ranks(owners: np.ndarray, is_mate: np.ndarray, probes: int) -> np.ndarray:
    """Each probe's rank of its first mate, or 0, given candidates in order of probe and score."""
    places = np.flatnonzero(is_mate)
    found, first = np.unique(owners[places], return_index=True)
    ranks = np.zeros(probes, int)
    ranks[found] = places[first] - owners.searchsorted(found) + 1
    return ranks
