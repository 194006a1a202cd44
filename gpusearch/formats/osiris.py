"""OSIRIS 4.1: `NAME_code.bmp`, six filter planes of 64 x 512, with the mask `NAME_mano.bmp`."""

import numpy as np

from gpusearch.errors import InputError
from gpusearch.formats.masks import read_mask
from gpusearch.formats.source import Source
from gpusearch.templates import Templates

CODE_ENDING = "_code"
_PLANE = 64, 512
# The rows of the default application points. All columns stay, since a shift moves by one.
_ROWS = slice(6, 49, 6)


def from_pixels(source: Source, pixels: np.ndarray) -> Templates:
    if pixels.shape[0] % _PLANE[0] or pixels.shape[1] != _PLANE[1] or (pixels % 255).any():
        raise InputError(
            "it is named like an OSIRIS code, but is not black and white planes of 64x512"
        )
    stem = source.path.stem[: -len(CODE_ENDING)].removesuffix("_iris")
    mask = read_mask(source, [f"{stem}_mano", f"{stem}_norm_mask"], _PLANE, required=False)
    code = np.moveaxis(pixels.reshape(-1, *_PLANE), 0, -1)
    return source.template(code[_ROWS] > 127, mask[_ROWS, :, None] > mask.max() / 2, "osiris")
