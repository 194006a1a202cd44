"""The probes to look at first."""

from collections.abc import Iterator, Sequence

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.worst import LISTED, Case
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell, paragraph
from gpusearch.reports.words import score

_SHOWN = 10


def blocks(accuracy: Accuracy) -> Iterator[str]:
    yield paragraph(
        "Label errors show here first: a probe far from its mate yet close to another eye probably "
        "has the wrong label. One far from everything is usually a poor image. "
        f"worst_misses.csv and worst_false_matches.csv list up to {LISTED} each."
    )
    last = len(accuracy.closed_set.cmc)
    yield markup.heading("Misses: the probes farthest from their mates")
    yield _table(accuracy.worst_misses[:_SHOWN], last)
    if accuracy.worst_false_matches:
        yield markup.heading("False matches: the probes closest to another eye")
        yield _table(accuracy.worst_false_matches[:_SHOWN], last)


def _table(cases: Sequence[Case], last_rank: int) -> str:
    has_notes = any(case.note for case in cases)

    def row(case: Case) -> list[str | Cell]:
        rank = case.mate_rank or (f"> {last_rank}" if case.mate_bits else "")
        return [
            Cell(case.probe, "stacked", _eye(case.subject, case.eye)),
            case.mate or Cell("none enrolled", "none"),
            _score(case.mate_score, case.mate_bits),
            str(rank),
            Cell(case.other or "", "stacked", _eye(case.other_subject, case.other_eye)),
            _score(case.other_score, case.other_bits),
            *[case.note or ""] * has_notes,
        ]

    header = "probe", "closest mate", "score", "rank", "closest other eye", "score"
    kinds = ("first suspect" if case.is_suspect else "first" for case in cases)
    rows = map(row, cases)
    return markup.table([*header, *["note"] * has_notes], rows, kinds=kinds, labels=(0, 1, 4, 6))


def _eye(subject: str | None, eye: str | None) -> str:
    return ", ".join(filter(None, (subject and f"subject {subject}", eye)))


def _score(value: float | None, bits: int | None) -> Cell:
    return Cell(score(value), "stacked", f"{bits:,} bits") if bits else Cell("")
