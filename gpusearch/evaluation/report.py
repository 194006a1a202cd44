"""An evaluation as one page that needs no script and no other file."""

from collections.abc import Iterator

from gpusearch.evaluation import wording
from gpusearch.evaluation.results import Evaluation
from gpusearch.evaluation.sections import (
    aging,
    distributions,
    failures,
    headline,
    identification,
    indexes,
    overlap,
    verification,
    worst,
)
from gpusearch.reports import markup
from gpusearch.reports.markup import paragraph
from gpusearch.reports.words import listed

_ACCURACY = {
    "Open-set identification": identification.open_set,
    "Closed-set identification": identification.closed_set,
    "Verification": verification.blocks,
    "Score distributions": distributions.blocks,
    "False matches by bits compared": overlap.blocks,
    "Failures": failures.blocks,
    "Worst cases": worst.blocks,
    "Aging": aging.blocks,
}


def page(evaluation: Evaluation) -> str:
    title = f"Evaluation: {evaluation.conditions.gallery}"
    return markup.document(title, [*_opening(evaluation), *_sections(evaluation)])


def _opening(evaluation: Evaluation) -> Iterator[str]:
    conditions = evaluation.conditions
    yield paragraph(
        f"Templates: {conditions.templates:,}. Probes: {wording.probe_counts(evaluation)}. "
        f"Device: {conditions.device}.",
        "scope",
    )
    if evaluation.accuracy:
        yield from headline.blocks(evaluation.accuracy)
    yield paragraph(wording.verdict(evaluation), "verdict")
    yield from (paragraph(caveat, "caveat") for caveat in headline.caveats(evaluation))


def _sections(evaluation: Evaluation) -> Iterator[str]:
    studied = markup.section(
        "Indexes" if evaluation.indexes else "Speed", indexes.blocks(evaluation)
    )
    if evaluation.indexes:  # Then they are what the reader came for.
        yield studied
    if evaluation.accuracy:
        for heading, blocks in _ACCURACY.items():
            yield markup.section(heading, blocks(evaluation.accuracy))
    if not evaluation.indexes:
        yield studied
    yield markup.section("Conditions", [markup.terms(_conditions(evaluation))])


def _conditions(evaluation: Evaluation) -> dict[str, str]:
    run, probes = evaluation.conditions, evaluation.probes
    parameters = (f"{i.name} ({listed(i.parameters)})" for i in evaluation.indexes if i.parameters)
    terms = {
        "Gallery": f"{run.templates:,} templates, {run.real_templates:,} of them with a subject",
        "Templates": f"{' x '.join(map(str, run.shape))} bits, from the encoder {run.encoder}",
        "Probes": f"{probes.mated:,} mated, {probes.subjects:,} subjects, {probes.timed:,} timed",
        "Matcher": f"score {run.score}, max shift {run.max_shift}, min bits {run.min_bits:,}",
        "Indexes": "; ".join(parameters),
        "Intervals": headline.method(evaluation.accuracy) if evaluation.accuracy else "",
        "Score files": headline.score_files(evaluation.accuracy) if evaluation.accuracy else "",
        "Device": f"{run.device}, threads {run.threads}, {run.platform}",
        "Versions": listed(run.versions),
        "Finished": run.finished,
    }
    return {term: meaning for term, meaning in terms.items() if meaning}
