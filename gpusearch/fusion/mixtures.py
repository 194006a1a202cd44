"""The likelihood ratio of two Gaussian mixtures (Nandakumar et al. 2008), on distances.

Covariances are diagonal, so a missing source is left out exactly. Correlation between sources shows
in where the components lie.
"""

import math
from dataclasses import dataclass

import numpy as np

_SIZES = 1, 2, 4, 8
_ROUNDS = 100
_SETTLED = 1e-4  # Nats gained for each sample in a round.
# As a share of the impostors' spread. A narrower component could sit on one whole-numbered score.
_NARROWEST = 0.25


@dataclass(frozen=True, eq=False)
class Mixture:
    shares: np.ndarray  # (components,)
    means: np.ndarray  # (components, sources)
    spreads: np.ndarray  # Standard deviations, like `means`.

    def __post_init__(self) -> None:
        fits = self.means.shape == self.spreads.shape == (len(self.shares), self.means.shape[1])
        if not (fits and self.shares.ndim == 1 and min(self.shares.min(), self.spreads.min()) > 0):
            raise ValueError("not a mixture")

    def log_density(self, low: np.ndarray, high: np.ndarray, *, highest: bool) -> np.ndarray:
        """A bound on it from `low` to `high`, each `(sources, n)`. Exact where they are equal."""
        below, above = low - self.means[..., None], self.means[..., None] - high
        gaps = np.maximum(below, above).clip(0) if highest else np.minimum(below, above)
        return np.logaddexp.reduce(self.log_parts(gaps))

    def log_parts(self, gaps: np.ndarray) -> np.ndarray:
        """Each component's part of the density, given `(components, sources, n)` gaps to it."""
        spreads = self.spreads[..., None]
        terms = (gaps / spreads) ** 2 / 2 + np.log(spreads * math.sqrt(2 * math.pi))
        return np.log(self.shares)[:, None] - np.nansum(terms, axis=1)


@dataclass(frozen=True, eq=False)
class LikelihoodRatio:
    genuine: Mixture
    impostor: Mixture

    @classmethod
    def train(cls, genuine: np.ndarray, impostor: np.ndarray) -> "LikelihoodRatio":
        narrowest = _NARROWEST * np.nanstd(impostor, axis=0)
        return cls(_best_mixture(genuine, narrowest), _best_mixture(impostor, narrowest))

    def least(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The log odds against a match."""
        against = self.impostor.log_density(low, high, highest=False)
        return against - self.genuine.log_density(low, high, highest=True)


def _best_mixture(samples: np.ndarray, narrowest: np.ndarray) -> Mixture:
    """Doubles the components for as long as the Bayesian information criterion improves."""
    count, sources = samples.shape
    fits = list[tuple[float, Mixture]]()
    for size in _SIZES:
        mixture, likelihood = _fit(np.ascontiguousarray(samples.T), size, narrowest)
        cost = size * (2 * sources + 1) * math.log(count) - 2 * likelihood
        if fits and cost >= fits[-1][0]:
            break
        fits.append((cost, mixture))
    return fits[-1][1]


def _fit(samples: np.ndarray, size: int, narrowest: np.ndarray) -> tuple[Mixture, float]:
    """Expectation and maximisation on `(sources, n)`. Also returns the log likelihood."""
    is_there, values = (samples == samples).astype(float), np.nan_to_num(samples)
    count, spreads = samples.shape[1], np.maximum(np.nanstd(samples, axis=1), narrowest)
    centre = np.nanmean(samples, axis=1)
    starts = samples.T[np.random.default_rng(0).choice(count, size, replace=False)]
    means = np.where(starts == starts, starts, centre)
    mixture, best = Mixture(np.full(size, 1 / size), means, np.tile(spreads, (size, 1))), -np.inf
    for _ in range(_ROUNDS):
        parts = mixture.log_parts(samples - mixture.means[..., None])
        peaks = parts.max(axis=0)
        claims = np.exp(parts - peaks) + 1e-300  # So that no component is ever empty.
        totals = claims.sum(axis=0)
        earlier, best = best, float((peaks + np.log(totals)).sum())
        if best - earlier < _SETTLED * count:
            break
        claims /= totals
        masses = claims @ is_there.T
        means = claims @ values.T / masses
        squares = np.einsum("kn,sn,ksn->ks", claims, is_there, (values - means[..., None]) ** 2)
        spreads = np.maximum(np.sqrt(squares / masses), narrowest)
        mixture = Mixture(claims.mean(axis=1), means, spreads)
    return mixture, best
