"""Which parts of the annulus show iris, and which show lids, lashes or reflections."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpusearch.imaging.geometry import (
    Circle,
    Pyramid,
    log_brightness,
    radial_depth,
    remap,
    square_grid,
)

# The work is done on a square view in which every iris has this radius.
RADIUS = 96
REACH = 104
# The position of each row or column of the view, in iris radii from the centre.
AXIS = np.arange(-REACH, REACH + 1, dtype=np.float32) / RADIUS
# Shading and lids are smooth, so they are fitted to every other row and column.
COARSE = np.s_[::2, ::2]
# Nearer the boundaries than this, a pixel may belong to the pupil or the sclera.
INNER_DEPTH, OUTER_DEPTH = 0.08, 0.92

# Departures from the shading, in standard deviations of the iris's own texture.
UNLIKE_IRIS = 2.5
LASH = -2.5
BLOT = -6.0
GLINT = 5.0
LEAST_SPREAD = 0.03

LID_TILTS, LID_BENDS = np.mgrid[-0.3:0.3:9j, 0.05:0.5:6j].reshape(2, -1, 1)
# Covering a pixel pays when it is more unlike iris than this, on a scale from 0 to 1.
LID_COST = 0.38
# A clear edge is worth as much as covering this many rows of skin.
LID_EDGE_WORTH = 8.0
LID_HALF_EDGE = 0.02
# In iris radii. The upper lid casts a shadow.
UPPER_MARGIN, LOWER_MARGIN = 0.06, 0.03


@dataclass(frozen=True)
class Visibility:
    """A map of what nothing covers, in a square view about `iris`."""

    iris: Circle
    clear: np.ndarray
    roughness: float
    """The standard deviation of log brightness over the clear part of the annulus."""

    def at(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of a 2-D array of points in the annulus shows iris."""
        in_view = (points - self.iris.centre) * (RADIUS / self.iris.radius) + REACH * (1 + 1j)
        return remap(self.clear.astype(np.float32), in_view) > 0.5

    def apply_mask(self, mask: np.ndarray) -> "Visibility":
        """Return a copy that also hides the False pixels of `mask`, which has the image's shape."""
        points = square_grid(self.iris, radius=RADIUS, reach=REACH)
        # Every pixel that contributes to a point must be usable.
        is_usable = remap(mask.astype(np.float32), points) > 0.999
        return replace(self, clear=self.clear & is_usable)


def find_visible(pyramid: Pyramid, pupil: Circle, iris: Circle) -> Visibility:
    """Mask the lids, the lashes, reflections, and whatever lies outside the frame."""
    points = square_grid(iris, radius=RADIUS, reach=REACH)
    pixels = log_brightness(pyramid.sample(points, spacing=iris.radius / RADIUS))
    framed = pyramid.contains(points)
    depth = radial_depth(points, pupil, iris)
    off_pupil, off_sclera = depth > INNER_DEPTH, depth < OUTER_DEPTH

    small, annulus = cv2.pyrDown(pixels), (framed & off_pupil & off_sclera)[COARSE]
    shading, spread = _fit_shading(small, depth[COARSE], annulus)
    upper_lid, lower_lid = _lids(small, (small - shading) / spread, annulus)

    departure = (pixels - cv2.pyrUp(shading, dstsize=pixels.shape)) / spread
    dark_above = (departure < LASH) & off_pupil & (depth < 1) & (AXIS[:, None] < 0)
    lashes = _joined(dark_above, upper_lid) | ((departure < BLOT) & off_pupil)
    glints = (departure > GLINT) & off_sclera
    hidden = upper_lid | lower_lid | _grow(lashes, 3) | _grow(glints, 5) | ~framed
    seen = small[annulus & ~hidden[COARSE]]
    return Visibility(iris, ~hidden, float(seen.std()) if seen.size else 0.0)


def _fit_shading(
    pixels: np.ndarray, depth: np.ndarray, annulus: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the brightness that an uncovered iris would have, and its texture's spread.

    The model is a radial profile under sloping light, fitted where the lids seldom reach.
    """
    x, y = np.meshgrid(AXIS[::2], AXIS[::2])
    seldom_hidden = annulus & (y > -0.15) & (y < 0.55)
    if not seldom_hidden.any():
        return pixels, LEAST_SPREAD
    radial = 2 * np.clip(depth, INNER_DEPTH, OUTER_DEPTH) - 1
    squared = radial * radial
    terms = np.stack([np.ones_like(x), radial, squared, radial * squared, x, y], axis=-1)
    known, values = terms[seldom_hidden], pixels[seldom_hidden]
    # A vertical slope is resisted most, or it would explain away a lid.
    springs = np.diag([1e-6, 1e-3, 1e-3, 1e-3, 1e-3, 0.05]) * len(values)
    residual = values - np.median(values)
    for _ in range(3):
        spread = max(1.48 * float(np.median(abs(residual))), LEAST_SPREAD)
        weighted = known.T / (1 + (residual / (2 * spread)) ** 2) ** 2
        fit = np.linalg.solve(weighted @ known + springs, weighted @ values).astype(np.float32)
        residual = values - known @ fit
    return terms @ fit, spread


def _lids(
    pixels: np.ndarray, departure: np.ndarray, annulus: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From the coarse view, return what the upper and the lower lid cover in the full one."""
    gain = annulus * (departure**2 / (departure**2 + UNLIKE_IRIS**2) - LID_COST)
    slope = cv2.Sobel(cv2.GaussianBlur(pixels, (0, 0), 2, sigmaY=1), -1, 0, 1, scale=1 / 8)
    edges = annulus * slope / (abs(slope) + LID_HALF_EDGE)
    upper = AXIS[:, None] < _lid_from_top(gain, edges) + UPPER_MARGIN
    lower = AXIS[:, None] < _lid_from_top(gain[::-1], edges[::-1]) + LOWER_MARGIN
    return upper, lower[::-1]


def _lid_from_top(gain: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return y along the parabola with the most gain above it and the clearest edge along it."""
    middle = len(gain) // 2
    columns = np.arange(0, len(gain), 2)
    parabolas = LID_TILTS * AXIS + LID_BENDS * AXIS**2
    drops = np.rint(parabolas[:, 2 * columns] * RADIUS / 2).astype(np.intp)

    def sum_along(image: np.ndarray) -> np.ndarray:
        """Return totals of shape (parabola, row of its apex)."""
        padded = np.pad(image.T, ((0, 0), (middle, middle)), mode="edge")
        return sliding_window_view(padded, middle + 4, axis=1)[columns, drops + middle].sum(axis=1)

    # A lid may be lighter or darker than the iris, but unlike texture it is one or the other.
    edge = abs(sum_along(edges)) - 0.3 * sum_along(abs(edges))
    scores = sum_along(gain.cumsum(axis=0)) + LID_EDGE_WORTH * edge
    shape, apex = np.unravel_index(scores.argmax(), scores.shape)
    return AXIS[2 * apex] + parabolas[shape]


def _joined(marks: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    """Keep the marks that are joined to `anchor`: lashes hang from the lid, and crypts do not."""
    count, labels = cv2.connectedComponents((marks | anchor).view(np.uint8))
    joined = np.zeros(count, bool)
    joined[labels[anchor]] = True
    return joined[labels] & marks


def _grow(marks: np.ndarray, size: int) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
    return cv2.dilate(marks.view(np.uint8), disc).view(bool)
