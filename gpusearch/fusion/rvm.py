"""One relevance vector machine (Tipping 2001) on one source's distances."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

_CANDIDATES = 32  # At most about so many scores are offered as vectors.
_ROUNDS, _NEWTON_STEPS = 100, 25
# Precisions of the weights' priors. The lowest keeps the weights finite when the classes are
# apart; past the highest a weight is nothing, and its vector is dropped.
_LOOSEST, _TIGHTEST = 1e-4, 1e3


@dataclass(frozen=True, eq=False)
class Machine:
    """The log odds of a match are `bias + sum(weights * exp(-((x - vectors) / width)^2 / 2))`."""

    vectors: np.ndarray
    weights: np.ndarray
    bias: float
    width: float

    def __post_init__(self) -> None:
        if self.vectors.shape != (len(self.weights),) or self.weights.ndim != 1 or self.width <= 0:
            raise ValueError("not a machine")

    def log_odds(self, scores: np.ndarray) -> np.ndarray:
        odds = np.full(len(scores), self.bias)
        # No matrix product: its rounding depends on the batch, and equal scores must tie.
        for kernel, weight in zip(
            _kernels(self.vectors, scores, self.width), self.weights, strict=True
        ):
            odds += weight * kernel
        return odds

    def most_log_odds(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The higher end, plus as much as the kernels' curvature can add between the ends."""
        bulge = abs(self.weights).sum() * ((high - low) / self.width) ** 2 / 8
        return np.maximum(self.log_odds(low), self.log_odds(high)) + bulge


def fit(genuine: np.ndarray, impostor: np.ndarray, width: float) -> tuple[Machine, np.ndarray]:
    """Returns the machine, and those of its relevance vectors that are impostors' scores."""
    scores = np.concatenate([genuine, impostor])
    is_genuine = np.arange(len(scores)) < len(genuine)
    chosen = _candidates(scores, width)
    design = np.vstack([np.ones(len(scores)), _kernels(scores[chosen], scores, width)])
    weights, precisions = np.zeros(len(design)), np.full(len(design), 0.01)
    for _ in range(_ROUNDS):
        precisions[0] = _LOOSEST  # The bias always stays.
        weights, variances = _most_probable(design, is_genuine, weights, precisions)
        needed = (1 - precisions * variances).clip(1e-12) / (weights**2).clip(1e-24)
        earlier, precisions = precisions, needed.clip(_LOOSEST)
        is_kept = precisions < _TIGHTEST
        is_kept[0] = True
        if not is_kept.all():
            design, weights, precisions = design[is_kept], weights[is_kept], precisions[is_kept]
            chosen = chosen[is_kept[1:]]
        elif (abs(np.log(precisions / earlier))[1:] < 0.02).all():
            break
    machine = Machine(scores[chosen], weights[1:], float(weights[0]), width)
    return machine, machine.vectors[~is_genuine[chosen]]


def _candidates(scores: np.ndarray, width: float) -> np.ndarray:
    """One score at random from each short stretch. Close ones have almost the same kernel."""
    order = np.random.default_rng(0).permutation(len(scores))
    stretch = max(width / 4, np.ptp(scores) / _CANDIDATES)
    return order[np.unique(scores[order] // stretch, return_index=True)[1]]


def _kernels(vectors: np.ndarray, scores: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-(((scores - vectors[:, None]) / width) ** 2) / 2)


def _most_probable(
    design: np.ndarray, is_genuine: np.ndarray, weights: np.ndarray, precisions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method. Returns the weights, and their variances in Laplace's approximation."""

    def cost(weights: np.ndarray) -> float:
        odds = weights @ design
        return np.logaddexp(0, odds).sum() - odds @ is_genuine + precisions @ weights**2 / 2

    for _ in range(_NEWTON_STEPS):
        posteriors = expit(weights @ design)
        slope = design @ (is_genuine - posteriors) - precisions * weights
        curvature = design * (posteriors * (1 - posteriors)) @ design.T + np.diag(precisions)
        covariance = np.linalg.inv(curvature)
        step = covariance @ slope
        if (gain := slope @ step) < 0.01:
            return weights + step, covariance.diagonal()
        if gain > 0.25:  # So far from the optimum, a whole step may overshoot.
            before = cost(weights)
            while cost(weights + step) > before:
                step /= 2
        weights = weights + step
    return weights, covariance.diagonal()
