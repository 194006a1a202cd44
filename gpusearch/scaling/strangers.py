"""How many strangers a fixed threshold will pass as a gallery grows.

The textbook's `1 - (1 - P) ^ factor` rests on the few strangers behind P, and takes all probes to
be alike. So each gets a normal tail of its own width, and many more strangers set the level.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from gpusearch.search.resident import Resident
from gpusearch.search.risks import any_of
from gpusearch.templates import Templates

_FEWEST_PASSED = 10  # Fewer would give too rough a rate.
_WIDTH_RANK = 32  # A probe's score at this rank gives its width. Closer ones are too noisy.
_ANCHOR_RANK = 100  # The strangers that set the level, or half of them.
_DEPTHS = np.linspace(8, 0, 401)


@dataclass(frozen=True)
class FixedThreshold:
    """One that is lax enough for its FPIR to be seen: the default's hardly can be."""

    score: float
    rates: np.ndarray  # Each stranger's chance of a match with one template.

    def fpir(self, size: int) -> float:
        return float(_fpir(self.rates, size))


def fixed_threshold(basis: Resident, strangers: Templates) -> FixedThreshold | None:
    """Returns None if too few strangers can be compared with the basis."""
    best, last = _closest(basis, strangers)
    count = len(best)
    if not (rank := min(max(count // 100, _FEWEST_PASSED), count // 4)):
        return None
    anchor = max(min(_ANCHOR_RANK, count // 2), rank)
    scores = np.sort(best)[[rank - 1, anchor - 1]]
    model = basis.calibration.fit.model
    (reach, anchored), widths = (model.reaches(each).clip(1e-3) for each in (scores, last))

    def rates(depths: np.ndarray) -> np.ndarray:
        """By probe, where one of the median width is at these depths."""
        return 1 - ndtr(np.multiply.outer(depths, np.median(widths) / widths)) ** model.shifts

    depth = np.interp(anchor / count, _fpir(rates(_DEPTHS), len(basis.snapshot)), _DEPTHS)
    predicted = np.r_[rates(depth * reach / anchored), np.zeros(len(strangers) - count)]
    return FixedThreshold(float(scores[0]), predicted)


def _closest(basis: Resident, probes: Templates) -> np.ndarray:
    """The best score of each probe that has one, and its score at `_WIDTH_RANK`."""
    snapshot, parts = basis.snapshot, [np.empty((2, 0))]
    k = max(min(_WIDTH_RANK, len(snapshot) // 4), 1)
    for batch in probes.batches(basis.matcher.batch_size):
        query = basis.query(batch)
        hits = query.closest(basis.everything, k=k, deleted=snapshot.deleted)
        _, firsts, counts = np.unique(hits["probe"], return_index=True, return_counts=True)
        parts.append(hits["score"][np.stack([firsts, firsts + counts - 1])])
    return np.concatenate(parts, axis=1)


def _fpir(rates: np.ndarray, size: int) -> np.ndarray:
    return any_of(size, rates).mean(axis=-1)
