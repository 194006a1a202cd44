"""Writing files that are private to their owner, whole or absent, and on the disk."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpusearch.errors import InputError

TEMPORARY_SUFFIX = ".partial"
LOCK_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# Temporary names are numbered, so that finding a killed writer's file needs no directory listing.
_TEMPORARY_NAME_COUNT = 8
_FILE_TYPE_NAMES = {
    stat.S_IFLNK: "a symbolic link",
    stat.S_IFDIR: "a directory",
    stat.S_IFIFO: "a named pipe",
    stat.S_IFSOCK: "a socket",
}


def check_replaceable(path: Path, *, overwrite: bool) -> None:
    """Raise InputError unless `path` is absent or, with `overwrite`, a regular file."""
    try:
        file_type = stat.S_IFMT(path.lstat().st_mode)
    except FileNotFoundError:
        return
    if file_type != stat.S_IFREG:
        type_name = _FILE_TYPE_NAMES.get(file_type, "a device")
        raise InputError(f"{path} is {type_name}; an output must be a new or regular file")
    if not overwrite:
        raise InputError(f"{path} exists; choose another name, or pass --overwrite")


def create_private(path: Path) -> None:
    path.touch(mode=0o600, exist_ok=False)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, would survive a power cut."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        raise _about(path, error) from None
    finally:
        os.close(descriptor)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Have a full disk's error name `path`: that of a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            raise _about(path, error) from None
        raise


@contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty file that is renamed to `path` if, and only if, the block succeeds.

    Temporary files of earlier writers of `path` that were killed are removed first.
    """
    check_replaceable(path, overwrite=overwrite)
    candidates = [
        _build_temporary_path(path, f"gpusearch-{index}") for index in range(_TEMPORARY_NAME_COUNT)
    ]
    for candidate in candidates:
        if os.path.lexists(_get_lock_path(candidate)):
            with suppress(OSError), _reserve_temporary_path(candidate):
                pass
    with ExitStack() as stack:
        temporary_path = None
        for candidate in candidates:
            with suppress(OSError):  # A live writer has this name, or the file system has no locks.
                temporary_path = stack.enter_context(_reserve_temporary_path(candidate))
                break
        yield stack.enter_context(stage_file(path, temporary_path, overwrite=overwrite))


@contextmanager
def stage_file(
    path: Path, temporary_path: Path | None = None, *, overwrite: bool = True
) -> Iterator[Path]:
    """`replacing` with no cleanup after killed writers. By default `temporary_path` is random."""
    temporary_path = temporary_path or _build_temporary_path(path, secrets.token_hex(4))
    try:
        with writing_to(path):
            create_private(temporary_path)
            yield temporary_path
            sync(temporary_path)
            check_replaceable(path, overwrite=overwrite)  # It may have appeared during the block.
            temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError) and error.filename == str(temporary_path):
            raise _about(path, error) from None  # The user knows nothing of the temporary name.
        raise
    sync(path.parent)


def _build_temporary_path(path: Path, tag: str) -> Path:
    return path.with_name(f".{path.name}.{tag}{TEMPORARY_SUFFIX}")


def _get_lock_path(temporary_path: Path) -> Path:
    """The lock is a separate file because SMB locks are mandatory, and would block the writes."""
    return temporary_path.with_suffix(".lock")


@contextmanager
def _reserve_temporary_path(temporary_path: Path) -> Iterator[Path]:
    """Lock `temporary_path` and remove any file there. Raise OSError if it cannot be locked."""
    from filelock import FileLock

    lock_path = _get_lock_path(temporary_path)
    lock_path.parent.stat()  # FileLock would create a missing directory.
    lock, is_in_use = FileLock(lock_path, mode=0o600, timeout=0, fallback_to_soft=False), False
    try:
        try:
            lock.acquire()
        except OSError as error:
            is_in_use = error.errno not in LOCK_UNSUPPORTED_ERRNOS
            raise
        temporary_path.unlink(missing_ok=True)
        yield temporary_path
    finally:
        if not is_in_use:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()


def _about(path: Path, error: OSError) -> OSError:
    return OSError(error.errno, error.strerror, str(path))
