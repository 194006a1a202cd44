"""Mehrotra's sector-based annular iris: no unwrapping, and fixed sectors in place of a lid mask."""

from dataclasses import dataclass

import cv2
import numpy as np

from gpusearch.imaging.geometry import Circle, Pyramid, radial_depth, square_grid
from gpusearch.imaging.segmentation import segment_pyramid

# Every iris is shown with this radius, so that one block size suits every sensor.
RADIUS = 100
REACH = 128
# Within this many degrees of the horizontal the whole width is kept; elsewhere, the inner half.
SIDE_SECTOR = 35
# The pupil's edge and the limbus make the same keypoints in every eye.
INNER_DEPTH, OUTER_DEPTH = 0.08, 0.92
CONTRAST_LIMIT = 6.0


@dataclass(frozen=True)
class Annulus:
    """A square uint8 picture centred on the iris, and a bool map of the sectors that are kept."""

    pixels: np.ndarray
    sectors: np.ndarray


def annular_iris(
    image: np.ndarray, *, pupil: Circle | None = None, iris: Circle | None = None
) -> Annulus:
    """Cut the iris out of a uint8 grey image and raise its contrast, or raise NoIrisError."""
    pyramid = Pyramid(image)
    found = segment_pyramid(pyramid, pupil=pupil, iris=iris)
    points = square_grid(found.iris, radius=RADIUS, reach=REACH)
    pixels = np.rint(255 * pyramid.sample(points, spacing=found.iris.radius / RADIUS))

    depth = radial_depth(points, found.pupil, found.iris)
    offsets = points - found.pupil.centre
    at_side = abs(offsets.imag) <= np.sin(np.radians(SIDE_SECTOR)) * abs(offsets)
    sectors = (depth > INNER_DEPTH) & (depth < np.where(at_side, OUTER_DEPTH, 0.5))
    equalised = cv2.createCLAHE(CONTRAST_LIMIT, (8, 8)).apply(pixels.astype(np.uint8))
    return Annulus(equalised, sectors & pyramid.contains(points))
