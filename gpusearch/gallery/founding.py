"""Making a gallery's folder, and taking it away again if nothing comes of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from gpusearch import files
from gpusearch.errors import CorruptGalleryError, GalleryError
from gpusearch.gallery.lock import writer_lock
from gpusearch.gallery.manifest import (
    FOUNDING_NAME,
    LOCK_NAME,
    Manifest,
    is_gallery_directory,
    names_in,
    read_manifest_bytes,
)
from gpusearch.gallery.sweeping import is_ours, leftovers, sweep


def exists(folder: Path) -> bool:
    try:
        read_manifest_bytes(folder)
    except CorruptGalleryError:
        raise
    except GalleryError:
        return False
    return True


@contextmanager
def founding(folder: Path, empty: Manifest) -> Iterator[bool]:
    """Hold the writer's lock on a gallery or the place for one. Yields whether there is none yet.

    There is none until the block writes a manifest. Meanwhile a mark in the folder tells its shards
    from those of a gallery that has lost its manifest, which must never be swept.
    """
    if folder.is_file() or (_has_other_files(folder) and not exists(folder)):
        raise GalleryError(f"{folder} is in use, and not as a gallery; name a new folder")
    missing = list(takewhile(lambda place: not place.exists(), (folder, *folder.parents)))
    for parent in Path(os.path.realpath(folder)).parents if missing else ():
        if is_gallery_directory(parent):
            raise GalleryError(f"{folder} is inside the gallery {parent}; name another directory")
    try:
        with writer_lock(folder):
            if exists(folder):
                yield False
                return
            try:
                _sync_parents(folder)
                (folder / FOUNDING_NAME).touch(mode=0o600)
                files.sync(folder)
                sweep(folder, empty)  # The shards of an earlier attempt that was killed.
                yield True
            finally:
                if exists(folder):
                    sweep(folder)
                else:
                    _abandon(folder, empty)
    finally:
        for place in missing:
            with suppress(OSError):  # It holds the gallery, or a writer that has just arrived.
                place.rmdir()


def _sync_parents(folder: Path) -> None:
    """All that we could have made, since some may be left from an attempt that was killed."""
    for parent in takewhile(lambda place: os.access(place, os.R_OK | os.W_OK), folder.parents):
        files.sync(parent)
        if parent.is_mount():
            break


def _abandon(folder: Path, empty: Manifest) -> None:
    with suppress(OSError):  # The next attempt removes what is left. Windows keeps a held lock.
        sweep(folder, empty)
        if not leftovers(folder, empty):
            files.sync(folder)  # Or a power cut could bring back shards without their mark.
            (folder / FOUNDING_NAME).unlink(missing_ok=True)
            (folder / LOCK_NAME).unlink()


def _has_other_files(folder: Path) -> bool:
    """Anything but what an interrupted first commit leaves."""
    return any(name != LOCK_NAME and not is_ours(name) for name in names_in(folder))
