"""Rules that need no training. Their sources must share one scale."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from gpusearch.fusion.contract import Fusion, as_scores, as_weights


class _Rising(Fusion):
    """A rule under which no source's rise lowers the fused score."""

    def least(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self.fuse(low)


class Mean(_Rising):
    """The mean of the scores that are there. With `weights`, their weighted sum."""

    def __init__(self, weights: ArrayLike | None = None) -> None:
        self.weights = None if weights is None else as_weights(weights)
        self.name = "mean"
        if self.weights is not None:
            self.name = f"weighted:{','.join(f'{weight:g}' for weight in self.weights)}"

    def fuse(self, scores: ArrayLike) -> np.ndarray:
        scores = as_scores("scores", scores, None if self.weights is None else len(self.weights))
        weights = np.ones(scores.shape[-1]) if self.weights is None else self.weights
        total = worth = np.zeros(scores.shape[:-1])
        # Source by source, since NumPy is slow to reduce a short last axis.
        for source, weight in zip(np.moveaxis(scores, -1, 0), weights, strict=True):
            is_there = source == source
            total, worth = total + np.where(is_there, weight * source, 0), worth + weight * is_there
        return total / np.where(worth > 0, worth, np.nan)


class Minimum(_Rising):
    """OR for distances: one close source is enough. AND for similarities."""

    name = "min"

    def fuse(self, scores: ArrayLike) -> np.ndarray:
        return functools.reduce(np.fmin, np.moveaxis(as_scores("scores", scores), -1, 0))


class Maximum(_Rising):
    """AND for distances: every source that is there must be close. OR for similarities."""

    name = "max"

    def fuse(self, scores: ArrayLike) -> np.ndarray:
        return functools.reduce(np.fmax, np.moveaxis(as_scores("scores", scores), -1, 0))
