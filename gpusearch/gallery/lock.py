"""The writer's lock. The system releases it if its holder dies."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpusearch.errors import GalleryError
from gpusearch.files import LOCK_UNSUPPORTED_ERRNOS
from gpusearch.gallery.manifest import LOCK_NAME, MANIFEST_NAME
from gpusearch.gallery.ownership import assign_gallery_owner

log = logging.getLogger(__name__)

_POLL_SECONDS, _NOTICE_DELAY_SECONDS = 0.005, 1


class BusyError(GalleryError):
    """Another writer holds the lock, and the caller would not wait."""


@contextmanager
def writer_lock(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Take turns with other writers. Makes the folder if need be."""
    from filelock import FileLock, Timeout

    lock_path = folder / LOCK_NAME
    # A soft lock is a marker file. It would outlive a killed writer, and it would not exclude a
    # writer on another machine that holds the operating system's lock.
    lock = FileLock(lock_path, mode=0o600, fallback_to_soft=False)
    start_time, has_logged = time.monotonic(), False
    while True:
        # Each try opens the file anew, since a first enrolment that fails removes its folder.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
            break
        except (Timeout, FileNotFoundError):
            pass
        except OSError as error:
            if error.errno not in LOCK_UNSUPPORTED_ERRNOS:
                raise
            raise GalleryError(
                f"the file system of {folder} does not support flock ({error.strerror}), so "
                "writers cannot exclude each other; move the directory to a local disk"
            ) from None
        if not wait:
            raise BusyError(f"another writer is at work on {folder}")
        if not has_logged and time.monotonic() - start_time > _NOTICE_DELAY_SECONDS:
            log.info("Waiting for another writer of %s.", folder)
            has_logged = True
        time.sleep(_POLL_SECONDS)
    try:
        try:
            assign_gallery_owner(lock_path, folder / MANIFEST_NAME)
        except GalleryError:
            lock_path.unlink()  # The owner could not open it.
            raise
        yield
    finally:
        lock.release()
