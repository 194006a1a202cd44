"""Removing the files that a commit replaced, or that an uncommitted transaction left.

A shard that the manifest does not list may hold the only copy of its templates, as after a backup
is copied over a newer gallery. It is therefore removed only if it is known to be obsolete.
"""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from gpusearch import files
from gpusearch.errors import GalleryError
from gpusearch.gallery.manifest import (
    FOUNDING_NAME,
    MANIFEST_NAME,
    Manifest,
    names_in,
    read_manifest,
)
from gpusearch.gallery.schema import FILE_NAME

_TOKEN_LENGTH = 8
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
SHARD_NAME = re.compile(rf"shard-[0-9]+-(?P<token>[0-9a-f]{{1,{_TOKEN_LENGTH}}})[0-9a-f]*\.h5")


def is_ours(name: str) -> bool:
    """Whether this is the name of a shard, an index, a marker or a draft of the manifest."""
    is_draft = name.startswith(f".{MANIFEST_NAME}.") and name.endswith(files.TEMPORARY_SUFFIX)
    return is_draft or bool(FILE_NAME.fullmatch(name))


def create_marker(directory: Path, base: Manifest) -> str:
    """Durably record that a transaction on `base` has begun. Return the token for its shards."""
    token = secrets.token_hex(_TOKEN_LENGTH // 2)
    files.create_private(_get_marker_path(directory, base, token))
    files.sync(directory)
    return token


def leftovers(directory: Path, manifest: Manifest) -> list[Path]:
    """Return the files that `manifest` does not list and that are safe to remove."""
    return [
        path
        for path in _list_unreferenced_files(directory, manifest)
        if not _may_be_committed(path, manifest)
    ]


def find_unlisted_shards(directory: Path, manifest: Manifest) -> list[Path]:
    """Return the shards that only another manifest can have committed. Needs no lock."""
    while True:
        paths = _list_unreferenced_files(directory, manifest)
        # A writer that aborts removes its shards before its marker, hence the second test.
        paths = [path for path in paths if _may_be_committed(path, manifest) and path.exists()]
        if not paths or (latest_manifest := read_manifest(directory)) == manifest:
            return paths
        manifest = latest_manifest  # A concurrent commit may have added them.


def describe_unlisted_shard(path: Path) -> str:
    return (
        f"{path} is not listed in the manifest, so its templates are not searched. An older "
        "manifest may have been restored: restore the newer one, or move this file out of the "
        "gallery"
    )


def sweep(directory: Path, latest: Manifest | None = None) -> None:
    """Needs the writer's lock. `latest`, if known, is the manifest on the disk.

    What cannot go now, such as a file that Windows has mapped, goes with a later commit.
    """
    with suppress(OSError, GalleryError):
        paths = leftovers(directory, latest or read_manifest(directory))
        data_paths = [path for path in paths if FILE_NAME.fullmatch(path.name)]
        if data_paths:
            files.sync(directory)  # Or a power cut could bring back a manifest that names them.
            _remove_files(directory, data_paths)
        # Without its marker, an uncommitted shard would be preserved as a committed one.
        if not any(map(os.path.lexists, data_paths)):
            _remove_files(directory, [path for path in paths if path not in data_paths])


def _remove_files(directory: Path, paths: list[Path]) -> None:
    for path in paths:
        with suppress(PermissionError):
            path.unlink()
    if paths:
        files.sync(directory)


def _list_unreferenced_files(directory: Path, manifest: Manifest) -> list[Path]:
    names = set(names_in(directory)) - {record.name for record in manifest.files}
    if MANIFEST_NAME not in names:
        names.discard(FOUNDING_NAME)
    return [directory / name for name in sorted(filter(is_ours, names))]


def _may_be_committed(path: Path, manifest: Manifest) -> bool:
    """Whether an unreferenced file may be a shard of a generation that `manifest` does not know."""
    match = SHARD_NAME.fullmatch(path.name)
    if match is None or path.name in manifest.obsolete_shards:
        return False
    directory = path.parent
    if _get_marker_path(directory, manifest, match["token"]).exists():
        return False
    if (directory / FOUNDING_NAME).exists() and not (directory / MANIFEST_NAME).exists():
        return False
    with suppress(OSError):  # A file that cannot be read is preserved.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    return True


def _get_marker_path(directory: Path, base: Manifest, token: str) -> Path:
    """The name includes the generation, so a marker does not apply once its commit is done."""
    return directory / f".{MANIFEST_NAME}.{base.generation}-{token}{files.TEMPORARY_SUFFIX}"
