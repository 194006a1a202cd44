"""The command `dedupe`, and the duplicate check of `enroll`."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import gpusearch as gs
from gpusearch.answers import shortest
from gpusearch.cli import options
from gpusearch.cli.options import Device, Format
from gpusearch.cli.results import cell
from gpusearch.cli.terminal import counted, long_progress, notice, print_table
from gpusearch.errors import Rejection
from gpusearch.text import write_csv

if TYPE_CHECKING:
    from gpusearch.gallery import Gallery, Snapshot
    from gpusearch.gallery.gallery import Screen

_LABELS = "id_a", "subject_a", "eye_a", "id_b", "subject_b", "eye_b"
_PAGE = 10_000  # Rows of a table that are aligned, and so held, together.


def dedupe(
    gallery: options.GalleryPath,
    false_alarm: Annotated[
        float | None,
        Option(help="The chance that a clean gallery yields any pair.  [default: 0.05]"),
    ] = None,
    threshold: options.Threshold = None,
    index: options.Index = None,
    penetration: options.Penetration = None,
    max_pairs: Annotated[
        int | None, Option(min=1, help="Stop if more pairs match.  [default: 1000000]")
    ] = None,
    restart: Annotated[
        bool, Option("--restart", help="Start again instead of resuming an interrupted run.")
    ] = False,
    score: options.Score = None,
    max_shift: options.MaxShift = None,
    min_bits: options.MinBits = None,
    device: options.DeviceOption = Device.auto,
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    cluster: options.Cluster = None,
    output: options.FormatOption = Format.table,
) -> None:
    """List the templates that match but belong to different subjects, and group them."""
    from gpusearch.search.decisions import check_decision

    check_decision("--false-alarm", false_alarm, threshold, score)
    started = time.perf_counter()
    with long_progress("Comparing") as progress:
        found = gs.find_duplicates(
            gallery,
            false_alarm=false_alarm,
            threshold=threshold,
            index=index,
            penetration=penetration,
            max_pairs=max_pairs,
            resume=not restart,
            device=device,
            score=score,
            max_shift=max_shift,
            min_bits=min_bits,
            threads=threads,
            memory_limit=memory_limit,
            cluster=cluster,
            progress=progress,
        )
    seconds = time.perf_counter() - started
    {Format.table: _print_tables, Format.csv: _print_csv, Format.json: _print_json}[output](found)
    pairs = f"{counted(len(found), 'duplicate pair')} in {counted(len(found.groups), 'group')}"
    notice(
        f"{pairs if found else 'No duplicates'} among {counted(found.templates, 'template')}, "
        f"in {seconds:.2f} s on the {found.device}."
        + ("" if found.exact else " Only shortlists were compared, so some may be missed.")
    )


def duplicate_screen(settings: dict[str, Any], on_start: Callable[[], None]) -> "Screen":
    """The check behind `enroll --reject-duplicates`, with a progress bar of its own."""
    from gpusearch.fleet import open_fleet
    from gpusearch.search.decisions import check_decision

    check_decision(
        "--false-alarm",
        settings.get("false_alarm"),
        settings.get("threshold"),
        settings.get("score"),
    )
    if settings.get("device") is Device.gpu:  # Fail now, not after hours of encoding.
        open_fleet("gpu", threads=1).close()

    def screen(gallery: "Gallery", draft: "Snapshot") -> list[Rejection]:
        on_start()
        with long_progress("Checking for duplicates") as progress:
            return gs.DuplicateScreen(**settings, progress=progress)(gallery, draft)

    return screen


def _record(pair: "gs.DuplicatePair") -> dict[str, Any]:
    record = {field.name: getattr(pair, field.name) for field in fields(pair)}
    return record | {name: shortest(record[name]) for name in ("score", "threshold")}


def _print_csv(found: "gs.Duplicates") -> None:
    header = [field.name for field in fields(gs.DuplicatePair)]
    write_csv(sys.stdout, header, (_record(pair).values() for pair in found))


def _print_json(found: "gs.Duplicates") -> None:
    """One document, written a record at a time, since there may be a million."""

    def print_list(name: str, records: Iterable[dict[str, Any]]) -> None:
        print(f', "{name}": [', end="")
        for place, record in enumerate(records):
            print(", " * bool(place) + json.dumps(record), end="")
        print("]", end="")

    facts = "device", "score", "generation", "templates", "exact"
    print(json.dumps({name: getattr(found, name) for name in facts}).removesuffix("}"), end="")
    print_list("pairs", map(_record, found))
    print_list("groups", map(asdict, found.groups))
    print("}")


def _print_tables(found: "gs.Duplicates") -> None:
    header = "group", *_LABELS, "score", "threshold", "bits", "shift"
    for start in range(0, len(found), _PAGE):
        page = found[start : start + _PAGE]
        rows = ([cell(getattr(pair, name)) for name in header] for pair in page)
        print_table(header, rows, left=_LABELS)
        print()
    if found:
        rows = (
            [str(group.number), str(len(group.ids)), _some(group.subjects), _some(group.ids)]
            for group in found.groups
        )
        print_table(("group", "templates", "subjects", "ids"), rows, left=("subjects", "ids"))


def _some(labels: tuple[str, ...], most: int = 4) -> str:
    rest = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return ", ".join(labels[:most]) + rest
