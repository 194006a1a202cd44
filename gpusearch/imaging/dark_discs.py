"""Where the pupil might be: dark discs of every size, found by the directions of their edges."""

from collections.abc import Iterator

import cv2
import numpy as np

from gpusearch.imaging.geometry import Circle, Pyramid, log_brightness

# The image shrinks in steps while the ring that is correlated with it keeps this radius.
RING_RADIUS = 4.0
STEPS_PER_OCTAVE = 3
# Larger levels are skipped, which bounds the time spent on a large photograph.
MOST_PIXELS = 1400 * 1050
SMALLEST_SIDE = 32
# A slope of log brightness, per pixel, that counts as half an edge.
HALF_EDGE = 0.03
PEAKS_PER_SCALE = 3
GLINT = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))


def _ring_kernel() -> np.ndarray:
    """Return outward unit vectors on a soft ring, weighted so that a perfect disc scores 1."""
    steps = np.arange(-5, 6)
    offsets = steps + 1j * steps[:, None]
    weights = np.maximum(1 - abs(abs(offsets) - RING_RADIUS), 0)
    return (np.exp(1j * np.angle(offsets)) * weights / weights.sum()).astype(np.complex64)


RING = _ring_kernel()


def find_dark_discs(pyramid: Pyramid, *, count: int) -> list[Circle]:
    """Return up to `count` distinct discs that are darker than their surroundings, best first."""
    peaks = [
        peak for image, scale in _scales(pyramid) for peak in _peaks(image, scale, pyramid.origin)
    ]
    discs: list[Circle] = []
    for _, disc in sorted(peaks, key=lambda peak: peak[0], reverse=True):
        if not any(_same_disc(disc, other) for other in discs):
            discs.append(disc)
            if len(discs) == count:
                break
    return discs


def _scales(pyramid: Pyramid) -> Iterator[tuple[np.ndarray, float]]:
    """Yield ever smaller copies, free of glints, each with the size of its pixel."""
    for octave, level in enumerate(pyramid.levels):
        if level.size > MOST_PIXELS or min(level.shape) < SMALLEST_SIDE:
            continue
        halved = log_brightness(cv2.pyrDown(cv2.morphologyEx(level, cv2.MORPH_OPEN, GLINT)))
        for step in range(STEPS_PER_OCTAVE):
            shrink = 2 ** (-step / STEPS_PER_OCTAVE)
            yield cv2.resize(halved, None, fx=shrink, fy=shrink), 2 ** (octave + 1) / shrink


def _peaks(image: np.ndarray, scale: float, origin: complex) -> Iterator[tuple[float, Circle]]:
    """Yield the best places for the ring in one image, with their scores."""
    dx = cv2.Sobel(image, cv2.CV_32F, 1, 0, scale=1 / 8)
    dy = cv2.Sobel(image, cv2.CV_32F, 0, 1, scale=1 / 8)
    # Direction counts for more than strength: a faint round pupil must beat a black eyebrow.
    strength = cv2.magnitude(dx, dy) + HALF_EDGE
    score = cv2.filter2D(dx / strength, -1, RING.real) + cv2.filter2D(dy / strength, -1, RING.imag)
    for _ in range(PEAKS_PER_SCALE):
        _, best, _, (x, y) = cv2.minMaxLoc(score)
        yield best, Circle(origin.real + x * scale, origin.imag + y * scale, RING_RADIUS * scale)
        cv2.circle(score, (x, y), int(RING_RADIUS), (0,), cv2.FILLED)


def _same_disc(a: Circle, b: Circle) -> bool:
    smaller, larger = sorted((a.radius, b.radius))
    return abs(a.centre - b.centre) < 0.5 * larger and larger < 1.4 * smaller
