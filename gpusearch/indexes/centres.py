"""Each template's keypoint descriptors, reduced by k-means to a few centres.

The labels of k-means are arbitrary. Here every template starts from one shared codebook, so that
centre i of one template can be compared with centre i of another.
"""

from typing import NamedTuple

import numpy as np

from gpusearch.imaging.keypoints import DESCRIPTOR_LENGTH, unpack_keypoints

_TRAINING_ROUNDS = 15
_TEMPLATE_ROUNDS = 3  # By then a hundred points have all but settled.


class Clusters(NamedTuple):
    """The m clusters of each of n templates. An empty cluster's centre means nothing."""

    centres: np.ndarray  # float32 (n, m, 64).
    spreads: np.ndarray  # float32 (n, m, 64): the members' standard deviation.
    occupied: np.ndarray  # bool (n, m).


def train_codebook(keypoints: np.ndarray, m: int) -> np.ndarray:
    """Return m words, float32 (m, 64), for the packed keypoints of some templates."""
    descriptors = unpack_keypoints(keypoints).descriptors
    seeds = np.random.default_rng(0).choice(descriptors, m, replace=len(descriptors) < m)
    used = np.ones((1, len(descriptors)), bool)
    return _k_means(descriptors[None], used, seeds, _TRAINING_ROUNDS).centres[0]


def cluster(keypoints: np.ndarray, codebook: np.ndarray) -> Clusters:
    """Cluster each template's packed keypoints, uint8 (n, points, 20), on their own."""
    used = keypoints[..., 0] > 0
    descriptors = np.zeros((*used.shape, DESCRIPTOR_LENGTH), np.float32)
    descriptors[used] = unpack_keypoints(keypoints).descriptors
    return _k_means(descriptors, used, codebook, _TEMPLATE_ROUNDS)


def _k_means(points: np.ndarray, used: np.ndarray, seeds: np.ndarray, rounds: int) -> Clusters:
    """Lloyd's algorithm on n sets at once. `points` is (n, points, 64), and `used` (n, points)."""
    centres, labels = seeds[None], np.arange(len(seeds))[:, None]
    for _ in range(rounds):
        # The squared distance, less the point's own squared length, which decides nothing.
        costs = np.square(centres).sum(axis=2)[:, None] - 2 * (points @ centres.mT)
        members = (costs.argmin(axis=2)[:, None] == labels) & used[:, None]
        counts = members.sum(axis=2, keepdims=True, dtype=np.float32)
        shares = members / np.maximum(counts, 1)
        centres = np.where(counts > 0, shares @ points, centres)
    variances = shares @ np.square(points) - np.square(centres)
    return Clusters(centres, np.sqrt(np.maximum(variances, 0)), counts[..., 0] > 0)
