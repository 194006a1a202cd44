"""open-iris and iris-mpc templates: JSON, as one object, a list of them, or one on each line."""

import base64
import io
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from gpusearch.bits import as_bits
from gpusearch.errors import InputError, Rejection
from gpusearch.formats.dates import read_date
from gpusearch.formats.doubts import format_keys
from gpusearch.formats.failures import FailedSample, get_failures
from gpusearch.formats.lines import MAX_LINE, read_lines_or_errors
from gpusearch.formats.source import Source
from gpusearch.labels import as_eye, as_text, encode_texts
from gpusearch.layout import check_bits
from gpusearch.templates import Stream, Templates
from gpusearch.text import build_json_object

log = logging.getLogger(__name__)

ENCODER = "open-iris"
MAX_DOCUMENT = 1 << 28  # Bytes. A document is parsed whole.
PICKLE_ERROR = (
    "it is a pickle, which is never loaded because it can run code; convert open-iris templates "
    "where they were made, with json.dump([template.serialize() for template in templates], file)"
)
_VERSION = "v0.1"  # Other code versions count as other encoders.
_ROWS, _PARTS = 16, (2, 2)  # Files do not store their shape. Columns follow from the length.
_COLUMN_BYTES = 8
_BATCH = 2048
_LABEL_KEYS = {
    "ids": ("image_id", "id"),
    "subjects": ("subject", "subject_id"),
    "eyes": ("eye", "eye_side"),
    "captured": ("captured",),
}
_STRUCTURE_KEYS = {"iris_template", "metadata", "error"}
_TEMPLATE_KEYS = {"iris_codes", "mask_codes", "iris_code_version"}


class _Record(NamedTuple):
    code: bytes
    mask: bytes
    encoder: str | None
    labels: dict[str, str]


def is_native_shape(shape: Sequence[int]) -> bool:
    """Return whether `shape` is that of `IrisTemplate.iris_codes`: (wavelets, 16, columns, 2)."""
    return len(shape) == 4 and shape[0] < shape[1] == _ROWS < shape[2] and shape[3] == 2


def transpose_native_axes(bits: np.ndarray) -> np.ndarray:
    """Move the wavelet axis of (..., wavelets, rows, columns, 2) to after the columns."""
    return np.moveaxis(bits, -4, -2)


def read(source: Source) -> Stream:
    source.check_unused_columns()
    # With "surrogateescape", a byte that is not UTF-8 invalidates only the record that has it.
    with io.TextIOWrapper(source.open(), encoding="utf-8-sig", errors="surrogateescape") as file:
        records = (_parse(source, number, entry) for number, entry in _read_entries(source, file))
        for _, run in itertools.groupby(records, _kind):
            while batch := list(itertools.islice(run, _BATCH)):
                yield from (item for item in batch if isinstance(item, Rejection))
                if good := [item for item in batch if isinstance(item, _Record)]:
                    yield _join(good)


def _read_entries(source: Source, file: TextIO) -> Iterator[tuple[str | None, Any]]:
    """Yield each record's JSON value, or an InputError, with its number if there are several."""
    pieces = map(str.strip, iter(partial(file.readline, MAX_LINE), ""))
    head = list(itertools.islice(filter(None, pieces), 2))
    file.seek(0)
    if not head:
        raise InputError("it is empty")
    # A document spread over lines breaks off in mid-value; one damaged record is followed by more.
    has_record = any(line.startswith("{") and line.endswith("}") for line in head)
    has_record_lines = head[0].endswith("]") if head[0].startswith("[") else has_record
    if len(head) == 2 and has_record_lines:
        yield from _read_line_entries(source, file)
        return
    if (size := source.size) > MAX_DOCUMENT:
        raise InputError(f"{size:,} bytes is too much for one JSON document; write a record a line")
    entries = _flatten_lists(_load(file.read()))
    if len(entries) == 1:
        yield None, entries[0]
    elif entries and not any(isinstance(entry, dict | str) for entry in entries):
        raise InputError(
            f"none of its {len(entries):,} values is a JSON object with 'iris_codes' and "
            "'mask_codes'; save bare arrays as 'codes' and 'masks' in an .npz file"
        )
    else:
        yield from ((str(number), entry) for number, entry in enumerate(entries, 1))


