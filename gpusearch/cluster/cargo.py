"""What workers keep for a driver, and how it reaches them.

It travels as the name of a file on the shared path. Only what has no file travels whole: an index
that was built in memory, or rows of a file that a commit has removed but the driver still maps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.fleet.parts import Arrays, Stored
from gpusearch.fleet.source import Source
from gpusearch.gallery.arrayfile import ArrayFile
from gpusearch.gallery.descriptors import make_room
from gpusearch.gallery.manifest import FileRecord
from gpusearch.gallery.shard import Shard
from gpusearch.layout import Layout

# Called on a worker, with its threads. Rows come out as a `Source`, which is then loaded.
Parcel = Callable[[int], Any]

# Pieces of one shard share its map, and verify it once.
_shards = WeakValueDictionary[Path, Shard]()


class Cargo(Protocol):
    """A worker keeps it for as long as the driver does."""

    @property
    def file(self) -> ArrayFile | None: ...

    def by_name(self) -> Parcel:
        """Only if it has a `file`. Opening the parcel may raise `FileNotFoundError`."""

    def by_value(self) -> Parcel: ...


@dataclass(frozen=True, eq=False)
class Rows:
    """A remote block."""

    source: Source

    @property
    def file(self) -> Shard | None:
        return self.source.origin if isinstance(self.source.origin, Shard) else None

    def by_name(self) -> Parcel:
        shard = self.file
        assert shard is not None
        rows = shard.rows_in_file(self.source.rows)
        return partial(_open_rows, shard.path.absolute(), shard.record, shard.layout, rows)

    def by_value(self) -> Parcel:
        return partial(_as_it_is, Source.of(self.source.read()))


@dataclass(frozen=True, eq=False)
class Portion:
    """A worker's part of some arrays. See `Fleet.divide`."""

    arrays: Arrays
    cut: Callable[[Arrays], Arrays]
    use: Callable[[Arrays, int], Any]

    def trimmed(self) -> "Portion":
        """Without the other workers' arrays, if they would only take up memory."""
        return self if self.file else replace(self, arrays=self.cut(self.arrays), cut=dict)

    @property
    def file(self) -> ArrayFile | None:
        return self.arrays.file if isinstance(self.arrays, Stored) else None

    def by_name(self) -> Parcel:
        file = self.file
        assert file is not None
        return partial(_open_portion, file.path.absolute(), file.record, self.cut, self.use)

    def by_value(self) -> Parcel:
        return partial(self.use, self.cut(self.arrays))


class Gathered(NamedTuple):
    """A remote block that is only a description. It is copied together for each job."""

    picks: Sequence[tuple[Rows, np.ndarray]]


class Stretch(NamedTuple):
    """Some rows of a block, which hits number from `first` on."""

    job: int  # Its place among those of an order.
    rows: range | np.ndarray
    first: int


def stretches(spans: Sequence[Span], job: int) -> Iterator[tuple[Rows, Stretch]]:
    for block, start, stop, offset in spans:
        if isinstance(block, Rows):
            yield block, Stretch(job, range(start, stop), offset + start)
            continue
        done = 0
        for origin, rows in block.picks:
            if (low := max(start - done, 0)) < (high := min(stop - done, len(rows))):
                yield origin, Stretch(job, rows[low:high], offset + done + low)
            done += len(rows)


def _open_rows(
    path: Path, record: FileRecord, layout: Layout, rows: range | np.ndarray, threads: int
) -> Source:
    if (shard := _shards.get(path)) is None or not shard.is_untouched():
        make_room(len(_shards) + 1)
        shard = _shards[path] = Shard(path.parent, record, layout)
    return Source(shard, rows)


def _open_portion(
    path: Path,
    record: FileRecord,
    cut: Callable[[Arrays], Arrays],
    use: Callable[[Arrays, int], Any],
    threads: int,
) -> Any:
    return use(cut(Stored(ArrayFile(path.parent, record))), threads)


def _as_it_is(source: Source, threads: int) -> Source:
    return source
