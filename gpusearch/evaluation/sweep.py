"""Accuracy and speed at each penetration, measured through `Searcher.identify`."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpusearch.evaluation import metrics
from gpusearch.evaluation.results import Setting
from gpusearch.evaluation.truth import Truth
from gpusearch.indexes import Index
from gpusearch.indexes.listed import ListedIndex
from gpusearch.search import Searcher
from gpusearch.search.indexing import BoundIndex, Progress
from gpusearch.search.ranking import shortlist_size

TIMED_PROBES = 100
_WARM_UP_PROBES = 3
_LADDER = 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6
_RUNGS = 5
_LONGEST_SHORTLIST = 10_000  # Beyond this, scoring shortlists would take most of the run.


def default_penetrations(gallery_size: int) -> list[float]:
    fitting = [p for p in _LADDER if shortlist_size(p, gallery_size, 1) <= _LONGEST_SHORTLIST]
    return fitting[:_RUNGS]


def distinct_penetrations(penetrations: Sequence[float], gallery_size: int) -> list[float]:
    """In rising order, and of those that give one shortlist size, only the highest."""
    return list({shortlist_size(p, gallery_size, 1): p for p in sorted(penetrations)}.values())


def measure(
    searcher: Searcher,
    truth: Truth,
    name: str,
    index: str | Index | None,
    penetration: float | None,
    *,
    ranks: int,
    progress: Progress,
) -> Setting:
    """Search with every probe. With no `index` and `penetration`, the search is exact."""
    probes, mated, count = truth.probes, truth.mated, len(truth.snapshot)
    size = shortlist_size(penetration or 1, count, 1)
    k = min(ranks, size)  # A greater k would lengthen the shortlist.
    identify = partial(searcher.identify, k=k, index=index, penetration=penetration)

    found = identify(probes, progress=progress)
    compared = np.array([ranking.compared for ranking in found])
    mate_ranks = np.array([truth.mate_rank(n, ranking) for n, ranking in enumerate(found)])
    is_missed, fallbacks = np.zeros(len(probes), bool), 0
    if index is not None:
        # A ranking settles most probes, which spares them a second query of the index.
        bound, is_whole = searcher.open_index(index), compared == count
        truth.check_current(bound.resident.snapshot)
        for number in mated[(mate_ranks == 0)[mated] & ~is_whole[mated]].tolist():
            is_missed[number] = not reaches_mate(bound, truth, number, size)
        fallbacks = sum(bound.shortlist(probe, size) is None for probe in probes[is_whole])

    seconds = []
    if not isinstance(index, ListedIndex):  # Another program did its work, in unknown time.
        sample = probes[np.random.default_rng(0).permutation(len(probes))[:TIMED_PROBES]]
        for probe in sample[:_WARM_UP_PROBES]:
            identify(probe)
        for probe in sample:
            started = time.perf_counter()
            identify(probe)
            seconds.append(time.perf_counter() - started)

    share = float(compared.mean() / count)
    bin_miss = metrics.error_rate(is_missed[mated], truth.subjects(mated))
    if index is None:
        bin_miss = metrics.Rate(0.0, 0.0, 0.0, 0, len(mated))  # Certain, not estimated.
    return Setting(
        index=name,
        target_penetration=penetration,
        shortlist=None if index is None else size,
        penetration=share,
        bin_miss=bin_miss,
        gamma=metrics.gamma(share, bin_miss.rate),
        fallback=fallbacks / len(probes),
        cmc=metrics.cmc(mate_ranks[mated], k),
        seconds=float(np.mean(seconds)) if seconds else None,
        median_seconds=float(np.median(seconds)) if seconds else None,
    )


def reaches_mate(index: BoundIndex, truth: Truth, probe: int, size: int) -> bool:
    """Whether a search with a shortlist of this size compares the probe with a mate."""
    if (shortlist := index.shortlist(truth.probes[probe], size)) is None:
        return True
    return any(truth.is_mate(probe, rows).any() for rows in (shortlist.positions, index.unindexed))
