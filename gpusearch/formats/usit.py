"""USIT 2.2: an image of one row, whose pixels are the packed bits. Its mask is another such."""

import numpy as np

from gpusearch.errors import InputError
from gpusearch.formats.masks import read_mask
from gpusearch.formats.source import Source
from gpusearch.layout import check_bits
from gpusearch.templates import Templates

ENCODERS = "usit-lg", "usit-qsw", "usit-cg"
_COLUMNS, _CG_ROWS = 512, 4
# About half of a code's bits are set, and most of a mask's.
_MAX_SET_FRACTION = 0.7


def from_pixels(source: Source, pixels: np.ndarray) -> Templates:
    if source.encoder not in ENCODERS:
        raise InputError(
            "it looks like a USIT code, which does not reveal its encoder; "
            f"pass --encoder {' or '.join(ENCODERS)}"
        )
    check_bits(8 * pixels.size)
    set_fraction = np.bitwise_count(pixels).mean() / 8
    if set_fraction > _MAX_SET_FRACTION:
        raise InputError(
            f"{set_fraction:.0%} of its bits are set, so it is a mask and not a code; "
            "name the mask of NAME.png NAME_mask.png, or give it in a manifest's 'mask' column"
        )
    is_cg = source.encoder == "usit-cg"
    if is_cg and not source.mask:  # That encoder writes no masks.
        source.check_unused_columns()
        mask = np.full_like(pixels, 255)
    else:
        mask = read_mask(source, _list_mask_stems(source.path.stem), pixels.shape, required=False)
    if not is_cg and pixels.size * 8 % (2 * _COLUMNS):
        raise InputError(f"{pixels.size:,} bytes are no whole number of {source.encoder}'s bands")
    shape = (_CG_ROWS, 2, -1) if is_cg else (-1, 2, _COLUMNS)
    code, usable = (np.unpackbits(plane).reshape(shape).swapaxes(1, 2) for plane in (pixels, mask))
    return source.template(code, usable, source.encoder)


def _list_mask_stems(code_stem: str) -> list[str]:
    """USIT's user chooses both file names, so these are conventions, the commonest first."""
    stems = [f"{code_stem}{ending}" for ending in ("mask", "_mask", "-mask", ".mask", "_msk")]
    stems.append(f"mask_{code_stem}")
    if code_stem.lower().endswith("code"):
        prefix = code_stem[: -len("code")]
        stems += [f"{prefix}{ending}" for ending in ("mskcode", "maskcode", "mask", "msk")]
    return stems
