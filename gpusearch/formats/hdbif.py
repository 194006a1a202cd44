"""Notre Dame's HDBIF: `NAME_tmpl.npz` with `NAME_mask_polar.png`, or MATLAB's `NAME_tmpl.mat`."""

import math

import numpy as np

from gpusearch.bits import as_bits
from gpusearch.errors import InputError
from gpusearch.formats import npz
from gpusearch.formats.masks import read_mask
from gpusearch.formats.source import Source
from gpusearch.layout import check_bits
from gpusearch.templates import Stream, Templates

_STRIP = 64, 512
_ROWS = slice(8, 56)  # The default 17 x 17 filters do not fit nearer the edge.
_CODE = 48, 512


def read(source: Source) -> Templates | Stream:
    with npz.members(source.path, ["arr_0", "codes"]) as arrays:
        if "codes" in arrays:  # Only its name is like HDBIF's.
            return npz.read(source)
        shape = arrays["arr_0"].shape if arrays else ()
        if shape[-2:] != _CODE:
            raise InputError(
                "it is named like an HDBIF code, but has no 'arr_0' of (filters, 48, 512)"
            )
        check_bits(math.prod(shape))
        planes = as_bits("arr_0", arrays["arr_0"].read()).reshape(-1, *_CODE)
    stem = source.path.stem[: -len("_tmpl")]
    mask_stems = [f"{stem}_mask_polar{network}" for network in ("", "_MCCNet", "_CCNet")]
    mask = read_mask(source, mask_stems, _STRIP, required=True)
    is_usable = mask[_ROWS, :, None] > mask.max() / 2
    return source.template(np.moveaxis(planes, 0, -1), is_usable, "hdbif")


def from_matlab(source: Source, code: np.ndarray, mask: np.ndarray) -> Templates:
    if code.ndim != 3 or not code.shape[:2] == mask.shape == _STRIP:
        raise InputError(
            f"'codePol' is {code.shape} and 'maskPol' {mask.shape}; not HDBIF's shapes"
        )
    return source.template(code[_ROWS], mask[_ROWS, :, None] > 0, "hdbif-matlab")
