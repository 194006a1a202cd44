"""A change to a gallery: one writer at a time, and all of it or none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpusearch import files
from gpusearch.errors import GalleryError
from gpusearch.gallery import partitioning, sweeping
from gpusearch.gallery.arrayfile import write_arrays
from gpusearch.gallery.descriptors import make_room, too_many_files
from gpusearch.gallery.manifest import CalibrationRecord, IndexRecord, ShardRecord, write_manifest
from gpusearch.gallery.shard import Shard, write_shard
from gpusearch.gallery.snapshot import Snapshot
from gpusearch.gallery.sweeping import sweep
from gpusearch.templates import Templates

MERGE_WIDTH = 8  # Shards that merge at once.
# Above this many shards for each `shard_rows` templates, shards merge even if labels get padded.
_MAX_SHARD_FACTOR = 64
MOST_ROWS = (1 << 32) - 1  # Searches number them in 32 bits.


class Transaction:
    """Builds the next generation in `draft`, under the writer's lock. `commit` publishes it."""

    def __init__(self, base: Snapshot) -> None:
        self._folder, self._base = base.folder, base
        self.draft = base

    def append(self, templates: Templates) -> None:
        if self.draft.offsets[-1] + len(templates) > MOST_ROWS:
            raise GalleryError(
                f"{self._folder} can hold {MOST_ROWS:,} templates, deleted ones included; "
                "compact it, or start another gallery"
            )
        label_lengths = partitioning.measure_label_lengths(templates)
        row_ranges = partitioning.partition_rows(label_lengths, templates.layout.row_bytes)
        # Refused while there are still descriptors to sweep up with.
        if not make_room(len(self.draft.manifest.files) + len(row_ranges)):
            raise too_many_files(self._folder)
        first = self.draft.manifest.next_sequence
        sequence = np.arange(first, first + len(templates), dtype=np.uint64)
        new_shards = [
            self._write_shard(templates[start:stop], sequence[start:stop])
            for start, stop in row_ranges
        ]
        end = len(self.draft.shards)
        self._splice(end, end, new_shards)
        self._revise(next_sequence=first + len(templates))

    def delete(self, rows: np.ndarray) -> None:
        """Hide live rows. Their bytes stay until their shard is rewritten."""
        records = list(self.draft.manifest.shards)
        for index, _, within in self.draft.by_shard(rows):
            earlier = records[index].deleted  # In order, which makes the sort quick.
            deleted = sorted((*earlier, *set(within.tolist()).difference(earlier)))
            records[index] = replace(records[index], deleted=tuple(deleted))
        self._revise(shards=tuple(records))

    def add_index(
        self,
        kind: str,
        arrays: Mapping[str, np.ndarray],
        settings: dict[str, float],
        seconds: float,
    ) -> None:
        """Store an index of the draft's templates, in place of any other of its kind."""
        manifest = self.draft.manifest
        record = IndexRecord(
            **vars(write_arrays(self._folder, f"index-{kind}-", arrays, {})),
            settings=settings,
            build_seconds=seconds,
            templates=len(self.draft),
            next_sequence=manifest.next_sequence,
        )
        self._revise(indexes=manifest.indexes | {kind: record})

    def drop_index(self, kind: str) -> None:
        indexes = self.draft.manifest.indexes
        self._revise(indexes={other: indexes[other] for other in indexes if other != kind})

    def set_calibration(self, record: CalibrationRecord | None) -> None:
        self._revise(calibration=record)

    def merge_small_shards(self) -> None:
        """Merge neighbours, as long as that at least doubles the shard of every row it rewrites."""
        while len(self.draft.shards) >= MERGE_WIDTH:
            manifest = self.draft.manifest
            sizes = sliding_window_view(
                [record.live_rows for record in manifest.shards], MERGE_WIDTH
            )
            totals = sizes.sum(axis=1)
            is_due = (2 * sizes.max(axis=1) <= totals) & (totals <= manifest.shard_rows)
            start = self._select_merge(np.flatnonzero(is_due).tolist(), totals)
            if start is None:
                return
            self._rewrite(start, start + MERGE_WIDTH, may_split=False)

    def compact(self) -> None:
        """Rewrite every shard that hides deleted rows, and join neighbours that fit together.

        An index or a calibration that was made from a deleted template goes too: it has seen it.
        """
        stop = len(self.draft.shards)
        while stop:  # From the end, so that a rewrite moves no shard that is still to come.
            records = self.draft.manifest.shards
            start, rows = stop - 1, records[stop - 1].live_rows
            while start and rows + records[start - 1].live_rows <= self.draft.manifest.shard_rows:
                start -= 1
                rows += records[start].live_rows
            self._rewrite(start, stop, may_split=True)
            stop = start
        for kind, record in self.draft.manifest.indexes.items():
            if self.draft.enrolled_before(record.next_sequence) != record.templates:
                self.drop_index(kind)
        stored = self.draft.manifest.calibration
        if stored and self.draft.enrolled_before(stored.next_sequence) != stored.templates:
            self.set_calibration(None)

    def commit(self) -> None:
        for shard in self._base.shards:
            if shard.has_faulted():  # The draft may be derived from zeros.
                raise shard.damaged("was truncated during this change, so nothing was committed")
        # New shards' names must be on the disk before their mention. And with nothing to change,
        # this may be the repeat of a commit that was killed before its own last sync.
        files.sync(self._folder)
        if self.draft is not self._base:
            generation = self._base.manifest.generation + 1
            self._revise(generation=generation, obsolete_shards=self._list_obsolete_shards())
            write_manifest(self._folder, self.draft.manifest)

    def _list_obsolete_shards(self) -> tuple[str, ...]:
        """Return the shards that the draft replaces, or that no generation ever listed."""
        base = self._base.manifest
        names = {record.name for record in base.shards}
        names.update(path.name for path in sweeping.leftovers(self._folder, base))
        names.difference_update(record.name for record in self.draft.manifest.shards)
        return tuple(sorted(filter(sweeping.SHARD_NAME.fullmatch, names)))

    def _select_merge(self, due_starts: list[int], row_counts: np.ndarray) -> int | None:
        """Return the first shard of the next merge. `row_counts` has each merge's size by start."""
        manifest = self.draft.manifest
        for start in due_starts:
            records = manifest.shards[start : start + MERGE_WIDTH]
            if not partitioning.is_merge_wasteful(records, manifest.layout.row_bytes):
                return start
        min_shard_count = -(-len(self.draft) // manifest.shard_rows)
        if len(manifest.shards) <= _MAX_SHARD_FACTOR * min_shard_count:
            return None
        return min(due_starts, key=lambda start: row_counts[start], default=None)

    def _rewrite(self, start: int, stop: int, *, may_split: bool) -> None:
        """Replace neighbouring shards by one with their live rows, which keeps rows in order.

        With `may_split`, long labels get separate shards. A shard that would not change is reused.
        """
        draft = self.draft
        rows = np.arange(draft.offsets[start], draft.offsets[stop])
        is_live = draft.is_live(rows)
        rows = rows[is_live]
        old_shards = draft.shards[start:stop]
        labels = (shard.templates(partitioning.VARIABLE_COLUMNS) for shard in old_shards)
        lengths = np.concatenate([*map(partitioning.measure_label_lengths, labels)])[is_live]
        sequence = np.concatenate([shard.read("sequence") for shard in old_shards])[is_live]
        row_ranges = [(0, len(rows))]
        if may_split or not len(rows):
            row_ranges = partitioning.partition_rows(lengths, draft.manifest.layout.row_bytes)

        new_shards = []
        for part in (slice(*row_range) for row_range in row_ranges):
            index = int(draft.offsets.searchsorted(rows[part][0], side="right")) - 1
            record = draft.manifest.shards[index]
            is_unchanged = (
                not record.deleted
                and record.rows == len(rows[part])
                and rows[part][0] == draft.offsets[index]
                and partitioning.get_label_widths(record) == lengths[part].max(axis=0).tolist()
            )
            if is_unchanged:
                new_shards.append((record, draft.shards[index]))
            else:
                new_shards.append(self._write_shard(draft.take(rows[part]), sequence[part]))
        for shard in old_shards:
            shard.release()
        if [shard for _, shard in new_shards] != old_shards:
            self._splice(start, stop, new_shards)

    @cached_property
    def _token(self) -> str:
        """The marker is created on first use, so a change that writes no shard needs none."""
        return sweeping.create_marker(self._folder, self._base.manifest)

    def _write_shard(self, templates: Templates, sequence: np.ndarray) -> tuple[ShardRecord, Shard]:
        record = write_shard(self._folder, templates, sequence, self._token)
        return record, Shard(self._folder, record, self.draft.manifest.layout)

    def _splice(self, start: int, stop: int, new_shards: list[tuple[ShardRecord, Shard]]) -> None:
        records, shards = list(self.draft.manifest.shards), list(self.draft.shards)
        records[start:stop] = [record for record, _ in new_shards]
        shards[start:stop] = [shard for _, shard in new_shards]
        manifest = replace(self.draft.manifest, shards=tuple(records))
        self.draft = Snapshot(self._folder, manifest, shards)

    def _revise(self, **changes: object) -> None:
        manifest = replace(self.draft.manifest, **changes)  # type: ignore[arg-type]
        self.draft = Snapshot(self._folder, manifest, self.draft.shards)


@contextmanager
def changing(latest: Snapshot) -> Iterator[Transaction]:
    """Commit the change if the block succeeds, and leave no other files. Needs the lock."""
    folder, change = latest.folder, Transaction(latest)
    try:
        sweep(folder, latest.manifest)  # A killed writer's files may hold the room that we need.
        with files.writing_to(folder):
            yield change
            change.commit()
        sweep(folder, change.draft.manifest)
    except BaseException:  # Ctrl-C may come during that sweep too.
        sweep(folder)
        raise
