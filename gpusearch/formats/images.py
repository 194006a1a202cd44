"""Eye images, encoded as they are read."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh32_hexdigest

from gpusearch import files
from gpusearch.errors import InputError
from gpusearch.formats import osiris, usit
from gpusearch.formats.masks import has_mask_name, read_mask_file
from gpusearch.formats.source import Source
from gpusearch.templates import Templates

if TYPE_CHECKING:
    from gpusearch.imaging import EncodedEye

Circle = tuple[float, float, float]  # x, y and radius, in pixels.


def encode_image(
    image: np.ndarray,
    *,
    id: str = "0",
    pupil: Circle | None = None,
    iris: Circle | None = None,
    mask: np.ndarray | None = None,
) -> Templates:
    """Encode a uint8 grey image, or raise `InputError`. Circles that are not given are found.

    `mask` is binary and has the image's shape. Its zero pixels are excluded, in addition to the
    lids, lashes and reflections that are detected.
    """
    return _template(_encode(np.asarray(image), pupil, iris, mask), id)


def read(source: Source) -> Templates:
    """Read an eye image, or a USIT or OSIRIS code, which are stored as images too."""
    from gpusearch import imaging
    from gpusearch.imaging.masks import is_binary_image

    file = source.path if source.content is None else source.content
    image = imaging.read_image(file, allow_preview=False)
    if has_mask_name(source.path) and (len(image) == 1 or is_binary_image(image)):
        raise InputError("it is a mask, not a code or an eye image; leave it out of the inputs")
    if len(image) == 1:
        return usit.from_pixels(source, image)
    if source.path.stem.lower().endswith(osiris.CODE_ENDING) and is_binary_image(image):
        return osiris.from_pixels(source, image)
    source.encoder_of(imaging.ENCODER)
    mask = read_mask_file(source.mask) if source.mask else None
    try:
        eye = _encode(image, source.pupil, source.iris, mask)
    except imaging.NoIrisError as error:
        if source.previews:
            _save(
                source.previews, source, imaging.draw_preview(image, error.segmentation, str(error))
            )
        raise
    if source.previews:
        _save(source.previews, source, imaging.draw_preview(image, eye))
    return _template(eye, source.id_of())


def write_png(path: Path, picture: np.ndarray) -> None:
    import cv2

    with files.replacing(path) as temporary:
        temporary.write_bytes(cv2.imencode(".png", picture)[1].data)


def _encode(
    image: np.ndarray, pupil: Circle | None, iris: Circle | None, mask: np.ndarray | None
) -> "EncodedEye":
    from gpusearch import imaging

    inner, outer = (imaging.Circle(*given) if given else None for given in (pupil, iris))
    return imaging.encode_eye(image, pupil=inner, iris=outer, mask=mask)


def _template(eye: "EncodedEye", name: str) -> Templates:
    from gpusearch.imaging import ENCODER

    bare = Templates.from_arrays(
        eye.code[None], eye.mask[None], ids=[name], encoder=ENCODER, check_masks=False
    )
    features = {"quality": eye.quality[None], "keypoints": eye.keypoints[None]}
    return Templates(bare.layout, {**bare.columns, **features})


def _save(folder: Path, source: Source, picture: np.ndarray) -> None:
    # An id is any text. The hash keeps apart those that differ only in what is left out.
    name = source.id_of()
    readable = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[-100:]
    digest = xxh32_hexdigest(name.encode(errors="replace"))
    write_png(folder / f"{readable or 'image'}-{digest}.png", picture)
