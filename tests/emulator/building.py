"""Builds CUDA source with a C++ compiler, and runs its kernels on the CPU."""

import ctypes
import functools
import hashlib
import platform
import re
import shutil
import subprocess
import threading
import uuid
from pathlib import Path

COMPILER = shutil.which("g++") or shutil.which("clang++")

_DIRECTORY = Path(__file__).parent
_FLAGS = "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w"
_TARGET_FLAGS = ("-mpopcnt",) if platform.machine() == "x86_64" else ()
_SANITIZER_FLAGS = "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
_ERROR_MESSAGES = {1: "invalid launch arguments", 2: "threads diverged", 3: "shared memory overrun"}
_launch_lock = threading.Lock()


class _Launch(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_uint * 5), ("argument", ctypes.c_void_p))


@functools.cache
def build_kernels(source):
    exports = [f"EXPORT({name})" for name in re.findall(r"__global__[^{]*?\s(\w+)\(const", source)]
    text = "\n".join(['#include "cuda.h"', source, *exports])
    return ctypes.CDLL(_build_library(text, "-Og", *_SANITIZER_FLAGS, _build_runtime()))


def run_kernel(library, name, block_count, thread_count, shared_bytes, argument, *, is_reversed):
    """Return an error message, or None."""
    aligned_argument = ctypes.create_string_buffer(argument.tobytes())
    sizes = block_count, thread_count, shared_bytes, is_reversed, argument.nbytes
    launch = _Launch(sizes, ctypes.addressof(aligned_argument))
    with _launch_lock:
        return _ERROR_MESSAGES.get(getattr(library, f"launch_{name}")(ctypes.byref(launch)))


@functools.cache
def _build_runtime():
    return _build_library((_DIRECTORY / "runtime.cpp").read_text(), "-O3")


def _build_library(text, *arguments):
    """Libraries are cached on disk, so that test processes share them."""
    key = repr((text, arguments, (_DIRECTORY / "cuda.h").read_text()))
    path = _DIRECTORY / "__pycache__" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
        command = [COMPILER, *_FLAGS, *_TARGET_FLAGS, "-I", _DIRECTORY, "-xc++", "-", "-xnone"]
        subprocess.run(
            [*command, *arguments, "-o", temporary_path], input=text.encode(), check=True
        )
        temporary_path.replace(path)
    return str(path)
