"""Our own template file: packed bits and labels in HDF5. docs/format.md specifies it."""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpusearch.errors import InputError, Rejection
from gpusearch.formats import failures
from gpusearch.formats.arrays import ARRAY_NAMES, SETTINGS, read_rows
from gpusearch.formats.heaps import HeapCheckingFile
from gpusearch.formats.source import Source
from gpusearch.labels import SPELLINGS
from gpusearch.templates import Stream, Templates

FORMAT = "gpusearch-templates"
VERSION = 1
_CHUNK_BYTES = 1 << 18


def read(source: Source) -> Stream:
    try:
        with HeapCheckingFile(source.path) as stream, _opened(stream) as file:
            kind = str(_attribute(file, "format")) if "format" in file.attrs else None
            if kind == "gpusearch-gallery":
                raise InputError(
                    "it is a shard of a gallery; export the gallery to get its templates"
                )
            if kind == FORMAT and (version := _attribute(file, "version")) > VERSION:
                raise InputError(f"it has format version {version}; upgrade gpusearch to read it")
            arrays = {name: _dataset(file, name) for name in ARRAY_NAMES if name in file}
            for dataset in arrays.values():
                if dataset.dtype.hasobject:
                    stream.check_lengths(dataset)
            settings = {name: _attribute(file, name) for name in SETTINGS if name in file.attrs}
            if "codes" in arrays and not _is_written(arrays["codes"]):
                raise InputError("'codes' has rows that were never written; write the file again")
            keys = {*map(str, file), *map(str, file.attrs)} - {"format", "version"}
            yield from read_rows(source, arrays, settings, keys)
    except InputError:
        raise
    except (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"it is damaged, or not an HDF5 file ({error})") from error


@contextmanager
def _opened(stream: HeapCheckingFile) -> Iterator[Any]:
    import h5py

    file = h5py.File(stream, "r")
    # This runs at exit too. Left to the library, closing would call on a Python that has ended.
    close = weakref.finalize(stream, file.close)
    try:
        yield file
    finally:
        close()


def _dataset(file: Any, name: str) -> Any:
    """Return a dataset whose bytes are in this file: HDF5 can also point at any other."""
    import h5py

    if isinstance(file.get(name, getlink=True), h5py.HardLink):
        dataset = file[name]
        if isinstance(dataset, h5py.Dataset) and not (dataset.external or dataset.is_virtual):
            _check_type(name, dataset.dtype)
            return dataset
    raise InputError(f"'{name}' is a link, a group or stored elsewhere, and is not read")


def _attribute(file: Any, name: str) -> Any:
    _check_type(name, file.attrs.get_id(name).dtype)
    return file.attrs[name]


def _check_type(name: str, dtype: np.dtype) -> None:
    """One wrong bit turns text into a kind of sequence that crashes the HDF5 library when read."""
    import h5py

    if dtype.hasobject and not h5py.check_string_dtype(dtype):
        raise InputError(f"'{name}' is damaged, or holds neither numbers nor text; write it again")


def _is_written(dataset: Any) -> bool:
    """HDF5 reads what is missing as zeros, so a tiny file can claim any number of templates."""
    if not dataset.chunks:
        return dataset.id.get_storage_size() >= dataset.nbytes
    sides = zip(dataset.shape, dataset.chunks, strict=True)
    return dataset.id.get_num_chunks() >= math.prod(-(-side // chunk) for side, chunk in sides)


def write(path: Path, batches: Iterable[Templates]) -> None:
    import h5py

    labels, count = list[Templates](), 0  # Labels wait until their width is known.
    skipped_inputs = list[Rejection]()
    # Through a Python file, a full disk is a plain OSError. Cached chunks would be written by a
    # finaliser, where that error, or Ctrl-C, is lost. The 1.10 format checksums its metadata.
    options = {"rdcc_nbytes": 0, "libver": ("v110", "v110")}
    with path.open("r+b") as stream, h5py.File(stream, "w", **options) as file:
        for batch in batches:
            if not labels:
                file.attrs.update(format=FORMAT, version=VERSION, **batch.layout.to_dict())
            texts = {name: batch.columns[name] for name in SPELLINGS if name in batch.columns}
            labels.append(Templates(batch.layout, texts))
            for name in (batch.columns.keys() | file.keys()) - SPELLINGS.keys():
                _append(file, name, batch.column(name), count)
            count += len(batch)
            skipped_inputs += failures.get_failures(batch)
        for name, column in Templates.concatenate(labels).columns.items():
            _append(file, name, column, 0)
        if skipped_inputs:
            _append(file, failures.ARRAY_NAME, failures.serialise_failures(skipped_inputs), 0)


def _append(file: Any, name: str, rows: np.ndarray, start: int) -> None:
    if name not in file:
        entry = rows.shape[1:]
        chunk_rows = max(_CHUNK_BYTES // np.empty(entry, rows.dtype).nbytes, 1)
        file.create_dataset(
            name,
            (0, *entry),
            rows.dtype,
            maxshape=(None, *entry),
            chunks=(min(chunk_rows, max(len(rows), 16)), *entry),
            fletcher32=True,
            # Labels are padded to the longest, so one long label would multiply the file's size.
            compression="gzip" if name in SPELLINGS else None,
            fillvalue=np.nan if rows.dtype.kind == "f" else None,
        )
    file[name].resize(start + len(rows), axis=0)
    file[name][start:] = rows
