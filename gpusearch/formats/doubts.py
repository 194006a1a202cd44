"""Notices about inputs that can be read, but may not say what their maker meant."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterator

from gpusearch.bits import inversion
from gpusearch.labels import decode_labels
from gpusearch.layout import Layout, describe_axis_error
from gpusearch.templates import Templates
from gpusearch.text import printable

log = logging.getLogger(__name__)

_WATCHED = 50_000  # Templates whose subjects are looked at, so that millions are read no slower.
_LOOKALIKES = {
    "id": r"ids|(image|img|template|sample)_?ids?",
    "subject": r".*(subj|person|participant|identity|patient).*|(label|class|user|name)s?(_?id)?",
    "eye": r"(.*_)?(eyes?|side|laterality)(_.*)?",
    "captured": r"(.*_)?(capture.*|acqui.*|date|timestamp)(_.*)?",
    "mask": r".*mask.*",
    **{
        f"{circle}_{measure}": rf"{circle}_?(cent(er|re)_?|c)?{pattern}"
        for circle in ("pupil", "iris")
        for measure, pattern in (("x", "x"), ("y", "y"), ("r", "(r|rad|radius)"))
    },
}
_MAX_LISTED_KEYS = 10
# A formula's error, a blank as R, pandas or SQL writes it, or a long number that was rounded.
_SPOILT = re.compile(r"#[A-Z/0]+[!?]|#?N/A|NA|NaN|nan|NULL|null|None|\d([.,]\d+)?E\+\d\d")


def report_unused_columns(
    manifest_name: str, columns: Collection[str], unused_columns: Collection[str]
) -> None:
    """Name the `unused_columns`, and suggest a label's name for any that resembles one."""
    other_columns = set(unused_columns)
    for label, pattern in _LOOKALIKES.items():
        similar = [column for column in unused_columns if re.fullmatch(pattern, column[:100])]
        if similar and label not in columns:
            message = "%s: the column %r is ignored unless named %r."
            log.warning(message, manifest_name, similar[0], label)
            other_columns.discard(similar[0])
    if other_columns:
        log.warning("%s: columns that are not read: %s.", manifest_name, format_keys(other_columns))


def format_keys(keys: Collection[str]) -> str:
    """Return a list of a file's `keys` for a message, with a bounded length."""
    listing = ", ".join(repr(key[:60]) for key in sorted(keys)[:_MAX_LISTED_KEYS])
    unlisted_count = len(keys) - _MAX_LISTED_KEYS
    return f"{listing} and {unlisted_count:,} more" if unlisted_count > 0 else listing


class InputNotices:
    """Collects the notices of one command or request, each once for all of its inputs."""

    def __init__(self) -> None:
        self._file_names_by_key: dict[str, str] = {}  # The first file that has each unused key.
        self._file_names_by_layout: dict[Layout, str] = {}
        self._remaining_subject_count = _WATCHED
        self._spellings: dict[str, str] = {}
        self._subject_notices: dict[str, str] = {}  # The first of each kind.
        # The first file's name, the template count, and the sum of their usable fractions.
        self._mask_groups: dict[str | None, tuple[str, int, float]] = {}

    def add_unused_keys(self, file_name: str, keys: Collection[str]) -> None:
        for key in keys:
            self._file_names_by_key.setdefault(key, file_name)

    def add_templates(self, file_name: str, batch: Templates) -> None:
        self._file_names_by_layout.setdefault(batch.layout, file_name)
        self._add_subjects(file_name, batch)
        if not batch.layout.encoder.startswith("gpusearch"):  # Its masks are never inverted.
            self._add_masks(file_name, batch)

    def format_notices(self) -> Iterator[str]:
        for layout, file_name in self._file_names_by_layout.items():
            if error_message := describe_axis_error(layout):
                yield f"{printable(file_name)}: {error_message}."
        inversions = [
            (name, 1 if key else count, message)
            for key, (name, count, total) in self._mask_groups.items()
            if (message := inversion(total / count, count))
        ]
        if inversions:
            other_count = sum(file_count for _, file_count, _ in inversions) - 1
            suffix = f" and {other_count:,} more" if other_count else ""
            yield f"{printable(inversions[0][0])}{suffix}: {inversions[0][2]}"
        yield from self._subject_notices.values()
        if file_names := self._file_names_by_key:
            yield (
                f"Keys that are not read, in files such as {printable(file_names[min(file_names)])}"
                f": {format_keys(file_names)}. If one holds labels, rename it as docs/inputs.md "
                "lists them, or give the labels separately."
            )

    def _add_subjects(self, file_name: str, batch: Templates) -> None:
        """Subjects decide which pairs are mated, and spreadsheets and typists alter them."""
        subjects = decode_labels(batch.column("subjects")[: self._remaining_subject_count])
        self._remaining_subject_count -= len(subjects)
        for subject in filter(None, subjects):
            plain = " ".join(unicodedata.normalize("NFKC", subject).casefold().split())
            other = self._spellings.setdefault(plain.removesuffix(".0").lstrip("0"), subject)
            if _SPOILT.fullmatch(subject):
                self._subject_notices.setdefault(
                    "merged",
                    f"All with the subject {subject!r}, such as {file_name!r}, count as one "
                    "person. If it stands for a blank or a lost value, empty or restore it.",
                )
            elif other != subject:
                self._subject_notices.setdefault(
                    "split",
                    f"The subjects {other!a} and {subject!a} (of {file_name!r}) count as two "
                    "people. If they are one, spell them alike.",
                )

    def _add_masks(self, file_name: str, batch: Templates) -> None:
        """A file of many templates is one group, and all files of one template are another."""
        key = file_name if len(batch) > 1 or file_name in self._mask_groups else None
        first_name, count, total = self._mask_groups.get(key, (file_name, 0, 0.0))
        total += len(batch) * batch.usable_share()
        self._mask_groups[key] = first_name, count + len(batch), total
