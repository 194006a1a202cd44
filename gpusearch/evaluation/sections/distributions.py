"""Histograms of scores, under the curves of Daugman's model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.binomial import FEWEST_PAIRS, Binomial
from gpusearch.evaluation.accuracy.verification import Distribution, Verification
from gpusearch.evaluation.sections.phrases import NO_PAIRS, interval, odds
from gpusearch.reports import markup
from gpusearch.reports.markup import figure, paragraph
from gpusearch.reports.plots import Series, linear_axis, log_axis, plot
from gpusearch.reports.words import number

_GENUINE, _IMPOSTOR, _UNSHIFTED, _MODEL = 1, 2, 3, 0  # Styles.
_FINE = 20_000  # Pairs that fill bins of a two-hundredth smoothly.


def blocks(accuracy: Accuracy) -> Iterator[str]:
    if (pairs := accuracy.verification) is None:
        yield paragraph(NO_PAIRS)
        return
    yield paragraph(" ".join(_findings(pairs)))
    yield markup.figures(_histograms(pairs), _tails(pairs))
    rows = [
        [name, f"{kind.pairs:,}", f"{kind.mean:.4f}", f"{kind.deviation:.4f}"]
        for name, _, kind in _kinds(pairs)
    ]
    yield markup.table(["scores", "pairs", "mean", "standard deviation"], rows)


def _findings(pairs: Verification) -> Iterator[str]:
    if d_prime := pairs.d_prime:
        yield (
            f"Genuine and impostor scores lie d\N{PRIME} = {d_prime.value:.2f} standard deviations "
            f"apart ({interval(d_prime, '{:.2f}'.format)})."
        )
    if model := pairs.model:
        yield (
            f"Unshifted, impostors have the mean and spread of a binomial with "
            f"{model.degrees_of_freedom:,.0f} degrees of freedom. The best of {model.shifts} "
            f"shifts has the mean of the best of {model.effective_shifts:.1f} independent ones."
        )
    else:
        yield f"No binomial is fitted: that needs {FEWEST_PAIRS} impostor pairs whose scores vary."


def _kinds(pairs: Verification) -> list[tuple[str, int, Distribution]]:
    kinds = [("genuine", _GENUINE, pairs.genuine), ("impostor", _IMPOSTOR, pairs.impostor)]
    if pairs.unshifted and pairs.unshifted.counts != pairs.impostor.counts:
        kinds.append(("impostor, unshifted", _UNSHIFTED, pairs.unshifted))
    return kinds


def _histograms(pairs: Verification) -> str:
    series, edges = [], np.array(pairs.edges)
    for name, style, kind in _kinds(pairs):
        is_end = np.round(edges * 1000) % (5 if kind.pairs >= _FINE else 10) == 0
        ends, running = edges[is_end], np.cumsum(kind.counts)[:-1][is_end]
        running[0], running[-1] = 0, kind.pairs  # The outermost bins take what lies beyond them.
        density = np.diff(running) / np.diff(ends) / kind.pairs
        first, last = np.flatnonzero(density)[[0, -1]]
        heights = np.r_[0, density[first : last + 1].repeat(2), 0]
        outline = _points(ends[first : last + 2].repeat(2), heights)
        series.append(Series(name, style, outline, kind="area"))
    scores = [across for one in series for across, _ in one.points]
    if model := pairs.model:
        ends = np.linspace(min(scores), max(scores), 400)
        for curve, shifts in _curves(model):
            density = np.diff(model.share_below(ends, shifts)) / np.diff(ends)
            shown = density >= density.max() / 1000
            series.append(
                replace(curve, points=_points((ends[1:] + ends[:-1])[shown] / 2, density[shown]))
            )
    x = linear_axis("Score", scores, number)
    y = linear_axis("Density", [up for one in series for _, up in one.points], number)
    return figure(plot(x, y, series), "Each histogram has an area of 1.", series)


def _tails(pairs: Verification) -> str:
    series, edges = [], np.array(pairs.edges)
    for name, style, kind in _kinds(pairs)[1:]:
        shares = np.cumsum(kind.counts)[:-1] / kind.pairs
        if (shown := (shares > 0) & (np.r_[0, shares[:-1]] < 0.999)).any():
            series.append(Series(name, style, _points(edges[shown], shares[shown]), kind="line"))
    scores = [across for one in series for across, _ in one.points] or [edges[-1]]
    scores += [min(scores) - 0.01]
    least = 1 / pairs.impostor.pairs
    if model := pairs.model:
        across = np.linspace(min(scores), max(scores), 400)
        for curve, shifts in _curves(model):
            shares = model.share_below(across, shifts)
            if (shown := shares >= least).any():
                series.append(replace(curve, points=_points(across[shown], shares[shown])))
    x, y = linear_axis("Score", scores, number), log_axis("Share at or below", [least, 1], odds)
    caption = "The impostors' lower tail, which sets every threshold."
    if model:
        caption += " Where it runs above the model, false matches are commoner than that says."
    return figure(plot(x, y, series), caption, series)


def _curves(model: Binomial) -> Iterator[tuple[Series, float]]:
    """Each of the model's series, as yet with no points, and its number of shifts."""
    yield Series("binomial", _MODEL, [], kind="dashed"), 1
    if model.shifts > 1:
        name = f"best of {model.effective_shifts:.1f}"
        yield Series(name, _MODEL, [], kind="line"), model.effective_shifts


def _points(across: np.ndarray, up: np.ndarray) -> list[tuple[float, float]]:
    return list(zip(across.tolist(), up.tolist(), strict=True))
