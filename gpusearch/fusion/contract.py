"""What a fusion rule must do: turn one score from each source into one score."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from gpusearch.errors import InputError


class Fusion(ABC):
    """A source is an eye, a finger or a matcher. Scores are `(..., sources)`, NaN where missing."""

    name: str = "custom"

    @abstractmethod
    def fuse(self, scores: ArrayLike) -> np.ndarray:
        """Return a distance for distances, a similarity for similarities, and NaN for all NaN."""

    def least(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return no more than `fuse` gives to any scores from `low` to `high`, which may be inf.

        It lets an exact search pass over subjects. This default lets it pass over none.
        """
        return np.full(low.shape[:-1], -np.inf)


def as_scores(name: str, values: ArrayLike, sources: int | None = None) -> np.ndarray:
    """Return `values` as float64, provided that they are scores of so many sources."""
    try:
        scores = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers, with NaN where missing") from None
    if not scores.ndim or not scores.shape[-1] or sources not in (None, scores.shape[-1]):
        raise InputError(
            f"{name} must have the shape (n, {sources or 'sources'}), not {scores.shape}"
        )
    if np.isinf(scores).any():
        raise InputError(f"{name} must be finite; mark a missing score with NaN")
    return scores


def as_weights(values: ArrayLike, sources: int | None = None) -> np.ndarray:
    """Return one positive share for each source. They sum to 1."""
    weights = as_scores("weights", values)
    if weights.ndim != 1 or sources not in (None, len(weights)) or not (weights > 0).all():
        raise InputError(f"weights must be one positive number for each source, not {values!r}")
    weights = np.ldexp(weights, -np.frexp(weights.max())[1])  # Exact, and the sum stays finite.
    return weights / weights.sum()
