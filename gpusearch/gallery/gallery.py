"""A gallery: a folder of enrolled templates."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from gpusearch.errors import GalleryError, InputError, Rejection, whole_number
from gpusearch.gallery import checking, enrolment
from gpusearch.gallery.descriptors import running_out
from gpusearch.gallery.enrolment import Enrolment
from gpusearch.gallery.founding import exists, founding
from gpusearch.gallery.info import GalleryInfo, describe
from gpusearch.gallery.lock import writer_lock
from gpusearch.gallery.manifest import Manifest, read_manifest, read_manifest_bytes, write_manifest
from gpusearch.gallery.snapshot import Snapshot, read_snapshot
from gpusearch.gallery.sweeping import (
    describe_unlisted_shard,
    find_unlisted_shards,
    leftovers,
    sweep,
)
from gpusearch.gallery.transaction import Transaction, changing
from gpusearch.labels import encode_labels
from gpusearch.layout import Layout
from gpusearch.templates import Stream, Templates
from gpusearch.text import printable

log = logging.getLogger(__name__)

SHARD_BYTES = 1 << 28  # Of codes and masks. Enrolling and compacting work a shard at a time.
_BATCH_BYTES = 1 << 24

# The last check of an enrolment, under its lock. Given the gallery, and a draft that is the gallery
# followed by the newcomers, it returns a rejection by id for each newcomer that may not stay.
Screen = Callable[["Gallery", Snapshot], list[Rejection]]


class Gallery:
    """Every call works on the latest commit, whichever process made it. Threads may share one."""

    _unlisted_paths: Sequence[Path] = ()

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.layout = read_manifest(self.path).layout
        self._latest: Snapshot | None = None
        self._opening = threading.Lock()  # A shard that two threads opened would be loaded twice.

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Gallery":
        return cls(path)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        layout: Layout,
        shard_rows: int | None = None,
        exist_ok: bool = False,
    ) -> "Gallery":
        """Make an empty gallery in a new or empty folder. With `exist_ok`, open one that is there.

        `shard_rows` caps the templates in a file; by default a shard has 256 MiB of bits.
        """
        folder = Path(path).absolute()
        if not isinstance(layout, Layout):
            raise InputError(f"layout must be a Layout, such as templates.layout, not {layout!r}")
        shard_rows = _default_shard_rows(layout) if shard_rows is None else shard_rows
        manifest = Manifest(layout, whole_number("shard_rows", shard_rows, least=1))
        with founding(folder, manifest) as is_new:
            if is_new:
                write_manifest(folder, manifest)
            elif not exist_ok:
                raise GalleryError(f"{folder} is a gallery already; open it, or name a new folder")
            return cls(folder)

    @classmethod
    def create_with(
        cls,
        path: str | os.PathLike[str],
        templates: Stream,
        *,
        layout: Layout,
        skip_failed: bool = False,
        min_bits: int | None = None,
        screen: Screen | None = None,
    ) -> Enrolment:
        """Create a gallery if need be, and enrol. If that adds nothing, no new gallery is left."""
        folder = Path(path).absolute()
        empty = Manifest(layout, _default_shard_rows(layout))
        with running_out(folder), founding(folder, empty) as is_new:
            gallery = _Unfounded(folder, empty) if is_new else cls(folder)
            with changing(gallery.snapshot()) as change:
                gallery._warn_of_unlisted_shards(change.draft.manifest)
                outcome = gallery._enroll(change, templates, skip_failed, min_bits, screen)
        _log_notices(outcome.notices)
        return outcome

    @staticmethod
    def exists(path: str | os.PathLike[str]) -> bool:
        """Whether there is a gallery at `path`. One that has lost its manifest is an error."""
        return exists(Path(path))

    def snapshot(self) -> Snapshot:
        """The latest generation. It stays readable whatever is committed later."""
        with self._opening, running_out(self.path):
            latest = self._latest = read_snapshot(self.path, self._latest)
        if problem := self.layout.mismatch(latest.manifest.layout):
            raise GalleryError(f"{self.path} was replaced by another gallery: {problem}")
        return latest

    def enroll(
        self,
        templates: Templates | Stream,
        *,
        skip_failed: bool = False,
        min_bits: int | None = None,
        screen: Screen | None = None,
    ) -> Enrolment:
        """Add templates, or a stream of them, in one commit.

        A foreign layout, fewer than `min_bits` usable bits (by default a tenth of the code) or a
        code with no iris texture raises `RejectedError` and adds nothing, unless `skip_failed`
        leaves those templates out. `min_bits=0` disables the last two checks.
        An id that is enrolled with the same bits is passed over, or rejected if it brings other
        labels; with other bits it always raises. Identical bits under a new id log a warning.
        A `screen`, such as `DuplicateScreen()`, may reject more. No other writer comes between its
        check and the commit.
        """
        with self.transaction() as change:
            outcome = self._enroll(change, templates, skip_failed, min_bits, screen)
        _log_notices(outcome.notices)
        return outcome

    def delete(self, ids: Iterable[str]) -> int:
        """Hide templates from every later search, and return how many. `compact` erases them."""
        encoded = encode_labels("ids", ids)
        with self.transaction() as change:
            return enrolment.delete(change, encoded)

    def compact(self) -> int:
        """Erase deleted templates from the gallery's files, and return how many there were.

        An index that held one is removed, and is built again when it is next asked for.
        """
        with self.transaction() as change:
            erased = len(change.draft.deleted)
            change.compact()
        # Our own maps would keep the old shards' bytes on the disk, and on Windows their names too.
        del change
        with writer_lock(self.path):
            sweep(self.path, manifest := self.snapshot().manifest)
            if left := leftovers(self.path, manifest):
                raise GalleryError(
                    f"{left[0]} could not be removed and may hold deleted templates; "
                    "close the programs that use the gallery and compact again"
                )
        if unlisted_paths := find_unlisted_shards(self.path, manifest):
            raise GalleryError(
                f"{describe_unlisted_shard(unlisted_paths[0])}. It may hold deleted templates, "
                "which compact erased from the listed shards only"
            )
        return erased

    def drop_index(self, kind: str) -> None:
        """Remove a stored index, sound or not."""
        with self.transaction() as change:
            if kind not in change.draft.manifest.indexes:
                raise InputError(f"{self.path} has no {kind} index")
            change.drop_index(kind)

    def drop_calibration(self) -> None:
        """Remove the stored calibration, so that searches fit their own."""
        with self.transaction() as change:
            if change.draft.manifest.calibration is None:
                raise InputError(f"{self.path} has no stored calibration")
            change.set_calibration(None)

    def check(self) -> list[Rejection]:
        """Read every byte of every file, and return the live templates that have no iris texture.

        Raises `CorruptGalleryError`, with a line for each damaged, missing or unlisted file.
        """
        return checking.check(self.path)

    def batches(self) -> Iterator[Templates]:
        """Stream the templates of one generation, in order of enrolment."""
        return self.snapshot().batches(_BATCH_BYTES // self.layout.row_bytes)

    def info(self) -> GalleryInfo:
        return describe(self.snapshot())

    def __len__(self) -> int:
        return len(self.snapshot())

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"Gallery.open({str(self.path)!r})"

    def _enroll(
        self,
        change: Transaction,
        templates: Templates | Stream,
        skip_failed: bool,
        min_bits: int | None,
        screen: Screen | None,
    ) -> Enrolment:
        bound = None if screen is None else partial(screen, self)
        return enrolment.enroll(
            change, templates, min_bits=min_bits, skip_failed=skip_failed, screen=bound
        )

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[Transaction]:
        """Hold the writer's lock, and commit the change if the block succeeds."""
        read_manifest_bytes(self.path)  # Or the lock would bring back a folder that has gone.
        with (
            running_out(self.path),
            writer_lock(self.path, wait=wait),
            changing(self.snapshot()) as change,
        ):
            self._warn_of_unlisted_shards(change.draft.manifest)
            yield change

    def _warn_of_unlisted_shards(self, manifest: Manifest) -> None:
        """Log each one once, since a service makes many commits."""
        paths = find_unlisted_shards(self.path, manifest)
        _log_notices([describe_unlisted_shard(p) for p in paths if p not in self._unlisted_paths])
        self._unlisted_paths = paths


class _Unfounded(Gallery):
    """The empty gallery that a first enrolment and its screen start from. It is not on the disk."""

    def __init__(self, folder: Path, empty: Manifest) -> None:
        self.path, self.layout, self._empty = folder, empty.layout, Snapshot(folder, empty, [])

    def snapshot(self) -> Snapshot:
        return self._empty


def _default_shard_rows(layout: Layout) -> int:
    return SHARD_BYTES // (2 * layout.row_bytes)


def _log_notices(notices: list[str]) -> None:
    for notice in notices:
        log.warning("%s", printable(notice))
