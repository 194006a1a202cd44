"""NumPy's `.npz`, streamed: `numpy.load` would hold each array whole."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from gpusearch.errors import InputError
from gpusearch.formats import failures
from gpusearch.formats.arrays import ARRAY_NAMES, SETTINGS, read_rows
from gpusearch.formats.source import Source
from gpusearch.labels import SPELLINGS, decode_labels
from gpusearch.templates import Stream, Templates

_BATCH_BITS = 1 << 24
_LARGEST_SETTING = 1 << 16  # Bytes.
_BAD_ARCHIVE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
_BAD_HEADER = ValueError, TypeError, SyntaxError, TokenError  # NumPy parses it as Python.


class Member:
    """One array of an archive, read from its first row to its last."""

    def __init__(self, archive: zipfile.ZipFile, name: str, verify: Callable[[], None]) -> None:
        self._verify = verify
        self._file = archive.open(f"{name}.npy")
        is_old = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(self._file)
        if self.dtype.hasobject:
            raise InputError(f"'{name}' is pickled, which is unsafe to load; save it as dtype=str")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        stored = archive.getinfo(f"{name}.npy").file_size
        if min(self.shape, default=0) < 0 or self.nbytes > stored:
            raise InputError(f"it is damaged: '{name}' is too short for its shape")

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._by_column:
            return self._transposed[rows]
        return self._read((rows.stop - rows.start, *self.shape[1:]))

    def read(self) -> np.ndarray:
        return self._transposed if self._by_column else self._read(self.shape)

    @cached_property
    def _transposed(self) -> np.ndarray:
        return self._read(self.shape[::-1]).T

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        self._verify()
        data = self._file.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)


@contextmanager
def members(file: Path | BinaryIO, names: Iterable[str]) -> Iterator[dict[str, Member]]:
    """Open those of the named arrays that the archive has."""

    # An array's checksum comes at its end, too late for the rows already handed on. This pass
    # waits for the first read, so that a file can be refused by its headers at no cost.
    @cache
    def verify() -> None:
        if damaged := archive.testzip():
            raise InputError(f"it is damaged: {damaged} does not match its checksum")

    try:
        with zipfile.ZipFile(file) as archive:
            present = (name for name in names if f"{name}.npy" in archive.namelist())
            yield {name: Member(archive, name, verify) for name in present}
    except InputError:
        raise
    except (*_BAD_ARCHIVE, *_BAD_HEADER) as error:
        raise InputError(f"it is not a readable .npz file ({error})") from error


def read(source: Source) -> Stream:
    with source.open() as file, members(file, (*ARRAY_NAMES, *SETTINGS)) as arrays:
        stored = {name: arrays.pop(name) for name in SETTINGS if name in arrays}
        if large := [name for name, member in stored.items() if member.nbytes > _LARGEST_SETTING]:
            raise InputError(f"'{large[0]}' must be one setting for all templates; rename it")
        settings = {name: member.read() for name, member in stored.items()}
        with zipfile.ZipFile(file) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
        yield from read_rows(source, arrays, settings, keys)


def write(path: Path, batches: Iterable[Templates]) -> None:
    """Write codes and masks as bool `(n, rows, columns, ...)`. Only the packed bits are held."""
    templates = failures.concatenate_batches(list(batches))
    layout = templates.layout
    small = {name: np.array(value) for name, value in layout.to_dict().items() if name != "shape"}
    for name, column in templates.columns.items():
        if name not in ("codes", "masks"):
            small[name] = np.array(decode_labels(column), str) if name in SPELLINGS else column
    if skipped_inputs := failures.get_failures(templates):
        small[failures.ARRAY_NAME] = failures.serialise_failures(skipped_inputs)
    with zipfile.ZipFile(path, "w") as archive:
        for name in "codes", "masks":
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                shape = (len(templates), *layout.shape)
                npy.write_array_header_1_0(
                    file, {"descr": "|b1", "fortran_order": False, "shape": shape}
                )
                for batch in templates.batches(_BATCH_BITS // layout.bits):
                    file.write(layout.unpack(batch.columns[name]).tobytes())
        for name, array in small.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            if name in SPELLINGS:  # Labels are padded to the longest.
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as file:
                npy.write_array(file, array, allow_pickle=False)
