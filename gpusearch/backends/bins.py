"""Histograms of pairs, by the score and the overlap at their best shift."""

from typing import NamedTuple

import numpy as np

MOST_EDGES = (1 << 20) - 1


class Bins(NamedTuple):
    """Score bin `i` holds `edges[i - 1] < score <= edges[i]`, and one more holds the rest.

    So a running sum counts exactly the pairs that match at each edge. Overlap bin `j` holds
    `bits // step == j`, and the last holds all greater overlaps too.
    """

    edges: np.ndarray  # Rising float32.
    step: int = 1
    overlaps: int = 1

    def empty(self, probes: int) -> np.ndarray:
        return np.zeros((probes, self.overlaps, len(self.edges) + 1), np.int64)

    def add(self, hits: np.ndarray, counts: np.ndarray, weight: int = 1) -> None:
        """Add hits to int64 counts by probe, overlap and score."""
        overlaps = np.minimum(hits["bits"] // self.step, self.overlaps - 1)
        np.add.at(counts, (hits["probe"], overlaps, self.edges.searchsorted(hits["score"])), weight)
