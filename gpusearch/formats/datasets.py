"""Labelling a data set from its paths, and splitting it for an experiment."""

import logging
import os
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpusearch import files
from gpusearch.errors import InputError, Rejection
from gpusearch.formats.discovery import report_skipped_files, walk
from gpusearch.formats.reading import is_input
from gpusearch.labels import as_eye
from gpusearch.text import printable, write_csv

log = logging.getLogger(__name__)

# Each is matched against the end of a path without its extensions.
KNOWN_SETS = {
    "CASIA 3 and 4": r"S(?P<part>\d)(?P<subject>\d{3})((?P<eye>[LR])|S)\d\d",
    "CASIA 1": r"(?P<subject>\d{3})_[12]_\d",
    "IITD": r"(?P<subject>\d{3})[/_]\d\d(_(?P<eye>[LR]))?",
    "MMU 1": r"(?P<subject>\d+)/(?P<eye>left|right)/[^/]+",
    "MMU 2": r"(?P<subject>\d{2,3})(?P<eye>0[12])\d\d",
    "Notre Dame": r"((?P<eye>left|right|L|R)/)?(?P<subject>\d{5})d\d+",
}
_EYE_FORMS = "left|right|OS|OD|L|R", "0?[12]"
_NUMBERED_EYES = {"01": "L", "02": "R", "1": "L", "2": "R"}


class Sample(NamedTuple):
    id: str  # Its path within the data set.
    path: Path
    subject: str
    eye: str


def label(folder: Path, pattern: str | None = None) -> tuple[list[Sample], list[Rejection]]:
    """Label the files by `pattern`, or by the known set that fits most of them.

    A pattern is like `{subject}/{eye}/*`, or a regular expression with groups of those names.
    """
    paths, skipped_paths = walk(folder, is_input) if folder.is_dir() else ([], [])
    if not paths:
        raise InputError(f"{folder} is not a folder with image or template files")
    report_skipped_files([path for path in skipped_paths if path.suffix != ".csv"])
    # The folder's own name may be a label, as when it holds one subject.
    names = [f"{folder.absolute().name}/{path.relative_to(folder).as_posix()}" for path in paths]
    patterns = KNOWN_SETS
    if pattern:
        # A digit is taken for the eye only where letters fit fewer paths, and it is clear which.
        forms = _EYE_FORMS[:1] if "{subject}{eye}*" in pattern else _EYE_FORMS
        patterns = {f"--pattern with eyes {eyes}": _expression(pattern, eyes) for eyes in forms}
    readings = {kind: _match(expression, names) for kind, expression in patterns.items()}
    kind = max(readings, key=lambda kind: sum(map(bool, readings[kind])))
    if not any(readings[kind]):
        raise InputError(
            f"{paths[0]} and the rest fit {'not the pattern' if pattern else 'no known layout'}; "
            "describe the paths with --pattern, such as '{subject}/{eye}/*'"
        )
    # CASIA's parts, such as Interval and Lamp, each number their own people from 1.
    has_parts = len({groups.get("part") for groups in readings[kind] if groups}) > 1
    samples, rejections = [], []
    for path, name, groups in zip(paths, names, readings[kind], strict=True):
        try:
            if not groups:
                raise InputError(f"its path does not fit {kind}, as the others do")
            if not _survives(name.partition("/")[2]) or not _survives(groups["subject"]):
                raise InputError(
                    "a manifest cannot hold a name with a backslash, a control character, bytes "
                    "that are not UTF-8, or a space at either end; rename it"
                )
            subject = (groups["part"] if has_parts else "") + groups["subject"]
            eye = as_eye(_NUMBERED_EYES.get(groups.get("eye", ""), groups.get("eye")))
            samples.append(Sample(name.partition("/")[2], path, subject, eye))
        except InputError as error:
            rejections.append(Rejection(path.as_posix(), str(error)))
    if unknown := sum(not sample.eye for sample in samples):
        log.warning(
            "%d paths do not say which eye they show. If a subject has both, fill in the column "
            "'eye', or left and right will count as mates.",
            unknown,
        )
    return samples, rejections


def _survives(text: str) -> bool:
    """Whether a manifest's cell would be read back as the same text."""
    return printable(text).strip() == text and "\\" not in text


def split(samples: Sequence[Sample], *, strangers: float, seed: int) -> dict[str, list[Sample]]:
    """Hold out a share of the subjects. Of the others' eyes, enrol each one's first sample."""
    subjects = sorted({sample.subject for sample in samples})
    count = min(round(strangers * len(subjects)), len(subjects) - 1)
    held_out, enrolled = set(random.Random(seed).sample(subjects, count)), set()
    parts: dict[str, list[Sample]] = {"gallery": [], "mates": [], "strangers": []}
    for sample in samples:
        eye = sample.subject, sample.eye
        part = (
            "strangers" if sample.subject in held_out else "mates" if eye in enrolled else "gallery"
        )
        parts[part].append(sample)
        enrolled.add(eye)
    return parts


def write_manifest(path: Path, samples: Sequence[Sample]) -> None:
    def row(sample: Sample) -> tuple[str, ...]:
        # Through a link, ".." leads up from where the folder really is.
        real = sample.path.parent.resolve() / sample.path.name
        relative = Path(os.path.relpath(real, path.parent.resolve())).as_posix()
        safe = relative if relative[0].isalnum() or relative[0] == "." else f"./{relative}"
        return safe, sample.id, sample.subject, sample.eye

    with (
        files.replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        write_csv(file, ("path", "id", "subject", "eye"), map(row, samples))


def _expression(pattern: str, eyes: str) -> str:
    if "(?P<" not in pattern:
        wildcards = {
            "{subject}": "(?P<subject>[^/]+?)",
            "{eye}": f"(?P<eye>{eyes})",
            "*": "[^/]*",
            "?": "[^/]",
        }
        pieces = re.split(r"(\{subject\}|\{eye\}|\*|\?)", pattern.replace("\\", "/"))
        pattern = "".join(wildcards.get(piece) or re.escape(piece) for piece in pieces)
    try:
        groups = re.compile(pattern).groupindex
    except re.error as error:
        raise InputError(f"--pattern is not valid: {error}") from None
    if "subject" not in groups:
        raise InputError("--pattern needs {subject}, as in '{subject}/{eye}/*'")
    return pattern


def _match(expression: str, names: Sequence[str]) -> list[dict[str, str]]:
    ending = re.compile(rf"(?:^|/)(?:{expression})(?:\.\w+)*$", re.IGNORECASE)
    return [found.groupdict("") if (found := ending.search(name)) else {} for name in names]
