"""Part of a gallery, searched where it lies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpusearch.gallery import Gallery, Snapshot
from gpusearch.gallery.lock import BusyError
from gpusearch.gallery.manifest import Manifest, ShardRecord
from gpusearch.gallery.shard import Shard
from gpusearch.gallery.transaction import Transaction


class Subset(Gallery):
    """`size` templates of a gallery, read-only: its rising `first_rows`, then the earliest others.

    So each subset holds every smaller one. It has no stored index, and one that is built on it
    keeps its temporary files in `scratch`. At the full size it has the stored calibration, so that
    it decides as the gallery does.
    """

    def __init__(self, path: Path, size: int, first_rows: np.ndarray, scratch: Path) -> None:
        super().__init__(path)
        whole = super().snapshot()
        shards, records = zip(*_pieces(whole, size, first_rows[:size]), strict=True)
        manifest = Manifest(self.layout, whole.manifest.shard_rows, shards=records)
        if size == len(whole):
            manifest = replace(whole.manifest, shards=records, indexes={})
        self._subset = Snapshot(scratch, manifest, list(shards))

    def snapshot(self) -> Snapshot:
        super().snapshot()  # Every real search pays for this look at the manifest.
        return self._subset

    def transaction(self, *, wait: bool = True) -> AbstractContextManager[Transaction]:  # type: ignore[override]
        # A searcher that is told this builds its index in memory.
        raise BusyError(f"a subset of {self.path} cannot be changed")


class _Part(Shard):
    """Some rows of a shard. Its first ones stay mapped, and scattered rows are copied."""

    def __init__(self, whole: Shard, rows: slice | np.ndarray, count: int) -> None:
        vars(self).update(vars(whole))
        self._whole, self._chosen, self.rows, self._verified = whole, rows, count, {}

    def rows_in_file(self, rows: range | np.ndarray) -> range | np.ndarray:
        return rows if isinstance(self._chosen, slice) else self._chosen[rows]

    def read(self, name: str) -> np.ndarray:
        if name == "id_order":
            return self.read("ids").argsort(kind="stable")
        if name not in self._verified:
            self._verified[name] = self._whole.read(name)[self._chosen]
            self.release()  # The checksum touched rows that must not count as this one's memory.
        return self._verified[name]

    def verify(self, name: str, *, keep_mapped: bool) -> None:
        self._whole.verify(name, keep_mapped=False)


def _pieces(
    whole: Snapshot, size: int, first_rows: np.ndarray
) -> Iterator[tuple[Shard, ShardRecord]]:
    """Every live row before a cut, and the `first_rows` after it."""
    cut = 0
    if others := size - len(first_rows):
        skipped = np.union1d(whole.deleted, first_rows)
        cut = others + int((skipped - np.arange(len(skipped))).searchsorted(others))
    late = first_rows[first_rows >= cut]
    for shard, record, start in zip(
        whole.shards, whole.manifest.shards, whole.offsets.tolist(), strict=False
    ):
        if (count := cut - start) >= record.rows:
            yield shard, record
        elif count > 0:
            deleted = tuple(row for row in record.deleted if row < count)
            yield _Part(shard, slice(count), count), replace(record, rows=count, deleted=deleted)
        if len(rows := late[(late >= start) & (late < start + record.rows)] - start):
            yield _Part(shard, rows, len(rows)), replace(record, rows=len(rows), deleted=())
