"""From what the user named (files, folders and manifests) to the files that are to be read."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpusearch.errors import InputError, Rejection
from gpusearch.formats import manifest
from gpusearch.formats.source import Source

log = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_MANIFESTS = ".csv", ".tsv"
_TEXT = ".txt"  # Excel's name for tab-separated values, but in a folder more likely a note.
_CLUTTER = re.compile(
    r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini|"
    r"\$RECYCLE\.BIN|System Volume Information|lost\+found|@eaDir",
    re.IGNORECASE | re.DOTALL,
)


def discover(inputs: Paths, is_readable: Callable[[Path], bool]) -> Iterator[Source | Rejection]:
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        name, path = os.fspath(given), Path(given)
        try:
            if path.is_dir():
                found, passed_over = walk(path, is_readable)
                report_skipped_files(passed_over)
                if not found:
                    raise InputError("it holds no template or image files")
                typed = name.replace(os.sep, "/").rstrip("/")
                yield from (Source(f, f"{typed}/{f.relative_to(path).as_posix()}") for f in found)
            elif path.suffix.lower() in (*_MANIFESTS, _TEXT):
                yield from manifest.read(path, name) or [Rejection(name, "it lists no files")]
            else:
                yield Source(path, name)
        except (InputError, OSError, UnicodeError) as error:
            yield rejection(name, error)


def walk(folder: Path, is_wanted: Callable[[Path], bool]) -> tuple[list[Path], list[Path]]:
    """The wanted files at any depth, in the same order on every system; and the other files."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}")

    wanted, passed_over, seen = list[Path](), list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # Links can make a loop.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _CLUTTER.fullmatch(name))
        for name in sorted(name for name in names if not _CLUTTER.fullmatch(name)):
            path = Path(parent, name)
            (wanted if is_wanted(path) else passed_over).append(path)
    return wanted, passed_over


def report_skipped_files(passed_over: list[Path]) -> None:
    if manifests := [path for path in passed_over if path.suffix.lower() in _MANIFESTS]:
        log.info(
            "%s is not read. If it is a manifest and you want its labels, start over with it in "
            "place of the folder: its ids differ, so enrolling both would enrol every eye twice.",
            manifests[0],
        )
    if others := [path for path in passed_over if path.suffix.lower() not in _MANIFESTS]:
        suffix_counts = Counter(path.suffix.lower() or "with no suffix" for path in others)
        log.info(
            "Files that are no inputs themselves: %d (%s), such as %s.",
            len(others),
            ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts.most_common(10)),
            others[0],
        )


def rejection(name: str, error: Exception) -> Rejection:
    """Put a failure to read in the user's words."""
    if isinstance(error, UnicodeError):
        return Rejection(name, "it is not UTF-8 text; save it again as UTF-8")
    if isinstance(error, FileNotFoundError):
        return Rejection(name, f"there is no such file or folder as {error.filename}")
    return Rejection(
        name, error.strerror or str(error) if isinstance(error, OSError) else str(error)
    )
