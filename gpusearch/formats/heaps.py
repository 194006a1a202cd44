"""Checking an HDF5 file's heaps of strings before the HDF5 library walks them.

Text of variable length lies in "global heap collections", which have no checksum. The library steps
through one by the sizes of its objects, and a step of no length keeps it there for ever.
"""

import io
import struct
from pathlib import Path
from typing import Any

import numpy as np

from gpusearch.errors import InputError

_SIGNATURE = b"GCOL\x01"
_HEADER = struct.Struct("<H6xQ")  # An object's number and size. The heap's own has its size there.
_DAMAGED = "it is damaged where it keeps its text; copy or write it again"
_FREE_SPACE = 0  # This object's size includes its header.


class HeapCheckingFile(io.BufferedReader):
    """For `h5py.File`, which fetches each heap by a read that starts at its signature."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self._size = path.stat().st_size

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if memoryview(buffer)[: len(_SIGNATURE)] == _SIGNATURE:
            end = self.tell()
            if not self._is_sound(end - count):
                raise InputError(_DAMAGED)
            self.seek(end)
        return count

    def check_lengths(self, dataset: Any) -> None:
        """The library clears as much memory as a string claims, up to 4 GB, before it looks."""
        if dataset.size and (offset := dataset.id.get_offset()):  # Chunks have no offset.
            entry = np.dtype([("length", "<u4"), ("heap", "<u8"), ("number", "<u4")])
            if dataset.id.get_storage_size() == dataset.size * entry.itemsize:
                entries = np.memmap(self, entry, "r", offset, dataset.size)
                if entries["length"].max() > self._size:
                    raise InputError(_DAMAGED)

    def _is_sound(self, start: int) -> bool:
        """Whether every step through the heap leads forward, and stays inside."""
        room = self._size - start
        if room < _HEADER.size:
            return False
        self.seek(start)
        _, size = _HEADER.unpack(self.read(_HEADER.size))
        if not _HEADER.size <= size <= room:
            return False
        objects, at = self.read(size - _HEADER.size), 0
        while at + _HEADER.size <= len(objects):  # A smaller rest is free, and has no header.
            number, size = _HEADER.unpack_from(objects, at)
            step = size if number == _FREE_SPACE else _HEADER.size + size + -size % 8
            if step < _HEADER.size:
                return False
            at += step
        return at <= len(objects)
