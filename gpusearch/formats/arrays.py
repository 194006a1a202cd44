"""What `.npz` and HDF5 files share: named arrays with a row for each template."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from gpusearch.errors import InputError, Rejection
from gpusearch.formats import failures
from gpusearch.formats.doubts import format_keys
from gpusearch.formats.open_iris import is_native_shape, transpose_native_axes
from gpusearch.formats.source import Source
from gpusearch.labels import SPELLINGS, as_text
from gpusearch.layout import MAX_BITS, Layout, check_axes, check_bits
from gpusearch.templates import COLUMNS, FEATURES, Stream, Templates

log = logging.getLogger(__name__)

SETTINGS = "shape", "encoder", "max_shift", "reference_bits"
_LABEL_ALIASES = {
    "ids": ("id", "image_id", "image_ids"),
    "subjects": ("subject", "subject_id", "subject_ids"),
    "eyes": ("eye", "eye_side"),
}
# Every array that `read_rows` can use.
ARRAY_NAMES = (
    *COLUMNS,
    *(alias for aliases in _LABEL_ALIASES.values() for alias in aliases),
    failures.ARRAY_NAME,
)
_ONE_NATIVE_TEMPLATE = 2, 16, 256, 2
_BATCH_BYTES = 1 << 22
_WIDEST_ROW = 16 * MAX_BITS


class Rows(Protocol):
    """An array on the disk. Slices are asked for in order."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray: ...


