"""Compiles CUDA source with NVRTC, and caches the results. Compiling needs no GPU."""

import io
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from gpusearch import files
from gpusearch.backends.cuda.kernels import Source
from gpusearch.errors import DeviceError


def compile_cubin(source: Source, capability: int) -> tuple[bytes, str]:
    """Return the machine code for one compute capability, and the compiler's log."""
    log = io.StringIO()
    # Only the architecture-specific target has wgmma.
    architecture = "sm_90a" if capability == 90 else f"sm_{capability}"
    try:
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(arch=architecture, std="c++17", ptxas_options="-v")
        cubin = Program(source.text, "c++", options).compile("cubin", logs=log)
    except Exception as error:  # The class of NVRTC's errors is private to cuda.core.
        cause = " ".join(str(error).split())[:400]
        raise DeviceError(f"NVRTC cannot compile for {architecture} ({cause})") from error
    return bytes(cubin.code), log.getvalue()


def get_cubin_path(source: Source, capability: int, nvrtc_version: tuple[int, int]) -> Path:
    """Return the cached cubin, compiling it first if it is missing."""
    path = get_cache_path((source.text, capability, nvrtc_version), ".cubin")
    if not path.exists():
        cubin, _ = compile_cubin(source, capability)
        with files.stage_file(path) as temporary_path:
            temporary_path.write_bytes(cubin)
    return path


def get_cache_path(key: object, suffix: str) -> Path:
    return get_cache_directory() / (xxh3_128_hexdigest(ascii(key).encode()) + suffix)


def get_cache_directory() -> Path:
    """Return the user's cache directory if it is writable, else one that ends with the process."""
    home_directory = os.path.expanduser("~")  # noqa: PTH111 - Path.home() raises if there is none.
    user_directory = os.environ.get("XDG_CACHE_HOME") or Path(home_directory, ".cache")
    directory = Path(user_directory, "gpusearch", "cuda")
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    return Path(_create_temporary_directory().name)


@cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpusearch-cuda-")
