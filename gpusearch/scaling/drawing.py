"""A plot as a whole SVG file: with its heading, key and background, for light and dark pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpusearch.reports import plots
from gpusearch.reports.plots import Axis, Series, plot, stepped_axis, swatch, text

MOST_LINES = len(plots.COLOURS)
_HEAD, _KEY_ROW, _MARGIN = 38, 20, 14
_LETTER = 7  # About the width of one, for laying out the key.
_STYLE = (
    ".scale{font-family:system-ui,-apple-system,'Segoe UI',Helvetica,Arial,sans-serif}"
    ".scale text{fill:#57606a;font-size:12px}.scale .title{fill:#1c2128;font-size:13px}"
    ".scale .heading{fill:#1c2128;font-size:15px;font-weight:600}"
    ".scale svg{overflow:visible}.scale g{stroke-width:1.6}.scale .grid{stroke:#e3e6ea}"
)
# Attributes that the lines of a layer inherit.
_DASHED = 'stroke-dasharray="6 4" fill-opacity=".3"'
_DOTTED = 'stroke-dasharray="1.5 3" fill-opacity=".3"'

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    name: str
    measured: Points
    modelled: Points = ()  # Dashed.
    tail: Points = ()  # Dotted.
    whiskers: Sequence[tuple[float, float, float]] = ()

    @property
    def points(self) -> list[tuple[float, float]]:
        ends = [(x, y) for x, *span in self.whiskers for y in span]
        return [*self.measured, *self.modelled, *self.tail, *ends]


def score_axis(title: str, values: Sequence[float]) -> Axis:
    """In hundredths or more, even if the values are all the same."""
    step = next((s for s in (0.01, 0.02, 0.05, 0.1) if max(values) - min(values) < 7 * s), 0.5)
    first, last = math.floor(min(values) / step), math.floor(max(values) / step) + 1
    return stepped_axis(title, step, range(first, last + 1), "{:.2f}".format)


def draw(
    heading: str, x: Axis, y: Axis, lines: Sequence[Line], *, dashed: str, measured_to: float
) -> str:
    """`dashed` names the modelled lines. Beyond `measured_to`, the plot is marked as projection."""

    def layer(attributes: str, kind: str, axes: Sequence[Axis]) -> str:
        series = [
            Series(line.name, style, points, line.whiskers if kind == "measured" else ())
            for style, line in enumerate(lines)
            if (points := getattr(line, kind))
        ]
        return f"<g {attributes}>{plot(axes[0], axes[1], series)}</g>"

    bare = [replace(axis, title="", ticks=[]) for axis in (x, y)]
    grid = plot(x, y, [])
    layers = [layer(_DASHED, "modelled", bare), layer(_DOTTED, "tail", bare)]
    is_projected = any(across > measured_to for line in lines for across, _ in line.modelled)
    body = _shade(plots.left_of(x, measured_to)) * is_projected + grid + "".join(layers)
    key, rows = _key(lines, dashed)
    width, top = plots.WIDTH + _MARGIN, _HEAD + rows * _KEY_ROW + 4
    height = top + plots.HEIGHT + _MARGIN // 2
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="scale" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" role="img" aria-label="{text(heading)}">'
        f"<style>{_STYLE}</style>"
        # A page's theme cannot be seen from inside an image, so the plot brings its own paper.
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>'
        f'<text class="heading" x="{_MARGIN}" y="25">{text(heading)}</text>{key}'
        f'<svg x="{_MARGIN}" y="{top}" width="{plots.WIDTH}" height="{plots.HEIGHT}">'
        f"{body}{layer('', 'measured', bare)}</svg></svg>"
    )


def _shade(left: float) -> str:
    return (
        f'<path d="M{left} {plots.TOP}H{plots.RIGHT}V{plots.BOTTOM}H{left}z" fill="#f1f3f5"/>'
        f'<text x="{plots.RIGHT}" y="{plots.TOP - 7}" text-anchor="end">'
        "Shaded: projection, not measured</text>"
    )


def _key(lines: Sequence[Line], dashed: str) -> tuple[str, int]:
    """The key, and how many rows it takes."""
    entries = [
        (line.name, f'<svg x="9" y="-10" width="11" height="11">{_bare(swatch(style))}</svg>')
        for style, line in enumerate(lines)
        if line.points
    ]
    for label, attributes, kind in (
        ("99th percentile", _DOTTED, "tail"),
        (dashed, _DASHED, "modelled"),
    ):
        if any(getattr(line, kind) for line in lines):
            entries.append((label, f'<path d="M2 -4h18" stroke="#57606a" {attributes}/>'))
    parts, left, row = [], 0.0, 0
    for label, mark in entries:
        length = 38 + _LETTER * len(label)
        if left and left + length > plots.WIDTH:
            left, row = 0, row + 1
        place = f"translate({left + _MARGIN - 9:.0f} {_HEAD + 8 + row * _KEY_ROW})"
        parts.append(f'<g transform="{place}">{mark}<text x="25">{text(label)}</text></g>')
        left += length
    return "".join(parts), row + 1


def _bare(marker: str) -> str:
    return marker.replace(' class="swatch"', "")  # The page's sheet would resize it.
