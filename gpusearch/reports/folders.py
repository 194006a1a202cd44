"""The folder that a report is written to. Its summary marks the files beside it as its own."""

import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from gpusearch import files
from gpusearch.errors import InputError
from gpusearch.outputs import check_output_directory

SUMMARY, REPORT = "summary.json", "report.html"

# A file's text, or a function that writes it.
Content = str | Callable[[TextIO], object]


def earlier_summary(folder: Path, format: str) -> dict[str, Any] | None:
    """That of a report of this format, if the folder has one."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and summary.get("format") == format else None


def check(folder: Path, names: Iterable[str], *, ours: Collection[str], kind: str) -> None:
    """Refuse a folder where these names cannot be written, or only over files not `ours`."""
    check_output_directory(folder)
    existing = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"{existing}: {error.strerror}; name another folder for --out") from None
    for name in names:
        if os.path.lexists(folder / name) and not (name in ours and (folder / name).is_file()):
            raise InputError(f"{folder / name} is not from {kind}; name another folder for --out")
        files.check_replaceable(folder / name, overwrite=True)


def write(
    folder: Path,
    summary: Mapping[str, Any],
    page: str,
    others: Mapping[str, Content],
    *,
    earlier: Collection[str],
) -> None:
    """Replace the `earlier` report's files, but only once the whole of this one is on the disk."""
    # The last goes into place first: the summary, which marks the other files as ours.
    contents = {**others, REPORT: page}
    contents[SUMMARY] = json.dumps(summary, indent=2, allow_nan=False) + "\n"
    check_output_directory(folder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        for name, content in contents.items():
            temporary = stack.enter_context(files.replacing(folder / name))
            with temporary.open("w", encoding="utf-8", newline="") as file:
                if isinstance(content, str):
                    file.write(content)
                else:
                    content(file)
        for name in earlier - contents.keys():
            (folder / name).unlink(missing_ok=True)
