"""What each index saves and loses, beside the exact search."""

from collections.abc import Iterable, Iterator

from gpusearch.evaluation import wording
from gpusearch.evaluation.results import Evaluation, Method, Setting
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell, figure, paragraph
from gpusearch.reports.plots import Series, count_axis, log_axis, plot
from gpusearch.reports.words import Table, number, percent

_DEFINITIONS = {
    "Penetration": "The mean share of the gallery that the exact matcher compared. A probe that "
    "the index cannot serve falls back to the exact scan, and counts in full.",
    "Bin-miss": "The share of mated probes for which no mate was compared. Mates have the same "
    "subject and eye.",
    "95% interval": "Clopper and Pearson's, in percent, with the number of probes reduced in so "
    "far as misses gather in the same subjects. With no miss that cannot be seen, and the "
    "interval is that of independent probes.",
    "Gamma": "The square root of (1 - penetration) (1 - bin-miss).",
    "Real 0.1%": "One cut of the method's own score, for all probes, passes at most 0.1% of the "
    "pairs of a mated probe and a template of another eye. Templates with no subject are left "
    "out, and so are probes that fell back. A tie with the cut fails, as does a pair with no "
    "score. An index that gives no scores has no such figure.",
    "Time": "The mean for one probe at a time, warm, with the index's own work but without "
    "reading or encoding the probe.",
    "Bytes": "An index's own arrays, which come on top of the exact search's code and mask.",
}


def blocks(evaluation: Evaluation) -> Iterator[str]:
    best = None
    if evaluation.indexes:
        best = evaluation.settings.index(evaluation.cheapest)
        yield markup.legend(Series(m.name, style, []) for style, m in enumerate(evaluation.methods))
        figures = *_bin_miss_figures(evaluation), *_real_cut_figures(evaluation)
        yield markup.figures(*figures, _cmc_figure(evaluation))
    else:
        yield paragraph("The exact search alone. Name an --index to measure it beside this.")
        if evaluation.accuracy is None:
            yield markup.figures(_cmc_figure(evaluation))
    yield _table(wording.settings_table(evaluation), marked=best)
    yield _table(wording.methods_table(evaluation))
    yield markup.folded("Definitions", markup.terms(_DEFINITIONS))


def _table(table: Table, *, marked: int | None = None) -> str:
    rows, kinds, style = [], [], 0
    for place, (name, *values) in enumerate(table.rows):
        rows.append([Cell(name, style=style) if name else "", *values])
        kinds.append(" ".join(["first"] * bool(name) + ["cheapest"] * (place == marked)))
        style += bool(name)
    return markup.table(table.header, rows, kinds=kinds)


def _bin_miss_figures(evaluation: Evaluation) -> Iterable[str]:
    limit = evaluation.max_bin_miss
    rates = [setting.bin_miss.rate for setting in evaluation.settings]
    y = log_axis("Bin-miss", [*rates, limit, _one_probe(evaluation)], percent)
    for title, label, cost, caption in (
        (
            "Penetration",
            percent,
            lambda setting: setting.penetration,
            f"What pruning loses. The dashed line is the limit, {percent(limit)}.",
        ),
        (
            "Milliseconds a probe",
            number,
            lambda setting: setting.seconds and 1000 * setting.seconds,
            "What it saves. The cheapest is the leftmost point within the limit.",
        ),
    ):
        series, costs = [], list[float]()
        for style, method in enumerate(evaluation.methods):
            points = [(cost(s), s.bin_miss.rate) for s in method.settings if cost(s) is not None]
            series += [Series(method.name, style, points)] if points else []
            costs += (across for across, _ in points)
        yield figure(plot(log_axis(title, costs, label), y, series, limit=limit), caption)


def _real_cut_figures(evaluation: Evaluation) -> Iterable[str]:
    series, sizes, rates = [], [], [_one_probe(evaluation)]
    for style, method in enumerate(evaluation.methods):
        if method.real_cut and (size := method.bytes_per_template):
            miss = method.real_cut.bin_miss
            whisker = size, miss.low, miss.high
            series.append(Series(method.name, style, [(size, miss.rate)], [whisker]))
            sizes.append(size)
            rates += miss.low, miss.rate, miss.high
    if series:
        x, y = log_axis("Bytes a template", sizes, number), log_axis("Bin-miss", rates, percent)
        caption = "At the cut that passes 0.1% of real impostor pairs, with 95% intervals."
        yield figure(plot(x, y, series), caption)


def _cmc_figure(evaluation: Evaluation) -> str:
    ranks = len(evaluation.exact.settings[0].cmc)

    def shown(method: Method) -> Setting:
        fitting = (s for s in method.settings if evaluation.is_within(s) and len(s.cmc) == ranks)
        return next(fitting, method.settings[-1])

    # Curves differ near 100%, so the scale is logarithmic in the share that is not identified.
    settings = list(map(shown, evaluation.methods))
    series = [
        Series(setting.index, style, [(rank, 1 - hit) for rank, hit in enumerate(setting.cmc, 1)])
        for style, setting in enumerate(settings)
    ]
    misses = [0, _one_probe(evaluation), *(miss for one in series for _, miss in one.points)]
    y = log_axis("Identified", misses, lambda miss: percent(1 - miss, digits=6), falling=True)
    sizes = ", ".join(f"{setting.shortlist:,} for {setting.index}" for setting in settings[1:])
    caption = f"CMC curves, with shortlists of {sizes}." if sizes else "The CMC curve."
    return figure(plot(count_axis("Rank", ranks), y, series), caption)


def _one_probe(evaluation: Evaluation) -> float:
    """The least rate that the probes can show, where a logarithmic axis starts."""
    return 1 / evaluation.probes.mated