def read_rows(
    source: Source, arrays: Mapping[str, Rows], settings: Mapping[str, Any], keys: Collection[str]
) -> Stream:
    """Stream the templates in `arrays`, with a rejection for each invalid row.

    `settings` are the layout's; with a `shape` among them, bits are packed. `keys` names
    everything that the file holds, so that what is not read can be reported.
    """
    source.check_unused_columns()
    if "codes" not in arrays or "masks" not in arrays:
        raise InputError(
            f"it lacks the arrays 'codes' and 'masks'; its keys are: {format_keys(keys) or 'none'}"
        )
    row_count = (arrays["codes"].shape or (0,))[0]
    keys_by_column = _select_columns(arrays, row_count)
    columns = {column: arrays[key] for column, key in keys_by_column.items()}
    batch_size = max(_BATCH_BYTES // max(_measure_row_bytes(columns, row_count), 1), 1)
    source.report_unused_keys({*keys} - {*keys_by_column.values(), *settings, failures.ARRAY_NAME})
    converter = _RowConverter(source, settings, columns["codes"].shape)
    if columns["codes"].shape == _ONE_NATIVE_TEMPLATE and "ids" not in columns:
        log.warning(
            "%s is read as two templates. If its axes are those of one open-iris template, "
            "save codes[None] and masks[None], and pass --encoder open-iris.",
            source.name,
        )
    stored_failures = []
    # The service reports no failure rates, so it does not parse an upload's list.
    if failures.ARRAY_NAME in arrays and source.content is None:
        stored_failures = failures.parse_failures(arrays[failures.ARRAY_NAME])

    for start in range(0, row_count, batch_size):
        stop = min(start + batch_size, row_count)
        try:
            rows = {name: array[start:stop] for name, array in columns.items()}
        except OSError as error:
            yield Rejection(
                source.name,
                f"it is damaged: {stop - start:,} of its {row_count:,} templates, rows "
                f"{start + 1:,} to {stop:,}, cannot be read ({error})",
            )
            continue
        for item in converter.convert_valid_rows(rows, start):
            if isinstance(item, Templates):
                yield failures.attach_failures(item, stored_failures)
                stored_failures = []
            else:
                yield item
        source.report(stop / row_count)


def _select_columns(arrays: Mapping[str, Rows], row_count: int) -> dict[str, str]:
    """Return the key of each column. An alias counts only if it has one label per row."""
    keys_by_column = {column: column for column in COLUMNS if column in arrays}
    for column, aliases in _LABEL_ALIASES.items():
        for alias in aliases:
            if alias in arrays and arrays[alias].shape == (row_count,):
                keys_by_column.setdefault(column, alias)
    return keys_by_column


def _measure_row_bytes(columns: Mapping[str, Rows], row_count: int) -> int:
    """Validate the headers of `columns`, and return the size of one row of them all."""
    check_bits(math.prod(columns["codes"].shape[1:]))
    total_bytes = 0
    for name, array in columns.items():
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        if array.shape[:1] != (row_count,) or row_bytes > _WIDEST_ROW:
            raise InputError(f"'{name}' has the shape {array.shape}: not a row for each template")
        if name in FEATURES and (array.dtype, array.shape[1:]) != FEATURES[name]:
            raise InputError(f"'{name}' is not as gpusearch writes it; rename or remove it")
        total_bytes += row_bytes
    return total_bytes


class _RowConverter:
    """Converts slices of one file's columns to `Templates`."""

    def __init__(
        self, source: Source, settings: Mapping[str, Any], codes_shape: Sequence[int]
    ) -> None:
        options = {name: np.asarray(value).tolist() for name, value in settings.items()}
        encoder = source.encoder_of(as_text(options.pop("encoder", None)) or None)
        packed_shape = options.pop("shape", None)
        self._source, self._codes_shape = source, codes_shape
        self._is_packed = packed_shape is not None and len(codes_shape) == 2
        self._has_valid_rows = False
        if not self._is_packed:
            _check_unpacked_shape(codes_shape)
        shape = packed_shape if self._is_packed else codes_shape[1:]
        self._stored_layout = self._layout = Layout(shape, encoder, **options)
        # A file that states `max_shift`, as an export does, is read as its gallery stored it.
        if "max_shift" not in options:
            shape = self._stored_layout.shape
            if encoder == "open-iris" and is_native_shape(shape):
                self._layout = Layout((*shape[1:3], shape[0], shape[3]), encoder, **options)
            check_axes(self._layout)

    def convert_valid_rows(
        self, rows: Mapping[str, np.ndarray], start: int
    ) -> list[Templates | Rejection]:
        """Convert `rows`, which begin at the file's row `start`, and reject the invalid ones."""
        row_count = len(rows["codes"])
        try:
            items: list[Templates | Rejection] = [self._convert_rows(rows, start)]
        except ValueError as batch_error:
            items = list(self._convert_each_row(rows, start))
            # An error in every row, such as a wrong dtype, is the file's and is reported once.
            is_representative = row_count > 1 or self._codes_shape[0] == 1
            has_valid_row = any(isinstance(item, Templates) for item in items)
            if is_representative and not (has_valid_row or self._has_valid_rows):
                raise InputError(_describe_error(batch_error)) from None
        self._has_valid_rows = True
        return items

    def _convert_each_row(
        self, rows: Mapping[str, np.ndarray], start: int
    ) -> Iterator[Templates | Rejection]:
        valid_rows = []
        for index in range(len(rows["codes"])):
            row = {name: array[index : index + 1] for name, array in rows.items()}
            try:
                valid_rows.append(self._convert_rows(row, start + index))
            except ValueError as error:
                yield Rejection(f"{self._source.name}#{start + index + 1}", _describe_error(error))
        if valid_rows:
            yield Templates.concatenate(valid_rows)

    def _convert_rows(self, rows: Mapping[str, np.ndarray], start: int) -> Templates:
        source, codes, masks = self._source, rows["codes"], rows["masks"]
        labels: dict[str, Any] = {name: rows[name] for name in SPELLINGS if name in rows}
        if source.id or "ids" not in labels:
            row_numbers = range(start + 1, start + len(codes) + 1)
            numbers = row_numbers if self._codes_shape[0] > 1 else [None]
            labels["ids"] = [source.id_of(number=number) for number in numbers]
        labels["check_masks"] = False  # The stream judges them, all together.
        if self._is_packed:
            batch = Templates.from_packed(codes, masks, shape=self._stored_layout.shape, **labels)
        else:
            batch = Templates.from_arrays(codes, masks, **labels)
        columns = {**batch.columns, **{name: rows[name] for name in FEATURES if name in rows}}
        if self._layout != self._stored_layout:
            for name, bits in zip(("codes", "masks"), batch.unpack(), strict=True):
                columns[name] = self._layout.pack(transpose_native_axes(bits))
        return Templates(self._layout, columns)


def _check_unpacked_shape(shape: Sequence[int]) -> None:
    if len(shape) < 3:
        raise InputError(f"codes must have the shape (n, rows, columns, ...), not {shape}")
    # Read as many, one template's rows would be templates with a cell's few bits for columns.
    if shape[2] <= 8 < shape[1] // 4:
        raise InputError(
            f"'codes' of the shape {shape} look like one template, but the first axis must count "
            "templates; save codes[None] and masks[None]"
        )


def _describe_error(error: ValueError) -> str:
    return "a label is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)
