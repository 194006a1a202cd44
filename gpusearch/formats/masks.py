"""Mask files: telling them from inputs, and finding the mask of a code."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gpusearch.errors import InputError
from gpusearch.formats.source import Source

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".bmp"),
    *(".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".pbm", ".webp", ".gif"),
)
_MASK_STEM = re.compile(r"mask$|_mano$|(?<![a-z])(masks?|msk)(code)?(?![a-z])", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(r"masks?", re.IGNORECASE)


def has_mask_name(path: Path) -> bool:
    return bool(_MASK_STEM.search(path.stem) or _MASK_DIRECTORY.fullmatch(path.parent.name))


def is_mask_file(path: Path) -> bool:
    """Return whether the image `path` has a mask's name and a mask's pixels.

    The name alone would also match a photograph such as `with_mask.png`.
    """
    from gpusearch.imaging import read_image
    from gpusearch.imaging.masks import is_binary_image

    if not has_mask_name(path):
        return False
    try:
        pixels = read_image(path)
    except InputError:
        return False
    return len(pixels) == 1 or is_binary_image(pixels)


def read_mask_file(path: Path) -> np.ndarray:
    from gpusearch.imaging import read_image

    try:
        return read_image(path)
    except InputError as error:
        raise InputError(f"its mask {path}: {error}") from error


def read_mask(
    source: Source, stems: Sequence[str], shape: tuple[int, ...], *, required: bool
) -> np.ndarray:
    """Return the pixels of the manifest's `mask`, or of the first image of `stems` with `shape`.

    If there is none and `required` is false, all pixels are 255.
    """
    if source.content is not None:
        raise InputError("its mask would be another file; convert both to .npz with `encode`")
    source.check_unused_columns(uses_mask=True)
    error_messages = []
    for path in [source.mask] if source.mask else _find_mask_files(source, stems):
        pixels = read_mask_file(path)
        if pixels.shape == shape:
            return pixels
        error_messages.append(f"its mask {path} has the shape {pixels.shape}, not {shape}")
    if error_messages:
        raise InputError(error_messages[0])
    suffix = source.path.suffix if source.path.suffix.lower() in IMAGE_SUFFIXES else ".png"
    remedy = f"put {stems[0]}{suffix} beside it, or give it in a manifest's 'mask' column"
    if required:
        raise InputError(f"its mask is missing; {remedy}")
    log.warning("%s has no mask, so every bit counts. If it should, %s.", source.name, remedy)
    return np.full(shape, 255, np.uint8)


def _find_mask_files(source: Source, stems: Sequence[str]) -> Iterator[Path]:
    """Search the code's directory, then its sibling directories, where these tools put masks."""
    code_path = source.path.absolute()

    def find_images(directory: Path, stems: Sequence[str]) -> list[Path]:
        paths_by_stem = source.index_directory(directory)
        images = []
        for stem in stems:
            paths = paths_by_stem.get(stem.lower(), [])
            images += sorted(
                (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES),
                key=lambda path: (path.stem != stem, path.suffix != code_path.suffix),
            )
        return images

    yield from find_images(code_path.parent, stems)
    matches = []
    for directory in code_path.parent.parent.glob("*/"):
        if directory == code_path.parent:
            continue
        if _MASK_DIRECTORY.fullmatch(directory.name):
            matches += find_images(directory, [*stems, code_path.stem])[:1]
        # A directory with a code of the same name is another subject's, and so is its mask.
        elif not (directory / code_path.name).exists():
            matches += find_images(directory, stems)[:1]
    if len(matches) > 1:
        raise InputError(f"both {matches[0]} and {matches[1]} could be its mask; use a manifest")
    yield from matches
