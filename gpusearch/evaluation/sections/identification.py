"""Searches of the whole gallery: against strangers, and by rank alone."""

from collections.abc import Iterator

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.identification import FEWEST_STRANGERS, Decision, OpenSet
from gpusearch.evaluation.sections import tradeoffs
from gpusearch.evaluation.sections.phrases import cell, miss_label, odds, share
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell, paragraph
from gpusearch.reports.plots import Series, count_axis, linear_axis, plot
from gpusearch.reports.words import of, score

_NAMES = "FPIR", "FNIR"
_LISTED_RANKS = 1, 2, 3, 5, 10, 20, 50, 100


def open_set(accuracy: Accuracy) -> Iterator[str]:
    if (searches := accuracy.open_set) is None:
        yield paragraph("This needs a search that finds a template of another eye, and none did.")
        return
    trials = searches.non_mated_searches, searches.mated_searches
    hidden = (
        f" With fewer than {FEWEST_STRANGERS} strangers among the probes, each mated probe also "
        "searched with its mates hidden."
    )
    yield paragraph(
        f"FPIR is the share of the {trials[0]:,} non-mated searches in which any template is "
        f"within the threshold. FNIR is the share of the {trials[1]:,} mated searches in which no "
        f"mate is, at any rank.{hidden * searches.mates_hidden}"
    )
    yield from tradeoffs.operating_table(_NAMES, searches.points, trials, accuracy, of_pairs=False)
    det = tradeoffs.det_figure(_NAMES, searches.det, searches.points)
    yield markup.figures(det, "".join(_decisions(searches)))


def _decisions(searches: OpenSet) -> Iterator[str]:
    def column(decision: Decision) -> list[str | Cell]:
        return [
            score(decision.median_threshold),
            of(decision.false_matches, searches.non_mated_searches),
            cell(decision.fpir)._replace(kind="stacked"),
            of(decision.misses, searches.mated_searches),
            cell(decision.fnir)._replace(kind="stacked"),
        ]

    yield markup.heading("As identify decides")
    yield paragraph(
        "The thresholds above were chosen with hindsight, on these very searches. These are the "
        "ones that identify sets beforehand, for each probe, and so what an operator would see."
    )
    names = "median threshold", "falsely matched", "FPIR", "missed", "FNIR"
    header = ["--fpir", *(odds(decision.target) for decision in searches.decisions)]
    yield markup.table(header, zip(names, *map(column, searches.decisions), strict=True))
    for decision in searches.decisions:
        if decision.fpir.interval and decision.fpir.interval[0] > decision.target:
            words = f"The FPIR is above the {odds(decision.target)} that was asked for."
            yield paragraph(f"{words} Look for label errors in the worst false matches.", "caveat")


def closed_set(accuracy: Accuracy) -> Iterator[str]:
    cmc, count = dict(enumerate(accuracy.closed_set.cmc, 1)), accuracy.closed_set.searches
    yield paragraph(
        f"The share of the {count:,} mated searches with a mate within each rank, under no "
        "threshold. It says nothing of strangers. A tie goes to the template enrolled first."
    )
    listed = {rank: hit for rank, hit in cmc.items() if rank in (*_LISTED_RANKS, len(cmc))}
    whiskers = [(rank, *hit.interval) for rank, hit in listed.items() if hit.interval]
    points = [(rank, hit.value) for rank, hit in cmc.items()]
    series = Series("CMC", 1, points, whiskers, "markers" if len(cmc) <= 30 else "line")
    lows = [cmc[1].value, *(low for _, low, _ in whiskers)]
    y = linear_axis("Identified", [*lows, 0.999, 1], miss_label)
    rows: list[list[str | Cell]] = [
        [
            str(rank),
            cell(hit),
            share(1 - accuracy.failures.added_to(1 - hit.value)),
            f"{round((1 - hit.value) * count):,}",
        ]
        for rank, hit in listed.items()
    ]
    yield markup.figures(
        markup.figure(
            plot(count_axis("Rank", len(cmc)), y, [series]), "The CMC curve, with 95% intervals."
        ),
        markup.table(["rank", "identified", "with failures", "missed"], rows),
    )
