"""What each probe of a batch risks: thresholds from rates, and chances from scores."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusearch.search.impostors import ImpostorModel, rarity
from gpusearch.search.overlaps import Conversion

_STEPS = np.linspace(0, 1, 5)  # Where a threshold is sought, between its bounds.


class Doubts(NamedTuple):
    """Templates that are riskier than a probe's curve allows for, by probe and template.

    A threshold is one number, so whatever scores no better than one of them shares its doubt.
    """

    scores: np.ndarray
    chances: np.ndarray

    def limits(self, fpir: float) -> np.ndarray:
        """The highest scores that stop short of each probe's doubtful templates."""
        nearest = np.where(self.chances > fpir, self.scores, np.inf).min(axis=1)
        return np.nextafter(nearest, np.float32("-inf"))

    def floors(self, probe: int | np.ndarray, scores: np.ndarray) -> np.ndarray:
        is_ahead = self.scores[probe] <= scores[:, None]
        return np.where(is_ahead, self.chances[probe], 0).max(axis=1)


@dataclass(frozen=True)
class Risks:
    """A few numbers for each probe. Rankings keep them, so they hold nothing of the gallery."""

    model: ImpostorModel
    size: int  # Of the gallery.
    spreads: np.ndarray
    # Under rules other than `sqrt`: by probe and overlap, and each overlap's share of the gallery.
    mixture: tuple[Conversion, np.ndarray] | None = None
    doubts: Doubts | None = None

    def thresholds(self, fpir: float) -> np.ndarray:
        """The float32 score at which a stranger like each probe gets any match with `fpir`."""
        thresholds = self._solve(-math.expm1(math.log1p(-fpir) / self.size)).astype(np.float32)
        return np.minimum(thresholds, self.doubts.limits(fpir)) if self.doubts else thresholds

    def chances(self, probe: int | np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The FPIR at each of `scores`, for one probe index or for one index per score."""
        chances = any_of(self.size, self.rates(scores[:, None], np.atleast_1d(probe))[:, 0])
        return np.maximum(chances, self.doubts.floors(probe, scores)) if self.doubts else chances

    def rates(self, scores: np.ndarray, probes: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The false match rates of a row of scores for each probe."""
        spreads = self.spreads[probes, None]
        if self.mixture is None:
            return self.model.rates(scores, spreads)
        (offset, scale), weights = self.mixture
        converted = Conversion(offset[probes, None], scale[probes, None]).to_sqrt(scores[..., None])
        # Not a matrix product, whose rounding would depend on the other probes.
        return (self.model.rates(converted, spreads[..., None]) * weights).sum(axis=2)

    def _solve(self, fmr: float) -> np.ndarray:
        if self.mixture is None:
            return self.model.thresholds(fmr, self.spreads)
        # The threshold is no lower than if all overlaps were the riskiest, and no higher than
        # where one of them alone uses up the rate.
        conversion, weights = self.mixture
        rates = fmr / np.array([[np.ones_like(weights)], [weights]])
        bounds = self.model.thresholds(rates, self.spreads[:, None])
        low, high = conversion.from_sqrt(bounds).min(axis=2)
        rarities = rarity(self.rates(low[:, None] + (high - low)[:, None] * _STEPS))
        spare, drops = rarities[:, :-1] - rarity(fmr), rarities[:, :-1] - rarities[:, 1:]
        passed = np.maximum(np.minimum(spare / np.maximum(drops, 1e-12), 1), 0).sum(axis=1)
        return low + (high - low) * _STEPS[1] * passed


def any_of(count: float, rates: np.ndarray) -> np.ndarray:
    """The chance of any false match in `count` comparisons."""
    return -np.expm1(count * np.log1p(-np.minimum(rates, 1 - 1e-15)))
