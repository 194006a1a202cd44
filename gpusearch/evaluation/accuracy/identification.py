"""One-to-many accuracy: with no threshold, with the best for an FPIR, and with `identify`'s."""

from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.accuracy.binomial import Binomial
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap, Estimate
from gpusearch.evaluation.accuracy.curves import Curve, Det, OperatingPoint, choose_edges
from gpusearch.evaluation.stages import divide
from gpusearch.evaluation.truth import Truth
from gpusearch.search import Searcher
from gpusearch.search.indexing import Progress

FPIRS = 0.01, 0.001
FEWEST_STRANGERS = 100


@dataclass(frozen=True)
class Searches:
    """What each probe found. A pair with no bits stands for none."""

    mates: np.ndarray  # Its closest mate.
    others: np.ndarray  # Its closest template of another eye.
    ranks: np.ndarray  # Of that mate, or 0 if it is beyond the last rank.


@dataclass(frozen=True)
class ClosedSet:
    searches: int
    cmc: list[Estimate]  # From rank 1.

    @property
    def rank_1(self) -> Estimate:
        return self.cmc[0]


@dataclass(frozen=True)
class Decision:
    """How `identify`'s own thresholds did, which were set without these probes' labels."""

    target: float  # The FPIR that was asked for.
    median_threshold: float | None
    fpir: Estimate
    fnir: Estimate
    false_matches: int
    misses: int


@dataclass(frozen=True)
class OpenSet:
    mated_searches: int
    non_mated_searches: int
    mates_hidden: bool  # For want of strangers, mated probes also searched without their mates.
    points: list[OperatingPoint]  # FNIR at each of `FPIRS`.
    decisions: list[Decision]
    det: Det


def closed_set(bootstrap: Bootstrap, truth: Truth, searches: Searches, last: int) -> ClosedSet:
    mated, ranks = truth.mated, searches.ranks[truth.mated]
    steps = np.union1d(ranks[ranks > 0], [1])  # The curve is flat between them.
    rates = [bootstrap.rate(mated, (ranks > 0) & (ranks <= step)) for step in steps]
    places = steps.searchsorted(np.arange(1, last + 1), "right") - 1
    return ClosedSet(len(mated), [rates[place] for place in places])


def open_set(
    searcher: Searcher,
    bootstrap: Bootstrap,
    truth: Truth,
    searches: Searches,
    model: Binomial | None,
    progress: Progress,
) -> OpenSet | None:
    """Returns None if no non-mated search has a candidate."""
    mated, everyone = truth.mated, np.arange(len(truth.probes))
    strangers = np.setdiff1d(everyone, mated)
    hides_mates = len(strangers) < FEWEST_STRANGERS
    non_mated = everyone if hides_mates else strangers
    own, other = searches.mates["score"][mated], searches.others["score"][non_mated]
    if not np.isfinite(other).any():
        return None
    edges = choose_edges(own, other, FPIRS)
    curve = Curve(bootstrap, edges, mated, own, bootstrap.histogram(non_mated, other, edges))

    def decision(fpir: float, progress: Progress) -> Decision:
        found = searcher.identify(truth.probes, k=None, fpir=fpir, progress=progress)
        matched = [{(c.subject, c.eye or "") for c in ranking.matches} for ranking in found]
        eyes = zip(truth.probes.subjects, truth.probes.eyes, strict=True)
        is_found = np.array([eye in others for eye, others in zip(eyes, matched, strict=True)])
        is_false = (np.array(list(map(len, matched))) > is_found)[non_mated]
        threshold = float(np.median([ranking.threshold for ranking in found]))
        return Decision(
            target=fpir,
            median_threshold=threshold if np.isfinite(threshold) else None,
            fpir=bootstrap.rate(non_mated, is_false),
            fnir=bootstrap.rate(mated, ~is_found[mated]),
            false_matches=int(is_false.sum()),
            misses=int(np.count_nonzero(~is_found[mated])),
        )

    return OpenSet(
        mated_searches=len(mated),
        non_mated_searches=len(non_mated),
        mates_hidden=hides_mates,
        points=[curve.at(fpir, model) for fpir in FPIRS],
        decisions=list(map(decision, FPIRS, divide(progress, len(FPIRS)))),
        det=curve.det(),
    )
