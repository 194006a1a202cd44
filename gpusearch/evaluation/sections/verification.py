"""One probe against one template."""

from collections.abc import Iterator, Sequence

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.verification import DecisionCounts
from gpusearch.evaluation.sections import tradeoffs
from gpusearch.evaluation.sections.phrases import NO_PAIRS, interval, odds, share
from gpusearch.reports import markup
from gpusearch.reports.markup import paragraph
from gpusearch.reports.words import of, score

_NAMES = "FMR", "FNMR"
_MODEL_LABELS = {"prior": "the encoder's prior", "gallery": "this gallery's model"}


def blocks(accuracy: Accuracy) -> Iterator[str]:
    if (pairs := accuracy.verification) is None:
        yield paragraph(NO_PAIRS)
        return
    trials = pairs.impostor.pairs, pairs.genuine.pairs
    doubt = " That is below what so few pairs resolve: quote the upper end of its interval."
    yield paragraph(
        f"Every probe against every template. FMR is the share of the {trials[0]:,} impostor pairs "
        f"within the threshold, and FNMR the share of the {trials[1]:,} genuine pairs beyond it. "
        f"The equal error rate is {share(pairs.eer.value)} ({interval(pairs.eer)}), at a threshold "
        f"of {score(pairs.eer_threshold)}.{doubt * pairs.eer_extrapolated}"
    )
    yield from tradeoffs.operating_table(_NAMES, pairs.points, trials, accuracy, of_pairs=True)
    yield from _render_decisions(pairs.decisions)
    yield markup.figures(
        tradeoffs.det_figure(_NAMES, pairs.det, pairs.points),
        tradeoffs.roc_figure(_NAMES, pairs.det, pairs.points),
    )


def _render_decisions(decisions: Sequence[DecisionCounts]) -> Iterator[str]:
    if not decisions:
        return
    yield paragraph(
        "Those thresholds are chosen with hindsight. The command verify sets its own for each "
        f"pair, and at its default FMR of {odds(decisions[0].target_fmr)} decides as follows. "
        "With --gallery it uses the gallery's model, as the service does for an enrolled id."
    )
    rows = [
        [
            _MODEL_LABELS[counts.model],
            share(counts.false_non_matches / counts.mated_pairs),
            of(counts.false_non_matches, counts.mated_pairs),
            of(counts.false_matches, counts.non_mated_pairs),
        ]
        for counts in decisions
    ]
    yield markup.table(["verify decides by", "FNMR", "missed", "falsely matched"], rows)
