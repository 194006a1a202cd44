"""A stricter threshold for an enrolled template that impostors resemble more than the model allows.

The model is fitted without outliers, and a cohort cannot contain every outlier of a large gallery.
So a template is checked when it is a candidate, by its own scores against the cohort.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusearch.scoring import Matcher
from gpusearch.search.impostors import ImpostorModel
from gpusearch.templates import Templates

# The fraction of a gallery that may be outliers. Each is judged as if there were so many like it.
_OUTLIER_FRACTION = 0.05
_MATE_COUNT = 2  # The lowest scores on the cohort are left out, since they may be mated.
_MIN_SCORE_COUNT = 10
_PREFILTER_EYE_COUNT = 32
# Standard deviations. The prefilter's estimate has a standard error of 13%, and no threshold
# needs more than 7.
_PREFILTER_MIN_DEPTH = 10
_BATCH_BYTES = 1 << 18  # Of intermediate arrays, which then stay in the cache.


@dataclass(frozen=True)
class TemplateChecker:
    """Measures enrolled templates against the cohort, on the host."""

    model: ImpostorModel
    matcher: Matcher  # With the `sqrt` rule.
    cohort: Templates  # One template of each eye.

    def measure_spreads(self, templates: Templates, hits: np.ndarray) -> np.ndarray:
        """Return the impostor spread of each of `templates`, at the shift of its one of `hits`.

        This is the root mean square about the model's mean, so a biased template counts too. It is
        0 if the hit is too close for the spread to matter, and under a prior, which has no cohort
        to measure it on.
        """
        spreads = np.zeros(len(hits))
        if not self.model.pairs:
            return spreads
        reaches = self.model.reaches(self.matcher.scores(hits["disagreeing"], hits["bits"]))
        batch_size = max(_BATCH_BYTES // (_PREFILTER_EYE_COUNT * templates.layout.row_bytes), 1)
        for start in range(0, len(hits), batch_size):
            rows = slice(start, start + batch_size)
            words = _rotate_templates(templates[rows], -hits["shift"][rows])
            rough_spreads = self._measure_spreads(words, _PREFILTER_EYE_COUNT)
            for index in np.flatnonzero(reaches[rows] < _PREFILTER_MIN_DEPTH * rough_spreads):
                (spreads[start + index],) = self._measure_spreads(words[[index]], len(self.cohort))
        return spreads

    def estimate_fmrs(
        self, templates: Templates, hits: np.ndarray, probe_spreads: float | np.ndarray
    ) -> np.ndarray:
        """Return the FMR of each of `hits` at its own overlap, on its one of `templates`."""
        scores = self.matcher.scores(hits["disagreeing"], hits["bits"])
        spreads = np.maximum(self.measure_spreads(templates, hits), probe_spreads)
        return self.model.rates(scores, spreads)

    def _measure_spreads(self, words: np.ndarray, eye_count: int) -> np.ndarray:
        """A template gets the model's spread if too few of the first `eye_count` are comparable."""
        joint_masks = self.cohort.masks[:eye_count].view(np.uint64) & words[:, 1, None]
        bit_counts = np.bitwise_count(joint_masks).sum(axis=2, dtype=np.int32)
        joint_masks &= self.cohort.codes[:eye_count].view(np.uint64) ^ words[:, 0, None]
        disagreeing_counts = np.bitwise_count(joint_masks).sum(axis=2, dtype=np.int32)
        # Pairs that are not comparable score NaN, which sorts last.
        scores = np.sort(self.matcher.scores(disagreeing_counts, bit_counts))[:, _MATE_COUNT:]
        is_scored = ~np.isnan(scores)
        score_counts = is_scored.sum(axis=1)
        square_sums = np.square(scores - self.model.mean).sum(axis=1, where=is_scored)
        spreads = np.sqrt(square_sums / np.maximum(score_counts, 1))
        return np.where(score_counts < _MIN_SCORE_COUNT, self.model.spread, spreads)


def _rotate_templates(templates: Templates, shifts: np.ndarray) -> np.ndarray:
    """Return uint64 `(templates, code and mask, words)`, each rolled by its one of `shifts`."""
    layout = templates.layout
    planes = np.concatenate([templates.codes, templates.masks], axis=1)
    bits = layout.unpack(planes.reshape(-1, layout.row_bytes)).reshape(
        len(planes), 2, *layout.shape
    )
    rotated_bits = np.empty_like(bits)
    for source, target, shift in zip(
        bits, rotated_bits, (shifts % layout.columns).tolist(), strict=True
    ):
        target[:, :, shift:] = source[:, :, : layout.columns - shift]
        target[:, :, :shift] = source[:, :, layout.columns - shift :]
    packed = layout.pack(rotated_bits.reshape(-1, *layout.shape))
    return packed.view(np.uint64).reshape(len(planes), 2, -1)


class CandidateTemplates(NamedTuple):
    """The enrolled bits of those hits of a batch that could match, for checking them on demand."""

    checker: TemplateChecker
    hit_indices: np.ndarray  # Ascending.
    templates: Templates  # One for each of `hit_indices`.


def count_assumed_outliers(gallery_size: int) -> float:
    """Return the number of comparisons that an outlier's own threshold allows for."""
    return min(2 + _OUTLIER_FRACTION * gallery_size, gallery_size)
