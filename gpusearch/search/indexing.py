"""Building, storing and loading indexes, and keeping them true as the gallery changes."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from gpusearch import indexes
from gpusearch.backends.contract import HIT, Span
from gpusearch.backends.selection import Closest
from gpusearch.errors import CorruptGalleryError, InputError
from gpusearch.fleet import Fleet, Query
from gpusearch.fleet.parts import Arrays, Stored, forms
from gpusearch.gallery import Gallery, Snapshot
from gpusearch.gallery.arrayfile import ArrayFile
from gpusearch.gallery.lock import BusyError
from gpusearch.indexes import Corpus, Index, Shortlist, StoredIndex
from gpusearch.indexes.contract import expect
from gpusearch.scoring import Matcher
from gpusearch.search.resident import Resident
from gpusearch.templates import Templates

log = logging.getLogger(__name__)

Progress = Callable[[float], None]
Engine = tuple[Matcher, Fleet]


@dataclass(frozen=True)
class BuiltIndex:
    """An index that is ready, and the enrolment number of each position of its corpus."""

    index: Index
    sequence: np.ndarray
    nbytes: int
    build_seconds: float
    file: ArrayFile | None = None  # If it came from the gallery.

    def is_current(self, snapshot: Snapshot) -> bool:
        return self.file is None or self.file in snapshot.indexes.values()


class BoundIndex:
    """An index in terms of one generation's rows."""

    def __init__(self, built: BuiltIndex, resident: Resident) -> None:
        self.built, self.resident = built, resident
        self._rows = resident.snapshot.rows_of(built.sequence)
        self._gone = int(np.count_nonzero(self._rows < 0))

    @cached_property
    def unindexed(self) -> np.ndarray:
        """The live rows that the index does not know, which every search compares."""
        is_unknown = np.ones(self.resident.snapshot.offsets[-1], bool)
        is_unknown[self._rows[self._rows >= 0]] = is_unknown[self.resident.snapshot.deleted] = False
        return np.flatnonzero(is_unknown)

    @cached_property
    def unindexed_spans(self) -> list[Span]:
        return list(self.resident.spans(self.unindexed))

    def can_prune(self, size: int) -> bool:
        """Return whether to query the index for a shortlist of `size`, and not scan exactly."""
        index = self.built.index
        if isinstance(index, StoredIndex) and index.has_bounded_shortlist:
            return True
        return size < len(self.resident.snapshot) or not self.built.file

    def closest(
        self, batch: Query, size: int, *, k: int | None, limits: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray] | None]:
        """For each probe, the length of its shortlist and its hits there, if it has one."""
        resident, convoy = self.resident, self.resident.fleet.convoy

        def search(first: int) -> list[tuple[int, np.ndarray] | None]:
            probes = batch.probes[first : first + convoy]
            lists = [found and np.sort(found.positions) for found in self.shortlists(probes, size)]
            tasks = [
                (
                    batch if len(batch.probes) == 1 else resident.query(probe),
                    Closest(k, limit),
                    [] if rows is None or not len(rows) else [resident.gather(rows)],
                )
                for probe, rows, limit in zip(probes, lists, limits[first:], strict=False)
            ]
            outcomes = list[tuple[int, np.ndarray] | None]()
            for rows, hits in zip(lists, resident.fleet.run_all(tasks), strict=True):
                hits = np.empty(0, HIT) if hits is None else hits
                if rows is not None:
                    hits["row"] = rows[hits["row"]]
                outcomes.append(None if rows is None else (len(rows), hits))
            return outcomes

        firsts = range(0, len(batch.probes), convoy)
        # Workers score one convoy while the next is voted on. A user's index may not bear threads.
        if convoy == 1 or len(firsts) == 1 or not isinstance(self.built.index, StoredIndex):
            return chain.from_iterable(map(search, firsts))
        pool = ThreadPoolExecutor(2)
        try:
            return chain(*pool.map(search, firsts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a worker.

    def shortlist(self, probe: Templates, size: int) -> Shortlist | None:
        """Up to `size` distinct live rows, in place of positions; or None, for the exact scan."""
        return self.shortlists(probe, size)[0]

    def shortlists(self, probes: Templates, size: int) -> list[Shortlist | None]:
        index, length = self.built.index, min(size + self._gone, len(self._rows))
        if isinstance(index, StoredIndex):
            return [self._checked(found, size) for found in index.shortlists(probes, length)]
        return [self._checked(index.shortlist(probe, length), size) for probe in probes]

    def _checked(self, found: Shortlist | np.ndarray | None, size: int) -> Shortlist | None:
        index, count = self.built.index, len(self._rows)
        if found is None:
            return None
        positions, scores = found if isinstance(found, Shortlist) else (found, None)
        positions = np.asarray(positions) if len(positions) else np.empty(0, int)
        if (
            positions.dtype.kind not in "iu"
            or positions.ndim != 1
            or not ((positions >= 0) & (positions < count)).all()
            or (scores is not None and len(scores) != len(positions))
        ):
            raise InputError(f"{index.name}'s shortlist must be positions from 0 to {count - 1:,}")
        firsts = np.sort(np.unique(positions, return_index=True)[1])
        kept = firsts[self._rows[positions[firsts]] >= 0][:size]
        return Shortlist(
            self._rows[positions[kept]], None if scores is None else np.asarray(scores)[kept]
        )


def resolve_kind(kind: str, snapshot: Snapshot) -> str:
    if kind != indexes.AUTO:
        return kind
    records = snapshot.manifest.shards
    with_keypoints = sum(record.live_rows for record in records if "keypoints" in record.datasets)
    return "keypoints" if 2 * with_keypoints > len(snapshot) else "patches"


def store(
    gallery: Gallery,
    kind: str,
    settings: Mapping[str, float],
    engine: Engine,
    progress: Progress,
    *,
    replace: bool,
) -> None:
    """Build an index and commit it. Writers wait meanwhile, so none can erase what it holds."""
    index = indexes.make_stored(kind, settings)
    # A search does not wait for a writer: it builds in memory instead.
    with suppress(BusyError), gallery.transaction(wait=replace) as change:
        if replace or kind not in change.draft.manifest.indexes:
            arrays, seconds = _compute(index, change.draft, engine, progress)
            change.add_index(kind, arrays, dataclasses.asdict(index), seconds)  # type: ignore[call-overload]


def prepare(
    spec: Index | tuple[str, Mapping[str, float]], resident: Resident, progress: Progress
) -> BuiltIndex:
    """Load the gallery's index if it has one that fits `spec`; otherwise build one in memory."""
    snapshot, engine = resident.snapshot, (resident.matcher, resident.fleet)
    if isinstance(spec, Index):
        started, rows = time.perf_counter(), _indexable(spec, snapshot)
        spec.build(Corpus(snapshot, rows, spec.columns, *engine, progress))
        seconds = time.perf_counter() - started
        return BuiltIndex(spec, snapshot.sequence[rows], spec.nbytes, seconds)

    kind, settings = spec
    arrays: Arrays
    record, file = snapshot.manifest.indexes.get(kind), None
    stored = record.settings if record else {}
    index = indexes.make_stored(kind, {**stored, **settings})
    if record and all(getattr(index, name) == stored.get(name) for name in index.build_settings):
        if isinstance(opened := snapshot.indexes[kind], str):
            raise CorruptGalleryError(opened)
        file = opened
        arrays, seconds = Stored(file), record.build_seconds
    else:
        arrays, seconds = _compute(index, snapshot, engine, progress)
    try:
        sequence = expect(arrays, "sequence", np.uint64, None)
        rows = snapshot.rows_of(sequence)
        index.attach(arrays, Corpus(snapshot, rows, index.columns, *engine))
    except ValueError as error:
        if file is None:
            raise
        raise file.damaged(f"is not a valid index: {error}") from error
    nbytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in forms(arrays).values())
    return BuiltIndex(index, sequence, nbytes, seconds, file)


def is_worth_storing(kind: str, settings: Mapping[str, float], snapshot: Snapshot) -> bool:
    """Whether a search should leave the index that it needs in the gallery, for the next one."""
    is_missing = kind not in snapshot.manifest.indexes
    return is_missing and not settings and os.access(snapshot.folder, os.W_OK)


def _compute(
    index: StoredIndex, snapshot: Snapshot, engine: Engine, progress: Progress
) -> tuple[Arrays, float]:
    started, rows = time.perf_counter(), _indexable(index, snapshot)
    log.info("Building the %s index of %s templates.", index.kind, f"{len(rows):,}")
    arrays = index.compute(Corpus(snapshot, rows, index.columns, *engine, progress))
    return {**arrays, "sequence": snapshot.sequence[rows]}, time.perf_counter() - started


def _indexable(index: Index, snapshot: Snapshot) -> np.ndarray:
    if not len(rows := snapshot.live_rows(np.arange(len(snapshot)))):
        raise InputError(f"{snapshot.folder} is empty; enroll templates before indexing them")
    if "keypoints" not in index.columns:
        return rows
    has_some = []
    for shard in snapshot.shards:
        has_some.append(shard.templates(["ids", "keypoints"]).column("keypoints")[:, 0, 0] > 0)
        shard.release()
    if not len(rows := rows[np.concatenate(has_some)[rows]]):
        raise InputError(
            f"{snapshot.folder} has no keypoints, which come from images; use patches or sketch"
        )
    return rows
