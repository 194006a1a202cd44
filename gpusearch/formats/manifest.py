"""Manifests: CSV files that list inputs, with their ids and labels."""

import re
from contextlib import suppress
from pathlib import Path

from gpusearch.errors import InputError, Rejection
from gpusearch.formats import doubts
from gpusearch.formats.dates import read_date
from gpusearch.formats.failures import FailedSample
from gpusearch.formats.source import Source
from gpusearch.formats.tables import read_table
from gpusearch.labels import as_eye, encode_texts
from gpusearch.text import as_written

_CIRCLES = {name: [f"{name}_{measure}" for measure in "xyr"] for name in ("pupil", "iris")}
# Larger values cannot be thousands of pixels, so their separator marks decimals.
_AMBIGUOUS_PIXELS = re.compile(r"[1-9][.,]\d{3}")
_OPTIONAL = "id", "subject", "eye", "captured", "mask", *_CIRCLES["pupil"], *_CIRCLES["iris"]


def read(path: Path, name: str) -> list[Source | Rejection]:
    found, columns = list[Source | Rejection](), dict[str, str]()
    has_unnamed_values = False
    for line, cells in read_table(path, required=["path"], optional=_OPTIONAL):
        row_name = f"{name}, line {line}"
        if isinstance(cells, InputError):
            found.append(Rejection(row_name, str(cells)))
            continue
        columns = cells
        has_unnamed_values |= bool(cells.get(""))
        try:
            found.append(_source(path.parent, cells))
        except InputError as error:
            found.append(FailedSample(row_name, str(error), _read_valid_labels(cells)))
    # Spreadsheets append empty columns with no heading.
    unused_columns = [column for column in columns if column not in ("path", *_OPTIONAL)]
    unused_columns = [column for column in unused_columns if column or has_unnamed_values]
    doubts.report_unused_columns(name, columns, unused_columns)
    return found


def _read_valid_labels(cells: dict[str, str]) -> dict[str, str]:
    """Return the subject and eye of a rejected row, unless the eye is invalid."""
    with suppress(InputError):
        return {"subjects": as_written(cells.get("subject", "")), "eyes": as_eye(cells.get("eye"))}
    return {}


def _source(folder: Path, cells: dict[str, str]) -> Source:
    if not (name := as_written(cells["path"]).replace("\\", "/")):
        raise InputError("its path is empty")
    own_id, subject = (as_written(cells.get(column, "")) for column in ("id", "subject"))
    encode_texts("ids and subjects", [own_id, subject])  # Now, and not once the image is encoded.
    labels = {
        "subjects": subject,
        "eyes": as_eye(cells.get("eye")),
        "captured": read_date(cells.get("captured", "")),
    }
    labels = {column: label for column, label in labels.items() if label}
    mask = as_written(cells.get("mask", "")).replace("\\", "/")
    return Source(
        folder / name,
        name,
        id=own_id,
        labels=labels,
        mask=folder / mask if mask else None,
        pupil=_circle(cells, "pupil"),
        iris=_circle(cells, "iris"),
    )


def _circle(cells: dict[str, str], name: str) -> tuple[float, float, float] | None:
    columns = _CIRCLES[name]
    texts = [cells.get(column, "") for column in columns]
    for column, text in zip(columns, texts, strict=True):
        if _AMBIGUOUS_PIXELS.fullmatch(text):
            raise InputError(
                f"{column} {text!r} is ambiguous: its separator may mark thousands or decimals; "
                "write the number without a thousands separator"
            )
    try:
        x, y, radius = (float(text.replace(",", ".")) for text in texts)
    except ValueError:
        if any(texts):
            raise InputError(f"{', '.join(columns)} must be three numbers, or all empty") from None
        return None
    return x, y, radius
