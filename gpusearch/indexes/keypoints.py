"""An inverted file over SIFT descriptors and their places on the iris.

FAISS learns the vocabulary and finds each descriptor's words. A word is filed by radial band, and a
signature of 64 signs tells apart the descriptors within it.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpusearch.imaging.keypoints import DESCRIPTOR_LENGTH, unpack_keypoints
from gpusearch.indexes.contract import Arrays, Corpus, Shortlist, StoredIndex, expect
from gpusearch.indexes.inverted import InvertedLists, build_lists
from gpusearch.indexes.lists import ANGLES, Features
from gpusearch.templates import Templates

_STRIP_ROWS, _STRIP_COLUMNS = 64, 512
_BAND = 4  # Rows of the strip.
_BANDS = _STRIP_ROWS // _BAND
_WORD_LENGTH = 32  # Leading components, which decide the word.
_FEWEST_POINTS = 12
_DRIFT = 3  # Rows by which a point may move between captures.
_SLACK = 4  # Angles by which it may move.
# Of two signatures, by the bits that differ. Sums of multiples of 2 ** -32 are exact up to two
# million, so they do not depend on the order in which a cluster's matches arrive.
_LIKENESS = np.round(np.exp(-((np.arange(65) / 14) ** 2)) * 2**32) / 2**32


@dataclass
class KeypointIndex(StoredIndex):
    kind = "keypoints"
    columns = ("keypoints",)

    words: int = 12  # Looked up for each of the probe's points.
    radius: int = 22  # Signature bits that may differ.

    def compute(self, corpus: Corpus) -> Arrays:
        import faiss

        size = 2 ** min(max(round(math.log2(len(corpus)) / 2), 3), 12)
        descriptors = unpack_keypoints(
            corpus.sample(2 * size + 500).column("keypoints")
        ).descriptors
        # Halfway to white: fully whitened, the weak components' noise would decide the signs.
        mean = descriptors.mean(axis=0)
        variances, axes = np.linalg.eigh((descriptors - mean).T @ (descriptors - mean))
        projection = (axes * np.maximum(variances, 1e-3 * variances[-1] + 1e-9) ** -0.25)[:, ::-1]
        training = np.ascontiguousarray((descriptors - mean) @ projection[:, :_WORD_LENGTH])
        means = faiss.Kmeans(
            _WORD_LENGTH, min(size, len(training)), niter=10, min_points_per_centroid=1
        )
        means.train(training)
        random = np.random.default_rng(0).standard_normal((DESCRIPTOR_LENGTH, DESCRIPTOR_LENGTH))
        model = {
            "mean": mean,
            "projection": np.ascontiguousarray(projection),
            "vocabulary": np.asarray(means.centroids),
            "rotation": np.linalg.qr(random).Q.astype(np.float32),
        }
        vocabulary = _Vocabulary(model)

        def describe(batch: Templates) -> tuple[np.ndarray, Features]:
            packed = batch.column("keypoints")
            points = unpack_keypoints(packed)
            words, signatures = vocabulary.describe(points.descriptors, 1)
            words = words[:, 0] * _BANDS + np.minimum(points.rows // _BAND, _BANDS - 1)
            counts = np.count_nonzero(packed[..., 0], axis=1)
            return counts, Features(words, _angles(points.columns), signatures[:, 0])

        return model | build_lists(corpus, describe, len(vocabulary) * _BANDS, np.uint64)

    def attach(self, arrays: Arrays, corpus: Corpus) -> None:
        self._vocabulary, self._templates = _Vocabulary(arrays), len(corpus)
        words = len(self._vocabulary) * _BANDS
        self._lists = InvertedLists(arrays, words, np.uint64, corpus, slack=_SLACK)

    def shortlist(self, probe: Templates, size: int) -> Shortlist | None:
        return self.shortlists(probe, size)[0]

    def shortlists(self, probes: Templates, size: int) -> list[Shortlist | None]:
        asked = [*map(self._lookups, probes)]
        matches = self._lists.matches([each and each[0] for each in asked], self.radius)
        return [
            each and self._vote(found, each[1], size)
            for each, found in zip(asked, matches, strict=True)
        ]

    def _lookups(self, probe: Templates) -> tuple[Features, np.ndarray] | None:
        """And the point that each is for."""
        points = unpack_keypoints(probe.column("keypoints"))
        if len(points.rows) < _FEWEST_POINTS:
            return None
        words, signatures = self._vocabulary.describe(points.descriptors, min(self.words, 200))
        lowest, highest = ((points.rows[:, None] + drift) // _BAND for drift in (-_DRIFT, _DRIFT))
        point, band = np.nonzero((lowest <= np.arange(_BANDS)) & (np.arange(_BANDS) <= highest))
        lookups = Features(
            (words[point] * _BANDS + band[:, None]).astype(np.uint32),
            _angles(points.columns)[point, None].astype(np.uint8),
            signatures[point],
        )
        return lookups, point.repeat(words.shape[1])

    def _vote(self, matches: np.ndarray, points: np.ndarray, size: int) -> Shortlist:
        # A point that resembles many templates says little about any of them.
        likeness, voters = _LIKENESS[matches["distance"]], points[matches["lookup"]]
        commonness = np.bincount(voters, likeness)[voters] / self._templates
        return self._lists.vote(matches, np.log1p(10 * likeness / (1 + 1000 * commonness)), size)


class _Vocabulary:
    def __init__(self, arrays: Arrays) -> None:
        length = DESCRIPTOR_LENGTH
        self._mean = expect(arrays, "mean", np.float32, length)
        self._projection = expect(arrays, "projection", np.float32, length, length)
        self._centres = expect(arrays, "vocabulary", np.float32, None, _WORD_LENGTH)
        self._rotation = expect(arrays, "rotation", np.float32, length, length)
        self._rotated_centres = self._centres @ self._rotation[:_WORD_LENGTH]

    def __len__(self) -> int:
        return len(self._centres)

    def describe(self, descriptors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each descriptor's `count` nearest words, and its signature within each of them."""
        import faiss

        vectors = (descriptors - self._mean) @ self._projection
        leading = np.ascontiguousarray(vectors[:, :_WORD_LENGTH])
        # OpenMP's threads would go on spinning on the cores that the next step needs. The setting
        # is the calling thread's own.
        threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        _, words = faiss.knn(leading, self._centres, min(count, len(self)))
        faiss.omp_set_num_threads(threads)
        signs = (vectors @ self._rotation)[:, None] > self._rotated_centres[words]
        return words, np.packbits(signs, axis=2).view(np.uint64)[..., 0]


def _angles(columns: np.ndarray) -> np.ndarray:
    return columns % _STRIP_COLUMNS * ANGLES // _STRIP_COLUMNS
