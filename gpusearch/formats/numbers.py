"""Numbers in a CSV column, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Mapping

from gpusearch.errors import InputError

_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def parse_numbers(column_name: str, texts: Mapping[int, str], delimiter: str) -> dict[int, float]:
    """Parse one column's non-empty `texts`, keyed by line number.

    Raise InputError if a separator could mark either thousands or decimals, and the choice would
    change the order of the values. In a file whose `delimiter` is a comma, a point is decimal.
    """
    numbers = {line: _parse_number(column_name, line, text) for line, text in texts.items()}
    for separator in "," if delimiter == "," else ",.":
        separated_texts = {line: text for line, text in texts.items() if separator in text}
        # One value such as 0,5 or 1,25 shows that the separator is decimal throughout.
        is_ambiguous = all(map(_THOUSANDS_OR_DECIMAL.fullmatch, separated_texts.values()))
        if is_ambiguous and 0 < len(separated_texts) < len(texts):
            line, text = next(iter(separated_texts.items()))
            raise InputError(
                f"line {line}: the {column_name} {text!r} is ambiguous: {separator!r} may separate "
                f"thousands or decimals; write {text.replace(separator, '')} or {text}0"
            )
    return numbers


def _parse_number(column_name: str, line: int, text: str) -> float:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise InputError(f"line {line}: the {column_name} {text!r:.60} is not a plain number")
    return number
