"""The limit of open files. Each mapped shard holds one, and a billion templates have thousands."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpusearch.errors import GalleryError

_SPARE = 32  # For all else that a command opens.


def make_room(files: int) -> bool:
    """Raise the process's own limit, often 1,024, if need be. Returns whether the files fit."""
    if sys.platform == "win32":  # Its maps count against no such limit.
        return True
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit, most = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in (soft, hard))
    # Old shards stay open beside their successors, and a program may open a gallery twice.
    if limit < (ample := min(4 * (files + _SPARE), most)):
        with suppress(ValueError, OSError):  # macOS has a cap that it does not report.
            resource.setrlimit(resource.RLIMIT_NOFILE, (ample, hard))
            limit = ample
    return files + _SPARE <= limit


def too_many_files(folder: Path) -> GalleryError:
    return GalleryError(
        f"{folder} needs an open file for each shard, and this process may open no more; "
        "raise its limit with `ulimit -n`, or LimitNOFILE for a service"
    )


@contextmanager
def running_out(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise too_many_files(folder) from error
