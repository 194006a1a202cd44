"""The lines of a text file, one at a time, so that a wrong file is refused before it is loaded."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from gpusearch.errors import InputError

MAX_LINE = 1 << 24  # Characters.


def read_lines(file: TextIO) -> Iterator[str]:
    for line in read_lines_or_errors(file):
        if isinstance(line, InputError):
            raise line
        yield line


def read_lines_or_errors(file: TextIO) -> Iterator[str | InputError]:
    """Yield each line, or an error in place of one that is longer than MAX_LINE."""
    chunks = iter(partial(file.readline, MAX_LINE + 1), "")
    for number, line in enumerate(chunks, 1):
        if len(line) <= MAX_LINE:
            yield line.removeprefix("\ufeff")  # Files that were joined have a mark at each seam.
            continue
        yield InputError(f"line {number:,} is past the limit of {MAX_LINE:,} characters")
        while line and not line.endswith("\n"):
            line = next(chunks, "")
