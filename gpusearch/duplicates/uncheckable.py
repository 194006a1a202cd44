"""Templates whose duplicates cannot be detected, since even a mate would miss the threshold."""

import numpy as np

from gpusearch.duplicates.pairs import Criterion
from gpusearch.fleet.source import BITS
from gpusearch.search.coarseness import correlation_areas
from gpusearch.search.undecided import compute_mated_scores, estimate_overlaps

# A template is examined if it has fewer usable bits than this fraction of `reference_bits`, or a
# correlation area above this multiple of the median. Thresholds cost too much to examine all.
_MIN_USABLE_RATIO = 0.5
_MAX_AREA_RATIO = 2.5


def find_uncheckable_rows(criterion: Criterion, rows: np.ndarray) -> dict[int, str]:
    """Return those of a batch of `rows` whose duplicates would be missed, each with the reason."""
    resident = criterion.resident
    matcher, layout = resident.matcher, resident.matcher.layout
    templates = resident.snapshot.take(rows, BITS)
    usable_counts = templates.usable_bits()
    is_sparse = usable_counts < _MIN_USABLE_RATIO * layout.reference_bits
    is_coarse = np.zeros(len(rows), bool)
    if criterion.calibration:  # An explicit threshold does not depend on the correlation area.
        max_area = _MAX_AREA_RATIO * criterion.calibration.median_area
        is_coarse = correlation_areas(templates) > max_area
    indices = np.flatnonzero(is_sparse | is_coarse)
    if not len(indices):
        return {}
    thresholds = criterion.estimate_pair_thresholds(rows[indices])
    mated_scores = compute_mated_scores(matcher, estimate_overlaps(layout, usable_counts[indices]))
    reasons = {}
    for index, threshold, mated_score in zip(indices, thresholds, mated_scores, strict=True):
        if mated_score <= threshold:  # NaN, for a pair that is not comparable, does not pass.
            continue
        if is_sparse[index]:
            cause = f"only {usable_counts[index]:,} of {layout.bits:,} bits are usable"
        else:
            cause = "the code is coarse or lacks iris texture"
        reasons[int(rows[index])] = (
            f"{cause}, so another sample of this eye would not reach the threshold "
            f"{threshold:.4f} and cannot be ruled out; capture the eye again"
        )
    return reasons
