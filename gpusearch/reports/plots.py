"""Line plots as inline SVG. The page's style sheet gives them their type and greys."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Literal

from gpusearch.text import printable

WIDTH, HEIGHT = 520, 340
LEFT, RIGHT, TOP, BOTTOM = 80, 496, 14, 292  # The edges of the plotting area.
_MOST_TICKS = 8
# Okabe and Ito's colours, which colour-blind readers can tell apart; and shapes, for print.
COLOURS = "#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
_SHAPES = (
    "m-4.5 -4.5h9v9h-9z",
    "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0z",
    "m0 -5l5 9h-10z",
    "m0 -5l5 5l-5 5l-5 -5z",
    "m0 5l5 -9h-10z",
    "m-5 -1.5h3.5v-3.5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5z",
    "m-4 -5l9 5l-9 5z",
)


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[tuple[float, str]]
    place: Callable[[float], float]  # From a value to its share of the axis's length.


@dataclass(frozen=True)
class Series:
    name: str
    style: int  # Chooses the colour and the marker.
    points: Sequence[tuple[float, float]]
    whiskers: Sequence[tuple[float, float, float]] = ()  # Each is x, then the lowest and highest y.
    kind: Literal["markers", "line", "dashed", "area"] = "markers"  # An area ends on its baseline.


def log_axis(
    title: str, values: Sequence[float], label: Callable[[float], str], *, falling: bool = False
) -> Axis:
    """Spans the values, of which one must be positive. Zero gets a place below the lowest tick."""
    positive = [value for value in values if value > 0]
    first, last = math.floor(math.log10(min(positive))), math.ceil(math.log10(max(positive)))
    first = min(first, last - 1)
    steps = {1: (1, 1.5, 2, 3, 5, 7), 2: (1, 2, 5), 3: (1, 3)}.get(last - first, (1,))
    ticks = [step * 10.0**power for power in range(first, last) for step in steps] + [10.0**last]
    lowest = max((tick for tick in ticks[:-1] if tick <= min(positive)), default=ticks[0])
    highest = min((tick for tick in ticks if lowest < tick >= max(positive)), default=ticks[-1])
    ticks = [tick for tick in ticks if lowest <= tick <= highest]
    gap = 0.12 if len(positive) < len(values) else 0

    def place(value: float) -> float:
        share = value and gap + (1 - gap) * math.log(value / lowest) / math.log(highest / lowest)
        return 1 - share if falling else share

    return Axis(title, [(tick, label(tick)) for tick in [0.0] * bool(gap) + ticks], place)


def linear_axis(title: str, values: Sequence[float], label: Callable[[float], str]) -> Axis:
    """Spans the values, which must not all be the same, with round ticks."""
    least = (max(values) - min(values)) / (_MOST_TICKS - 1)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * 0.999)
    first, last = math.floor(min(values) / step + 1e-6), math.ceil(max(values) / step - 1e-6)
    return stepped_axis(title, step, range(first, last + 1), label)


def stepped_axis(title: str, step: float, multiples: range, label: Callable[[float], str]) -> Axis:
    """With a tick at each of two or more multiples of `step`."""
    ticks = [round(multiple * step, 12) for multiple in multiples]
    span = ticks[-1] - ticks[0]
    return Axis(title, [(t, label(t)) for t in ticks], lambda value: (value - ticks[0]) / span)


def count_axis(title: str, last: int) -> Axis:
    """From 1 to `last`."""
    step = 1 if last <= 12 else 5 * math.ceil(last / (5 * _MOST_TICKS))
    ticks = sorted({1, *range(step, last + 1, step)})
    return Axis(title, [(t, str(t)) for t in ticks], lambda value: (value - 1) / max(last - 1, 1))


def plot(
    x: Axis,
    y: Axis,
    series: Sequence[Series],
    *,
    limit: float | None = None,
    shaded_to: float | None = None,
) -> str:
    """Draw the series, a dashed line at the height `limit`, and grey to the left of `shaded_to`."""

    left = partial(left_of, x)

    def top(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y.place(value), 1)

    def parts() -> Iterator[str]:
        if shaded_to is not None:
            edge = min(max(left(shaded_to), LEFT), RIGHT)
            yield f'<path class="shade" d="M{LEFT} {TOP}H{edge}V{BOTTOM}H{LEFT}z"/>'
        for value, label in x.ticks:
            yield f'<path class="grid" d="M{left(value)} {TOP}V{BOTTOM}"/>'
            yield _text(label, f'x="{left(value)}" y="{BOTTOM + 21}" text-anchor="middle"')
        for value, label in y.ticks:
            yield f'<path class="grid" d="M{LEFT} {top(value)}H{RIGHT}"/>'
            yield _text(label, f'x="{LEFT - 10}" y="{top(value) + 4}" text-anchor="end"')
        title = 'class="title" text-anchor="middle"'
        yield _text(x.title, f'{title} x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 6}"')
        yield _text(y.title, f'{title} transform="translate(13 {(TOP + BOTTOM) / 2})rotate(-90)"')
        if limit is not None:
            yield f'<path class="limit" d="M{LEFT} {top(limit)}H{RIGHT}"/>'
        for one in series:
            points = [(left(across), top(up)) for across, up in one.points]
            whiskers = "".join(
                f"M{left(across)} {top(low)}h-4h8h-4V{top(high)}h-4h8"
                for across, low, high in one.whiskers
            )
            drawn = _line(points, one.style, whiskers, one.kind)
            yield f"<g><title>{text(one.name)}</title>{drawn}</g>"

    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{text(y.title)} against {text(x.title)}">{"".join(parts())}</svg>'
    )


def left_of(x: Axis, value: float) -> float:
    """Where a value lies across the plot."""
    return round(LEFT + (RIGHT - LEFT) * x.place(value), 1)


def swatch(style: int, kind: str = "markers") -> str:
    """A series's marker, or a piece of it, to put beside its name."""
    pieces = {"markers": [(0, 0)], "area": [(-5, 5), (-5, -5), (5, -5), (5, 5), (-5, 5)]}
    drawn = _line(pieces.get(kind, [(-6, 0), (6, 0)]), style, kind=kind)
    return f'<svg class="swatch" viewBox="-6 -6 12 12">{drawn}</svg>'


def text(plain: str) -> str:
    """Make any text, a user's too, safe in HTML and SVG."""
    return escape(printable(plain))


def _text(plain: str, attributes: str) -> str:
    return f"<text {attributes}>{text(plain)}</text>"


def _line(
    points: Sequence[tuple[float, float]], style: int, whiskers: str = "", kind: str = "markers"
) -> str:
    colour, shape = COLOURS[style % len(COLOURS)], _SHAPES[style % len(_SHAPES)]
    moves = [f"{x} {y}" for (x, y), _ in itertools.groupby(points)]
    if kind != "markers":
        fill = colour if kind == "area" else "none"
        path = f"M{'L'.join(moves)}{whiskers}"
        return f'<path class="{kind}" d="{path}" fill="{fill}" stroke="{colour}"/>'
    markers = "".join(f"M{move}{shape}" for move in moves)
    return (
        f'<path d="M{"L".join(moves)}{whiskers}" fill="none" stroke="{colour}"/>'
        f'<path d="{markers}" fill="{colour}"/>'
    )
