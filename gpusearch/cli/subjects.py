"""`identify` and `evaluate`, by subject."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import gpusearch as gs
from gpusearch.answers import describe_decision, shortest
from gpusearch.cli import results
from gpusearch.cli.conflicts import reject_other_options
from gpusearch.cli.options import Format
from gpusearch.cli.terminal import counted, notice, print_table, progress_bar, say
from gpusearch.text import write_csv


class By(StrEnum):
    template = "template"
    subject = "subject"


RankBy = Annotated[
    By, Option(help="subject: probes with the same subject are one person, and eyes are fused.")
]
EvaluateBy = Annotated[By, Option(help="subject: compare the fusion rules, and save trained ones.")]
Fusion = Annotated[
    str | None,
    Option(
        metavar="RULE",
        help="By subject: mean, min, max, weighted:L,R or a trained rule's file.  [default: mean]",
    ),
]

# Called only once the options are known to be good, since encoding images may be the longest part.
ReadProbes = Callable[[], tuple["gs.Templates", list[gs.Rejection]]]

_SEARCHING = "device", "score", "max_shift", "min_bits", "threads", "memory_limit", "cluster"
_SHARED = "gallery", "probes", "by", "encoder", "id_prefix", "skip_failed", "rejects", *_SEARCHING
_EYES = "left", "right", "unlabelled"
# Those of a search by template, which describe the closest pair but for `score`; then our own.
_COLUMNS = (
    *("probe", "rank", "id", "subject", "eye", "score", "distance", "bits", "shift", "match"),
    *("compared", "threshold", *_EYES),
)


def identify(
    context: Context, gallery: "gs.Gallery", read_probes: ReadProbes, *, k: int | None
) -> None:
    from gpusearch.fusion import rule
    from gpusearch.subjects.rule import subject_rule

    own_names = "fusion", "top", "all_matches", "fpir", "threshold", "output"
    reject_other_options(context, [*_SHARED, *own_names], "--by subject")
    given = context.params
    fusion = rule("mean" if given["fusion"] is None else given["fusion"])
    request = {"fusion": fusion, "k": k, "fpir": given["fpir"], "threshold": given["threshold"]}
    with gs.Searcher(gallery, **{name: given[name] for name in _SEARCHING}) as searcher:
        subject_rule(fusion, searcher.matcher)
        probes, _ = read_probes()
        if (alone := probes.subjects.count("")) > 1:
            notice(
                f"{alone:,} probes have no subject, so each is a person of its own. To join a "
                "person's samples, give a manifest with the columns path, subject and eye."
            )
        with progress_bar("Searching") as progress:
            started = time.perf_counter()
            found = gs.identify_subjects(searcher, probes, progress=progress, **request)
            seconds = time.perf_counter() - started
    _PRINTERS[given["output"]](found)
    results.print_undecided_reasons(found, Format(given["output"]))
    matched = sum(bool(ranking.matches) for ranking in found)
    notice(
        f"{matched:,} of {counted(len(found), 'person')} matched among "
        f"{counted(found.subjects, 'subject')}, in {seconds:.2f} s on the {found.device}."
    )


def evaluate(context: Context, gallery: "gs.Gallery", read_probes: ReadProbes, out: Path) -> None:
    from gpusearch.reports.folders import REPORT
    from gpusearch.subjects.evaluation import output, report

    reject_other_options(context, [*_SHARED, "out"], "--by subject")
    output.check_folder(out)
    searching = {name: context.params[name] for name in _SEARCHING}
    probes, skipped = read_probes()
    with progress_bar("Evaluating") as progress:
        evaluation = gs.evaluate_subjects(
            gallery, probes, out=out, failed=skipped, progress=progress, **searching
        )
    header, rows = report.table(evaluation)
    print_table(header, [[c.words for c in row] for row in rows], left=[header[0], header[-1]])
    print()
    for line in report.scope(evaluation), *report.caveats(evaluation), report.verdict(evaluation):
        say(line)
    trained = " and the trained rules" if evaluation.models else ""
    notice(f"Wrote {out / REPORT}, with its figures{trained} beside it.")


def _print_json(found: "gs.SubjectIdentification") -> None:
    def described(rank: int, candidate: "gs.SubjectCandidate") -> dict[str, Any]:
        fields = dataclasses.asdict(candidate, dict_factory=lambda items: _shortened(dict(items)))
        return {"rank": rank, **fields, "match": candidate.is_match}

    rankings = [
        {
            "probe": ranking.probe,
            **describe_decision(ranking),
            "candidates": [described(*one) for one in enumerate(ranking, 1)],
        }
        for ranking in found
    ]
    print(json.dumps(vars(found) | {"results": rankings}))


def _print_csv(found: "gs.SubjectIdentification") -> None:
    write_csv(sys.stdout, _COLUMNS, (map(record.get, _COLUMNS) for record in _records(found)))


def _print_table(found: "gs.SubjectIdentification") -> None:
    records = list(_records(found))
    eyes = [eye for eye in _EYES if any(record.get(eye) is not None for record in records)]
    header = ["probe", "rank", "subject", "score", *eyes, "threshold", "match", "id"]
    for record in records:
        if record["reason"]:
            record["match"] = record["decision"]
        if "rank" not in record:
            record["subject"] = "(no candidate)"
        elif record["rank"] > 1:
            record["probe"] = ""
    rows = ([results.cell(record.get(name)) for name in header] for record in records)
    print_table(header, rows, left=("probe", "subject", "match", "id"))


_PRINTERS = {Format.json: _print_json, Format.csv: _print_csv, Format.table: _print_table}


def _records(found: "gs.SubjectIdentification") -> Iterator[dict[str, Any]]:
    for ranking in found:
        shared = {"probe": ranking.probe, "compared": found.templates, **describe_decision(ranking)}
        for rank, candidate in enumerate(ranking, 1):
            record = dataclasses.asdict(candidate.closest) | shared
            record |= {"rank": rank, "subject": candidate.subject, "match": candidate.is_match}
            record |= {"score": candidate.score, "threshold": candidate.threshold}
            eyes = {name: getattr(candidate, name) for name in _EYES}
            scores = {name: eye and shortest(eye.score) for name, eye in eyes.items()}
            yield _shortened(record) | scores
        if not ranking:
            yield shared | {"match": False}


def _shortened(record: dict[str, Any]) -> dict[str, Any]:
    return record | {n: shortest(record[n]) for n in ("score", "threshold") if n in record}
