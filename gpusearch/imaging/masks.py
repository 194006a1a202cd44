"""Binary mask images."""

import numpy as np
from numpy.typing import ArrayLike

from gpusearch.bits import as_array
from gpusearch.errors import InputError

# Resampling and lossy compression leave intermediate values along the edges of a mask.
_VALUE_TOLERANCE = 0.1
_MAX_INTERMEDIATE_FRACTION = 0.05


def is_binary_image(pixels: np.ndarray) -> bool:
    """Return whether nearly all of `pixels` are close to 0 or to their maximum."""
    max_value = float(pixels.max())
    tolerance = _VALUE_TOLERANCE * max_value
    is_intermediate = (pixels > tolerance) & (pixels < max_value - tolerance)
    return bool(pixels.min() >= 0 and is_intermediate.mean() <= _MAX_INTERMEDIATE_FRACTION)


def binarise_mask(mask: ArrayLike, expected_shape: tuple[int, ...]) -> np.ndarray:
    """Return `mask` as bool. Its set pixels may have any one value, such as True, 1 or 255."""
    pixels = as_array("mask", mask)
    if pixels.shape != expected_shape:
        raise InputError(f"mask must have the image's shape {expected_shape}, got {pixels.shape}")
    if pixels.dtype.kind not in "biuf" or not is_binary_image(pixels):
        raise InputError("mask must be binary: 0 for unusable pixels, and one value for the others")
    return pixels > pixels.max() / 2
