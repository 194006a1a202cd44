"""Daugman's table: the false match rate by criterion and by bits compared."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.curves import FEWEST_ERRORS
from gpusearch.evaluation.accuracy.impostors import OverlapTable
from gpusearch.evaluation.sections.phrases import DAGGER, NO_PAIRS
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell, paragraph

_TITLES = {"raw": "Without normalisation (raw)", "sqrt": "With normalisation (sqrt)"}
_MOST_ROWS, _LAXEST_FMR = 10, 0.01


def blocks(accuracy: Accuracy) -> Iterator[str]:
    if accuracy.verification is None:
        yield paragraph(NO_PAIRS)
        return
    tables = accuracy.verification.by_overlap
    yield paragraph(
        "The share of impostor pairs that score at most each criterion, among those with so many "
        "bits compared. Fewer bits let a raw distance stray further by chance. Where normalisation "
        "works, the rate no longer rises to the left."
    )
    shown = _rows(tables)
    for table in tables:
        yield markup.heading(_TITLES[table.score])
        rows: list[list[str | Cell]] = [
            [f"{table.criteria[row]:.3f}", *map(_rate, table.false_matches[row], table.pairs)]
            for row in shown
        ]
        ranges = (Cell(f"{least:,}", "stacked", f"to {most:,}") for least, most in table.bits)
        header: list[str | Cell] = ["bits compared", *ranges]
        counts = ["pairs", *(f"{count:,}" for count in table.pairs)]
        yield markup.table(header, [counts, *rows], kinds=["", "first"])
    yield paragraph(
        f"0: none was seen. {DAGGER} Fewer than {FEWEST_ERRORS} were, which is below what the data "
        "can resolve. fmr_by_bits.csv has every criterion.",
        "note",
    )


def _rows(tables: list[OverlapTable]) -> range:
    """Round criteria, from about where false matches can be resolved to where they are common."""

    def first_with(count: float, table: OverlapTable) -> int:
        enough = max(count, FEWEST_ERRORS)
        return min(bisect_left(table.false_matches, enough, key=sum), len(table.criteria) - 1)

    first = min(first_with(0, table) for table in tables)
    last = max(first_with(_LAXEST_FMR * sum(table.pairs), table) for table in tables)
    step = 2 * max(math.ceil((last - first) / 2 / _MOST_ROWS), 1)  # Criteria are 0.005 apart.
    return range(max(first // step - 1, 0) * step, min(last + step, len(tables[0].criteria)), step)


def _rate(count: int, pairs: int) -> Cell:
    if not count:
        return Cell("0", "none")
    words = f"{count / pairs:.1e}".replace("e-0", "e-").replace("e+00", "")
    if count < FEWEST_ERRORS:
        return Cell(words + DAGGER, "extrapolated")
    return Cell(words, f"heat-{min(max(math.floor(math.log10(count / pairs)) + 5, 1), 4)}")
