"""What gave no template or no score, and how that enters the rates."""

from collections.abc import Iterator

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.sections.phrases import share
from gpusearch.reports import markup
from gpusearch.reports.markup import paragraph
from gpusearch.reports.words import ABSENT, of


def blocks(accuracy: Accuracy) -> Iterator[str]:
    failures = accuracy.failures

    def row(name: str, part: int, whole: int) -> list[str]:
        return [name, of(part, whole), share(part / whole) if whole else ABSENT]

    enrolled = ["Failures to enrol (FTE)", "not given", ABSENT]
    if failures.enrolments is not None:
        enrolled = row(enrolled[0], len(failures.enrolments), failures.enrolments_offered)
    rows = [
        enrolled,
        row("Inputs that gave no probe (FTA)", failures.probes, failures.probes_offered),
        row(
            "Those labelled as an enrolled eye",
            failures.mated_probes,
            failures.mated_probes + failures.mated_probes_acquired,
        ),
        row("Genuine pairs not comparable", failures.genuine_pairs, failures.genuine_pairs_offered),
        row(
            "Impostor pairs not comparable",
            failures.impostor_pairs,
            failures.impostor_pairs_offered,
        ),
    ]
    yield paragraph(
        "A rate with failures counts as misses the failures to enrol, the mated probes that were "
        "not acquired, and the genuine pairs that are not comparable. A pair is not "
        "comparable when too few bits are usable in both: it is in neither FMR nor FNMR, but a "
        "search with no comparable mate is always a miss. left_out.csv names the inputs."
    )
    yield markup.table(["failure", "count", "rate"], rows)
    if failures.enrolments is None:
        yield paragraph(
            "A gallery keeps no record of what it refused. To count that, give --enroll-rejects "
            "the file that enroll --skip-failed --rejects wrote, or the encoded file that was "
            "enrolled.",
            "note",
        )
