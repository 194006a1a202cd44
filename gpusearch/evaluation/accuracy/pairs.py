"""Compare every probe with every live template, and keep only what a report needs.

Pairs are `HIT` records, numbered by probe and by the gallery's row.
"""

from collections.abc import Iterator

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT
from gpusearch.evaluation.truth import Truth
from gpusearch.fleet import Query
from gpusearch.scoring import Matcher
from gpusearch.search.indexing import Progress
from gpusearch.search.resident import Resident

_GATHERED = 2048  # Rows that are copied out at a time.


class Pairs:
    def __init__(self, resident: Resident, truth: Truth) -> None:
        truth.check_current(resident.snapshot)
        self.truth, self.matcher, self._resident = truth, resident.matcher, resident

    def genuine(self, progress: Progress) -> np.ndarray:
        """Every pair of mates. One that is not comparable has no bits, and an infinite score."""
        batches = self._batches(self.matcher, progress)
        return np.concatenate([self._mates(numbers, query) for numbers, query in batches])

    def sample(self, most: int, seed: int, progress: Progress) -> np.ndarray:
        """The comparable impostor pairs, or each probe's with an equal number of random rows."""
        snapshot, random = self._resident.snapshot, np.random.default_rng(seed)
        count = min(max(most // len(self.truth.probes), 1), len(snapshot))
        parts = []
        for numbers, query in self._batches(self.matcher, progress):
            rows = snapshot.live_rows(np.sort(random.choice(len(snapshot), count, replace=False)))
            for pairs in self._listed(numbers, query, rows):
                parts.append(pairs[(pairs["bits"] > 0) & ~self.are_mates(pairs)])
        return np.concatenate(parts)

    def closest(self, ranks: int, progress: Progress) -> np.ndarray:
        """Each probe's first `ranks` candidates in order, and on to its closest non-mate."""
        resident, parts = self._resident, []
        mates = self.truth.count_mates(self.truth.is_real)
        for numbers, query in self._batches(self.matcher, progress):
            k = max(ranks, int(mates[numbers].max()) + 1)
            hits = query.closest(resident.everything, k=k, deleted=resident.snapshot.deleted)
            hits["probe"] = numbers[hits["probe"]]
            parts.append(hits)
        return np.concatenate(parts)

    def impostors(
        self, matcher: Matcher, bins: Bins, progress: Progress
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of probes, with counts of their impostors by overlap and score."""
        resident = self._resident
        for numbers, query in self._batches(matcher, progress):
            counts = query.tally(resident.everything, bins)
            for rows in _chunks(resident.snapshot.deleted):
                counts -= query.tally([resident.gather(rows)], bins)
            mates = self._mates(numbers, query)
            mates["probe"] -= int(numbers[0])
            bins.add(mates[mates["bits"] > 0], counts, -1)
            yield numbers, counts

    def are_mates(self, pairs: np.ndarray) -> np.ndarray:
        return self.truth.is_mate(pairs["probe"], pairs["row"])

    def _batches(self, matcher: Matcher, progress: Progress) -> Iterator[tuple[np.ndarray, Query]]:
        probes = self.truth.probes
        size = min(matcher.batch_size, self.matcher.batch_size)  # The latter heeds a memory limit.
        for start in range(0, len(probes), size):
            progress(start / len(probes))
            batch = probes[start : start + size]
            yield start + np.arange(len(batch)), self._resident.fleet.query(matcher, batch)

    def _mates(self, numbers: np.ndarray, query: Query) -> np.ndarray:
        listed = self._listed(numbers, query, self.truth.mate_rows(numbers))
        return np.concatenate([np.empty(0, HIT), *(part[self.are_mates(part)] for part in listed)])

    def _listed(self, numbers: np.ndarray, query: Query, rows: np.ndarray) -> Iterator[np.ndarray]:
        for chunk in _chunks(rows):
            table = query.table(self._resident.gather(chunk))
            table["probe"], table["row"] = numbers[:, None], chunk
            table["score"][table["bits"] == 0] = np.inf
            yield table.ravel()


def best_of_each(pairs: np.ndarray, probes: int) -> np.ndarray:
    """Each probe's closest pair. A probe with none gets no bits, and an infinite score."""
    ordered = pairs[np.lexsort((pairs["row"], pairs["score"], pairs["probe"]))]
    found, first = np.unique(ordered["probe"], return_index=True)
    best = np.zeros(probes, HIT)
    best["probe"], best["score"] = np.arange(probes), np.inf
    best[found] = ordered[first]
    return best


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _GATHERED] for start in range(0, len(rows), _GATHERED))
