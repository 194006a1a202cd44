"""Checks on users' arrays of bits."""

import numpy as np
from numpy.typing import ArrayLike

from gpusearch.errors import InputError

# One eye may well be half hidden, but few are three quarters hidden.
_SPREAD = 0.25
MASK_SAMPLE = 256  # Masks that stand for any larger number.


def as_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise InputError(f"{name} must all have the same shape") from None


def as_bits(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as bool, provided that they are all 0 or 1."""
    array = as_array(name, values)
    if array.dtype == bool:
        return array
    if array.dtype.kind not in "iufc":
        raise InputError(f"{name} must be an array of 0 and 1, not of {array.dtype}")
    bits = array == 1
    if np.count_nonzero(bits) != np.count_nonzero(array):
        stray = array[~bits & (array != 0)][0]
        raise InputError(
            f"{name} must hold only 0 and 1, but hold {stray}; "
            f"take {name} > 0 of pixels or signs, and give packed bits their shape"
        )
    return bits


def inversion(usable: float, count: int) -> str | None:
    """What to tell the user if `count` masks, with this mean share of usable bits, look inverted.

    Most of a photographed iris is visible. The more masks there are, the nearer to a half their
    mean may come and still be too low for chance.
    """
    if not count or usable >= 0.5 - _SPREAD / min(count, MASK_SAMPLE) ** 0.5:
        return None
    return (
        f"the masks look inverted: only {usable:.0%} of their bits are usable. Unless the eyes are "
        "that hidden, check that a set mask bit means usable (in Masek's .mat files, noise)."
    )
