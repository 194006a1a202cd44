"""The pieces of a page, as HTML. Plain text goes in, and is escaped here."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from gpusearch.reports.plots import Series, swatch, text


class Cell(NamedTuple):
    words: str
    kind: str = ""  # Classes of the style sheet.
    aside: str = ""  # Smaller and grey, such as an interval.
    style: int | None = None  # Of the series whose marker goes first.


def document(title: str, blocks: Iterable[str]) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{text(title)}</title>\n<style>\n{style}</style>\n</head>\n<body>",
        f"<h1>{text(title)}</h1>",
        *blocks,
        "</body>\n</html>\n",
    ]
    return "\n".join(lines)


def section(title: str, blocks: Iterable[str]) -> str:
    return "\n".join([f"<section>\n{heading(title, level=2)}", *blocks, "</section>"])


def heading(title: str, *, level: int = 3) -> str:
    return f"<h{level}>{text(title)}</h{level}>"


def paragraph(words: str, kind: str = "lead") -> str:
    return f'<p class="{kind}">{text(words)}</p>'


def folded(title: str, block: str) -> str:
    return f"<details><summary>{text(title)}</summary>\n{block}</details>"


def terms(meanings: Mapping[str, str]) -> str:
    items = (f"<dt>{text(term)}</dt><dd>{text(said)}</dd>\n" for term, said in meanings.items())
    return f"<dl>\n{''.join(items)}</dl>"


def tiles(figures: Mapping[str, Cell]) -> str:
    items = (
        f'<li class="{cell.kind}">{text(name)}<b>{text(cell.words)}</b>'
        f"<small>{text(cell.aside)}</small></li>\n"
        for name, cell in figures.items()
    )
    return f'<ul class="tiles">\n{"".join(items)}</ul>'


def table(
    header: Sequence[str | Cell],
    rows: Iterable[Sequence[str | Cell]],
    *,
    kinds: Iterable[str] = (),
    labels: Collection[int] = (),
) -> str:
    """`kinds` are the rows' classes. The columns numbered in `labels` hold text that may wrap."""

    def line(tag: str, values: Sequence[str | Cell]) -> str:
        cells = (Cell(value) if isinstance(value, str) else value for value in values)
        return "".join(_cell(tag, cell, column in labels) for column, cell in enumerate(cells))

    classed = zip(rows, itertools.chain(kinds, itertools.repeat("")), strict=False)
    body = "".join(f"<tr{_class(kind)}>{line('td', row)}</tr>\n" for row, kind in classed)
    width = "scroll narrow" if len(header) <= 4 else "scroll"
    return (
        f'<div class="{width}"><table>\n<thead><tr>{line("th", header)}</tr></thead>\n'
        f"<tbody>\n{body}</tbody></table></div>"
    )


def figures(*blocks: str) -> str:
    """Side by side, as far as they fit."""
    return f'<div class="figures">{"".join(f"<div>{block}</div>" for block in blocks)}</div>'


def figure(svg: str, caption: str, key: Iterable[Series] = ()) -> str:
    return f"<figure>{svg}{legend(key)}<figcaption>{text(caption)}</figcaption></figure>\n"


def legend(series: Iterable[Series]) -> str:
    items = {one.name: f"<li>{swatch(one.style, one.kind)}{text(one.name)}</li>" for one in series}
    return f'<ul class="legend">{"".join(items.values())}</ul>' if items else ""


def _cell(tag: str, cell: Cell, is_label: bool) -> str:
    marker = "" if cell.style is None else swatch(cell.style)
    aside = cell.aside if "stacked" in cell.kind else f"({cell.aside})"
    aside = f" <small>{text(aside)}</small>" if cell.aside else ""
    kind = f"{cell.kind} label".strip() if is_label else cell.kind
    return f"<{tag}{_class(kind)}>{marker}{text(cell.words)}{aside}</{tag}>"


def _class(kind: str) -> str:
    return f' class="{kind}"' if kind else ""
