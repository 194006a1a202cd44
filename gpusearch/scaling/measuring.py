"""One trial: time searches, watch their memory, and keep the outcome of each probe."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpusearch.evaluation.results import EXACT
from gpusearch.evaluation.sweep import reaches_mate
from gpusearch.evaluation.truth import Truth
from gpusearch.fleet import Fleet
from gpusearch.gallery import Gallery
from gpusearch.scaling.machine import watching_memory
from gpusearch.scaling.plan import Method, Trial
from gpusearch.search import Identification, Searcher
from gpusearch.search.ranking import shortlist_size
from gpusearch.search.searcher import DEFAULT_K
from gpusearch.templates import Templates

# With this many searches, the slowest is beyond the true 99th percentile 19 times in 20.
FEWEST_FOR_TAIL = 300
_FEWEST_SEARCHES, _MOST_SEARCHES = 3, 1000
_TAIL_ALLOWANCE = 10  # Times as long that single probes may take, if that gets them their tail.
_WARM_UP_SHARE = 0.03

Record = dict[str, Any]  # Plain enough for JSON.
Search = Callable[[Templates], Identification]


def open_searcher(gallery: Gallery, trial: Trial, method: Method) -> Searcher:
    return Searcher(
        gallery,
        device=trial.device,
        score=method.score,
        max_shift=trial.max_shift,
        min_bits=method.min_bits,
        threads=method.threads,
        memory_limit=method.memory_limit,
        cluster=method.cluster,
    )


def measure(
    gallery: Gallery, probes: Templates, trial: Trial, method: Method, *, judge: bool
) -> Record:
    """Time each setting; then, if asked to `judge` it, search with every probe."""
    index = None if trial.index == EXACT else trial.index
    with open_searcher(gallery, trial, method) as searcher:
        searcher.identify(probes[0])  # Loads and calibrates.
        fleet, build = searcher.refresh().fleet, {}
        if index:
            with watching_memory(fleet) as peak:
                built = searcher.open_index(index).built
            build = {
                "index_bytes": built.nbytes,
                "build_seconds": built.build_seconds,
                "build_host_bytes": peak.host,
            }
        searches = [
            partial(searcher.identify, fpir=method.fpir, index=index, penetration=share)
            for share in trial.penetrations
        ]
        # Light work first, since a process does not give back all of the memory that it frees.
        timings = [
            [_time(search, probes, batch, method.seconds, fleet) for search in searches]
            for batch in trial.batches
        ]
        settings: list[Record] = [{"timings": list(timed)} for timed in zip(*timings, strict=True)]
        if judge:
            truth = Truth(gallery.snapshot(), probes)
            for setting, search, share in zip(settings, searches, trial.penetrations, strict=True):
                setting["probes"] = _outcomes(searcher, truth, search, index, share)
        calibration = searcher.refresh().calibration
        return {
            "device": searcher.device,
            "build": build,
            "settings": settings,
            "is_calibrated": calibration.model is not calibration.fit.model,
        }


def _time(search: Search, probes: Templates, batch: int, seconds: float, fleet: Fleet) -> Record:
    batches = _batches(probes, batch)
    with watching_memory(fleet) as peak:  # The watcher would disturb a timed search.
        warm = time.perf_counter() + _WARM_UP_SHARE * seconds
        search(next(batches))
        while time.perf_counter() < warm:
            search(next(batches))
    laps = list[float]()
    while wants_another(laps, seconds, batch):
        chosen, started = next(batches), time.perf_counter()
        search(chosen)
        laps.append(time.perf_counter() - started)
    return {"seconds": laps, "memory": vars(peak)}


def wants_another(laps: list[float], seconds: float, batch: int) -> bool:
    count, spent = len(laps), sum(laps)
    if count < _FEWEST_SEARCHES:
        return True
    is_tail_in_reach = spent / count * FEWEST_FOR_TAIL < _TAIL_ALLOWANCE * seconds
    if batch == 1 and count < FEWEST_FOR_TAIL and is_tail_in_reach:
        return True
    return count < _MOST_SEARCHES and spent < seconds


def _batches(probes: Templates, size: int) -> Iterator[Templates]:
    """Mates and strangers mixed, without end."""
    order = np.random.default_rng(0).permutation(len(probes))
    for start in itertools.count(0, size):
        yield probes[order.take(np.arange(start, start + size), mode="wrap")]


def _outcomes(
    searcher: Searcher, truth: Truth, search: Search, index: str | None, share: float | None
) -> Record:
    """A mate's score is NaN if none is enrolled, and infinite if none is among the candidates."""
    found, count = search(truth.probes), len(truth.snapshot)
    mates, is_missed = [math.nan] * len(found), [False] * len(found)
    for number in truth.mated.tolist():
        rank = truth.mate_rank(number, found[number])
        mates[number] = found[number][rank - 1].score if rank else math.inf
        if index and share and not rank and found[number].compared < count:
            size = shortlist_size(share, count, DEFAULT_K)
            is_missed[number] = not reaches_mate(searcher.open_index(index), truth, number, size)
    return {
        "best": [ranking[0].score if ranking else math.inf for ranking in found],
        "mate": mates,
        "threshold": [ranking.threshold for ranking in found],
        "compared": [ranking.compared for ranking in found],
        "is_missed": is_missed,
    }
