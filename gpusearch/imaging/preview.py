"""A picture of what the encoder saw, so that a user can tell why an image failed."""

import textwrap

import cv2
import numpy as np

from gpusearch.imaging.encoder import QUALITY_MEASURES, EncodedEye
from gpusearch.imaging.gabor import COLUMNS, ROWS
from gpusearch.imaging.geometry import radial_depth
from gpusearch.imaging.keypoints import unpack_keypoints
from gpusearch.imaging.segmentation import Segmentation
from gpusearch.imaging.strip import CLIP

WIDTH = 768
TALLEST_PHOTOGRAPH = 576
LINE_HEIGHT, LINE_LENGTH = 24, 80
# Blue, green, red.
PUPIL_COLOUR, LIMBUS_COLOUR = (80, 255, 80), (0, 220, 255)
MASKED_COLOUR, KEYPOINT_COLOUR = (40, 40, 220), (255, 220, 0)
TEXT_COLOUR, FAILURE_COLOUR = (235, 235, 235), (110, 110, 255)


def draw_preview(
    image: np.ndarray, found: EncodedEye | Segmentation | None, reason: str = ""
) -> np.ndarray:
    """Return a uint8 BGR picture of what was found in a grey image.

    After a NoIrisError, pass the error's `segmentation` and its message.
    """
    if isinstance(found, EncodedEye):
        measures = zip(QUALITY_MEASURES, found.quality, strict=True)
        panels = [
            _photograph(image, found.segmentation),
            _caption(", ".join(f"{name} {value:.3f}" for name, value in measures)),
            _caption("Strip and keypoints, clockwise from three o'clock; masked parts are red"),
            _strip(found),
            _caption("Code: long wave, real and imaginary; short wave, real and imaginary"),
            _code(found),
        ]
    else:
        panels = [_photograph(image, found)]
    return np.vstack([*panels, _caption(reason, FAILURE_COLOUR)])


def has_code_panel(image: np.ndarray) -> bool:
    """Return whether a uint8 grey `image` ends in the code panel of `draw_preview`, at any scale.

    Pixels identify a preview, and not a name or a tag, so that a renamed, resized or recompressed
    copy is recognised too, as is one from an earlier release.
    """
    code_height, strip_height = (rows * WIDTH // COLUMNS for rows in (4 * ROWS, 2 * ROWS))
    heights = LINE_HEIGHT, strip_height, LINE_HEIGHT, code_height
    source_height = round(sum(heights) * image.shape[1] / WIDTH)
    if not 0 < source_height < len(image):
        return False
    panels = cv2.resize(image[-source_height:], (WIDTH, sum(heights)))
    strip_caption, strip, code_caption, code = np.split(panels, np.cumsum(heights[:-1]))
    # A caption is sparse text on black. The strip is mid-grey, and the code black and white.
    return bool(
        all(np.median(rows) < 40 < rows.max() for rows in (strip_caption, code_caption))
        and np.median(strip) > 70
        and code.std() > 40
    )


def has_failure_caption(picture: np.ndarray) -> bool:
    """Return whether a uint8 BGR `picture` ends in the caption of a failed image's preview."""
    # Antialiased text on black is a multiple of its colour, up to rounding.
    caption = picture[-LINE_HEIGHT:].astype(float)
    coverage = caption[..., 2:] / FAILURE_COLOUR[2]
    return bool(coverage.max() > 0.5 and abs(caption - coverage * FAILURE_COLOUR).max() <= 3)


def _photograph(image: np.ndarray, segmentation: Segmentation | None) -> np.ndarray:
    zoom = min(WIDTH / image.shape[1], TALLEST_PHOTOGRAPH / image.shape[0])
    height, width = (max(int(side * zoom), 1) for side in image.shape)
    picture = _in_colour(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
    if segmentation:
        pupil, iris = segmentation.pupil, segmentation.iris
        points = (np.arange(width) + 1j * np.arange(height)[:, None]) / zoom
        depth = radial_depth(points, pupil, iris)
        _tint(picture, (depth > 0) & (depth < 1) & ~segmentation.visibility.at(points))
        for boundary, colour in ((pupil, PUPIL_COLOUR), (iris, LIMBUS_COLOUR)):
            outline = (boundary.outline(128) * zoom).view(np.float64).reshape(-1, 2)
            cv2.polylines(
                picture, [np.rint(outline).astype(np.int32)], True, colour, 1, cv2.LINE_AA
            )
    return np.pad(picture, ((0, 0), (0, WIDTH - width), (0, 0)))


def _strip(eye: EncodedEye) -> np.ndarray:
    picture = _panel(127 * (1 + eye.strip.texture / CLIP), eye.strip.usable)
    zoom = WIDTH / eye.strip.texture.shape[1]
    points = unpack_keypoints(eye.keypoints)
    for row, column in zip(points.rows, points.columns, strict=True):
        centre = round(column * zoom), round(row * zoom)
        cv2.circle(picture, centre, 3, KEYPOINT_COLOUR, 1, cv2.LINE_AA)
    return picture


def _code(eye: EncodedEye) -> np.ndarray:
    code, mask = (bits.transpose(2, 3, 0, 1).reshape(-1, COLUMNS) for bits in (eye.code, eye.mask))
    return _panel(255 * code, mask)


def _panel(grey: np.ndarray, usable: np.ndarray) -> np.ndarray:
    picture = _in_colour(grey.astype(np.uint8))
    _tint(picture, ~usable)
    zoom = WIDTH / grey.shape[1]
    return cv2.resize(picture, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)


def _caption(text: str, colour: tuple[int, int, int] = TEXT_COLOUR) -> np.ndarray:
    lines = textwrap.wrap(text, LINE_LENGTH)
    picture = np.zeros((LINE_HEIGHT * len(lines), WIDTH, 3), np.uint8)
    for number, line in enumerate(lines, start=1):
        corner = (6, LINE_HEIGHT * number - 7)
        cv2.putText(picture, line, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, 1, cv2.LINE_AA)
    return picture


def _in_colour(grey: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)


def _tint(picture: np.ndarray, masked: np.ndarray) -> None:
    picture[masked] = 0.55 * picture[masked] + 0.45 * np.array(MASKED_COLOUR)
