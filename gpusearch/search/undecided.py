"""When the absence of a match is no evidence: the probe's mate could not have matched either."""

import math
from enum import StrEnum

import numpy as np

from gpusearch.layout import Layout
from gpusearch.scoring import Matcher
from gpusearch.search.impostors import SOUND_AREAS
from gpusearch.search.priors import get_mated_distance


class Decision(StrEnum):
    MATCH = "match"
    NO_MATCH = "no match"
    UNDECIDED = "undecided"


def make_decision(is_match: bool, undecided_reason: str | None) -> Decision:
    if is_match:
        return Decision.MATCH
    return Decision.UNDECIDED if undecided_reason else Decision.NO_MATCH


def estimate_overlaps(layout: Layout, usable_counts: np.ndarray) -> np.ndarray:
    """Return the overlap that templates with `usable_counts` bits have with a typical one."""
    typical_usable_fraction = min(math.sqrt(layout.reference_bits / layout.bits), 1)
    return (usable_counts * typical_usable_fraction).round().astype(int)


def compute_mated_scores(matcher: Matcher, bit_counts: np.ndarray) -> np.ndarray:
    """Return a typical mated pair's score at each overlap; NaN below `matcher.min_bits`."""
    return matcher.scores(get_mated_distance(matcher.layout) * bit_counts, bit_counts)


def explain_undecided(
    matcher: Matcher, threshold: float, bit_count: int, spread_ratio: float = 1
) -> str | None:
    """Return why a typical mated pair with an overlap of `bit_count` fails `threshold`, or None.

    `spread_ratio` is the impostor spread that set `threshold`, over that of a typical template.
    """
    if bit_count < matcher.min_bits:
        return f"too few bits are usable: the overlap is below min_bits={matcher.min_bits:,}"
    (mated_score,) = compute_mated_scores(matcher, np.array([bit_count]))
    if mated_score <= threshold:
        return None
    reference_bits = matcher.layout.reference_bits
    if spread_ratio > SOUND_AREAS:
        cause = (
            f"the code is coarse or lacks iris texture, with {spread_ratio:.1f} times the typical "
            "impostor spread; capture the eye again"
        )
    elif bit_count < reference_bits:
        cause = (
            f"too few bits are usable, with an overlap of {bit_count:,} where {reference_bits:,} "
            "is typical; capture the eye again"
        )
    else:
        cause = "the error rate or threshold is too strict for this encoder"
    return (
        f"a typical mate would score {mated_score:.4f}, above the threshold {threshold:.4f}: "
        f"{cause}"
    )
