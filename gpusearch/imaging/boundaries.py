"""The pupil's edge and the limbus, fitted in log-polar views.

About a point near its centre, a circle's log radius is close to a + b cos + c sin, whatever its
size. Daugman's integro-differential search thus becomes a search over such curves, and its
refinement a linear fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpusearch.imaging.geometry import (
    Boundary,
    Circle,
    Pyramid,
    blur_polar,
    directions,
    harmonics,
    log_brightness,
    wrap,
)

RAYS = 96
# Distance between the rows of a view, in log radius: 2% of the radius.
STEP = 0.02
ROWS_PER_RAY = 2 * np.pi / RAYS / STEP

# How much each ray counts before the lids are known, by its degrees above the horizontal.
ELEVATION = -np.degrees(np.arcsin(directions(RAYS).imag))
PUPIL_RAYS = np.interp(ELEVATION, [20, 60], [1, 0.6])
LIMBUS_RAYS = np.interp(ELEVATION, [-90, -60, -40, 15, 40], [0.15, 0.25, 1, 1, 0.05])

# An edge counts as half when its slope of log brightness, per row, is this much above a multiple
# of the view's median slope. A faint edge thus counts in a hazy image, but not in a busy one.
LEAST_SLOPE = 0.002
PUPIL_CLUTTER, LIMBUS_CLUTTER = 2.0, 0.8
# Resistance to moving each Fourier coefficient: the radius, the centre, then the ripples.
PUPIL_STIFFNESS = (0, 0, 0, 0.15, 0.15, 0.5, 0.5)
LIMBUS_STIFFNESS = (0, 0.01, 0.05, 0.3, 0.3)
# Bright spots up to a third of the pupil's radius across are removed before it is fitted.
GLINT = np.ones((15, 5), np.uint8)

# The limbus's radius in pupil radii, and how far an edge there is believed. Close in, the
# collarette would otherwise win, being rounder than any limbus.
LIMBUS_RATIOS = (1.25, 1.6, 4.5, 5.5)
LIMBUS_PRIOR = (0.45, 1, 1, 0.85)
# Support lost per squared row between the centres of pupil and limbus.
OFF_CENTRE_COST = 0.002


class Fit(NamedTuple):
    """A boundary, and how well the image supports it: 1 for a strong edge all the way round."""

    boundary: Circle
    support: float


@dataclass(frozen=True)
class View:
    """Log brightness on (log radius, angle) about `centre`, from radius `inner` outwards."""

    pixels: np.ndarray
    centre: complex
    inner: float

    @classmethod
    def about(cls, pyramid: Pyramid, circle: Circle, span: tuple[float, float]) -> "View":
        """Sample between two multiples of the circle's radius."""
        radii = circle.radius * np.exp(np.arange(np.log(span[0]), np.log(span[1]), STEP))
        # Twice the rays are sampled and averaged, so that a thin lash cannot fill a whole ray.
        points = circle.centre + radii[:, None] * directions(2 * RAYS)
        fine = pyramid.sample(points, spacing=1.5 * STEP * radii[len(radii) // 2])
        pixels = (2 * fine + np.roll(fine, 1, axis=1) + np.roll(fine, -1, axis=1))[:, ::2] / 4
        return cls(log_brightness(pixels), circle.centre, radii[0])

    def boundary(self, series: np.ndarray) -> Boundary:
        """Turn a Fourier series of rows into a boundary about its own centre."""
        rows = harmonics(RAYS, len(series) // 2) @ series
        points = self.inner * np.exp(STEP * rows) * directions(RAYS)
        # The least-squares circle: |point|^2 is linear in the centre.
        plane = np.column_stack([2 * points.real, 2 * points.imag, np.ones(RAYS)])
        dx, dy, rest = np.linalg.solve(plane.T @ plane, plane.T @ abs(points) ** 2).tolist()
        radius = (rest + dx * dx + dy * dy) ** 0.5
        ripple = tuple((STEP * series[3:]).tolist())
        return Boundary(self.centre.real + dx, self.centre.imag + dy, radius, ripple)


def fit_pupil(pyramid: Pyramid, guess: Circle, *, rays: np.ndarray = PUPIL_RAYS) -> Fit:
    """Fit the edge of a dark disc that is within about a quarter of its radius of `guess`."""
    view = View.about(pyramid, guess, (0.45, 1.9))
    opened = cv2.morphologyEx(wrap(view.pixels, 4), cv2.MORPH_OPEN, GLINT)[:, 4:-4]
    slope, edges = _edges(opened, blur=max(1.0, 0.6 / STEP / guess.radius), clutter=PUPIL_CLUTTER)
    series = _best_circle(edges, rays, offsets=range(-12, 13, 3), margin=18)
    series = _refine(slope, series, rays, PUPIL_STIFFNESS, reaches=(6, 4, 3))
    return Fit(view.boundary(series), _support(edges, series, rays))


def fit_limbus(pyramid: Pyramid, pupil: Circle, *, rays: np.ndarray = LIMBUS_RAYS) -> Fit:
    """Fit the outer edge of the iris round a pupil."""
    margin = 6
    slack = np.exp(margin * STEP)
    view = View.about(pyramid, pupil, (LIMBUS_RATIOS[0] / slack, LIMBUS_RATIOS[-1] * slack))
    despeckled = cv2.medianBlur(wrap(view.pixels, 2), 5)[:, 2:-2]
    slope, edges = _edges(despeckled, blur=1.5, clutter=LIMBUS_CLUTTER)
    ratios = view.inner / pupil.radius * np.exp(STEP * np.arange(len(edges)))
    edges *= np.interp(ratios, LIMBUS_RATIOS, LIMBUS_PRIOR)[:, None]
    edges[: _end_of_pupil_edge(slope, rays)] = 0
    series = _best_circle(edges, rays, offsets=range(-8, 9), margin=margin, cost=OFF_CENTRE_COST)
    series = _refine(slope, series, rays, LIMBUS_STIFFNESS, reaches=(3, 3))
    return Fit(view.boundary(series), _support(edges, series, rays))


def _end_of_pupil_edge(slope: np.ndarray, rays: np.ndarray) -> int:
    """Return the row at which the slope that began at the pupil's edge has stopped falling."""
    # The first rows of a view are flattened by the blur's reflection.
    first = 3
    return first + int(np.argmax(np.diff(slope[first:] @ rays) >= 0))


def _edges(pixels: np.ndarray, *, blur: float, clutter: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the outward slope, and a measure up to 1 of how much it looks like a circular edge.

    The measure saturates, so that a faint edge all the way round beats a short stretch of eyelid.
    """
    smooth = wrap(blur_polar(pixels, radial=blur, angular=0.7), 1)
    outward = cv2.Sobel(smooth, cv2.CV_32F, 0, 1, ksize=1, scale=0.5)[:, 1:-1]
    sideways = abs(smooth[:, 2:] - smooth[:, :-2]) * np.float32(0.5 / ROWS_PER_RAY)
    steepness = cv2.magnitude(outward, sideways)
    half_edge = LEAST_SLOPE + clutter * float(np.median(steepness[::3, ::3]))
    return outward, (outward - 0.5 * sideways) / (steepness + half_edge)


def _best_circle(
    edges: np.ndarray, rays: np.ndarray, *, offsets: range, margin: int, cost: float = 0.0
) -> np.ndarray:
    """Try every radius `margin` rows inside the view, with every pair of offsets of the centre."""
    shifts = np.stack(np.meshgrid(offsets, offsets), axis=-1).reshape(-1, 2)
    departures = np.rint(shifts @ harmonics(RAYS, 1)[:, 1:].T).astype(np.intp)
    pad = 2 * offsets.stop
    padded = np.pad(edges.T, ((0, 0), (pad, pad)))
    runs = sliding_window_view(padded, len(edges) - 2 * margin, axis=1)
    scores = (rays / rays.sum()).astype(np.float32) @ runs[
        np.arange(RAYS), departures + pad + margin
    ]
    scores -= cost * (shifts**2).sum(axis=1, keepdims=True)
    shift, row = np.unravel_index(scores.argmax(), scores.shape)
    return np.array([row + margin, *shifts[shift]], float)


def _refine(
    slope: np.ndarray,
    series: np.ndarray,
    rays: np.ndarray,
    stiffness: tuple[float, ...],
    *,
    reaches: tuple[int, ...],
) -> np.ndarray:
    """Pull the curve towards the steepest point of each ray, looking ever less far for it."""
    basis = harmonics(RAYS, len(stiffness) // 2)
    start = series = np.pad(series, (0, len(stiffness) - len(series)))
    springs = np.diag(stiffness) * rays.sum() / 2 + 1e-3 * np.eye(len(series))
    for reach in reaches:
        curve = basis @ series
        rows = np.rint(curve).astype(np.intp) + np.arange(-reach, reach + 1)[:, None]
        nearby = np.maximum(_along(slope, rows), 1e-6)
        peak = nearby.max(axis=0)
        pull = (nearby / peak) ** 4
        found = (pull * rows).sum(axis=0) / pull.sum(axis=0)
        # Faint edges and distant ones, such as a lash or a glint makes, count for little.
        trust = np.minimum(peak / np.median(peak), 1) ** 2
        weighted = basis.T * (rays * trust / (1 + (2 * (found - curve) / reach) ** 2))
        series = np.linalg.solve(weighted @ basis + springs, weighted @ found + springs @ start)
    return series


def _support(edges: np.ndarray, series: np.ndarray, rays: np.ndarray) -> float:
    rows = np.rint(harmonics(RAYS, len(series) // 2) @ series).astype(np.intp)
    return max(float(np.average(_along(edges, rows), weights=rays)), 0)


def _along(polar: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return polar[np.clip(rows, 0, len(polar) - 1), np.arange(RAYS)]
