"""From an eye image to its iris code, quality and keypoints."""

from dataclasses import dataclass, replace

import numpy as np

from gpusearch.errors import InputError
from gpusearch.imaging.gabor import iris_code
from gpusearch.imaging.geometry import Circle, Pyramid, blur_polar
from gpusearch.imaging.keypoints import ENROLLED_KEYPOINTS, find_keypoints, pack_keypoints
from gpusearch.imaging.masks import binarise_mask
from gpusearch.imaging.segmentation import NoIrisError, Segmentation, segment_pyramid
from gpusearch.imaging.strip import Strip, unwrap

# Any change to the strip, the wavelets or the keypoints needs a new name.
ENCODER = "gpusearch-gabor-1"
QUALITY_MEASURES = ("usable", "focus", "dilation", "contrast")

LEAST_USABLE = 0.2
LEAST_CONTRAST = 0.004


@dataclass(frozen=True)
class EncodedEye:
    """What is stored for an eye, and the steps that led to it."""

    code: np.ndarray
    """bool (16, 256, 2, 2): rows, columns round the iris, wavelet, real or imaginary part."""
    mask: np.ndarray
    """Like `code`; True where a bit is usable."""
    quality: np.ndarray
    """float32 (4,), in the order of QUALITY_MEASURES."""
    keypoints: np.ndarray
    """uint8 (keypoint_count, 20), as `pack_keypoints` returns them."""
    segmentation: Segmentation
    strip: Strip


def encode_eye(
    image: np.ndarray,
    *,
    pupil: Circle | None = None,
    iris: Circle | None = None,
    mask: np.ndarray | None = None,
    keypoint_count: int = ENROLLED_KEYPOINTS,
) -> EncodedEye:
    """Encode a uint8 grey image, or raise NoIrisError. Circles that are not given are found.

    `mask` is binary and has the image's shape. Its zero pixels are excluded from the code and the
    keypoints, in addition to the lids, lashes and reflections that are detected.
    """
    if keypoint_count < 0:
        raise InputError(f"keypoint_count must be at least 0, not {keypoint_count}")
    pyramid = Pyramid(image)
    image_mask = None if mask is None else binarise_mask(mask, image.shape)
    segmentation = segment_pyramid(pyramid, pupil=pupil, iris=iris)
    if image_mask is not None:
        visibility = segmentation.visibility.apply_mask(image_mask)
        segmentation = replace(segmentation, visibility=visibility)
    strip = unwrap(pyramid, segmentation)
    code, code_mask = iris_code(strip)

    usable = code_mask.mean()
    if usable < LEAST_USABLE:
        reason = (
            f"only {int(100 * usable)}% of the iris is visible, and {LEAST_USABLE:.0%} is needed"
        )
        if image_mask is not None:
            reason += "; check that the mask is nonzero where the iris is usable"
        raise NoIrisError(reason, segmentation)
    contrast = _spread(strip.detail[strip.usable])
    if contrast < LEAST_CONTRAST:
        raise NoIrisError("the iris shows no texture", segmentation)

    dilation = segmentation.pupil.radius / segmentation.iris.radius
    quality = np.array([usable, _focus(strip), dilation, contrast], np.float32)
    keypoints = pack_keypoints(find_keypoints(strip, count=keypoint_count), count=keypoint_count)
    return EncodedEye(code, code_mask, quality, keypoints, segmentation, strip)


def _spread(values: np.ndarray) -> float:
    """Estimate the standard deviation about zero, ignoring the odd lash or glint."""
    return 1.48 * float(np.median(abs(values)))


def _focus(strip: Strip) -> float:
    """Return the strength of fine texture relative to texture twice as coarse.

    The finest octave is left out, since sensor noise would pass for sharpness there.
    """
    sharp, soft, softer = (blur_polar(strip.texture, radial=s, angular=s) for s in (1, 2, 4))
    return _spread((sharp - soft)[strip.usable]) / _spread((soft - softer)[strip.usable])
