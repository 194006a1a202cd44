"""One committed generation of a gallery, which later commits do not change."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from gpusearch.errors import CorruptGalleryError
from gpusearch.gallery.arrayfile import ArrayFile
from gpusearch.gallery.manifest import (
    FileRecord,
    Manifest,
    ShardRecord,
    parse_manifest,
    read_manifest_bytes,
)
from gpusearch.gallery.shard import Shard
from gpusearch.templates import COLUMNS, Templates, get_blank_value


class Snapshot:
    """Rows are numbered through all shards, deleted ones included, in order of enrolment."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        shards: list[Shard],
        indexes: Mapping[str, ArrayFile | str] | None = None,
        source: bytes = b"",
    ) -> None:
        self.folder, self.manifest, self.shards, self.source = folder, manifest, shards, source
        # By kind: the file, or what is wrong with it. That matters only to a search that needs it.
        self.indexes = indexes or {}
        self.offsets = np.cumsum([0, *(record.rows for record in manifest.shards)])

    def __len__(self) -> int:
        return int(self.offsets[-1]) - len(self.deleted)

    def is_current(self) -> bool:
        """Whether the manifest and all files are as they were when this snapshot was read."""
        if read_manifest_bytes(self.folder) != self.source:
            return False
        try:
            files = *self.shards, *self.indexes.values()
            return all(not isinstance(file, str) and file.is_untouched() for file in files)
        except OSError:
            return False

    @cached_property
    def deleted(self) -> np.ndarray:
        """The deleted rows, in rising order."""
        records = zip(self.manifest.shards, self.offsets, strict=False)
        rows = [
            np.array(record.deleted, np.int64) + offset
            for record, offset in records
            if record.deleted
        ]
        return np.concatenate([np.empty(0, np.int64), *rows])

    def is_live(self, rows: np.ndarray) -> np.ndarray:
        return self.deleted.searchsorted(rows) == self.deleted.searchsorted(rows, side="right")

    def live_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the rows of the live templates at these positions among the live ones."""
        live_before = self.deleted - np.arange(len(self.deleted))
        return positions + live_before.searchsorted(positions, side="right")

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the live row of each encoded id, or -1."""
        found = np.full(len(ids), -1)
        least, most = min(names := ids.tolist(), default=b""), max(names, default=b"")
        for shard, offset in zip(self.shards, self.offsets, strict=False):
            if most < shard.id_range[0] or shard.id_range[1] < least:
                continue
            rows = shard.find(ids)
            found = np.where(rows >= 0, rows + offset, found)  # Only its last row can be live.
        return np.where(self.is_live(found), found, -1)

    @cached_property
    def sequence(self) -> np.ndarray:
        """Each row's enrolment number, which names a template whatever becomes of its row."""
        return np.concatenate([np.empty(0, np.uint64), *(s.read("sequence") for s in self.shards)])

    def rows_of(self, sequence: np.ndarray) -> np.ndarray:
        """Return the live row of each enrolment number, or -1."""
        order, rows = sequence.argsort(kind="stable"), np.full(len(sequence), -1)
        stored = [shard.read("sequence") for shard in self.shards]
        edges = sequence.searchsorted(np.array([own[0] for own in stored], np.uint64), sorter=order)
        for own, offset, which in zip(
            stored, self.offsets, np.split(order, edges)[1:], strict=False
        ):
            if len(which):
                places = own.searchsorted(sequence[which], side="right") - 1
                rows[which] = np.where(own[places] == sequence[which], places + offset, -1)
        return np.where(self.is_live(rows), rows, -1)

    def enrolled_before(self, sequence: int) -> int:
        """How many live templates have a lower enrolment number."""
        rows = sum(int(s.read("sequence").searchsorted(np.uint64(sequence))) for s in self.shards)
        return rows - int(self.deleted.searchsorted(rows))

    def by_shard(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each shard's index, which of `rows` lie in it, and their rows within it."""
        order = rows.argsort(kind="stable")
        sorted_rows = rows[order].astype(np.int64, copy=False)
        boundaries = sorted_rows.searchsorted(self.offsets).tolist()
        if boundaries[0] or boundaries[-1] < len(rows):
            raise IndexError(f"rows must be from 0 to {self.offsets[-1] - 1}")
        for index, (start, stop) in enumerate(pairwise(boundaries)):
            if start < stop:
                yield index, order[start:stop], sorted_rows[start:stop] - self.offsets[index]

    def take(self, rows: np.ndarray, columns: Sequence[str] = COLUMNS) -> Templates:
        """Copy one or more rows, in the order given."""
        groups = [
            (self.shards[i], positions, within) for i, positions, within in self.by_shard(rows)
        ]
        taken = {}
        for name in columns:
            parts = [
                (positions, shard.read(name).take(shard_rows, axis=0))
                for shard, positions, shard_rows in groups
                if name in shard.extents
            ]
            if not parts:
                continue
            # Labels of different shards differ in width. The dtypes of other columns are equal.
            widest = max([values for _, values in parts], key=attrgetter("itemsize"))
            column = taken[name] = np.empty((len(rows), *widest.shape[1:]), widest.dtype)
            if len(parts) < len(groups):
                column[...] = get_blank_value(name)
            for positions, values in parts:
                column[positions] = values
        return Templates(self.manifest.layout, taken)

    def batches(
        self, size: int, rows: np.ndarray | None = None, columns: Sequence[str] = COLUMNS
    ) -> Iterator[Templates]:
        """Stream rising rows, by default the live ones, without keeping their shards in memory."""
        count, passed = len(self) if rows is None else len(rows), 0
        for start in range(0, count, size):
            positions = np.arange(start, min(start + size, count))
            part = self.live_rows(positions) if rows is None else rows[positions]
            yield self.take(part, columns)
            while self.offsets[passed + 1] <= part[-1]:
                self.shards[passed].release()
                passed += 1


def read_snapshot(folder: Path, known: Snapshot | None = None) -> Snapshot:
    """Open the latest generation, even while a writer compacts. Reuses what holds of `known`."""
    if known is not None and known.is_current():  # Every search comes this way, so it is short.
        return known
    held = [] if known is None else [*known.shards, *known.indexes.values()]
    opened: dict[str, Any] = {file.path.name: file for file in held if not isinstance(file, str)}

    def reopen(record: FileRecord) -> Any:
        if (file := opened.get(record.name)) and file.is_untouched():
            return file
        if isinstance(record, ShardRecord):
            return Shard(folder, record, manifest.layout)
        return ArrayFile(folder, record)

    def open_or_explain(record: FileRecord) -> Any:
        try:
            return reopen(record)
        except FileNotFoundError:
            if read_manifest_bytes(folder) != source:  # A newer commit explains a vanished file.
                raise
            return str(record.damaged(folder, "is missing"))
        except CorruptGalleryError as error:
            return str(error)

    while True:
        source = read_manifest_bytes(folder)
        same = known if known is not None and known.source == source else None
        manifest = parse_manifest(folder, source) if same is None else same.manifest
        try:
            shards = [open_or_explain(record) for record in manifest.shards]
            indexes = {kind: open_or_explain(record) for kind, record in manifest.indexes.items()}
        except FileNotFoundError:
            continue
        if problems := [shard for shard in shards if isinstance(shard, str)]:
            raise CorruptGalleryError("\n".join(problems))
        if same is not None and (shards, indexes) == (same.shards, same.indexes):
            return same
        return Snapshot(folder, manifest, shards, indexes, source)
