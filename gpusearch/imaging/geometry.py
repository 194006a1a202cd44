"""Circles, outlines, and sampling an image along them at any scale.

A point is the complex number x + iy, in pixels, with (0, 0) at the centre of the top left pixel.
Angles therefore start at three o'clock and run clockwise on the screen.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from gpusearch.errors import InputError

SMALLEST_LEVEL = 8
# A row or column at the border is padding if its grey levels span no more than this.
PLAIN_RANGE = 4
# Added before a logarithm, as a share of white, so that noise in the shadows is not magnified.
BLACK_LIFT = 0.06


@dataclass(frozen=True)
class Circle:
    """A circle in the image, in pixels."""

    x: float
    y: float
    radius: float

    @property
    def centre(self) -> complex:
        return complex(self.x, self.y)

    def outline(self, count: int) -> np.ndarray:
        """Return `count` points at equal angles about the centre."""
        return self.centre + self.radius * directions(count)

    def encloses(self, other: "Circle") -> bool:
        return abs(self.centre - other.centre) + other.radius < self.radius


@dataclass(frozen=True)
class Boundary(Circle):
    """A nearly circular outline, whose log radius departs from the circle by a Fourier series.

    `ripple` holds the cosine and sine coefficients in turn, from the second harmonic up.
    """

    ripple: tuple[float, ...]

    def outline(self, count: int) -> np.ndarray:
        departure = harmonics(count, 1 + len(self.ripple) // 2)[:, 3:] @ self.ripple
        return self.centre + self.radius * np.exp(departure) * directions(count)


def rubber_sheet(pupil: Circle, iris: Circle, depths: np.ndarray, count: int) -> np.ndarray:
    """Return points of shape (depth, angle): depth 0 is the pupil's edge, and 1 the limbus."""
    inner, outer = pupil.outline(count), iris.outline(count)
    return inner + depths[:, None] * (outer - inner)


def radial_depth(points: np.ndarray, pupil: Circle, iris: Circle) -> np.ndarray:
    """Return how far across the annulus each point is: 0 at the pupil's edge, 1 at the limbus."""
    beyond_pupil = abs(points - pupil.centre) - pupil.radius
    within_limbus = iris.radius - abs(points - iris.centre)
    return beyond_pupil / np.maximum(beyond_pupil + within_limbus, 1e-3)


@cache
def directions(count: int) -> np.ndarray:
    """Return `count` equally spaced points of the unit circle."""
    return np.exp(2j * np.pi * np.arange(count) / count)


@cache
def harmonics(count: int, order: int) -> np.ndarray:
    """Return the columns 1, cos, sin, cos 2, sin 2, ... at `count` equally spaced angles."""
    waves = directions(count)[:, None] ** np.arange(1, order + 1)
    return np.column_stack([np.ones(count), waves.view(np.float64)])


def square_grid(circle: Circle, *, radius: int, reach: int) -> np.ndarray:
    """Return the points of a view that shows `circle` with `radius`, and `reach` each way."""
    steps = np.arange(-reach, reach + 1, dtype=np.float32) * (circle.radius / radius)
    return circle.centre + steps + 1j * steps[:, None]


def remap(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate `image` at a 2-D array of points, repeating its edge beyond the frame."""
    x, y = points.real.astype(np.float32), points.imag.astype(np.float32)
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def wrap(polar: np.ndarray, margin: int) -> np.ndarray:
    """Continue a (radii, angles) image round the circle by `margin` columns on each side."""
    return np.concatenate([polar[:, -margin:], polar, polar[:, :margin]], axis=1)


def blur_polar(polar: np.ndarray, *, radial: float, angular: float) -> np.ndarray:
    """Smooth a (radii, angles) image with a Gaussian of these standard deviations."""
    half_width, half_height = int(np.ceil(3 * angular)), int(np.ceil(3 * radial))
    size = (2 * half_width + 1, 2 * half_height + 1)
    blurred = cv2.GaussianBlur(wrap(polar, half_width), size, sigmaX=angular, sigmaY=radial)
    return blurred[:, half_width:-half_width]


class Pyramid:
    """An image at every power-of-two reduction, with values from 0 to its own white, 1.

    Plain borders are cut off, because black padding beside an iris would pass for part of it.
    Points keep the coordinates of the whole image; `origin` is where the levels begin.
    """

    def __init__(self, image: np.ndarray) -> None:
        if image.dtype != np.uint8 or image.ndim != 2 or image.size == 0:
            raise InputError(
                f"an eye image must be a uint8 array of shape (height, width), not {image.dtype} "
                f"{image.shape}; read_image returns one"
            )
        rows, columns = _unpadded(image, axis=1), _unpadded(image, axis=0)
        self.shape = image.shape
        self.origin = complex(columns.start, rows.start)
        image = image[rows, columns]
        self.levels: list[np.ndarray] = [image.astype(np.float32) / max(int(image.max()), 1)]
        while min(self.levels[-1].shape) >= 2 * SMALLEST_LEVEL:
            self.levels.append(cv2.pyrDown(self.levels[-1]))

    def sample(self, points: np.ndarray, *, spacing: float) -> np.ndarray:
        """Interpolate at points about `spacing` pixels apart, from a level that will not alias."""
        level = min(int(np.log2(max(spacing, 1))), len(self.levels) - 1)
        return remap(self.levels[level], (points - self.origin) * 0.5**level)

    def contains(self, points: np.ndarray) -> np.ndarray:
        height, width = self.levels[0].shape
        x, y = points.real - self.origin.real, points.imag - self.origin.imag
        return (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)


def _unpadded(image: np.ndarray, *, axis: int) -> slice:
    """Span the lines from the first to the last that varies along `axis`, or all if none does."""
    varied = np.ptp(image, axis=axis) > PLAIN_RANGE
    return slice(int(varied.argmax()), len(varied) - int(varied[::-1].argmax()))


def log_brightness(values: np.ndarray) -> np.ndarray:
    """Turn ratios of brightness into differences, which depend little on exposure or gamma."""
    return np.log(values + np.float32(BLACK_LIFT))
