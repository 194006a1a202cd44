"""Single scores with their labels, kept so that other programs can check the figures."""

from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.truth import Truth
from gpusearch.search.resident import LABELS
from gpusearch.templates import Templates


@dataclass(frozen=True, eq=False)
class Scores:
    """Arrays of pairs, whose field `probe` is a place in `probes` and `row` one in `enrolled`."""

    genuine: np.ndarray  # All that are comparable.
    impostor: np.ndarray  # All, or a sample.
    candidates: np.ndarray  # Of each mated probe in order, down to the last rank.
    mates: np.ndarray  # The closest of each mated probe.
    probes: Templates
    enrolled: Templates  # Labels only.


def label(
    truth: Truth,
    genuine: np.ndarray,
    impostor: np.ndarray,
    candidates: np.ndarray,
    mates: np.ndarray,
) -> Scores:
    rows = np.unique(np.concatenate([p["row"] for p in (genuine, impostor, candidates, mates)]))

    def renumbered(pairs: np.ndarray) -> np.ndarray:
        pairs = pairs.copy()
        pairs["row"] = rows.searchsorted(pairs["row"])
        return pairs

    return Scores(
        genuine=renumbered(genuine),
        impostor=renumbered(impostor),
        candidates=renumbered(candidates),
        mates=renumbered(mates),
        probes=truth.probes,
        enrolled=truth.snapshot.take(rows, LABELS),
    )
