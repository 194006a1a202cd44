"""Estimates as words and cells, the same in every section."""

import math
from collections.abc import Callable

from gpusearch.evaluation.accuracy.bootstrap import Estimate
from gpusearch.evaluation.accuracy.curves import OperatingPoint
from gpusearch.reports.markup import Cell
from gpusearch.reports.words import number, percent

DAGGER = "\N{DAGGER}"
NO_PAIRS = (
    "This needs comparable pairs both of mates and of different eyes, and one kind is missing."
)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def share(value: float) -> str:
    """With two decimals, or more where those would show an error rate as none."""
    if 0 < (least := min(value, 1 - value)) < 1e-4:
        return f"{value:.{-math.floor(math.log10(least)) - 1}%}"
    return f"{value:.2%}"


def odds(rate: float) -> str:
    """A false rate as it is spoken of: 0.01, 0.001, and below that as a power of ten."""
    if not 0 < rate < 1e-3:
        return number(rate)
    factor, power = f"{rate:.0e}".split("e")
    lead = "" if factor == "1" else f"{factor}\N{MULTIPLICATION SIGN}"
    return f"{lead}10{str(int(power)).translate(_SUPERSCRIPTS)}"


def miss_label(rate: float) -> str:
    return percent(rate, digits=6)


def interval(estimate: Estimate, spell: Callable[[float], str] = share) -> str:
    return " to ".join(map(spell, estimate.interval)) if estimate.interval else "no interval"


def cell(estimate: Estimate, spell: Callable[[float], str] = share) -> Cell:
    return Cell(spell(estimate.value), aside=interval(estimate, spell))


def miss_cell(point: OperatingPoint) -> Cell:
    return marked(cell(point.miss_rate), point.extrapolated)


def marked(plain: Cell, is_extrapolated: bool) -> Cell:
    return Cell(plain.words + DAGGER, "extrapolated", plain.aside) if is_extrapolated else plain
