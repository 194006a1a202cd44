"""Users' text in terminals and CSV files, where it is shown and never obeyed."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from gpusearch.errors import InputError

# Control characters, overrides of the writing direction, bytes that were not UTF-8, and the two
# characters that would spoil an SVG file.
_ACTIVE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Where commas are decimal points, a spreadsheet starts a new cell after each semicolon. Text that
# has an apostrophe of its own gets another, so that reading it back is never in doubt.
_FORMULA = r"""(?=['"\s]*[-=+@\uff0d\uff1d\uff0b\uff20])"""
_BARE, _GUARDED = (re.compile(f"(^|;){guard}{_FORMULA}") for guard in ("", "'"))


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return text if text.isprintable() else _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        if value[:1].isalnum() and ";" not in value:  # Most text, and quicker to see.
            return printable(value)
        # A spreadsheet would run it as a formula; an apostrophe makes it text.
        return _BARE.sub(_guard, printable(value))
    return value


def _guard(found: re.Match[str]) -> str:
    return f"{found[1]}'"


def as_written(cell: str) -> str:
    """Take off the apostrophe that `write_csv` puts before a would-be formula."""
    return _GUARDED.sub(r"\1", cell) if "'" in cell else cell


def build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that rejects a repeated key, whose first value would be ignored."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise InputError(f"the field {key!r:.40} takes one value, but was given {count} times")
    return fields
