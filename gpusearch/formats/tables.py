"""CSV files as people and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpusearch.errors import InputError
from gpusearch.formats.lines import read_lines

MAX_PREAMBLE = 1 << 16  # Characters in which the header must be found.
_DELIMITERS = ",;\t|"

Rows = Iterator[tuple[int, dict[str, str] | InputError]]


def read_table(
    path: Path,
    *,
    required: Sequence[str],
    optional: Sequence[str],
    report_delimiter: Callable[[str], None] = lambda delimiter: None,
) -> Rows:
    """Yield each row's line number and its cells by column, or what is wrong with it.

    `path` is read once, so it may be a pipe.
    """
    try:
        with path.open(encoding="utf-8") as file:
            lines = read_lines(file)
            delimiter, title_count, header_line = _find_header(lines, required)
            report_delimiter(delimiter)
            lines = itertools.chain([header_line], lines)
            yield from _rows(lines, delimiter, title_count, required, optional)
    except UnicodeError:
        raise InputError("it is not UTF-8 text; save it again as CSV UTF-8") from None


def _rows(
    lines: Iterator[str],
    delimiter: str,
    title_count: int,
    required: Sequence[str],
    optional: Sequence[str],
) -> Rows:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = title_count + 1  # Of the next row, which a quote may carry over many lines.
    try:
        header = _names(next(rows))
        for name in *required, *optional:
            if header.count(name) > 1 or (name in required and name not in header):
                raise InputError(f"its header must have the column '{name}' once")
        start = title_count + rows.line_num + 1
        for row in rows:
            line, start = start, title_count + rows.line_num + 1
            cells = [cell.strip() for cell in row]
            # The first test is for speed.
            if not any(cells) or (cells[0][:1].lower() == header[0][:1] and _names(row) == header):
                continue
            if any(cells[len(header) :]):
                yield (
                    line,
                    InputError(f"it has more cells than the header; quote any {delimiter!r}"),
                )
            else:
                padded = itertools.chain(cells, itertools.repeat(""))
                yield line, dict(zip(header, padded, strict=False))
    except csv.Error as error:
        raise InputError(f"line {start} is not valid CSV ({error}); check its quotes") from None


def _find_header(lines: Iterator[str], required: Sequence[str]) -> tuple[str, int, str]:
    """The first line with the required columns: its delimiter, the lines before it, and itself."""
    room = MAX_PREAMBLE
    for titles, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:room]], delimiter=delimiter, skipinitialspace=True))
            if set(required) <= set(_names(cells)):
                return delimiter, titles, line
        if (room := room - len(line)) <= 0:
            break
    raise InputError(f"it has no header with {' and '.join(map(repr, required))} among its columns")


def _names(row: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in row]
