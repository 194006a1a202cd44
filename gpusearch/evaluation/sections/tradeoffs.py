"""DET and ROC plots, and tables of operating points, for searches and for pairs."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.curves import FEWEST_ERRORS, Det, OperatingPoint
from gpusearch.evaluation.sections.phrases import DAGGER, miss_cell, miss_label, odds, share
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell
from gpusearch.reports.plots import Axis, Series, linear_axis, log_axis, plot
from gpusearch.reports.words import of, score

Names = tuple[str, str]  # Of the false rate and of the miss rate.


def operating_table(
    names: Names,
    points: Sequence[OperatingPoint],
    trials: tuple[int, int],
    accuracy: Accuracy,
    *,
    of_pairs: bool,
) -> Iterator[str]:
    """`trials` counts the non-mated ones, then the mated."""
    rows: list[list[str | Cell]] = [
        [
            odds(point.target),
            miss_cell(point),
            share(accuracy.failures.added_to(point.miss_rate.value, of_pairs=of_pairs)),
            score(point.threshold),
            of(point.misses, trials[1]),
            of(point.false_matches, trials[0]),
        ]
        for point in points
    ]
    yield markup.table([*names, "with failures", "threshold", "missed", "falsely matched"], rows)
    if any(point.extrapolated for point in points):
        how = "With no model to follow, the threshold is merely the laxest that these trials allow."
        if accuracy.verification and accuracy.verification.model:
            how = (
                "Below that the threshold follows the slope of the binomial model, and the "
                "interval leaves out the doubt in that model."
            )
        yield markup.paragraph(
            f"{DAGGER} Extrapolated: to resolve an {names[0]} takes {FEWEST_ERRORS} false matches "
            f"among the {trials[0]:,} trials. {how}",
            "note",
        )


def det_figure(names: Names, det: Det, points: Sequence[OperatingPoint]) -> str:
    series = _series(det, points)
    misses = [rate for one in series for _, rate in one.points]
    misses += (end for one in series for _, *ends in one.whiskers for end in ends)
    y = log_axis(names[1], [*misses, max(misses) / 10 or 0.1], miss_label)
    svg = plot(_false_axis(names[0], series, det), y, series, shaded_to=det.resolution)
    return markup.figure(svg, "DET. The data cannot resolve the grey part.", series)


def roc_figure(names: Names, det: Det, points: Sequence[OperatingPoint]) -> str:
    series = [
        replace(
            one,
            points=[(false, 1 - miss) for false, miss in one.points],
            whiskers=[(false, 1 - high, 1 - low) for false, low, high in one.whiskers],
        )
        for one in _series(det, points)
    ]
    hits = [rate for one in series for _, rate in one.points]
    hits += (low for one in series for _, low, _ in one.whiskers)
    y = linear_axis(f"1 - {names[1]}", [*hits, 0.999, 1], miss_label)
    svg = plot(_false_axis(names[0], series, det), y, series, shaded_to=det.resolution)
    return markup.figure(svg, "ROC: the same, as the share of mates accepted.", series)


def _series(det: Det, points: Sequence[OperatingPoint]) -> list[Series]:
    # No false match has no place on the axis, and after the first certain one nothing is traded.
    shown = slice(
        bisect.bisect_right(det.false_rates, 0), bisect.bisect_left(det.false_rates, 1) + 1
    )
    curve = list(zip(det.false_rates[shown], det.miss_rates[shown], strict=True))
    series = [Series("observed", 1, curve, kind="line")] if curve else []
    for point in points:
        name, style = ("extrapolated", 2) if point.extrapolated else ("operating point", 0)
        rate = point.miss_rate
        whiskers = [(point.target, *rate.interval)] if rate.interval else []
        series.append(Series(name, style, [(point.target, rate.value)], whiskers))
    return series


def _false_axis(title: str, series: Sequence[Series], det: Det) -> Axis:
    rates = [rate for one in series for rate, _ in one.points]
    axis = log_axis(title, [min(rates), det.resolution, 1], odds)
    return replace(axis, ticks=axis.ticks[:: 1 if len(axis.ticks) <= 9 else 2])
