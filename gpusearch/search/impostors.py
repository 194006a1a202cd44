"""How close strangers come: Daugman's binomial, widened wherever the data says that it must be.

Scores here are `sqrt` scores, whose spread does not depend on the overlap. A score's *reach* is how
far it lies below the mean, on the scale that makes a binomial's tail a normal one; divided by a
spread, that is its *depth*. docs/decisions.md gives the reasons for each step.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import NormalDist

import numpy as np

PRIOR_FREEDOM = 249  # Daugman's degrees of freedom: the prior never assumes more.
PRIOR_CAUTION = 3.5  # Real codes are more correlated than their neighbouring bits show.
SOUND_AREAS = 1.2  # Times the median. Beyond it, templates share a shape as well as long runs.
_LIKENESS_EXPONENT = 0.6
# A probe's tail is read at these ranks, since its first few may be mates. Each is given the least
# count of strangers that could well have produced it, so that chance alone widens little.
_PROBE_RANKS = (4, 2), (16, 12), (64, 50)
_FAR = 1e6


@dataclass(frozen=True)
class ImpostorModel:
    """Strangers' scores at one shift, for a probe that is no coarser or more common than most."""

    mean: float
    spread: float
    area: float  # The median correlation area.
    shifts: int
    pairs: int = 0  # Behind the fit. The prior has none.
    likeness: float = math.inf  # The median of `likenesses`.

    @classmethod
    def prior(cls, reference_bits: int, shifts: int) -> "ImpostorModel":
        area = reference_bits / (PRIOR_CAUTION * PRIOR_FREEDOM)
        return cls(0.5, 0.5 / math.sqrt(PRIOR_FREEDOM), area, shifts)

    def spreads(self, areas: np.ndarray, ordered: np.ndarray | None = None) -> np.ndarray:
        """Each probe's spread, from its correlation area and its rising scores on distinct eyes."""
        spreads = self.spread * self.widths(areas, ordered)
        if ordered is None:
            return spreads
        indices, depths = _get_tail_depths(self, ordered.shape[1])
        tail_spreads = self.reaches(ordered.take(indices, axis=1)) / depths
        return np.maximum(spreads, np.maximum.reduce(tail_spreads, axis=1, initial=0.0))

    def widths(self, areas: np.ndarray, ordered: np.ndarray | None = None) -> np.ndarray:
        """By how much a probe's coarseness, or its likeness to eyes at large, widens its curve."""
        ratios = np.maximum(areas / self.area, 1)
        if not self.pairs:
            return ratios**0.75
        widths = np.maximum(np.sqrt(ratios), ratios / SOUND_AREAS)
        if ordered is None:
            return widths
        likenesses = np.maximum(self.likenesses(ordered) / self.likeness, 1)
        return np.maximum(widths, likenesses**_LIKENESS_EXPONENT)

    def likenesses(self, ordered: np.ndarray) -> np.ndarray:
        """The reach of each probe's closest quarter of the eyes, less the first: maybe its mate."""
        closest = ordered[:, 1 : ordered.shape[1] // 4]
        return self.reaches(np.add.reduce(closest, axis=1, dtype=np.float64) / closest.shape[1])

    def thresholds(self, fmr: float | np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """The scores that a stranger's best shift reaches with probability `fmr` at most."""
        if isinstance(fmr, float):  # Searches repeat a few rates.
            return self.scores(_get_required_depth(self, fmr) * spreads)
        return self.scores(self.compute_required_depths(fmr) * spreads)

    def compute_required_depths(self, fmr: float | np.ndarray) -> np.ndarray:
        """Like `depth`, with the margin for rates that the fit has not seen."""
        return np.interp(rarity(fmr), *self._tail)

    def rates(self, scores: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """The inverse of `thresholds`."""
        rarities, depths = self._tail
        return np.exp(-(np.interp(self.reaches(scores) / spreads, depths, rarities) ** 2))

    def reaches(self, scores: np.ndarray) -> np.ndarray:
        return -np.interp(scores, *self._binomial)

    def scores(self, reaches: np.ndarray) -> np.ndarray:
        """The inverse of `reaches`."""
        return np.interp(-reaches, *self._binomial[::-1])

    def depth(self, rate: float) -> float:
        """The depth that the best shift reaches at this rate, with no margin.

        Shifts are taken as independent. In the tail that sums over them, which is safe however
        they are correlated.
        """
        return -NormalDist().inv_cdf(-math.expm1(math.log1p(-rate) / self.shifts))

    @cached_property
    def _tail(self) -> tuple[np.ndarray, np.ndarray]:
        """Rising rarities, and the depth that each demands."""
        rarities = np.linspace(0.01, 5, 250) ** 2
        rates = np.exp(-(rarities**2))
        if self.pairs:
            # Far tails are heavier than any fit, so a rate that was never seen needs a margin.
            rates /= (1 + np.maximum(-np.log10(rates * self.pairs), 0)) ** 2
        return rarities, np.array([self.depth(rate) for rate in rates.tolist()])

    @cached_property
    def _binomial(self) -> tuple[np.ndarray, np.ndarray]:
        """Rising scores, and their negated reaches: the root of the deviance."""
        p = self.mean
        shares = np.linspace(1e-9, p, 200)[:-1]
        divergence = shares * np.log(shares / p) + (1 - shares) * np.log((1 - shares) / (1 - p))
        reaches = np.sqrt(2 * p * (1 - p) * divergence)
        # Below zero there is no binomial, and the normal curve takes over.
        past = 1.01 * reaches[0]
        return np.r_[p - _FAR, p - past, shares, p, p + _FAR], -np.r_[_FAR, past, reaches, 0, -_FAR]


_get_required_depth = lru_cache(maxsize=64)(ImpostorModel.compute_required_depths)


@lru_cache(maxsize=16)
def _get_tail_depths(model: ImpostorModel, eye_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices at which a probe's sorted scores are read, and the expected depths."""
    ranks = [(rank, count) for rank, count in _PROBE_RANKS if 4 * rank <= eye_count]
    indices = np.array([rank - 1 for rank, _ in ranks], int)
    return indices, np.array([model.depth(count / eye_count) for _, count in ranks])


def rarity(rates: float | np.ndarray) -> np.ndarray:
    """A scale for rates on which depth is nearly linear, and so interpolates well."""
    return np.sqrt(-np.log(np.minimum(np.maximum(rates, 1e-300), 1)))
