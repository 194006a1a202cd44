"""A k-d-b tree: a k-d tree cut into pages, with all its point pages at one depth.

It is loaded in bulk, from the top down, so no page ever overflows and has to split.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PointPage:
    members: np.ndarray  # Row numbers of the points.

    def search(self, low: np.ndarray, high: np.ndarray) -> list["PointPage"]:
        return [self]


@dataclass(frozen=True)
class RegionPage:
    """Pages whose boxes tile this page's own. A box includes its faces, where ties may lie."""

    children: list["Page"]
    lows: np.ndarray  # (children, dimensions).
    highs: np.ndarray

    def search(self, low: np.ndarray, high: np.ndarray) -> list[PointPage]:
        """The point pages whose boxes meet the box from `low` to `high`: always at least one."""
        met = np.flatnonzero(((self.lows <= high) & (low <= self.highs)).all(axis=1))
        return [page for child in met for page in self.children[child].search(low, high)]


Page = PointPage | RegionPage
_Region = tuple[np.ndarray, np.ndarray, np.ndarray]  # Its members, low corner and high corner.


def load(points: np.ndarray, capacity: int) -> Page:
    """Return the root of a tree whose pages hold up to `capacity` entries, which is 2 or more."""

    def page(region: _Region, height: int) -> Page:
        if height == 0:
            return PointPage(region[0])
        parts = _divide(points, region, -(-len(region[0]) // capacity**height))
        _, lows, highs = zip(*parts, strict=True)
        children = [page(part, height - 1) for part in parts]
        return RegionPage(children, np.array(lows), np.array(highs))

    height = 0
    while capacity ** (height + 1) < len(points):
        height += 1
    far = np.full(points.shape[1], np.inf, points.dtype)
    return page((np.arange(len(points)), -far, far), height)


def _divide(points: np.ndarray, region: _Region, count: int) -> list[_Region]:
    """Cut a region into `count` of equal population, each time across its most varied axis."""
    if count == 1:
        return [region]
    members, low, high = region
    axis = points[members].var(axis=0).argmax()
    members = members[np.argsort(points[members, axis], kind="stable")]
    below, above = np.split(members, [len(members) * (count // 2) // count])
    ceiling, floor = high.copy(), low.copy()
    ceiling[axis] = floor[axis] = (points[below[-1], axis] + points[above[0], axis]) / 2
    return [
        *_divide(points, (below, low, ceiling), count // 2),
        *_divide(points, (above, floor, high), count - count // 2),
    ]
