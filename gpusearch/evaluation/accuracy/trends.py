"""Whether mates' scores rise with time itself, or with the quality of the later samples."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpusearch.evaluation.accuracy.bootstrap import Bootstrap, Estimate, estimate

FEWEST_SUBJECTS = 10
_LEAST_DRIFT = 0.3  # A correlation with the gap.
_LEAST_FREE = 0.01  # Of the gaps' variance. If quality foretells more, the two are one.

Cause = Literal["too few", "none", "subjects", "quality", "confounded", "time"]


@dataclass(frozen=True)
class Trend:
    """Changes of score in a year, by least squares."""

    overall: Estimate
    common: Estimate | None  # On the subjects present throughout, if there are enough.
    at_equal_quality: Estimate | None  # On those, or else on all. None if it cannot be told.
    drifts: dict[str, str]  # Each measure that "falls", "rises" or "varies more" with the gap.
    cause: Cause


def fit(
    bootstrap: Bootstrap,
    probes: np.ndarray,
    years: np.ndarray,
    scores: np.ndarray,
    measures: list[str],
    qualities: np.ndarray,
    is_common: np.ndarray,
) -> Trend:
    """`qualities` is by pair, the earlier and the later sample, and measure."""
    everyone, nothing = np.ones(len(probes), bool), np.empty((len(probes), 0))

    def slope(values: np.ndarray, of: np.ndarray, held: np.ndarray = nothing) -> Estimate | None:
        draws = _slopes(bootstrap, probes[of], years[of], values[of], held[of])
        return None if np.isnan(draws[0]) else estimate(draws, bootstrap.count_subjects(probes[of]))

    overall = slope(scores, everyone)
    assert overall is not None  # There are two periods at least.
    has_common = bootstrap.count_subjects(probes[is_common]) >= FEWEST_SUBJECTS
    common = slope(scores, is_common) if has_common else None

    # Scores worsen with a change of quality either way, ever faster, and with poor quality in both.
    changes = qualities[:, 1] - qualities[:, 0]
    held = np.hstack([changes, abs(changes), changes**2, qualities.mean(axis=1)])
    chosen = (is_common if has_common else everyone) & np.isfinite(held).all(axis=1)
    if bootstrap.count_subjects(probes[chosen]) < FEWEST_SUBJECTS:
        return Trend(overall, common, None, {}, "too few")
    adjusted = slope(scores, chosen, held)

    def grows(values: np.ndarray) -> bool:
        rise, spread = slope(values, chosen), values[chosen].std()
        if rise is None or spread < 1e-6:
            return False
        return _ends(rise)[0] > 0 and rise.value * years[chosen].std() >= _LEAST_DRIFT * spread

    drifts = {}
    for name, change in zip(measures, changes.T, strict=True):
        ways = {"falls": -change, "rises": change, "varies more": abs(change)}
        if way := next((way for way, values in ways.items() if grows(values)), None):
            drifts[name] = way
    cause = _cause(overall, common or overall, adjusted, bool(drifts))
    return Trend(overall, common, adjusted, drifts, cause)


def _cause(overall: Estimate, plain: Estimate, adjusted: Estimate | None, drifts: bool) -> Cause:
    if _ends(plain)[0] <= 0:
        is_lost = _ends(overall)[0] > 0 and _ends(plain)[1] < overall.value
        return "subjects" if is_lost else "none"
    low, high = _ends(adjusted)
    if high < plain.value / (2 if low <= 0 else 3):
        return "quality"
    # Quality is measured with noise and the gap is not. So where quality drifts, the gap takes
    # credit for part of its effect, or all, and what remains at equal quality proves nothing.
    return "time" if low > 0 and not drifts else "confounded"


def _ends(slope: Estimate | None) -> tuple[float, float]:
    return slope.interval if slope and slope.interval else (-np.inf, np.inf)


def _slopes(
    bootstrap: Bootstrap,
    probes: np.ndarray,
    years: np.ndarray,
    values: np.ndarray,
    held: np.ndarray,
) -> np.ndarray:
    """For each draw, the slope that remains once all that `held` predicts is taken from both."""
    held = (held - held.mean(axis=0)) / np.maximum(held.std(axis=0), 1e-6)
    columns = np.c_[years - years.mean(), values, np.ones(len(years)), held]
    products = [bootstrap.fold(probes, columns * column[:, None]) for column in columns.T]
    sums = bootstrap.totals(np.stack(products, axis=1))
    inverse = np.linalg.pinv(sums[:, 2:, 2:], 1e-10, hermitian=True)
    left = sums[:, :2, :2] - sums[:, :2, 2:] @ inverse @ sums[:, 2:, :2]
    is_free = left[:, 0, 0] > _LEAST_FREE * sums[:, 0, 0]
    return left[:, 0, 1] / np.where(is_free, left[:, 0, 0], np.nan)
