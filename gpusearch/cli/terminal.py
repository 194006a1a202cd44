"""Messages, progress and tables."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from gpusearch.text import printable

REPORT_SECONDS = 30
_MAX_LIST_LENGTH = 1000
_TRUNCATED_LIST_LENGTH = 10


def say(text: str) -> None:
    print(printable(text))


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_rejections(prefix: str, rejections: Sequence[object]) -> None:
    """Print a line for each rejection or, if there are too many to read, the first few."""
    line_count = len(rejections) if len(rejections) <= _MAX_LIST_LENGTH else _TRUNCATED_LIST_LENGTH
    for rejection in rejections[:line_count]:
        notice(f"{prefix} {rejection}")
    if omitted_count := len(rejections) - line_count:
        notice(f"{prefix} {omitted_count:,} more inputs; --rejects FILE lists all of them")


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done. The bar shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,  # Steps further apart than this leave no time to show.
    ) as bar:
        task = bar.add_task(description, total=1)
        yield lambda share: bar.update(task, completed=share)


@contextmanager
def long_progress(description: str) -> Iterator[Callable[[float], None]]:
    """`progress_bar` for work that may take hours: a log gets a line now and then instead."""
    if sys.stderr.isatty():
        with progress_bar(description) as progress:
            yield progress
        return
    first: tuple[float, float] | None = None  # A time and a share, which resuming puts above 0.
    reported = monotonic()

    def report(share: float) -> None:
        nonlocal first, reported
        now = monotonic()
        if first is None or share < first[1]:
            first = now, share
        elif first[1] < share < 1 and now - reported >= REPORT_SECONDS:
            left = timedelta(seconds=round((now - first[0]) * (1 - share) / (share - first[1])))
            notice(f"{description}: {share:.1%} done, about {left} left.")
            reported = now

    yield report


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, left: Sequence[str]
) -> None:
    """Align columns, those named in `left` to the left. No cell is ever cut short or wrapped."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for name, cell, width in zip(header, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(cell + padding if name in left else padding + cell)
        print("  ".join(cells).rstrip())
