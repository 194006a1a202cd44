"""What is assumed of an encoder's scores when there is no gallery to fit a model to."""

import math
from typing import NamedTuple

from gpusearch.layout import Layout
from gpusearch.scoring import Matcher
from gpusearch.search.impostors import ImpostorModel

_DEFAULT_MATED_DISTANCE = 0.2


class _EncoderStatistics(NamedTuple):
    """Measured by data_tools/verification.py, at the encoder's default `reference_bits`."""

    standard_deviation: float  # Of impostors' `sqrt` scores at one shift, rounded up.
    correlation_area: float  # The area up to which `standard_deviation` holds.
    impostor_mean: float
    mated_distance: float  # The highest median of any data set that is well segmented.


# Another shape means other filter settings, for which these statistics do not hold.
_ENCODER_STATISTICS = {
    ("gpusearch-gabor-1", (16, 256, 2, 2)): _EncoderStatistics(0.019, 3.3, 0.498, 0.29),
    # The fit is 0.021 at an area of 4.0. This lies on the same curve, with a margin for fine codes.
    ("masek", (20, 240, 2)): _EncoderStatistics(0.025, 5.35, 0.498, 0.325),
    ("synthetic-short", (8, 128, 2)): _EncoderStatistics(0.038, 3.03, 0.5, 0.1),
    ("synthetic-long", (16, 256, 2, 2)): _EncoderStatistics(0.0215, 6.31, 0.5, 0.19),
}


def get_prior(matcher: Matcher) -> ImpostorModel:
    """Return the encoder's measured impostor model, or the generic prior if it has none."""
    layout, shift_count = matcher.layout, len(matcher.shifts)
    statistics = _ENCODER_STATISTICS.get((layout.encoder, layout.shape))
    if statistics is None:
        return ImpostorModel.prior(layout.reference_bits, shift_count)
    # A gallery may set its own `reference_bits`, which rescales every `sqrt` score about 0.5.
    default_layout = Layout(layout.shape, layout.encoder)
    scale = math.sqrt(default_layout.reference_bits / layout.reference_bits)
    return ImpostorModel(
        mean=0.5 - (0.5 - statistics.impostor_mean) * scale,
        spread=statistics.standard_deviation * scale,
        area=statistics.correlation_area,
        shifts=shift_count,
    )


def get_mated_distance(layout: Layout) -> float:
    """Return the typical fractional Hamming distance of a mated pair from this encoder."""
    statistics = _ENCODER_STATISTICS.get((layout.encoder, layout.shape))
    return statistics.mated_distance if statistics else _DEFAULT_MATED_DISTANCE
