"""The files that a scale experiment is written to."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpusearch.evaluation.metrics import Rate
from gpusearch.reports import folders
from gpusearch.reports.records import Record, Splits, flat, write_rows
from gpusearch.scaling import figures, report
from gpusearch.scaling.results import Build, Configuration, Errors, Projection, Scaling, Timing

_PLOT = re.compile(rf"({'|'.join(figures.NAMES)})(-\d+)?\.svg")


def write(scaling: Scaling, folder: Path) -> None:
    plots = list(figures.figures(scaling))
    others: dict[str, folders.Content] = {
        "timings.csv": _table(Timing, scaling.timings),
        "errors.csv": _table(Errors, scaling.errors),
        "builds.csv": _table(Build, scaling.builds),
        "projections.csv": _table(Projection, scaling.projections),
        **{f"{plot.name}.svg": plot.svg + "\n" for plot in plots},
    }
    # An earlier, wider grid may have had more plots.
    earlier = [path.name for path in folder.iterdir() if _PLOT.fullmatch(path.name)]
    folders.write(folder, scaling.summary(), report.page(scaling, plots), others, earlier=earlier)


def _table(kind: type, rows: Sequence[object]) -> folders.Content:
    return partial(write_rows, kind, rows, splits=_SPLITS)


def _split_rate(name: str, rate: Rate | None) -> Record:
    return {f"{name}_{part}".removesuffix("_rate"): cell for part, cell in flat(Rate, rate).items()}


_SPLITS: Splits = {Rate: _split_rate, Configuration: lambda _, way: flat(Configuration, way)}
