"""Image files to 8-bit grey arrays."""

import contextlib
import ctypes
import io
import itertools
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from gpusearch.errors import InputError
from gpusearch.imaging import preview

FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "TIFF", "PPM", "WEBP", "GIF")
_FORMAT_NAMES = "PNG, JPEG, JPEG 2000, BMP, TIFF, PGM, PPM, WebP or GIF"
# Values of the TIFF tags PhotometricInterpretation, SampleFormat and NewSubfileType.
_WHITE_IS_ZERO, _SIGNED_INTEGER, _REDUCED_RESOLUTION = 0, 2, 1
MOST_PIXELS = 25_000_000
_OVERSIZED = f"the image has more than {MOST_PIXELS:,} pixels; crop it to the eye or scale it down"
_SIGNED_PIXELS = "the image has negative pixel values; save it with unsigned 8 or 16 bits"
# The warning filters belong to the whole process, so threads take turns to change them.
_WARNING_FILTERS = threading.Lock()

# A damaged TIFF raises an error, but Pillow would also log it, and its libtiff print it. Pillow has
# no switch for that. Where libtiff is built in, as on Windows, its own cannot be reached either.
logging.getLogger("PIL").addHandler(logging.NullHandler())
with contextlib.suppress(AttributeError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


def read_image(path: str | os.PathLike[str] | bytes, *, allow_preview: bool = True) -> np.ndarray:
    """Return an image file, or its bytes, as upright uint8 (height, width), in which 0 is black.

    Colour becomes luma and alpha is ignored. Raises InputError, also for a file of several images
    and, unless `allow_preview`, for the output of `draw_preview`. The message leaves it to the
    caller to name the file.
    """
    try:
        with (
            io.BytesIO(path) if isinstance(path, bytes) else Path(path).open("rb") as file,
            _read_header(file) as image,
        ):
            _check_frame_count(image)
            pixels = _eight_bits(_decode(image, file))
            if not allow_preview and _is_preview(image, pixels):
                raise InputError("it is a preview from `encode --preview`; use the original image")
            return pixels
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(_OVERSIZED) from error
    except UnidentifiedImageError as error:
        raise InputError(f"not a {_FORMAT_NAMES} image, or its header is damaged") from error
    except Exception as error:
        # Damaged data raises a dozen kinds. Only the system's own errors have a strerror.
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({error})"
        raise InputError(f"cannot read the image: {reason}") from error


def detect_image_format(path: Path) -> str | None:
    """Return Pillow's name for the format of `path`, or None unless it has a readable header."""
    try:
        with path.open("rb") as file, _read_header(file) as image:
            return image.format
    except Exception:  # Any file may be passed, and Pillow raises many types for non-images.
        return None


def is_preview_file(path: Path) -> bool:
    """Return whether `path` holds the output of `draw_preview`, at its original size.

    Other files are judged by their header, so that listing a directory decodes few images.
    """
    try:
        with path.open("rb") as file, _read_header(file) as image:
            return _has_preview_header(image) and _is_preview(image, np.asarray(image.convert("L")))
    except Exception:  # `read_image` reports the error.
        return False


def _has_preview_header(image: Image.Image) -> bool:
    return image.width == preview.WIDTH and image.mode in ("RGB", "RGBA")


def _is_preview(image: Image.Image, grey_pixels: np.ndarray) -> bool:
    if preview.has_code_panel(grey_pixels):
        return True
    return _has_preview_header(image) and preview.has_failure_caption(np.asarray(image)[..., 2::-1])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Odd metadata warns when it is first parsed. Pixels are decoded outside, on all cores."""
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@_quietly()
def _read_header(file: BinaryIO) -> ImageFile.ImageFile:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise InputError(_OVERSIZED)
    if image.mode == "F":
        raise InputError("the image has floating-point pixels; save it with 8 or 16 bits")
    if isinstance(image, TiffImageFile):
        # Tags are parsed on demand, and decoding would be the first to ask for some.
        for tags in image.tag_v2, image.getexif():
            for tag in list(tags):
                with contextlib.suppress(IndexError):  # An empty one, which may not be needed.
                    tags.get(tag)
        if _end_of_strips(image) > size:
            raise OSError("the file ends before its pixels do")
    return image


@_quietly()
def _check_frame_count(image: ImageFile.ImageFile) -> None:
    """Raise InputError if `image` has a second frame that is not a thumbnail of the first."""
    # Cameras append thumbnails and gain maps to a JPEG, which makes its format MPO.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    if isinstance(image, TiffImageFile):
        later_frames = itertools.islice(ImageSequence.Iterator(image), 1, None)
        subfile_types = (frame.getexif().get(Tag.NewSubfileType, 0) for frame in later_frames)
        if all(subfile_type & _REDUCED_RESOLUTION for subfile_type in subfile_types):
            image.seek(0)
            return
    raise InputError("the file has several pages or frames; save each image as its own file")


def _end_of_strips(image: TiffImageFile) -> int:
    offsets, sizes = (image.tag_v2.get(tag, ()) for tag in (Tag.StripOffsets, Tag.StripByteCounts))
    return max(map(sum, zip(offsets, sizes, strict=False)), default=0)


def _decode(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    sixteen_bits = any(";16" in str(tile.args) for tile in image.tile)
    tiff_tags: Mapping[int, Any] = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    image.load()
    with _quietly():
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        if pixels.min() < 0:
            raise InputError(_SIGNED_PIXELS)
        # Pillow applies WhiteIsZero only to samples of up to 8 bits.
        if tiff_tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
            return _compute_full_scale(pixels) - pixels
        return pixels
    if sixteen_bits:
        # Pillow has checked the file, but keeps only the high byte of 16-bit colour.
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH
        file.seek(0)
        luma = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
        if luma is None:
            raise OSError("its 16-bit colour does not decode")
        return luma
    image.info.pop("transparency", None)
    pixels = np.asarray(image.convert("L"))
    # Pillow reads signed 8-bit samples as unsigned, so negative values would become the brightest.
    if _SIGNED_INTEGER in tiff_tags.get(Tag.SampleFormat, ()) and pixels.max() > 127:
        raise InputError(_SIGNED_PIXELS)
    return pixels


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale by the bits in use, since cameras put 10 or 12 of them in a 16-bit file."""
    return np.rint(pixels * np.float32(255 / _compute_full_scale(pixels))).astype(np.uint8)


def _compute_full_scale(pixels: np.ndarray) -> int:
    return 2 ** max(int(pixels.max()).bit_length(), 8) - 1
