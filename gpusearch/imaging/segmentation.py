"""From an image to the pupil, the limbus and a map of the visible iris, or a reason why not."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusearch.errors import InputError
from gpusearch.imaging.boundaries import LIMBUS_RAYS, RAYS, Fit, fit_limbus, fit_pupil
from gpusearch.imaging.dark_discs import find_dark_discs
from gpusearch.imaging.geometry import Circle, Pyramid, log_brightness, rubber_sheet
from gpusearch.imaging.occlusion import Visibility, find_visible

CANDIDATES = 6
TRIAL_DILATIONS = (0.38, 0.25, 0.57)
# A limbus is a soft edge. Support beyond this suggests a pupil's edge, so it earns nothing more.
FULL_LIMBUS_SUPPORT = 0.75
# A step of log brightness from pupil to iris that counts as half dark.
HALF_DARK = 0.05
# A spread of log brightness across the annulus that halves the belief that it is an iris.
HALF_ROUGH = 0.3
# A reading of this rank ends the search.
CONVINCING = 0.5
HIDDEN_RAY_WEIGHT = 0.05

LEAST_IRIS_RADIUS = 32
MOST_DILATION = 0.82
LEAST_PUPIL_SUPPORT = 0.5
LEAST_LIMBUS_SUPPORT = 0.3
LEAST_LIKENESS = 0.25


@dataclass(frozen=True)
class Segmentation:
    """The two boundaries of an iris, and which of the points between them show it."""

    pupil: Circle
    iris: Circle
    visibility: Visibility


class NoIrisError(InputError):
    """An image shows no usable iris. `segmentation` is the best attempt, if there was one."""

    def __init__(self, reason: str, segmentation: Segmentation | None = None) -> None:
        super().__init__(reason)
        self.segmentation = segmentation


class _Eye(NamedTuple):
    """One reading of the image."""

    pupil: Fit
    limbus: Fit
    darkness: float

    @property
    def likeness(self) -> float:
        return self.pupil.support * min(self.limbus.support, FULL_LIMBUS_SUPPORT) * self.darkness

    @property
    def rank(self) -> float:
        """Specks are often round. They lose to any eye, but can still be named as too small."""
        return self.likeness * (1 if self.limbus.boundary.radius >= LEAST_IRIS_RADIUS else 0.4)


def segment(
    image: np.ndarray, *, pupil: Circle | None = None, iris: Circle | None = None
) -> Segmentation:
    """Find the iris in a uint8 grey image, or raise NoIrisError.

    A circle that is given is used as it is. Lids, lashes and reflections are found in any case.
    """
    return segment_pyramid(Pyramid(image), pupil=pupil, iris=iris)


def segment_pyramid(pyramid: Pyramid, *, pupil: Circle | None, iris: Circle | None) -> Segmentation:
    """Do the work of `segment`, for a caller that goes on to sample the same pyramid."""
    _check_given(pyramid, pupil, iris)
    if pupil and iris:
        return Segmentation(pupil, iris, find_visible(pyramid, pupil, iris))

    eye = _likeliest_eye(pyramid, pupil, iris)
    if eye is None:
        raise NoIrisError("no pupil found")
    inner, outer = eye.pupil, eye.limbus
    visibility = find_visible(pyramid, inner.boundary, outer.boundary)

    # Lids and lashes drag a boundary towards them, so each is fitted again where it can be seen.
    if pupil is None:
        inner = fit_pupil(pyramid, inner.boundary, rays=_clear_rays(eye, visibility, depth=0.15))
    if iris is None:
        rays = LIMBUS_RAYS * _clear_rays(eye, visibility, depth=0.85)
        outer = fit_limbus(pyramid, inner.boundary, rays=rays)

    segmentation = Segmentation(inner.boundary, outer.boundary, visibility)
    if reason := _objection(_Eye(inner, outer, eye.darkness), visibility):
        raise NoIrisError(reason, segmentation)
    return segmentation


def _check_given(pyramid: Pyramid, pupil: Circle | None, iris: Circle | None) -> None:
    height, width = pyramid.shape
    for name, circle in (("pupil", pupil), ("iris", iris)):
        if circle is None:
            continue
        if not (0 <= circle.x < width and 0 <= circle.y < height):
            raise InputError(f"the centre of the given {name} is outside the image")
        if not 1 <= circle.radius <= max(width, height):
            raise InputError(f"the given {name}'s radius must be from 1 pixel to the image's size")
    if pupil and iris and not iris.encloses(pupil):
        raise InputError("the given pupil does not lie inside the given iris")


def _likeliest_eye(pyramid: Pyramid, pupil: Circle | None, iris: Circle | None) -> _Eye | None:
    best, best_rank = None, 0.0
    for inner in [Fit(pupil, 1)] if pupil else _pupils(pyramid, iris):
        if inner.support * FULL_LIMBUS_SUPPORT <= best_rank:
            continue
        outer = Fit(iris, 1) if iris else fit_limbus(pyramid, inner.boundary)
        eye = _Eye(inner, outer, _darkness(pyramid, inner.boundary, outer.boundary))
        if eye.rank > best_rank:
            best, best_rank = eye, eye.rank
        if best_rank >= CONVINCING:
            break
    return best


def _pupils(pyramid: Pyramid, iris: Circle | None) -> Iterator[Fit]:
    """Yield possible pupils, the likeliest first, fitting each only when it is asked for."""
    discs = [] if iris else find_dark_discs(pyramid, count=CANDIDATES)
    for disc in discs:
        yield fit_pupil(pyramid, disc)
    # A dark iris can hide a faint pupil from the coarse search, and be taken for one itself.
    for disc in [iris] if iris else discs[:2]:
        for dilation in TRIAL_DILATIONS:
            yield fit_pupil(pyramid, Circle(disc.x, disc.y, dilation * disc.radius))


def _darkness(pyramid: Pyramid, pupil: Circle, iris: Circle) -> float:
    """Rate from 0 to 1 how far the pupil is evenly dark, and darker than nearly all of the iris.

    Edges alone would take a ring of reflected lamps for a pupil, or a dark iris.
    """
    depths = np.linspace(0.1, 0.85, 10)
    disc = rubber_sheet(Circle(pupil.x, pupil.y, 0), pupil, depths, 48)
    lower_annulus = rubber_sheet(pupil, iris, depths, 48)[:, :25]
    inside, outside = (
        np.sort(log_brightness(pyramid.sample(points, spacing=pupil.radius / 10)), axis=None)
        for points in (disc, lower_annulus)
    )
    # Low quantiles, because glints may fill much of the pupil, and the lower lid of the annulus.
    pupil_low, pupil_high = inside[[len(inside) // 30, len(inside) // 3]].tolist()
    iris_low, iris_high = outside[[len(outside) // 8, 4 * len(outside) // 5]].tolist()
    step = max(iris_low - pupil_high, 0)
    doubt = HALF_DARK**2 + 0.25 * (pupil_high - pupil_low) ** 2 + 0.1 * (iris_high - iris_low) ** 2
    return step**2 / (step**2 + doubt)


def _clear_rays(eye: _Eye, visibility: Visibility, *, depth: float) -> np.ndarray:
    """Weigh each ray by whether the iris can be seen at about this depth."""
    depths = depth + np.array([-0.05, 0, 0.05])
    seen = visibility.at(rubber_sheet(eye.pupil.boundary, eye.limbus.boundary, depths, RAYS))
    return np.maximum(seen.mean(axis=0), HIDDEN_RAY_WEIGHT)


def _objection(eye: _Eye, visibility: Visibility) -> str | None:
    """Say why the best reading is not good enough, unless it is."""
    pupil, iris = eye.pupil.boundary, eye.limbus.boundary
    if eye.pupil.support < LEAST_PUPIL_SUPPORT:
        return "no pupil found: nothing dark has a clear round edge"
    if (
        eye.limbus.support < LEAST_LIMBUS_SUPPORT
        or pupil.radius > MOST_DILATION * iris.radius
        or not iris.encloses(pupil)
    ):
        return "no iris found: the likeliest pupil has no limbus round it"
    if eye.likeness / (1 + (visibility.roughness / HALF_ROUGH) ** 2) < LEAST_LIKENESS:
        return "no iris found: the likeliest place does not look like an open eye"
    if iris.radius < LEAST_IRIS_RADIUS:
        return (
            f"no iris large enough: the likeliest is {int(2 * iris.radius)} pixels across, "
            f"and {2 * LEAST_IRIS_RADIUS} are needed"
        )
    return None
