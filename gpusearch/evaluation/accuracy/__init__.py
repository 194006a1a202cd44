"""The accuracy of the exact search, in the terms of NIST's IREX and of ISO/IEC 19795."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from gpusearch.errors import Rejection
from gpusearch.evaluation import metrics
from gpusearch.evaluation.accuracy import (
    aging,
    binomial,
    identification,
    impostors,
    scores,
    verification,
    worst,
)
from gpusearch.evaluation.accuracy.aging import Aging
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap
from gpusearch.evaluation.accuracy.curves import GRID, choose_edges
from gpusearch.evaluation.accuracy.failures import Failures
from gpusearch.evaluation.accuracy.identification import ClosedSet, OpenSet, Searches
from gpusearch.evaluation.accuracy.pairs import Pairs, best_of_each
from gpusearch.evaluation.accuracy.scores import Scores
from gpusearch.evaluation.accuracy.verification import Verification
from gpusearch.evaluation.accuracy.worst import Case
from gpusearch.evaluation.stages import divide
from gpusearch.evaluation.truth import Truth, count_mated_failures
from gpusearch.search import Searcher
from gpusearch.search.indexing import Progress

SAMPLED_PAIRS = 1_000_000
STAGES = 4 + impostors.STAGES


@dataclass(frozen=True)
class Accuracy:
    """A part is None where the data cannot give it."""

    open_set: OpenSet | None
    closed_set: ClosedSet
    verification: Verification | None
    failures: Failures
    worst_misses: list[Case]
    worst_false_matches: list[Case]
    aging: Aging | None
    seed: int
    scores: Scores = field(repr=False, compare=False)

    def summary(self) -> dict[str, Any]:
        """All but the single scores, as plain values for JSON."""
        plain = asdict(replace(self, scores=None))  # type: ignore[arg-type]
        failures = self.failures
        rejections = [one._asdict() for one in failures.enrolments or ()]
        listed = None if failures.enrolments is None else rejections
        plain["failures"] |= {"enrolments": listed, "fta": failures.fta, "fte": failures.fte}
        plain["failures"]["mated_fta"] = failures.mated_fta
        plain["closed_set"]["rank_1"] = asdict(self.closed_set.rank_1)
        plain["scores"] = {
            "genuine": len(self.scores.genuine),
            "impostor": len(self.scores.impostor),
        }
        return plain


def measure(
    searcher: Searcher,
    truth: Truth,
    *,
    ranks: int,
    failed_probes: list[Rejection],
    failed_enrolments: list[Rejection] | None,
    impostor_scores: int,
    seed: int,
    progress: Progress,
) -> Accuracy:
    pairs, count, stages = (
        Pairs(searcher.refresh(), truth),
        len(truth.probes),
        divide(progress, STAGES),
    )
    bootstrap = Bootstrap(truth.probes.column("subjects"), seed)

    mates = pairs.genuine(next(stages))
    genuine = mates[mates["bits"] > 0]
    # The sample only places the histograms' edges, and fills the score files.
    sample = pairs.sample(max(SAMPLED_PAIRS, impostor_scores), seed, next(stages))
    edges = choose_edges(genuine["score"], sample["score"], verification.FMRS)
    counted = impostors.count(pairs, bootstrap, edges, sample, stages)
    mean, shifts = float(binomial.moments(GRID, counted.best)[0]), len(pairs.matcher.shifts)
    model = binomial.fit(impostors.FINE_GRID, counted.unshifted, mean, shifts)
    decisions = verification.count_decisions(searcher.refresh(), truth.probes, mates, sample)
    verified = verification.measure(bootstrap, edges, genuine, counted, model, decisions)

    closest = pairs.closest(ranks, next(stages))
    is_mate, owners = pairs.are_mates(closest), closest["probe"]
    is_ranked = np.arange(len(closest)) - owners.searchsorted(owners) < ranks
    searches = Searches(
        mates=best_of_each(mates, count),
        others=best_of_each(closest[~is_mate], count),
        ranks=metrics.mate_ranks(owners[is_ranked], is_mate[is_ranked], count),
    )
    misses, false_matches = worst.find(truth, searches)
    nearest = float(searches.others["score"].min())
    aged = aging.measure(bootstrap, truth, genuine, verified.points, nearest) if verified else None

    offered = count * len(truth.snapshot) - len(mates)
    if len(sample) > impostor_scores:
        kept = np.random.default_rng(seed).choice(len(sample), impostor_scores, replace=False)
        sample = sample[np.sort(kept)]
    candidates = closest[is_ranked & np.isin(owners, truth.mated)]
    mated_failure_count, unlabelled_failure_count = count_mated_failures(
        truth.snapshot, failed_probes
    )
    return Accuracy(
        open_set=identification.open_set(searcher, bootstrap, truth, searches, model, next(stages)),
        closed_set=identification.closed_set(bootstrap, truth, searches, ranks),
        verification=verified,
        failures=Failures(
            probes=len(failed_probes),
            probes_offered=count + len(failed_probes),
            mated_probes=mated_failure_count,
            unlabelled_probes=unlabelled_failure_count,
            mated_probes_acquired=len(truth.mated),
            enrolments=failed_enrolments,
            enrolments_offered=int(truth.is_real.sum()) + len(failed_enrolments or ()),
            genuine_pairs=len(mates) - len(genuine),
            genuine_pairs_offered=len(mates),
            impostor_pairs=offered - int(counted.best.sum()),
            impostor_pairs_offered=offered,
        ),
        worst_misses=misses,
        worst_false_matches=false_matches,
        aging=aged,
        seed=seed,
        scores=scores.label(truth, genuine, sample, candidates, searches.mates[truth.mated]),
    )
