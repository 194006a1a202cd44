"""How our Numba functions are compiled: once, cached, and without the interpreter's lock."""

import logging
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

log = logging.getLogger(__name__)

inlined = numba.njit(inline="always", error_model="numpy")


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    options |= {"nogil": True, "error_model": "numpy"}
    with suppress(RuntimeError):  # Numba may write neither to the install nor to the home folder.
        return numba.njit(cache=True, **options)(function)
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _temporary_cache()
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)
    finally:
        numba.config.CACHE_DIR = usual


def kernel(function: Callable[..., Any]) -> Any:
    """For code that allocates nothing. It skips reference counts, which threads contend for."""
    return compiled(function, _nrt=False)


@cache
def _temporary_cache() -> str:
    """A folder that is this user's alone, since what it holds is run. Empty if there is none."""
    if os.name == "posix":
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"gpusearch-kernels-{os.getuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            is_private = found.st_uid == os.getuid() and not found.st_mode & 0o077
            if is_private and stat.S_ISDIR(found.st_mode):
                return str(folder)
    log.warning(
        "The kernels are compiled anew for each run; to keep them, set NUMBA_CACHE_DIR to a "
        "folder that you can write to."
    )
    return ""