def _read_line_entries(source: Source, file: TextIO) -> Iterator[tuple[str, Any]]:
    file_size, character_count = max(source.size, 1), 0
    for number, line in enumerate(read_lines_or_errors(file), 1):
        if number % _BATCH == 0:
            source.report(character_count / file_size)
        try:
            if isinstance(line, InputError):
                raise line
            character_count += len(line)
            entries = _flatten_lists(_load(line)) if line.strip() else []
        except InputError as error:
            entries = [error]
        for index, entry in enumerate(entries, 1):
            yield f"{number}.{index}" if len(entries) > 1 else str(number), entry


def _flatten_lists(value: Any) -> list[Any]:
    """Return the values that are not lists, in order. Any depth of nesting is allowed."""
    values, pending_values = [], [value]
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, list):
            pending_values += reversed(value)
        else:
            values.append(value)
    return values


def _load(text: str) -> Any:
    try:
        text.encode()
        return json.loads(text, object_pairs_hook=build_json_object)
    except InputError:
        raise
    except UnicodeError:
        raise InputError("it is not UTF-8 text; save it again as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error})") from None


def _parse(source: Source, number: str | None, entry: Any) -> _Record | Rejection:
    name = f"{source.name}#{number}" if number else source.name
    try:
        if isinstance(entry, InputError):
            raise entry
        outer = _load(entry) if isinstance(entry, str) else entry
        if not isinstance(outer, dict):
            raise InputError("it is not a JSON object with 'iris_codes' and 'mask_codes'")
        template = outer.get("iris_template", outer)  # The pipeline's output nests it.
        fields = outer | template if isinstance(template, dict) else outer
        if not isinstance(template, dict):
            reason = f"open-iris made no template: {outer.get('error')!s:.500}"
            return FailedSample(name, reason, _read_labels(source, number, fields))
        code, mask = _decode(template, "iris_codes"), _decode(template, "mask_codes")
        if len(code) != len(mask) or not code or len(code) % _COLUMN_BYTES:
            raise InputError(
                f"a code of {len(code):,} bytes and a mask of {len(mask):,} "
                f"are not of the shape ({_ROWS}, columns, 2, 2)"
            )
        check_bits(8 * len(code))
        version = _read_field(fields, "iris_code_version") or _VERSION
        encoder = source.encoder_of(ENCODER if version == _VERSION else f"{ENCODER}-{version}")
        encode_texts("labels", [encoder or ""])
        return _Record(code, mask, encoder, _read_labels(source, number, fields))
    except InputError as error:
        return Rejection(name, str(error))


def _read_labels(source: Source, number: str | None, fields: dict[str, Any]) -> dict[str, str]:
    """Return a record's labels by column, and report the keys that are not used."""
    unused_keys = fields.keys() - _STRUCTURE_KEYS - _TEMPLATE_KEYS
    if isinstance(fields.get("metadata"), dict):
        fields = fields["metadata"] | fields
    labels = {}
    for column, keys in _LABEL_KEYS.items():
        values = {key: _read_field(fields, key) for key in keys if key in fields}
        labels[column] = next(filter(None, values.values()), "")
        unused_keys -= {key for key, value in values.items() if value in ("", labels[column])}
    source.report_unused_keys(unused_keys)
    labels["ids"] = source.id_of(labels["ids"], number)
    labels["eyes"] = as_eye(labels["eyes"])
    labels["captured"] = read_date(labels["captured"])
    # Checked here, a bad label costs one record and not a batch.
    encode_texts("labels", labels.values())
    return labels


