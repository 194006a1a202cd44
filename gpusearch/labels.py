"""Ids, subjects, eyes and capture dates: checked once, then kept as fixed-width UTF-8."""

import datetime
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from gpusearch.errors import InputError

MAX_LABEL_BYTES = 1024

_EYES = {
    **dict.fromkeys(["l", "left", "os"], "L"),
    **dict.fromkeys(["r", "right", "od"], "R"),
    **dict.fromkeys(["", "u", "unknown"], ""),
}


def as_text(value: object) -> str:
    """Spell one label. None and NaN, a data frame's blank, mean that there is none."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    # Compared with itself, pandas's NA gives itself, which is neither true nor false.
    if value is None or (differs := value != value) is value or differs:
        return ""
    return str(value)


def as_eye(value: object) -> str:
    """Return "L", "R" or, for an unlabelled eye, ""."""
    text = as_text(value)
    if (eye := _EYES.get(text.strip().lower())) is None:
        raise InputError(f"the eye {text!r:.60} is neither left (L, OS) nor right (R, OD)")
    return eye


def as_date(value: object) -> str:
    """Return the day of a date, a time or their ISO spelling, as YYYY-MM-DD."""
    text = as_text(value)
    try:
        if text.isdecimal() and len(text) != 8:  # A count of seconds can pass for a date and time.
            raise ValueError
        return text and datetime.datetime.fromisoformat(text).date().isoformat()
    except ValueError:
        raise InputError(f"the date {text!r:.60} is not of the form YYYY-MM-DD") from None


SPELLINGS: dict[str, Callable[[object], str]] = {
    "ids": as_text,
    "subjects": as_text,
    "eyes": as_eye,
    "captured": as_date,
}


def encode_labels(name: str, values: Iterable[Any]) -> np.ndarray:
    """Return the stored form of the column `name`, one of `SPELLINGS`."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of labels, not the single value {values!r}")
    if isinstance(values, np.ndarray):
        if values.ndim != 1:
            raise InputError(f"{name} must be a list of labels, not of shape {values.shape}")
        values = (values.astype("M8[D]") if values.dtype.kind == "M" else values).tolist()
    return encode_texts(name, map(SPELLINGS[name], values))


def encode_texts(name: str, texts: Iterable[str]) -> np.ndarray:
    """Return texts as fixed-width UTF-8, or refuse one that could not be stored so."""
    try:
        encoded = [text.encode() for text in texts]
    except UnicodeError as error:
        raise InputError(f"{name} must be valid UTF-8: {error.args[1]!r:.200} is not") from None
    longest = max(encoded, key=len, default=b"")
    if len(longest) > MAX_LABEL_BYTES:
        start = longest[:20].decode(errors="ignore")
        raise InputError(f"{name} may have {MAX_LABEL_BYTES} bytes at most: {start!r}... has more")
    if b"\0" in b"".join(encoded):  # It is the stored form's padding.
        raise InputError(f"{name} may not contain the NUL character")
    return np.array(encoded, f"S{len(longest) or 1}")


def decode_labels(column: np.ndarray) -> list[str]:
    return [label.decode() for label in column.tolist()]
