"""Checks that an output replaces no input, other output, gallery file, link or device."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import permutations
from pathlib import Path

from gpusearch import files
from gpusearch.errors import InputError


def check_output_file(path: Path, *, overwrite: bool) -> None:
    """Raise InputError if `path` is in a gallery, or exists and may not be replaced."""
    _check_outside_galleries(path)
    files.check_replaceable(path, overwrite=overwrite)


def check_output_directory(path: Path) -> None:
    """Raise InputError if `path` is a gallery or is in one. It may be a link to a directory."""
    _check_outside_galleries(path)


def check_outputs(
    output_files: Mapping[str, Path],
    output_directories: Mapping[str, Path] | None = None,
    *,
    input_files: Iterable[Path] = (),
) -> None:
    """Check all outputs of one job, before it writes any. Raise InputError on the first conflict.

    Parameters
    ----------
    output_files, output_directories : mapping of str to Path
        The key names the output in error messages, such as "--out".
    input_files : iterable of Path
        Every file that the job reads. It is iterated only if an output file exists.
    """
    outputs = {**output_files, **(output_directories or {})}
    for (name, path), (other_name, other_path) in permutations(outputs.items(), 2):
        if name in output_files and is_within(other_path, path):
            raise InputError(
                f"{name} and {other_name} conflict: both need the path {path}; "
                "give each a separate path"
            )
    for name, path in outputs.items():
        if name in output_files:
            check_output_file(path, overwrite=True)
        else:
            check_output_directory(path)

    existing_outputs = {name: path.stat() for name, path in output_files.items() if path.exists()}
    for input_path in input_files if existing_outputs else ():
        for name, output_status in existing_outputs.items():
            if is_same_file(input_path, output_status):
                raise InputError(
                    f"{name} would replace the input {input_path}; give {name} another path"
                )


def is_within(path: Path, ancestor: Path) -> bool:
    """Return whether `path` is `ancestor` or is below it, after resolving symbolic links."""
    return _resolve_path(path).is_relative_to(_resolve_path(ancestor))


def is_same_file(file: Path | int, status: os.stat_result) -> bool:
    """Return whether `file`, a path or a descriptor, exists and has the inode of `status`."""
    with suppress(OSError, ValueError):
        return os.path.samestat(os.stat(file), status)  # noqa: PTH116
    return False


def _check_outside_galleries(path: Path) -> None:
    # Imported here so that a program that only reads templates does not load the gallery package.
    from gpusearch.gallery.manifest import is_gallery_directory

    resolved_path = _resolve_path(path)
    for directory in resolved_path, *resolved_path.parents:
        if is_gallery_directory(directory):
            raise InputError(
                f"{path} is inside the gallery {directory}; write the output outside the gallery"
            )


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # On Python 3.12, Path.resolve raises on a symlink loop.
