"""Whether errors grow with the time between captures, and why."""

from collections.abc import Callable, Iterator, Sequence

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.aging import YEAR, Aging, Period
from gpusearch.evaluation.accuracy.bootstrap import Estimate
from gpusearch.evaluation.accuracy.trends import FEWEST_SUBJECTS, Trend
from gpusearch.evaluation.sections.phrases import cell, miss_label, odds
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell, heading, paragraph
from gpusearch.reports.plots import Series, linear_axis, plot
from gpusearch.reports.words import ABSENT, number, of, score

_VERDICTS = {
    "too few": f"Fewer than {FEWEST_SUBJECTS} subjects have dated pairs, too few to show aging.",
    "none": "Mates' scores show no clear worsening with the time gap: no evidence of aging.",
    "subjects": "{}, but not for the subjects present throughout: who returned explains it.",
    "quality": "{}, but changes of quality account for most or all of that, not aging.",
    "confounded": "{}, but changes of quality may explain that. It is no proof of aging.",
    "time": "{}, and the measured quality does not account for that. It is consistent with aging.",
}
_signed = "{:+.4f}".format


def verdict(aging: Aging) -> str:
    if aging.trend is None:
        return "All the dated pairs have about the same time gap, so they can show no trend."
    words = _VERDICTS[aging.trend.cause].format("Mates' scores worsen with the time gap")
    if drifts := " and ".join(f"{name} {way}" for name, way in aging.trend.drifts.items()):
        words += f" As the gap grows, {drifts}."
    if aging.trend.cause == "time" and "focus" not in aging.periods[0].quality_change:
        words += " Blur is not ruled out: only images have a measure of focus."
    return words


def blocks(accuracy: Accuracy) -> Iterator[str]:
    if (aging := accuracy.aging) is None:
        yield paragraph("This needs captured dates in the manifests of both gallery and probes.")
        return
    yield paragraph(verdict(aging), "verdict")
    undated = f" Pairs left out for want of a plausible date: {aging.undated_pairs:,}."
    yield paragraph(
        "After Mehrotra, Vatsa, Singh and Majhi (2013). A pair of mates is rejected above "
        f"{score(aging.threshold)}, the threshold for an FMR of {odds(aging.fmr)}."
        f"{undated * bool(aging.undated_pairs)}"
    )
    if aging.trend:
        yield markup.figures(
            _figure(aging, "Mean score of mates", lambda period: period.score, number),
            _figure(aging, "FNMR", lambda period: period.fnmr, miss_label),
        )
        yield from _trend(aging.trend, list(aging.periods[0].quality_change))
    yield heading("All subjects")
    yield _periods(aging.periods)
    if aging.trend:
        yield heading("Subjects present throughout")
        common = aging.common_periods
        yield _periods(common) if common else paragraph("No subject has pairs in every period.")
    yield from _quality(aging)


def _figure(
    aging: Aging, title: str, measure: Callable[[Period], Estimate], label: Callable[[float], str]
) -> str:
    groups = {"all subjects": aging.periods}
    if aging.common_periods not in ([], aging.periods):
        groups["present throughout"] = aging.common_periods
    unit, days = ("years", YEAR) if aging.periods[-1].mean_days > YEAR else ("days", 1)
    series = []
    for style, (name, periods) in enumerate(groups.items(), 1):
        figures = [(period.mean_days / days, measure(period)) for period in periods]
        whiskers = [(gap, *one.interval) for gap, one in figures if one.interval]
        series.append(Series(name, style, [(gap, one.value) for gap, one in figures], whiskers))
    gaps, values = map(list, zip(*(point for one in series for point in one.points), strict=True))
    values += [end for one in series for _, *ends in one.whiskers for end in ends]
    x = linear_axis(f"Time gap, {unit}", [0, *gaps], number)
    y = linear_axis(title, [*values, min(values) + 0.001], label)
    return markup.figure(plot(x, y, series), f"{title} by time gap.", series)


def _trend(trend: Trend, measures: list[str]) -> Iterator[str]:
    slopes = {
        "All subjects": trend.overall,
        "Subjects present throughout": trend.common,
        f"{'Those' if trend.common else 'All subjects'}, at equal quality": trend.at_equal_quality,
    }
    rows = ([name, cell(slope, _signed) if slope else ABSENT] for name, slope in slopes.items())
    yield markup.table(["trend", "change of score in a year"], rows)
    yield paragraph(
        "Least squares. The last row holds fixed the level and the change of: "
        f"{', '.join(measures)}. Whatever else changed over the years, such as the camera, "
        "passes for time.",
        "note",
    )


def _periods(periods: Sequence[Period]) -> str:
    def row(period: Period) -> list[str | Cell]:
        ends = dict.fromkeys((period.least_days, period.most_days))
        return [
            " to ".join(f"{days:,}" for days in ends),
            f"{period.pairs:,}",
            f"{period.subjects:,}",
            cell(period.score, score),
            cell(period.fnmr),
            cell(period.fnmr_at_zero_fmr),
        ]

    header = "gap, days", "pairs", "subjects", "mean score", "FNMR", "FNMR at no false match"
    return markup.table(header, map(row, periods))


def _quality(aging: Aging) -> Iterator[str]:
    yield heading("Quality by time gap")
    yield paragraph("The mean change from the earlier sample of a pair to the later one.")
    rows = (
        [f"{period.mean_days:,.0f}"]
        + [
            ABSENT if change is None else _signed(change)
            for change in period.quality_change.values()
        ]
        for period in aging.periods
    )
    yield markup.table(["mean gap, days", *aging.periods[0].quality_change], rows)

    yield heading("Quality of rejected pairs")
    if not aging.quality_gaps:
        yield paragraph(f"{'Every' if aging.rejected_pairs else 'No'} pair was rejected.")
        return
    yield paragraph(
        "The mean absolute difference between the two samples of a pair. A row is marked where "
        f"rejected pairs differ more. In {of(aging.accepted_later, aging.rejected_pairs)} rejected "
        "pairs, the same template accepts a probe after a longer gap, so the change did not last."
    )
    plain, gaps = "{:.4f}".format, aging.quality_gaps
    yield markup.table(
        ["measure", "accepted", "rejected", "rejected less accepted"],
        (
            [
                gap.measure,
                cell(gap.accepted, plain),
                cell(gap.rejected, plain),
                cell(gap.excess, _signed),
            ]
            for gap in gaps
        ),
        kinds=("suspect" * ((gap.excess.interval or (0, 0))[0] > 0) for gap in gaps),
    )