def _read_field(fields: dict[str, Any], key: str) -> str:
    if isinstance(value := fields.get(key), dict | list):
        raise InputError(f"'{key}' must be text or a number")
    return as_text(value)


def _decode(template: dict[str, Any], field: str) -> bytes:
    if field not in template:
        raise InputError(
            f"it has no '{field}', so it is not an open-iris template; its keys are: "
            f"{format_keys(template) or 'none'}. Write several templates as a JSON list"
        )
    if isinstance(template[field], list):
        return _pack_nested_lists(field, template[field])
    try:
        return base64.b64decode(template[field], validate=True)
    except (ValueError, TypeError):
        raise InputError(
            f"'{field}' is neither base64 nor nested lists; write template.serialize()"
        ) from None


def _pack_nested_lists(field: str, values: list[Any]) -> bytes:
    """Pack `tolist()` of open-iris 1.0's array, or of a later release's array per wavelet."""
    # As an array, text would take the longest string's size for every element.
    if not all(isinstance(value, int | float) for value in _flatten_lists(values)):
        raise InputError(f"the lists in '{field}' must hold only 0 and 1, or false and true")
    bits = as_bits(field, values)
    if is_native_shape(bits.shape):
        bits = transpose_native_axes(bits)
    if bits.shape[:1] + bits.shape[2:] != (_ROWS, *_PARTS):
        raise InputError(
            f"'{field}' must have the axes (16, columns, 2, 2) or (2, 16, columns, 2), "
            f"got the shape {bits.shape}"
        )
    return np.packbits(bits).tobytes()


def _kind(record: _Record | Rejection) -> object:
    return (len(record.code), record.encoder) if isinstance(record, _Record) else None


def _join(records: list[_Record]) -> Templates:
    codes, masks, encoders, labels = zip(*records, strict=True)
    return Templates.from_packed(
        np.frombuffer(b"".join(codes), np.uint8).reshape(len(records), -1),
        np.frombuffer(b"".join(masks), np.uint8).reshape(len(records), -1),
        shape=(_ROWS, len(codes[0]) // _COLUMN_BYTES, *_PARTS),
        encoder=encoders[0],
        check_masks=False,
        **{column: [row[column] for row in labels] for column in _LABEL_KEYS},
    )


def write(path: Path, batches: Iterable[Templates], *, as_list: bool) -> None:
    """Write a serialized template on each line, in a JSON list if `as_list`."""
    records = itertools.chain.from_iterable(map(_serialize, batches))
    opening, separator, closing = ("[\n", ",\n", "\n]\n") if as_list else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as file:
        file.write(opening)
        for index, record in enumerate(records):
            file.write(f"{separator if index else ''}{json.dumps(record)}")
        file.write(closing)


def _serialize(batch: Templates) -> Iterator[dict[str, str]]:
    layout = batch.layout
    family, version = layout.encoder[: len(ENCODER)], layout.encoder[len(ENCODER) + 1 :]
    if family != ENCODER or layout.shape != (_ROWS, layout.columns, *_PARTS):
        # open-iris would load them and match them with its own, to no meaning.
        raise InputError(
            f"only open-iris's own codes go to its JSON, not {layout}; use .h5 or .npz"
        )
    if failure_count := len(get_failures(batch)):
        log.warning("JSON does not keep the %d failed inputs; .h5 and .npz do.", failure_count)
    for row, name in enumerate(batch.ids):
        labels = {
            "subject": batch.subjects[row],
            "eye": batch.eyes[row],
            "captured": batch.captured[row],
        }
        yield {
            "iris_codes": base64.b64encode(batch.codes[row, : layout.packed_bytes].data).decode(),
            "mask_codes": base64.b64encode(batch.masks[row, : layout.packed_bytes].data).decode(),
            "iris_code_version": version or _VERSION,
            "image_id": name,
            **{key: label for key, label in labels.items() if label},
        }
