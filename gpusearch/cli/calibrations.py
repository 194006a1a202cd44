"""The command `calibrate`."""

import json
import sys
from typing import Annotated

from typer import Context, Option

import gpusearch as gs
from gpusearch.answers import shortest
from gpusearch.cli import options
from gpusearch.cli.conflicts import reject_other_options
from gpusearch.cli.options import Device, Format
from gpusearch.cli.terminal import counted, notice, print_table, progress_bar, say
from gpusearch.text import write_csv

_SIZES = [10**power for power in range(3, 10)]
_RATES = [1e-2, 1e-3, 1e-4, 1e-6]


def calibrate(
    context: Context,
    gallery: options.GalleryPath,
    pairs: Annotated[
        int | None,
        Option(min=1, help="About how many pairs to compare.  [default: a billion]"),
    ] = None,
    fpir: Annotated[
        list[float] | None, Option(help="Show thresholds for this rate. May be repeated.")
    ] = None,
    store: Annotated[bool, Option(help="Keep the model in the gallery, for searches.")] = True,
    drop: Annotated[bool, Option("--drop", help="Only remove the stored model.")] = False,
    score: options.Score = None,
    max_shift: options.MaxShift = None,
    min_bits: options.MinBits = None,
    device: options.DeviceOption = Device.auto,
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    cluster: options.Cluster = None,
    output: options.FormatOption = Format.table,
) -> None:
    """Measure how close strangers come in a gallery, and show the thresholds that follow."""
    from gpusearch.search.decisions import check_decision

    for rate in fpir or []:
        check_decision("--fpir", rate, None, score)
    if drop:
        reject_other_options(context, ["gallery", "drop"], "--drop")
    opened = gs.Gallery.open(gallery)
    if drop:
        opened.drop_calibration()
        say(f"Removed the calibration of {gallery}.")
        return
    searcher = gs.Searcher(
        opened,
        device=device,
        score=score,
        max_shift=max_shift,
        min_bits=min_bits,
        threads=threads,
        memory_limit=memory_limit,
        cluster=cluster,
    )
    with searcher, progress_bar("Calibrating") as progress:
        report = searcher.calibrate(pairs=pairs, store=store, progress=progress)
    sizes, rates = sorted({report.templates, *_SIZES}), fpir or _RATES
    if output is Format.table:
        _print_model(report)
        _print_thresholds(report, sizes, rates)
    else:
        _print_data(report, sizes, rates, output)
    if store:
        notice(f"Stored in {gallery}, for searches with the same --max-shift and --min-bits.")


def _print_model(report: "gs.CalibrationReport") -> None:
    best = f"{report.best_mean:.4f} ± {report.best_deviation:.4f}"
    lines = {
        "rule": report.score,
        "cohort": counted(report.cohort_eyes, "eye"),
        "strangers at one shift": f"{report.mean:.4f} ± {report.deviation:.4f}",
        "degrees of freedom": f"{report.degrees_of_freedom:,.0f}",
        "at their best shift": best,
        "effective shifts": f"{report.effective_shifts:.1f} of {report.shifts}",
        "tail read from": counted(report.pairs, "pair"),
        "set aside as repeats": counted(report.repeats, "template"),
    }
    for name, text in lines.items():
        say(f"{name:24}{text}")


def _print_thresholds(report: "gs.CalibrationReport", sizes: list[int], rates: list[float]) -> None:
    def cell(size: int, rate: float) -> str:
        mark = "*" if report.is_extrapolated(size, rate) else " "
        return f"{report.threshold(size, rate):.4f}{mark}"

    print("\nA typical probe's threshold (* extrapolated):\n")
    rows = [
        [
            f"{size:,}",
            *(cell(size, rate) for rate in rates),
            "this gallery" * (size == report.templates),
        ]
        for size in sizes
    ]
    print_table(["templates", *(f"FPIR {rate:g} " for rate in rates), ""], rows, left=[])


def _print_data(
    report: "gs.CalibrationReport", sizes: list[int], rates: list[float], output: Format
) -> None:
    header = "templates", "fpir", "threshold", "extrapolated"
    rows = [
        (
            size,
            rate,
            shortest(report.threshold(size, rate)),
            report.is_extrapolated(size, rate),
        )
        for size in sizes
        for rate in rates
    ]
    if output is Format.csv:
        write_csv(sys.stdout, header, rows)
        return
    facts = {name: value for name, value in vars(report).items() if not name.startswith("_")}
    thresholds = [dict(zip(header, row, strict=True)) for row in rows]
    print(json.dumps(facts | {"thresholds": thresholds}, indent=2))
