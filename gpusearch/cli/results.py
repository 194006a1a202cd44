"""Search results as a table, CSV or JSON."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import gpusearch as gs
from gpusearch.answers import CANDIDATE, candidate_values, comparison_record, ranking_record
from gpusearch.cli.options import Format
from gpusearch.cli.terminal import counted, notice, print_table, say
from gpusearch.text import write_csv

if TYPE_CHECKING:
    from gpusearch.subjects.results import SubjectRanking

_MAX_REASON_COUNT = 10  # Reasons that are printed beside a table or CSV. JSON has them all.
_COLUMNS = "probe", "rank", *CANDIDATE, "compared"
_TEXT = "probe", "id", "subject", "eye", "match", "a", "b"


def print_identification(found: "gs.Identification", output: Format) -> None:
    if output is Format.json:
        results = [ranking_record(ranking) for ranking in found]
        print(json.dumps(vars(found) | {"results": results}))
    elif output is Format.csv:
        write_csv(sys.stdout, _COLUMNS, _rows(found))
    else:
        print_rankings(found)
    print_undecided_reasons(found, output)


def print_undecided_reasons(
    rankings: Sequence["gs.Ranking | SubjectRanking"], output: Format
) -> None:
    """Print why each probe is undecided: below a table, and to standard error beside CSV."""
    if output is Format.json:
        return
    print_line = say if output is Format.table else notice
    undecided_rankings = [ranking for ranking in rankings if ranking.undecided_reason]
    for ranking in undecided_rankings[:_MAX_REASON_COUNT]:
        print_line(f"{ranking.probe} is undecided: {ranking.undecided_reason}.")
    if len(undecided_rankings) > _MAX_REASON_COUNT:
        total = counted(len(undecided_rankings), "probe")
        print_line(f"In all, {total} are undecided; --format json gives every reason.")


def print_comparison(a: str, b: str, comparison: "gs.Comparison", output: Format) -> None:
    record = comparison_record(a, b, comparison)
    if output is not Format.table:
        print_record(record, output)
        return
    del record["decision"], record["reason"]
    if comparison.undecided_reason:
        record["match"] = str(comparison.decision)
    print_record(record, output)
    if comparison.undecided_reason:
        say(f"The pair is undecided: {comparison.undecided_reason}.")


def print_rankings(rankings: Sequence["gs.Ranking"]) -> None:
    rows = []
    for ranking in rankings:
        no_match = str(ranking.decision) if ranking.undecided_reason else "no"
        for rank, candidate in enumerate(ranking, 1):
            *measures, _ = map(cell, candidate_values(candidate))
            match = "yes" if candidate.is_match else no_match
            chance = _chance(candidate.false_match_chance)
            rows.append([ranking.probe if rank == 1 else "", str(rank), *measures, chance, match])
        if not ranking:
            rows.append(
                [ranking.probe, "", "(no candidate)", *[""] * (len(CANDIDATE) - 1), no_match]
            )
    print_table(("probe", "rank", *CANDIDATE[:-1], "by chance", "match"), rows, left=_TEXT)


def print_record(record: dict[str, Any], output: Format) -> None:
    if output is Format.json:
        print(json.dumps(record))
    elif output is Format.csv:
        write_csv(sys.stdout, list(record), [record.values()])
    else:
        print_table(list(record), [[cell(value) for value in record.values()]], left=_TEXT)


def _rows(rankings: Sequence["gs.Ranking"]) -> Iterator[tuple[Any, ...]]:
    for ranking in rankings:
        for rank, candidate in enumerate(ranking, 1):
            yield ranking.probe, rank, *candidate_values(candidate), ranking.compared
        if not ranking:
            yield ranking.probe, *[None] * len(CANDIDATE), False, ranking.compared


def _chance(chance: float) -> str:
    return "<1e-12" if chance < 1e-12 else f"{chance:.1e}" if chance < 0.01 else f"{chance:.2f}"


def cell(value: Any) -> str:
    """A value as a table shows it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
