"""The overlaps that a probe has with a gallery. Under any rule but `sqrt`, they decide its risk."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpusearch.scoring import RULES, Matcher
from gpusearch.search.fitting import count_max_outliers


def summarise_overlaps(bit_counts: np.ndarray, min_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Reduce each probe's overlaps with the cohort to a few, and return those with their weights.

    One template with few usable bits would outweigh a million others, so the lowest overlaps are
    winsorised. A candidate with such an overlap is judged at its own: see `outliers`.
    """
    ranks, weights = _select_ranks(bit_counts.shape[1])
    return np.maximum(np.sort(bit_counts, axis=1)[:, ranks], min_bits).astype(float), weights


class Conversion(NamedTuple):
    """Between a rule's scores and `sqrt` scores, at given overlaps. Both are linear in distance."""

    offset: np.ndarray
    scale: np.ndarray

    @classmethod
    def at(cls, matcher: Matcher, bits: np.ndarray) -> "Conversion":
        rule, reference_bits = matcher.rule, matcher.layout.reference_bits
        gain = RULES["sqrt"].gain(bits, reference_bits)
        scale = gain / rule.gain(bits, reference_bits)
        return cls(0.5 - (0.5 - rule.pivot) * gain - rule.pivot * scale, scale)

    def to_sqrt(self, scores: np.ndarray) -> np.ndarray:
        return self.offset + self.scale * scores

    def from_sqrt(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.offset) / self.scale


@lru_cache(maxsize=8)
def _select_ranks(cohort_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ranks that are densest at the low end, and the fraction of the cohort for each."""
    min_rank = min(count_max_outliers(cohort_size), cohort_size // 2)
    ranks = np.unique(np.geomspace(min_rank + 1, cohort_size, 8).round().astype(int) - 1)
    # By trapezoids, which overstate an FMR that falls ever more slowly.
    boundaries = np.r_[-0.5, (ranks[1:] + ranks[:-1]) / 2, cohort_size - 0.5]
    return ranks, np.diff(boundaries) / cohort_size
