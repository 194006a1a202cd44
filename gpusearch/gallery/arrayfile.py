"""Named arrays in an immutable HDF5 file: a shard, or an index.

Datasets are contiguous and the manifest says where each lies, so reading maps them directly. The
HDF5 library never parses a file that may be damaged, and no link inside one is ever followed.
"""

import math
import mmap
import os
import secrets
import stat
import sys
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64

from gpusearch import files
from gpusearch.gallery import bus_errors
from gpusearch.gallery.manifest import FORMAT, MANIFEST_NAME, VERSION, Extent, FileRecord, checksum
from gpusearch.gallery.ownership import assign_gallery_owner
from gpusearch.layout import CHUNK_BYTES

_STEP_BYTES = 1 << 22
_HUGE_PAGE = 1 << 21


class ArrayFile:
    """A mapped file. Each dataset is checked against its checksum when it is first read."""

    def __init__(self, folder: Path, record: FileRecord) -> None:
        self.path, self.record, self.extents = folder / record.name, record, record.datasets
        self._verifying = {name: threading.Lock() for name in self.extents}
        self._verified: dict[str, np.ndarray] = {}
        self.damaged = partial(record.damaged, folder)
        # A link leads out of the folder, where `compact` would erase nothing.
        if not stat.S_ISREG(self.path.lstat().st_mode):
            raise self.damaged("is a link, or otherwise not a plain file")
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size != record.size:
                raise self.damaged(f"has {status.st_size:,} bytes, not {record.size:,}")
            try:
                self._map = mmap.mmap(file.fileno(), record.size, access=mmap.ACCESS_READ)
            except ValueError:
                raise self.damaged("was truncated while it was being opened") from None
        self._mapping_index = bus_errors.register_mapping(self._map)
        self._stamp = _stamp(status)
        if _frame_checksum(self._map, self.extents) != record.frame_checksum:
            raise self.damaged("is damaged: its HDF5 structure has changed")

    def is_untouched(self) -> bool:
        """Whether the file is still the one that was opened. Raises if it has gone."""
        return _stamp(self.path.lstat()) == self._stamp and not self.has_faulted()

    def has_faulted(self) -> bool:
        """Whether the file was truncated during a read, so that its arrays now hold zeros."""
        return bus_errors.has_faulted(self._mapping_index)

    def read(self, name: str) -> np.ndarray:
        if name not in self._verified:
            self.verify(name, keep_mapped=True)
        return self._verified[name]

    def verify(self, name: str, *, keep_mapped: bool) -> None:
        """Unless told to `keep_mapped`, this has only a few megabytes in memory at a time."""
        dtype, shape, offset, expected = self.extents[name]
        array = np.frombuffer(self._map, dtype, math.prod(shape), offset)
        with self._verifying[name]:
            if name in self._verified:
                return
            running = xxh3_64()  # The manifest's `checksum`, in steps.
            for start in range(0, array.nbytes, _STEP_BYTES):
                running.update(array.view(np.uint8)[start : start + _STEP_BYTES].data)
                if not keep_mapped:
                    self.release(offset + start, offset + start + _STEP_BYTES)
            if running.hexdigest() != expected:
                raise self.damaged(f"is damaged: its {name} do not match their checksum")
            self._verified[name] = array.reshape(shape)

    def read_all(self) -> dict[str, np.ndarray]:
        return {name: self.read(name) for name in self.extents}

    def release(self, start: int = 0, stop: int = sys.maxsize) -> None:
        """Take the pages of these bytes out of this process's memory. They return when touched."""
        if hasattr(mmap, "MADV_DONTNEED"):
            start = max(start // _HUGE_PAGE - 1, 0) * _HUGE_PAGE  # A touch maps its neighbours too.
            self._map.madvise(mmap.MADV_DONTNEED, start, min(stop, len(self._map)) - start)


def write_arrays(
    folder: Path, name_prefix: str, arrays: Mapping[str, np.ndarray], attributes: Mapping[str, Any]
) -> FileRecord:
    """Write a new file and sync it. It is no part of the gallery until a manifest names it."""
    path = folder / f"{name_prefix}{secrets.token_hex(6)}.h5"
    files.create_private(path)
    assign_gallery_owner(path, folder / MANIFEST_NAME)
    with path.open("r+b") as file:
        offsets, extents = _lay_out(file, arrays, attributes), {}
        for name, array in arrays.items():
            data = np.ascontiguousarray(array).reshape(-1).data
            file.seek(offsets[name])
            file.write(data)
            extents[name] = Extent(array.dtype.str, [*array.shape], offsets[name], checksum(data))
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as written:
            size, frame_checksum = len(written), _frame_checksum(written, extents)
    files.sync(path)
    return FileRecord(path.name, size, frame_checksum, extents)


def _lay_out(
    stream: BinaryIO, arrays: Mapping[str, np.ndarray], attributes: Mapping[str, Any]
) -> dict[str, int]:
    """Write the HDF5 structure with room for the arrays, and return their offsets."""
    import h5py

    reserve = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    reserve.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    reserve.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    aligned = {"alignment_threshold": 1, "alignment_interval": CHUNK_BYTES}
    offsets = {}
    # Through a Python file, a full disk is a plain OSError, and not HDF5's page of diagnostics.
    with h5py.File(stream, "w", **aligned) as file:
        file.attrs.update(format=FORMAT, version=VERSION, **attributes)
        for name, array in arrays.items():
            dataset = file.create_dataset(name, array.shape, array.dtype, dcpl=reserve)
            offsets[name] = dataset.id.get_offset() or 0  # An empty one has none.
    return offsets


def _frame_checksum(data: mmap.mmap, extents: Mapping[str, Extent]) -> str:
    gaps, position = [], 0
    for dtype, shape, offset, _ in sorted(extents.values(), key=lambda extent: extent.offset):
        gaps.append(data[position:offset])
        position = offset + math.prod(shape) * np.dtype(dtype).itemsize
    return checksum(b"".join([*gaps, data[position:]]))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
