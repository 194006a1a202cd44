"""Mehrotra's indexes, as baselines: m trees, of which tree i holds centre i of every template.

The kinds differ only in what a tree retrieves for the probe's centre. Of that, the p nearest vote.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpusearch.errors import InputError
from gpusearch.imaging.keypoints import DESCRIPTOR_LENGTH, ENROLLED_KEYPOINTS
from gpusearch.indexes import kdb
from gpusearch.indexes.centres import cluster, train_codebook
from gpusearch.indexes.contract import Arrays, Corpus, Shortlist, StoredIndex, expect, likeliest
from gpusearch.templates import Templates

_TRAINING_TEMPLATES = 256
# Added to a distance before it is inverted, so that one coincidence cannot outvote all the trees.
_SOFTENING = 0.1
# The rounding error of a stored descriptor's values. With it, a cluster of one still has a box.
_ROUNDING = 0.34 / DESCRIPTOR_LENGTH**0.5

# A tree: from the centre and spread of a probe's cluster to row numbers of the tree's own centres.
Retrieve = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass
class _TreeIndex(StoredIndex):
    columns = ("keypoints",)
    build_settings = ("m",)
    has_bounded_shortlist = True  # At most m * p templates.
    _kept: ClassVar[tuple[str, ...]] = ("centres",)  # What `_plant` needs of each cluster.

    m: int = 32  # Centres of a template, and so trees.
    p: int = 10  # Neighbours that vote in each tree.

    def __post_init__(self) -> None:
        if self.m > ENROLLED_KEYPOINTS:
            raise InputError(
                f"{self.kind}'s m must be at most {ENROLLED_KEYPOINTS}, the keypoints of a template"
            )

    @abstractmethod
    def _plant(self, clusters: Arrays) -> Retrieve:
        """Build one tree. Each array that `_kept` names is (clusters, 64), and is not empty."""

    def compute(self, corpus: Corpus) -> Arrays:
        codebook = train_codebook(corpus.sample(_TRAINING_TEMPLATES).column("keypoints"), self.m)
        shape, done = (len(corpus), self.m), 0
        arrays = {name: np.empty((*shape, DESCRIPTOR_LENGTH), np.float32) for name in self._kept}
        arrays["occupied"] = np.empty(shape, np.uint8)
        for batch in corpus.batches(256):
            clusters = cluster(batch.column("keypoints"), codebook)
            for name, array in arrays.items():
                array[done : done + len(batch)] = getattr(clusters, name)
            done += len(batch)
        return {"codebook": codebook, **arrays}

    def attach(self, arrays: Arrays, corpus: Corpus) -> None:
        shape = len(corpus), self.m
        kept = {name: _expect_vectors(arrays, name, *shape) for name in self._kept}
        self._codebook, self._centres = _expect_vectors(arrays, "codebook", self.m), kept["centres"]
        self._trees: dict[int, tuple[np.ndarray, Retrieve]] = {}
        for i, occupied in enumerate(expect(arrays, "occupied", np.uint8, *shape).T):
            if len(positions := np.flatnonzero(occupied)):
                clusters = {name: array[positions, i] for name, array in kept.items()}
                self._trees[i] = positions, self._plant(clusters)

    def shortlist(self, probe: Templates, size: int) -> Shortlist | None:
        keypoints = probe.column("keypoints")
        if np.count_nonzero(keypoints[..., 0]) < self.m:
            return None
        (centres,), (spreads,), (occupied,) = cluster(keypoints, self._codebook)
        votes = np.zeros(len(self._centres))
        for i, (positions, retrieve) in self._trees.items():
            if occupied[i]:
                found = positions[np.sort(retrieve(centres[i], spreads[i]))]
                distances = np.linalg.norm(self._centres[found, i] - centres[i], axis=1)
                nearest, weights = likeliest(found, 1 / (distances + _SOFTENING), self.p)
                votes[nearest] += weights
        voted = np.flatnonzero(votes)
        return likeliest(voted, votes[voted], size)


@dataclass
class KdTreeIndex(_TreeIndex):
    """Retrieves the p nearest centres within a radius."""

    kind = "kdtree"

    R: float = 1.0  # The radius, which is exclusive. No two centres are more than 2 apart.

    def _plant(self, clusters: Arrays) -> Retrieve:
        from scipy.spatial import KDTree

        tree = KDTree(clusters["centres"])
        ranks = 1 + np.arange(min(self.p, tree.n))

        def retrieve(centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
            distances, found = tree.query(centre, ranks, distance_upper_bound=self.R)
            return found[np.isfinite(distances)]

        return retrieve


@dataclass
class KdbTreeIndex(_TreeIndex):
    """Retrieves all of every point page that a box round the probe's centre meets."""

    kind = "kdbtree"

    R: float = 0.1  # Half the box's side. At 0 the box is a point, and usually meets one page.
    page: int = 32  # The most entries on a page.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.page < 2:
            raise InputError(f"{self.kind}'s page must hold at least 2 entries")

    def _plant(self, clusters: Arrays) -> Retrieve:
        root = kdb.load(clusters["centres"], self.page)

        def retrieve(centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
            pages = root.search(centre - self.R, centre + self.R)
            return np.concatenate([page.members for page in pages])

        return retrieve


@dataclass
class RTreeIndex(_TreeIndex):
    """Retrieves the clusters whose boxes overlap the probe's: the coarse stage, before the vote."""

    kind = "rtree"
    _kept = "centres", "spreads"

    R: float = 2.0  # Half a box's side, in standard deviations of its cluster.

    def _plant(self, clusters: Arrays) -> Retrieve:
        from rtree.index import Index, Property

        lows, highs = self._box(clusters["centres"], clusters["spreads"])
        properties = Property(dimension=DESCRIPTOR_LENGTH)
        tree = Index((np.arange(len(lows)), lows, highs), properties=properties)
        lock = threading.Lock()  # Even a search changes libspatialindex's pools of nodes.

        def retrieve(centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
            with lock:
                return tree.intersection_v(*self._box(centre[None], spread[None]))[0]

        return retrieve

    def _box(self, centres: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        reach = self.R * np.hypot(spreads, _ROUNDING)
        return centres - reach, centres + reach


def _expect_vectors(arrays: Arrays, name: str, *shape: int) -> np.ndarray:
    """Means and deviations of unit vectors lie within 1 of zero. NaN would derail a tree."""
    vectors = expect(arrays, name, np.float32, *shape, DESCRIPTOR_LENGTH)
    if not -1 <= vectors.min() <= vectors.max() <= 1:
        raise ValueError(f"its {name} are out of range")
    return vectors
