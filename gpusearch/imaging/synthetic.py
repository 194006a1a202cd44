"""Drawn eyes with known boundaries, for tests and for a first try without data."""

from dataclasses import dataclass

import cv2
import numpy as np

from gpusearch.errors import InputError
from gpusearch.imaging.geometry import Circle, blur_polar, radial_depth, remap, wrap

PUPIL_GREY, SCLERA_GREY, SKIN_GREY, LASH_GREY, GLINT_GREY = 20, 195, 170, 45, 255
TEXTURE_SHAPE = (64, 512)
# Radial blur, angular blur and contrast of the fibres, the crypts and the blotches.
TEXTURE_LAYERS = ((4.0, 1.2, 0.05), (2.5, 3.0, 0.07), (5.0, 8.0, 0.05))
LASHES = 45
# From the middle of the eye to a corner, in iris radii.
HALF_WIDTH = 2.1


@dataclass(frozen=True)
class SyntheticEye:
    """A uint8 grey image, and the truth about it."""

    image: np.ndarray
    pupil: Circle
    iris: Circle
    rotation: float
    """Degrees by which the iris is turned clockwise."""


def synthetic_eye(
    identity: int,
    sample: int = 0,
    *,
    width: int = 640,
    height: int = 480,
    iris_radius: float | None = None,
    dilation: float | None = None,
    rotation: float | None = None,
    openness: float | None = None,
    noise: float = 2.5,
) -> SyntheticEye:
    """Draw one photograph of one eye. Images with the same `identity` are mates.

    `sample` chooses the position, the lashes, the noise, and each option that is left as None.
    `dilation` is the pupil's radius over the iris's; `openness` runs from 0, shut, to 1, when the
    lids just clear the iris; `noise` is a standard deviation in grey levels.
    """
    if min(identity, sample) < 0 or min(width, height) < 1:
        raise InputError("identity and sample must be at least 0, and the size at least 1 pixel")
    rng = np.random.default_rng([identity, sample, 1])
    size, usual_dilation, usual_rotation, usual_openness = rng.uniform(
        [0.22, 0.3, -8, 0.7], [0.26, 0.5, 8, 1]
    ).tolist()
    iris_radius = size * min(width, height) if iris_radius is None else iris_radius
    dilation = usual_dilation if dilation is None else dilation
    rotation = usual_rotation if rotation is None else rotation
    openness = usual_openness if openness is None else openness
    if iris_radius <= 0 or not 0 < dilation < 0.95:
        raise InputError("iris_radius must be positive, and dilation between 0 and 0.95")

    x, y = (rng.uniform(0.42, 0.58, 2) * (width, height)).tolist()
    dx, dy = (rng.uniform(-0.03, 0.03, 2) * iris_radius).tolist()
    iris, pupil = Circle(x, y, iris_radius), Circle(x + dx, y + dy, dilation * iris_radius)
    points = np.arange(width, dtype=np.float32) + 1j * np.arange(height, dtype=np.float32)[:, None]

    image = _eyeball(points, pupil, iris, _iris_pattern(identity), rotation)
    image = _add_lids(image, points, iris, openness)
    image = _add_lashes(image, iris, openness, rng)
    image = cv2.GaussianBlur(image, (0, 0), 0.7)
    image = image + noise * rng.standard_normal(image.shape, np.float32)
    return SyntheticEye(np.rint(image).clip(0, 255).astype(np.uint8), pupil, iris, rotation)


def _iris_pattern(identity: int) -> np.ndarray:
    """Return an identity's grey levels on (depth, angle)."""
    rng = np.random.default_rng(identity)
    pattern = np.full(TEXTURE_SHAPE, np.log(rng.uniform(85, 125)), np.float32)
    for radial, angular, contrast in TEXTURE_LAYERS:
        white = rng.standard_normal(TEXTURE_SHAPE, np.float32)
        layer = blur_polar(white, radial=radial, angular=angular)
        pattern += contrast * layer / layer.std()
    return np.exp(pattern)


def _eyeball(
    points: np.ndarray, pupil: Circle, iris: Circle, pattern: np.ndarray, rotation: float
) -> np.ndarray:
    depth = radial_depth(points, pupil, iris).clip(0, 1)
    centres = pupil.centre + depth * (iris.centre - pupil.centre)
    turns = (np.angle(points - centres, deg=True) - rotation) / 360 % 1
    rows, columns = pattern.shape
    image = remap(wrap(pattern, 1), 1 + turns * columns + 1j * depth * (rows - 1))

    sclera = abs(points - iris.centre) - iris.radius
    image = _paint(image, SCLERA_GREY, sclera / (0.06 * iris.radius))
    image = _paint(image, PUPIL_GREY, pupil.radius - abs(points - pupil.centre))
    glint = pupil.centre + pupil.radius * (0.3 + 0.2j)
    return _paint(image, GLINT_GREY, 0.05 * iris.radius - abs(points - glint))


def _lid_margins(x: np.ndarray, iris: Circle, openness: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the y of the upper and lower lid. They meet below the middle, as real ones do."""
    arch = iris.radius * (1 - ((x - iris.x) / (HALF_WIDTH * iris.radius)) ** 2)
    seam = iris.y + 0.2 * iris.radius
    return seam - 1.2 * openness * arch, seam + 0.85 * openness * arch


def _add_lids(image: np.ndarray, points: np.ndarray, iris: Circle, openness: float) -> np.ndarray:
    upper, lower = _lid_margins(points.real[0], iris, openness)
    image = _paint(image, SKIN_GREY, np.maximum(upper - points.imag, points.imag - lower))
    lash_line = 0.02 * iris.radius - abs(points.imag - upper)
    between_corners = HALF_WIDTH * iris.radius - abs(points.real - iris.x)
    return _paint(image, LASH_GREY, np.minimum(lash_line, between_corners))


def _add_lashes(
    image: np.ndarray, iris: Circle, openness: float, rng: np.random.Generator
) -> np.ndarray:
    along = rng.uniform(-0.9, 0.9, LASHES)
    x = iris.x + along * HALF_WIDTH * iris.radius
    roots = np.column_stack([x, _lid_margins(x, iris, openness)[0]])
    reach = np.column_stack([0.15 * along, rng.uniform(-0.3, 0.18, LASHES)]) * iris.radius
    lashes = np.rint(np.stack([roots, roots + reach], axis=1)).astype(np.int32)
    thickness = max(round(iris.radius / 90), 1)
    return cv2.polylines(image, list(lashes), False, (LASH_GREY,), thickness)


def _paint(image: np.ndarray, grey: float, inside: np.ndarray) -> np.ndarray:
    """Paint where `inside` is positive, fading in over one of its units."""
    return image + np.clip(inside + 0.5, 0, 1) * (grey - image)
