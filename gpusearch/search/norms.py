"""Z-norm and T-norm: scores in standard deviations of the template's or the probe's impostors."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice, zip_longest
from typing import NamedTuple, cast

import numpy as np

from gpusearch.backends.contract import HIT, Span
from gpusearch.backends.jobs import join
from gpusearch.backends.selection import Closest, rank
from gpusearch.errors import InputError
from gpusearch.fleet import Query
from gpusearch.fleet.contract import Host
from gpusearch.fleet.query import Task
from gpusearch.search.decisions import Calibration, scores_of
from gpusearch.search.fitting import FEWEST_EYES
from gpusearch.search.moments import ROUNDING, Moments, Summaries, of_scores, of_summaries, rows_of

NORMS = "z", "t"
_Z_COHORT = 256  # Each of these is compared with the whole gallery.
_ROWS, _SUMMARY_ROWS = 2048, 1 << 16  # For each device at a time.
_TRIP_PAIRS = 1 << 21  # For each worker of a cluster at a time. All of them may be hits.


class Outcome(NamedTuple):
    """A batch's ranked hits and thresholds, and the rule's score that each hit is judged by."""

    hits: np.ndarray
    thresholds: np.ndarray
    judged: np.ndarray


def check_norm(norm: str | None, *, has_index: bool) -> None:
    if norm is not None and norm not in NORMS:
        raise InputError(f"norm must be {' or '.join(NORMS)}, not {norm!r}")
    if norm == "z" and has_index:
        raise InputError("Z-norm ranks the whole gallery afresh; use it without an index")


class Norms:
    """Both norms for one generation of a gallery. Their cohort is the calibration's."""

    def __init__(self, calibration: Calibration, everything: Sequence[Span]) -> None:
        if not calibration.model.pairs:
            raise InputError(
                f"a norm needs at least {FEWEST_EYES} different eyes to compare with; "
                f"enroll more in {calibration.snapshot.folder}, or search without one"
            )
        self._calibration, self._everything = calibration, everything
        eyes = calibration.cohort[calibration.distinct]
        self._cohort = eyes[:: -(-len(eyes) // _Z_COHORT)]
        scores = scores_of(calibration.table(self._cohort, calibration.matcher))
        own = of_scores(calibration.ordered(scores), Moments(np.array([0.5]), np.array([1.0])))
        self._typical = Moments(*np.median(own, axis=1, keepdims=True))

    def by_probe(
        self,
        search: Callable[[np.ndarray], np.ndarray],
        table: np.ndarray,
        thresholds: np.ndarray,
        *,
        are_normalised: bool,
    ) -> Outcome:
        """T-norm, which keeps the order of `search(thresholds)`. `table` has hits on the cohort."""
        moments = of_scores(self._calibration.ordered(scores_of(table)), self._typical)
        if not are_normalised:
            thresholds = moments.normalise(thresholds)
        hits = search((moments.restore(thresholds) + ROUNDING).astype(np.float32))
        judged = hits["score"].copy()
        hits["score"] = moments.normalise(judged, hits["probe"])
        return Outcome(hits, thresholds, judged)

    def by_template(
        self, query: Query, k: int | None, thresholds: np.ndarray, *, are_normalised: bool
    ) -> Outcome:
        """Z-norm: each probe's `k` lowest normalised scores, or those within its threshold."""
        limits = thresholds if are_normalised else self._typical.normalise(thresholds)
        hits = self._closest(query, k, limits if k is None else np.full_like(limits, np.inf))
        # A template's moments are estimates, with tails of their own. So it must pass as a typical
        # template would, and by its own score too.
        own = self._calibration.matcher.scores(hits["disagreeing"], hits["bits"])
        judged = np.maximum(own, self._typical.restore(hits["score"]).astype(np.float32))
        if not are_normalised:
            failed = hits[own > thresholds[hits["probe"]]]
            np.minimum.at(limits, failed["probe"], np.nextafter(failed["score"], -np.inf))
        return Outcome(hits, limits, judged)

    def _closest(self, query: Query, k: int | None, limits: np.ndarray) -> np.ndarray:
        moments, deleted = self._templates, self._calibration.snapshot.deleted
        fleet, rounds = self._calibration.fleet, _rounds(self._everything, _ROWS)

        def task(spans: list[Span]) -> Task:
            widest = moments.restore(limits[:, None], rows_of(spans)).max(axis=1) + ROUNDING
            return query, Closest(None, widest, deleted), spans

        # Trips grow as the limits tighten.
        most = min(fleet.convoy, max(_TRIP_PAIRS // (_ROWS * len(limits)), 1))
        parts, count = [np.empty(0, HIT)], 1
        while tasks := [*map(task, islice(rounds, count))]:
            hits = join([found for found in fleet.run_all(tasks) if found is not None])
            count = min(2 * count, most)
            hits["score"] = moments.normalise(hits["score"], hits["row"])
            parts.append(hits[hits["score"] <= limits[hits["probe"]]])
            if k is not None:
                parts = [best := rank(parts, k)]
                counts = np.bincount(best["probe"], minlength=len(limits))
                limits[counts == k] = best["score"][counts.cumsum()[counts == k] - 1]
        return rank(parts, k)

    @cached_property
    def _templates(self) -> Moments:
        """Of every row."""
        fleet, matcher = self._calibration.fleet, self._calibration.matcher
        queries = [fleet.query(matcher, part) for part in self._cohort.batches(matcher.batch_size)]
        moments = np.empty((2, self._calibration.snapshot.offsets[-1]))
        for spans in _rounds(self._everything, _SUMMARY_ROWS):
            batches = cast(
                list[np.ndarray], fleet.run_all([(q, Summaries(), spans) for q in queries])
            )
            moments[:, rows_of(spans)] = of_summaries(batches, self._typical)
        return Moments(*moments)


def _rounds(spans: Sequence[Span], rows: int) -> Iterator[list[Span]]:
    """Rising spans, with so many rows of each host, so that all hosts work at once."""
    queues = defaultdict[Host, list[Span]](list)
    for block, first, last, offset in spans:
        for piece in block:
            start, stop = max(first, piece.start), min(last, piece.stop)
            queues[piece.home.host] += (
                Span(block, at, min(at + rows, stop), offset) for at in range(start, stop, rows)
            )
    for heads in zip_longest(*queues.values()):
        yield sorted(filter(None, heads), key=lambda span: span.offset + span.start)
