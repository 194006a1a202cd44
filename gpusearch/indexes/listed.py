"""Shortlists that another program has written to a CSV file."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gpusearch.errors import InputError
from gpusearch.formats.doubts import format_keys
from gpusearch.formats.numbers import parse_numbers
from gpusearch.formats.tables import read_table
from gpusearch.indexes.contract import Corpus, Index, Shortlist
from gpusearch.indexes.list_order import OrderCheck
from gpusearch.templates import Templates
from gpusearch.text import as_written, printable

log = logging.getLogger(__name__)

_REQUIRED_COLUMNS = "probe", "id"
# The columns that order a list, by precedence, with the sign that makes higher values likelier.
# `rank` is first because the `score` beside it in the output of `identify` is a distance.
_ORDER_SIGNS = {"rank": -1, "score": 1, "distance": -1}


class ListedIndex(Index):
    """Rows of `probe,id`, the likeliest first, unless a `rank`, `score` or `distance` orders them.

    A higher score is likelier, and a lower rank or distance. `warnings` lists what has been logged
    about the file.
    """

    columns = ("ids",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self.warnings: list[str] = []
        # By probe: the line number and the template id of each row.
        self._entries: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._scores_by_line: dict[int, float] = {}
        try:
            self._read_file()
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @property
    def name(self) -> str:
        return self._path.name

    def check_probe_ids(self, probe_ids: Iterable[str]) -> None:
        """Warn if the file has rows for a probe that is not among `probe_ids`."""
        if unknown_ids := self._entries.keys() - map(_key, probe_ids):
            self._warn(f"rows of unknown probes are not used: {format_keys(unknown_ids)}")

    def build(self, corpus: Corpus) -> None:
        listed_ids = {name for entries in self._entries.values() for _, name in entries}
        gallery_ids = (name for batch in corpus.batches(1 << 16) for name in batch.ids)
        positions_by_id: dict[str, int] = {}
        for position, key in enumerate(map(_key, gallery_ids)):
            if key in listed_ids and positions_by_id.setdefault(key, position) != position:
                raise InputError(f"{self._path}: {key!r} fits two ids that CSV cannot tell apart")
        if unknown := listed_ids - positions_by_id.keys():
            raise InputError(f"{self._path}: {min(unknown)!r} is no id in the gallery")
        self._positions_by_probe = {
            probe_id: np.array([positions_by_id[name] for _, name in entries], int)
            for probe_id, entries in self._entries.items()
        }
        self._order_check = OrderCheck(corpus, self._positions_by_probe)

    def shortlist(self, probe: Templates, size: int) -> Shortlist:
        probe_id = _key(probe.ids[0])
        if probe_id not in self._entries:
            raise InputError(
                f"{self._path} has no row for the probe {probe.ids[0]!r}; "
                "for an empty shortlist, give it one row with no id"
            )
        self._order_check.add_probe(probe_id, probe)
        if self._order_check.is_reversed:
            self._warn(
                "the order looks reversed: the nearest templates are at the end of the lists. "
                "If 'score' is a distance, name that column 'distance'; "
                "with no such column, list the likeliest first"
            )
        scores = [self._scores_by_line.get(line) for line, _ in self._entries[probe_id]]
        positions = self._positions_by_probe[probe_id]
        return Shortlist(positions, None if None in scores else np.array(scores))

    def _read_file(self) -> None:
        texts_by_column: defaultdict[str, dict[int, str]] = defaultdict(dict)
        column_names: Iterable[str] = ()
        delimiters: list[str] = []
        rows = read_table(
            self._path,
            required=_REQUIRED_COLUMNS,
            optional=tuple(_ORDER_SIGNS),
            report_delimiter=delimiters.append,
        )
        for line, cells in rows:
            if isinstance(cells, InputError):
                raise InputError(f"line {line}: {cells}")
            column_names = cells.keys()
            probe_id, template_id = (_key(as_written(cells[name])) for name in _REQUIRED_COLUMNS)
            entries = self._entries[probe_id]
            if template_id:
                entries.append((line, template_id))
                for column in filter(cells.get, _ORDER_SIGNS):
                    texts_by_column[column][line] = cells[column]
        order_column = next((column for column in _ORDER_SIGNS if column in texts_by_column), None)
        if order_column:
            self._sort_entries(order_column, texts_by_column[order_column], delimiters[0])
        if order_column == "score" and "distance" in texts_by_column:
            self._warn("'score' orders the lists, the highest first, and 'distance' is not used")
        unused_columns = {*column_names} - {*_REQUIRED_COLUMNS, *_ORDER_SIGNS, ""}
        if unused_columns and not order_column:
            self._warn(
                f"the order of the rows is used, and not the columns {format_keys(unused_columns)}"
                "; a column named 'rank', 'score' or 'distance' would order the lists"
            )

    def _sort_entries(self, column: str, texts_by_line: dict[int, str], delimiter: str) -> None:
        numbers = parse_numbers(column, texts_by_line, delimiter)
        self._scores_by_line = {line: _ORDER_SIGNS[column] * n for line, n in numbers.items()}
        for entries in self._entries.values():
            blank_lines = [line for line, _ in entries if line not in numbers]
            if not blank_lines:
                entries.sort(key=lambda entry: -self._scores_by_line[entry[0]])
            elif len(blank_lines) < len(entries):
                raise InputError(
                    f"line {blank_lines[0]}: give all of a probe's rows a {column}, or none"
                )

    def _warn(self, text: str) -> None:
        message = f"{self._path}: {text}."
        if message not in self.warnings:
            self.warnings.append(message)
            log.warning("%s", message)


def _key(name: str) -> str:
    """An id as it comes back from our own CSV output."""
    return printable(name).strip()
