"""Dataclasses as rows of CSV."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, TextIO, get_args, get_origin

from gpusearch.text import write_csv

Record = dict[str, Any]
# For a type that takes several columns: from a field's name and its value, or None, to their cells.
Splits = Mapping[type, Callable[[str, Any], Record]]


def flat(kind: type, row: Any, splits: Splits | None = None) -> Record:
    """The cells of an instance of `kind`, by column. Those of None are blank."""
    record: Record = {}
    for field in fields(kind):
        value = getattr(row, field.name, None)
        types = field.type, get_origin(field.type), *get_args(field.type)
        split = next((split for one, split in (splits or {}).items() if one in types), None)
        record |= split(field.name, value) if split else {field.name: value}
    return record


def write_rows(kind: type, rows: Iterable[Any], file: TextIO, splits: Splits | None = None) -> None:
    """Instances of `kind`, of which there may be none."""
    header = list(flat(kind, None, splits))
    write_csv(file, header, (flat(kind, row, splits).values() for row in rows))


def write_records(records: Iterable[Record], file: TextIO) -> None:
    """One or more, with the same columns."""
    rows = list(records)
    write_csv(file, list(rows[0]), (row.values() for row in rows))
