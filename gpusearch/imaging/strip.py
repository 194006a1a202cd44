"""Daugman's rubber sheet: the annulus unwrapped into a rectangle of texture."""

from dataclasses import dataclass

import cv2
import numpy as np

from gpusearch.imaging.geometry import Pyramid, blur_polar, log_brightness, rubber_sheet, wrap
from gpusearch.imaging.segmentation import Segmentation

HEIGHT, WIDTH = 64, 512
# The rows stop short of both boundaries, whose edges are the same in every eye.
DEPTHS = np.linspace(0.03, 0.92, HEIGHT)
# Radial and angular standard deviations, in pixels of the strip.
SHADING_BLUR = (8, 10)
GAIN_BLUR = (8, 16)
# In standard deviations, so that a missed lash or glint cannot drown its neighbourhood.
CLIP = 3


@dataclass(frozen=True)
class Strip:
    """Arrays of shape (64, 512): rows run from the pupil outwards, columns round the iris."""

    usable: np.ndarray
    detail: np.ndarray
    """Log brightness less its local mean; zero where not usable."""
    texture: np.ndarray
    """The detail, scaled to about unit variance everywhere."""


def unwrap(pyramid: Pyramid, segmentation: Segmentation) -> Strip:
    """Stretch the iris between its two boundaries, and take the lighting out of it."""
    pupil, iris = segmentation.pupil, segmentation.iris
    points = rubber_sheet(pupil, iris, DEPTHS, WIDTH)
    usable = segmentation.visibility.at(points)
    spacing = np.pi * (pupil.radius + iris.radius) / WIDTH
    pixels = log_brightness(pyramid.sample(points, spacing=spacing))

    weights = usable.astype(np.float32)
    detail = (pixels - _local_mean(pixels, weights, SHADING_BLUR)) * weights
    power = detail * detail
    overall = np.sqrt(power.sum() / max(weights.sum(), 1))
    # The overall level has a say, so that the noise of a featureless patch stays small.
    gain = (2 * np.sqrt(_local_mean(power, weights, GAIN_BLUR)) + overall) / 3 + 1e-4
    return Strip(usable, detail, np.clip(detail / gain, -CLIP, CLIP))


def _local_mean(values: np.ndarray, weights: np.ndarray, blur: tuple[float, float]) -> np.ndarray:
    """Return a Gaussian mean of the usable pixels alone, so that lids leave no halo."""
    # A wide blur loses nothing by being computed on an image a quarter of the size.
    both = cv2.merge([values * weights, weights])
    small = cv2.resize(both, (WIDTH // 4, HEIGHT // 4), interpolation=cv2.INTER_AREA)
    total, weight = cv2.split(blur_polar(small, radial=blur[0] / 4, angular=blur[1] / 4))
    return cv2.resize(wrap(total / (weight + 1e-6), 1), None, fx=4, fy=4)[:, 4:-4]
