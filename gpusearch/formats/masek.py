"""Masek's encoder and its ports: `template` and `mask`, in which 1 means noise."""

import numpy as np

from gpusearch.bits import as_bits
from gpusearch.errors import InputError
from gpusearch.formats.source import Source
from gpusearch.templates import Templates

_ANGLES = 240


def from_matlab(source: Source, template: np.ndarray, mask: np.ndarray) -> Templates:
    code, noise = as_bits("template", template), as_bits("mask", mask)
    if code.ndim != 2 or code.shape[1] % 2 or noise.shape != code.shape:
        raise InputError(
            f"'template' is {code.shape} and 'mask' {noise.shape}; both should be like (20, 480)"
        )
    # A row runs through angles, then filter scales, then the real and the imaginary bit.
    rows, width = code.shape
    scales, odd = divmod(width, 2 * _ANGLES)
    shape = (rows, _ANGLES, scales, 2) if scales > 1 and not odd else (rows, width // 2, 2)
    return source.template(code.reshape(shape), ~noise.reshape(shape), "masek")
