"""Mehrotra's fusion: a machine for each source, and a weighted sum of their posteriors.

The variants differ in which impostors each machine sees. docs/fusion.md says which details are our
reconstruction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpusearch.fusion.rvm import Machine, fit

BATCH = 10_000  # Impostors' scores. Genuine ones are scarce, so every batch has them all.
_SMALLEST_GRANULE = 256
_WIDTH = 0.5  # The kernel's, as a share of the gap between the classes' medians.

_NONE = np.empty(0)


def _plain(genuine: np.ndarray, impostor: np.ndarray, width: float) -> Machine:
    return fit(genuine, impostor, width)[0]


def _incremental(genuine: np.ndarray, impostor: np.ndarray, width: float) -> Machine:
    kept = _NONE
    for batch in _deal(impostor, BATCH):
        machine, kept = fit(genuine, np.concatenate([kept, batch]), width)
    return machine


def _granular(genuine: np.ndarray, impostor: np.ndarray, width: float) -> Machine:
    return fit(genuine, np.concatenate(_distil(genuine, impostor, width)), width)[0]


def _incremental_granular(genuine: np.ndarray, impostor: np.ndarray, width: float) -> Machine:
    kept = tails = _NONE
    for batch in _deal(impostor, BATCH):
        pooled, tail = _distil(genuine, batch, width)
        tails = np.concatenate([tails, tail])
        machine, kept = fit(genuine, np.concatenate([kept, pooled, tails]), width)
    return machine


def _distil(genuine: np.ndarray, impostor: np.ndarray, width: float) -> list[np.ndarray]:
    """The relevance vectors of balanced granules, and the impostors closer than three sigmas."""
    sigmas = (impostor - impostor.mean()) / (impostor.std() or 1)
    is_tail = sigmas < -3
    bands = abs(sigmas[~is_tail]).astype(int)
    # Dealt from a pack that is sorted by band, each granule gets its share of every band.
    pack = impostor[~is_tail][bands.argsort(kind="stable")]
    granules = _deal(pack, max(len(genuine), _SMALLEST_GRANULE))
    vectors = [fit(genuine, granule, width)[1] for granule in granules[1:]]
    # One granule stays whole. Against vectors alone, the few failed mates would claim the bulk.
    return [np.concatenate([granules[0], *vectors]), impostor[is_tail]]


def _deal(scores: np.ndarray, most: int) -> list[np.ndarray]:
    hands = math.ceil(len(scores) / most)
    return [scores[hand::hands] for hand in range(hands)]


VARIANTS: dict[str, Callable[[np.ndarray, np.ndarray, float], Machine]] = {
    "rvm": _plain,
    "irvm": _incremental,
    "grvm": _granular,
    "igrvm": _incremental_granular,
}


@dataclass(frozen=True, eq=False)
class Posteriors:
    machines: list[Machine]
    shares: np.ndarray

    def __post_init__(self) -> None:
        if self.shares.shape != (len(self.machines),) or self.shares.min() <= 0:
            raise ValueError("not one share for each machine")

    @classmethod
    def train(
        cls, variant: str, genuine: np.ndarray, impostor: np.ndarray, shares: np.ndarray
    ) -> "Posteriors":
        machines, random = [], np.random.default_rng(0)
        for mates, others in zip(genuine.T, impostor.T, strict=True):
            mates, others = mates[mates == mates], random.permutation(others[others == others])
            gap = max(np.median(others) - np.median(mates), others.std())
            machines.append(VARIANTS[variant](mates, others, float(_WIDTH * gap)))
        return cls(machines, shares)

    def least(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The summed posterior P as log((1 - P) / P), which neither end rounds away."""
        against = favour = np.full(low.shape[1], -np.inf)
        for source, (machine, share) in enumerate(zip(self.machines, self.shares, strict=True)):
            odds = machine.most_log_odds(*np.nan_to_num([low[source], high[source]]))
            weight = np.where(np.isnan(low[source]), -np.inf, math.log(share))
            against = np.logaddexp(against, weight - np.logaddexp(0, odds))
            favour = np.logaddexp(favour, weight - np.logaddexp(0, -odds))
        return against - favour
