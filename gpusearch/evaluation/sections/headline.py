"""The figures that open the report, which the terminal shows too, and what qualifies them."""

from collections.abc import Iterator

from gpusearch.evaluation import wording
from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.aging import describe_implausible_dates
from gpusearch.evaluation.accuracy.bootstrap import MOST_GROUPS, REPLICATES
from gpusearch.evaluation.results import Evaluation
from gpusearch.evaluation.sections import aging
from gpusearch.evaluation.sections.phrases import DAGGER, cell, marked, miss_cell
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell
from gpusearch.reports.words import Table

_FEW_SUBJECTS = 30


def blocks(accuracy: Accuracy) -> Iterator[str]:
    figures = _figures(accuracy)
    yield markup.tiles(figures)
    note = "Ranges are 95% intervals over subjects. Lower scores are closer."
    if any(figure.kind for figure in figures.values()):
        note += f" {DAGGER} Extrapolated: below what the data resolves."
    yield markup.paragraph(note, "note")


def table(accuracy: Accuracy) -> Table:
    """In ASCII, which every terminal can show."""
    rows = [
        [name.replace("\N{PRIME}", "'"), figure.words.rstrip(DAGGER), figure.aside, figure.kind]
        for name, figure in _figures(accuracy).items()
    ]
    return Table(["figure", "value", "95% interval", ""], rows)


def caveats(evaluation: Evaluation) -> list[str]:
    """What a reader must know before quoting a figure."""
    notes, conditions = wording.caveats(evaluation), evaluation.conditions
    if (accuracy := evaluation.accuracy) is None:
        return notes
    if (subjects := evaluation.probes.subjects) < _FEW_SUBJECTS:
        notes.append(f"Subjects with a mated probe: only {subjects}. Go by the intervals.")
    if distractors := conditions.templates - conditions.real_templates:
        notes.append(
            f"The {distractors:,} templates with no subject count as other eyes. "
            "If they are synthetic padding, they flatter the false match rates."
        )
    if enrolments := accuracy.failures.enrolments:
        notes.append(
            f"Failures to enrol: {len(enrolments):,}. Only rates with failures count them."
        )
    if suspects := sum(case.is_suspect for case in accuracy.worst_false_matches):
        more = " or more" * (suspects == len(accuracy.worst_false_matches))
        notes.append(
            f"Probes that are as close to another eye as a mate would be: {suspects:,}{more}. "
            "Check their labels in the worst false matches, since they set the strict thresholds."
        )
    if accuracy.aging and accuracy.aging.implausible_dates:
        notes.append(describe_implausible_dates(accuracy.aging.implausible_dates))
    if accuracy.aging and accuracy.aging.trend:
        notes.append(aging.verdict(accuracy.aging))
    return notes


def method(accuracy: Accuracy) -> str:
    return (
        f"95% percentile intervals from {REPLICATES:,} draws of the probes' subjects (seed "
        f"{accuracy.seed}), with the gallery held fixed. More than {MOST_GROUPS:,} subjects are "
        "drawn in that many random groups. A rate's interval is widened to Clopper and Pearson's "
        "where that is wider, as it is with few errors."
    )


def score_files(accuracy: Accuracy) -> str:
    failures, kept = accuracy.failures, len(accuracy.scores.impostor)
    pairs = failures.impostor_pairs_offered - failures.impostor_pairs
    which = "all" if kept == pairs else f"a random {kept:,} (seed {accuracy.seed}) of the"
    return f"1 - score, for all genuine pairs and {which} {pairs:,} impostor pairs."


def _figures(accuracy: Accuracy) -> dict[str, Cell]:
    figures = {}
    if searches := accuracy.open_set:
        figures = {f"FNIR at FPIR {point.target}": miss_cell(point) for point in searches.points}
    figures["Rank-1"] = cell(accuracy.closed_set.rank_1)
    if pairs := accuracy.verification:
        figures["EER"] = marked(cell(pairs.eer), pairs.eer_extrapolated)
        figures["FNMR at FMR 1e-4"] = miss_cell(next(p for p in pairs.points if p.target == 1e-4))
        if pairs.d_prime:
            figures["d\N{PRIME}"] = cell(pairs.d_prime, "{:.2f}".format)
    return figures
