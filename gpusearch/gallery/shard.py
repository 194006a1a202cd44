"""One immutable file of templates."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from gpusearch.gallery.arrayfile import ArrayFile, write_arrays
from gpusearch.gallery.manifest import FileRecord, ShardRecord
from gpusearch.gallery.partitioning import narrow_labels
from gpusearch.layout import Layout
from gpusearch.templates import COLUMNS, Templates

_HASH_BASE = 0x9E3779B97F4A7C15  # Part of the stored format.


class Shard(ArrayFile):
    def __init__(self, folder: Path, record: FileRecord, layout: Layout) -> None:
        super().__init__(folder, record)
        self.rows, self.layout = self.extents["codes"].shape[0], layout

    @staticmethod
    def of(file: ArrayFile, layout: Layout) -> "Shard":
        """Another file that is open, and has codes and masks."""
        vars(shard := object.__new__(Shard)).update(vars(file))
        shard.rows, shard.layout = file.extents["codes"].shape[0], layout
        return shard

    def rows_in_file(self, rows: range | np.ndarray) -> range | np.ndarray:
        """The same, unless a subclass shows only some rows of its file."""
        return rows

    def templates(self, columns: Iterable[str] = COLUMNS) -> Templates:
        """All rows, deleted ones too, with those of `columns` that this shard has."""
        present = (name for name in columns if name in self.extents)
        return Templates(self.layout, {name: self.read(name) for name in present})

    def release_bits(self, start: int, stop: int) -> None:
        """`release` the codes and masks of some rows."""
        for name in "codes", "masks":
            offset, size = self.extents[name].offset, self.layout.row_bytes
            self.release(offset + start * size, offset + stop * size)

    @cached_property
    def code_hashes(self) -> np.ndarray:
        """The sorted `hash_codes` of all rows, deleted ones too. The dataset is optional."""
        if "code_hashes" in self.extents:
            self.verify("code_hashes", keep_mapped=False)
            return self.read("code_hashes")
        hashes = np.sort(hash_codes(self.read("codes")))
        self.release()
        return hashes

    @cached_property
    def id_range(self) -> tuple[bytes, bytes]:
        stored, order = self.read("ids"), self.read("id_order")
        return bytes(stored[order[0]]), bytes(stored[order[-1]])

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the row of each encoded id, or -1."""
        stored, order = self.read("ids"), self.read("id_order")
        rows = np.full(len(ids), -1)
        within = np.flatnonzero((ids >= self.id_range[0]) & (ids <= self.id_range[1]))
        if len(within):
            # With ids of another width, NumPy would convert all the stored ones instead.
            places = stored.searchsorted(ids[within].astype(stored.dtype), sorter=order)
            nearest = order[places]
            rows[within] = np.where(stored[nearest] == ids[within], nearest, -1)
        return rows


def hash_codes(codes: np.ndarray) -> np.ndarray:
    """Return a uint64 polynomial hash of each packed code. Equal hashes need a full comparison."""
    words = codes.view("<u8")
    return words @ np.full(words.shape[1], _HASH_BASE, np.uint64).cumprod()


def write_shard(
    folder: Path, templates: Templates, sequence: np.ndarray, token: str
) -> ShardRecord:
    """`token` is that of the transaction's marker, and becomes part of the file name."""
    arrays = dict(narrow_labels(templates).columns)
    arrays["sequence"] = sequence
    arrays["id_order"] = arrays["ids"].argsort(kind="stable")
    arrays["code_hashes"] = np.sort(hash_codes(templates.codes))
    name_prefix = f"shard-{sequence[0]:012}-{token}"
    written = write_arrays(folder, name_prefix, arrays, templates.layout.to_dict())
    return ShardRecord(**vars(written), rows=len(templates))
