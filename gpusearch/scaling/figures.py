"""Which plots a scale experiment gets."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpusearch.evaluation.results import EXACT
from gpusearch.reports.plots import Axis, log_axis
from gpusearch.reports.words import number, percent
from gpusearch.scaling import wording
from gpusearch.scaling.drawing import MOST_LINES, Line, draw, score_axis
from gpusearch.scaling.results import Configuration, Errors, Scaling

NAMES = "latency", "throughput", "memory", "card-memory", "fpir", "fnir", "threshold", "bin-miss"


class Figure(NamedTuple):
    name: str  # One of NAMES; with -2, -3 and so on if one plot cannot hold all the lines.
    svg: str
    caption: str


@dataclass(frozen=True)
class _Subject:
    name: str
    heading: str
    caption: str
    axis: Callable[[Sequence[float]], Axis]
    lines: list[Line]
    dashed: str = "projected"


def figures(scaling: Scaling) -> Iterator[Figure]:
    largest = max(timing.size for timing in scaling.timings)
    suffix = " (synthetic)" * scaling.conditions.synthetic
    for subject in *_costs(scaling), *_errors(scaling):
        for page, start in enumerate(range(0, len(subject.lines), MOST_LINES), 1):
            lines = subject.lines[start : start + MOST_LINES]
            if any(line.measured for line in lines):
                sizes, values = zip(*(p for line in lines for p in line.points), strict=True)
                axes = log_axis("Templates in the gallery", sizes, _size), subject.axis(values)
                svg = draw(
                    subject.heading + suffix,
                    *axes,
                    lines,
                    dashed=subject.dashed,
                    measured_to=largest,
                )
                yield Figure(subject.name + f"-{page}" * (page > 1), svg, subject.caption)


def _costs(scaling: Scaling) -> Iterator[_Subject]:
    least, most = scaling.grid.batches[0], scaling.grid.batches[-1]
    ways = scaling.configurations

    def line(way: Configuration, batch: int, field: str, label: str = "") -> Line:
        measured, projected = (
            [row for row in rows if (row.configuration, row.batch) == (way, batch)]
            for rows in (scaling.timings, scaling.projections)
        )
        points, further = _points(measured, field), _points(projected, field)
        tail = _points(measured, "p99_seconds") if field == "median_seconds" else []
        further = further and points[-1:] + further
        return Line(wording.name(scaling, way) + label, points, further, tail)

    yield _Subject(
        "latency",
        f"Time to identify {wording.probes(least)}",
        "From call to result, with the gallery loaded.",
        lambda values: log_axis("Time (solid: median)", values, _duration),
        [line(way, least, "median_seconds") for way in ways],
    )
    # Every batch size, if one plot has room. The largest comes first, in the usual colours.
    batches = scaling.grid.batches[::-1]
    batches = batches if len(ways) * len(batches) <= MOST_LINES else batches[:1]
    yield _Subject(
        "throughput",
        "Throughput",
        "A batch shares one pass over the gallery. An index takes its probes one at a time.",
        lambda values: log_axis("Probes a second", values, number),
        [line(way, n, "probes_per_second", f", batch {n:,}") for n in batches for way in ways],
    )
    for name, field, where, caption in (
        (
            "memory",
            "host_bytes",
            "Host",
            "With the gallery and any index.",
        ),
        ("card-memory", "card_bytes", "Card", "All that the search allocates on cards."),
    ):
        yield _Subject(
            name,
            f"{where} memory to identify {wording.probes(most)}",
            f"{caption} {wording.whose_memory(scaling)}",
            lambda values: log_axis("Peak memory", values, _bytes),
            [one for way in ways if (one := line(way, most, field)).measured],
        )


def _errors(scaling: Scaling) -> Iterator[_Subject]:
    # Every device gives the same answers, so the one that got furthest speaks for all.
    device = max(scaling.errors, key=lambda row: row.size).configuration.device
    ways = [way for way in scaling.configurations if way.device == device]
    exact, basis = [way for way in ways if way.index == EXACT], _size(scaling.grid.basis)

    def line(way: Configuration, field: str, label: str = "") -> Line:
        rows: list[Errors] = [row for row in scaling.errors if row.configuration == way]
        further = [row for row in scaling.projections if row.configuration == way]
        predicted = _points(rows, f"predicted_{field}") + sorted(set(_points(further, field)))
        if field == "fpir":  # The same at any size.
            predicted += sorted(
                {(row.size, scaling.method.fpir) for row in further if row.threshold}
            )
        name, observed = label or wording.name(scaling, way), _points(rows, field)
        if field == "threshold":
            return Line(name, observed, predicted)
        rates: list[tuple[float, Any]] = list(observed)
        whiskers = [(size, rate.low, rate.high) for size, rate in rates]
        return Line(name, [(size, rate.rate) for size, rate in rates], predicted, (), whiskers)

    def rate_axis(title: str) -> Callable[[Sequence[float]], Axis]:
        return lambda values: log_axis(title, values, percent)

    policies = {"fpir": "default threshold", "fixed_fpir": "fixed threshold"}
    lead = {way: f"shift {way.max_shift}, " * (len(exact) > 1) for way in exact}
    yield _Subject(
        "fpir",
        "Strangers accepted by the exact search",
        "A fixed threshold passes more strangers as the gallery grows. The default falls, to stay "
        "below its dashed bound. With 95% intervals.",
        rate_axis("FPIR"),
        [line(way, field, lead[way] + said) for way in exact for field, said in policies.items()],
        f"predicted from {basis}",
    )
    yield _Subject(
        "fnir",
        f"Mates missed at an FPIR of {percent(scaling.method.fpir)}",
        "What the falling threshold costs, with any bin-miss. With 95% intervals.",
        rate_axis("FNIR"),
        [line(way, "fnir") for way in ways],
        f"predicted from {basis}",
    )
    yield _Subject(
        "threshold",
        f"Threshold for an FPIR of {percent(scaling.method.fpir)}",
        "The median over probes. Each size has its own calibration.",
        lambda values: score_axis(f"Score ({scaling.method.score})", values),
        [line(way, "threshold") for way in exact],
        f"predicted from {basis}",
    )
    yield _Subject(
        "bin-miss",
        "Mates that an index's shortlist lacks",
        "The exact search has none. With 95% intervals.",
        rate_axis("Bin-miss"),
        [line(way, "bin_miss") for way in ways],
    )


def _points(rows: Iterable[Any], field: str) -> list[tuple[float, float]]:
    """Of the rows that have such a figure."""
    return [(row.size, value) for row in rows if (value := getattr(row, field, None)) is not None]


def _in_units(value: float, units: Sequence[str]) -> str:
    """Each unit is a thousand of the one before."""
    place = min(max(math.floor(math.log10(value) / 3 + 1e-9), 0), len(units) - 1)
    return number(value / 1000**place) + units[place]


def _size(templates: float) -> str:
    return _in_units(templates, ("", "k", "M", "B"))


def _bytes(count: float) -> str:
    return _in_units(count, (" B", " kB", " MB", " GB", " TB"))


def _duration(seconds: float) -> str:
    return _in_units(1000 * seconds, (" ms", " s"))
