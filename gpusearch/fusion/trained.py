"""Rules that learn from genuine and impostor scores."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from gpusearch.errors import InputError
from gpusearch.fusion.contract import Fusion, as_scores, as_weights
from gpusearch.fusion.machines import VARIANTS, Posteriors
from gpusearch.fusion.mixtures import LikelihoodRatio

TRAINED = "llr", *VARIANTS
FEWEST_SCORES = 10  # Of each class, from each source.
_BLOCK = 1 << 13  # Rows at a time, so that their products with a model's parts stay small.


@dataclass(frozen=True, eq=False)
class Trained(Fusion):
    """Gives the log odds against a match for distances, and in favour of one for similarities."""

    name: str = field()  # With no default, unlike the contract's.
    similarities: bool
    # What the scores were measured under, in the trainer's words. A user of the rule checks it.
    conditions: dict[str, str]
    # Distances are clipped to these. Beyond them a fitted curve is free to turn round, and would
    # reject a perfect match or accept a pair for being unusually far apart.
    closest: np.ndarray
    farthest: np.ndarray
    model: LikelihoodRatio | Posteriors

    def fuse(self, scores: ArrayLike) -> np.ndarray:
        sign = -1 if self.similarities else 1
        distances = sign * as_scores("scores", scores, len(self.closest))
        return sign * self._least(distances, distances)

    def least(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return super().least(low, high) if self.similarities else self._least(low, high)

    def _least(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        shape, sources = low.shape[:-1], len(self.closest)
        low, high = low.reshape(-1, sources), high.reshape(-1, sources)
        fused, rows = np.full(len(low), np.nan), np.flatnonzero(~np.isnan(low).all(axis=1))
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            ends = (end[block].clip(self.closest, self.farthest).T.copy() for end in (low, high))
            fused[block] = self.model.least(*ends)
        return fused.reshape(shape)


def train(
    rule: str,
    genuine: ArrayLike,
    impostor: ArrayLike,
    *,
    similarities: bool = False,
    weights: ArrayLike | None = None,
    conditions: dict[str, str] | None = None,
) -> Trained:
    """Train one of `TRAINED` on scores of the shape `(n, sources)`, with NaN where missing.

    Scores are distances unless they are said to be `similarities`. `weights` are those of the
    machines' posteriors, equal by default. The same scores always give the same rule.
    """
    if rule not in TRAINED:
        raise InputError(f"the rules that can be trained are {', '.join(TRAINED)}, not {rule!r}")
    mates, others = _as_distances(genuine, impostor, similarities)
    sources = mates.shape[1]
    model: LikelihoodRatio | Posteriors
    if rule in VARIANTS:
        shares = as_weights(np.ones(sources) if weights is None else weights, sources)
        model = Posteriors.train(rule, mates, others, shares)
    elif weights is None:
        model = LikelihoodRatio.train(mates, others)
    else:
        raise InputError(f"{rule} weighs the sources by itself; give it no weights")
    ends = np.nanmin(mates, axis=0), np.nanmedian(others, axis=0)
    noted = {str(name): str(value) for name, value in (conditions or {}).items()}
    return Trained(rule, bool(similarities), noted, *ends, model)


def decidability_weights(
    genuine: ArrayLike, impostor: ArrayLike, *, similarities: bool = False
) -> np.ndarray:
    """Weights for `Mean` in proportion to each source's d'."""
    mates, others = _as_distances(genuine, impostor, similarities)
    gaps = np.nanmean(others, axis=0) - np.nanmean(mates, axis=0)
    return as_weights(gaps / np.sqrt(np.nanvar(mates, axis=0) + np.nanvar(others, axis=0)))


def _as_distances(
    genuine: ArrayLike, impostor: ArrayLike, similarities: bool
) -> tuple[np.ndarray, np.ndarray]:
    def usable(name: str, values: ArrayLike, sources: int | None) -> np.ndarray:
        scores = as_scores(f"{name} scores", values, sources)
        if scores.ndim != 2:
            raise InputError(f"{name} scores must have the shape (n, sources), not {scores.shape}")
        is_there = scores == scores
        if (counts := is_there.sum(axis=0)).min() < FEWEST_SCORES:
            raise InputError(
                f"training needs {FEWEST_SCORES} {name} scores from each source, "
                f"and source {counts.argmin()} has {counts.min()}"
            )
        return (-1 if similarities else 1) * scores[is_there.any(axis=1)]

    mates = usable("genuine", genuine, None)
    others = usable("impostor", impostor, mates.shape[1])
    if (is_flat := np.nanmin(others, axis=0) == np.nanmax(others, axis=0)).any():
        raise InputError(f"the impostor scores of source {is_flat.argmax()} are all the same")
    if (is_backward := np.nanmean(mates, axis=0) >= np.nanmean(others, axis=0)).any():
        raise InputError(
            f"the genuine scores of source {is_backward.argmax()} are not "
            f"{'higher' if similarities else 'lower'} than the impostors'; "
            f"check the labels, negate that source, or pass similarities={not similarities}"
        )
    return mates, others
