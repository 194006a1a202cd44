"""Dates as people and spreadsheets spell them. Which number is the day is never guessed."""

import datetime
import re

from gpusearch.errors import InputError
from gpusearch.labels import as_date

_YEAR_FIRST = re.compile(r"(\d{4})[-/.:年] ?(\d\d?)[-/.:月] ?(\d\d?)(?!\d)")  # EXIF has colons.
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{1,4})(?!\d)")
# A time of day, a weekday, and the ending of an ordinal.
_PADDING = re.compile(r"\d\d?:[\d:.]+|^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    spelling: str(number)
    for number, name in enumerate(_MONTHS, 1)
    for spelling in (name, name[:3], name[:4])
}


def read_date(text: str) -> str:
    """Return YYYY-MM-DD, or "" for no text."""
    if not text or not (parts := _parts(text)):
        return as_date(text)
    if len(parts[0]) != 4:
        raise InputError(f"the date {text!r:.60} is ambiguous; write it as YYYY-MM-DD")
    try:
        return datetime.date(*map(int, parts)).isoformat()
    except (ValueError, OverflowError):
        raise InputError(f"{text!r:.60} is not in the calendar; write it as YYYY-MM-DD") from None


def _parts(text: str) -> tuple[str, ...]:
    """Year, month and day. The year is short if the order is in doubt."""
    if found := _YEAR_FIRST.match(text):
        return found.groups()
    if found := _YEAR_LAST.match(text):
        first, separator, second, year = found.groups()
        # Nobody puts the month first with dots.
        if separator == "." or int(first) > 12 or int(first) == int(second):
            return year, second, first
        return year if int(second) > 12 else "", first, second
    words = re.findall(r"\d+|[a-z]+", _PADDING.sub(" ", text.lower()))[:3]
    months = [_MONTH_NUMBERS[word] for word in words if word in _MONTH_NUMBERS]
    numbers = sorted(filter(str.isdecimal, words), key=len)
    return (numbers[1], months[0], numbers[0]) if months and len(numbers) == 2 else ()
