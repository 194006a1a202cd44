"""Figures in words, the same in the terminal and on every page."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

ABSENT = "n/a"
SYNTHETIC = "Synthetic data: these figures show speed, not accuracy on real eyes."


class Table(NamedTuple):
    """The first column names a group of rows, and is blank in that group's later rows."""

    header: list[str]
    rows: list[list[str]]


def number(value: float | None, *, digits: int = 3) -> str:
    """With so many significant digits, or as a whole number if that has more."""
    if value is None:
        return ABSENT
    if value >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), digits, fractional=False, trim="-")


def percent(share: float | None, *, digits: int = 3) -> str:
    return ABSENT if share is None else f"{number(100 * share, digits=digits)}%"


def between(low: float, high: float) -> str:
    """An interval of shares, in percent."""
    return f"{100 * low:.2f} to {100 * high:.2f}"


def score(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.3f}"


def of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}"


def listed(values: Mapping[str, object]) -> str:
    """Such as "numpy 2.1.0, scipy 1.14.1"."""
    return ", ".join(f"{name} {value}" for name, value in values.items())
