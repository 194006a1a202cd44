"""Inputs that gave no template, and how a template file stores them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpusearch.errors import InputError, Rejection
from gpusearch.labels import SPELLINGS
from gpusearch.templates import Templates

ARRAY_NAME = "encoding_failures"
MAX_STORED_BYTES = 1 << 28


class FailedSample(Rejection):
    """A rejection with the sample's labels, keyed by the column names of `Templates`.

    It remains a tuple of `name` and `reason`, since callers unpack rejections.
    """

    labels: Mapping[str, str]

    def __new__(cls, name: str, reason: str, labels: Mapping[str, str] | None = None) -> Self:
        failure = super().__new__(cls, name, reason)
        failure.labels = {column: label for column, label in (labels or {}).items() if label}
        return failure


@dataclass(frozen=True, eq=False, repr=False)
class TemplatesWithFailures(Templates):
    """Templates, and the inputs that were skipped when they were encoded. A slice has none."""

    failures: tuple[Rejection, ...] = ()


def get_labels(failure: Rejection) -> Mapping[str, str]:
    return failure.labels if isinstance(failure, FailedSample) else {}


def get_failures(templates: Templates) -> tuple[Rejection, ...]:
    return templates.failures if isinstance(templates, TemplatesWithFailures) else ()


def attach_failures(templates: Templates, failures: Iterable[Rejection]) -> Templates:
    """Return `templates` with `failures` added to any that they carry."""
    all_failures = (*get_failures(templates), *failures)
    if not all_failures:
        return templates
    return TemplatesWithFailures(templates.layout, templates.columns, all_failures)


def concatenate_batches(batches: Sequence[Templates]) -> Templates:
    """Concatenate `batches` and their failures."""
    templates = Templates.concatenate(batches)
    failures = (failure for batch in batches for failure in get_failures(batch))
    return attach_failures(Templates(templates.layout, templates.columns), failures)


def collect_failures(templates: Templates, other_failures: Iterable[Rejection]) -> list[Rejection]:
    """Return the failures of `templates`, then those of `other_failures` that they lack."""
    own_failures = get_failures(templates)
    own_failure_set = set(own_failures)
    return [*own_failures, *(other for other in other_failures if other not in own_failure_set)]


def list_offered_ids(templates: Templates, other_failures: Iterable[Rejection]) -> list[str]:
    """Return the ids of `templates`, and those that their failures would have had."""
    failures = collect_failures(templates, other_failures)
    return [*templates.ids, *(get_labels(item).get("ids", item.name) for item in failures)]


def serialise_failures(failures: Iterable[Rejection]) -> np.ndarray:
    """Return the array ARRAY_NAME: the bytes of a JSON list, as uint8."""
    records = [{"input": item.name, "reason": item.reason, **get_labels(item)} for item in failures]
    return np.frombuffer(json.dumps(records).encode(), np.uint8)


def parse_failures(array: Any) -> list[FailedSample]:
    """Invert `serialise_failures`. `array` is unread: it has `shape`, `dtype` and slicing."""
    try:
        (byte_count,) = array.shape
        if array.dtype != np.uint8 or byte_count > MAX_STORED_BYTES:
            raise ValueError(f"it must be uint8, of at most {MAX_STORED_BYTES:,} bytes")
        return list(map(_parse_record, json.loads(array[0:byte_count].tobytes())))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{ARRAY_NAME!r} is not a valid list of failures: {error}") from None


def _parse_record(record: dict[str, Any]) -> FailedSample:
    labels = {name: parse(record[name]) for name, parse in SPELLINGS.items() if name in record}
    return FailedSample(str(record["input"]), str(record["reason"]), labels)
