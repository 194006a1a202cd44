"""A subsample of the bits, scanned by the ordinary kernels. Neighbouring bits say much the same."""

from dataclasses import dataclass

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.fleet import Source
from gpusearch.fleet.parts import Stored
from gpusearch.gallery.shard import Shard
from gpusearch.indexes.contract import Arrays, Corpus, Shortlist, StoredIndex, check_form
from gpusearch.layout import Layout
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

_COLUMNS = 32  # About one for each change of bit round a ring.
_SHIFTS_A_TURN = 128  # Finer shifts than this hardly change a score.


class _SketchMatcher(Matcher):
    """Compares whole probes, shifted and then subsampled, with sketches."""

    shifts_are_rolls = False

    def __init__(self, whole: Matcher, bits: int) -> None:
        self._made_from, (rows, columns) = (whole, bits), whole.layout.shape[:2]
        self._whole, self._columns = whole.layout, _spaced(columns, _COLUMNS)
        cell = whole.layout.bits // (rows * columns)
        self._rows = _spaced(rows, max(bits // (cell * len(self._columns)), 1))
        super().__init__(Layout((len(self._rows), len(self._columns), cell)))
        self.shifts = whole.shifts[whole.shifts % max(round(columns / _SHIFTS_A_TURN), 1) == 0]

    def __reduce__(self) -> tuple:
        return _SketchMatcher, self._made_from

    def sketch(self, packed: np.ndarray) -> np.ndarray:
        return self._subsample(packed, np.zeros(1, int))[:, 0]

    def rotations(self, probes: Templates) -> np.ndarray:
        planes = [self._subsample(packed, self.shifts) for packed in (probes.codes, probes.masks)]
        return np.stack(planes, axis=2)

    def _subsample(self, packed: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        cell, around = self.layout.shape[2], self._whole.columns
        columns = (self._columns - shifts[:, None, None]) % around
        places = (self._rows[:, None] * around + columns)[..., None] * cell + np.arange(cell)
        bits = np.unpackbits(packed, axis=1).take(places.ravel(), axis=1)
        return self.layout.pack(bits.reshape(-1, self.layout.bits)).reshape(
            len(packed), len(shifts), -1
        )


@dataclass
class SketchIndex(StoredIndex):
    kind = "sketch"
    columns = "codes", "masks"
    build_settings = ("bits",)

    bits: int = 1024  # The most to keep of each code.

    def compute(self, corpus: Corpus) -> Arrays:
        matcher = _SketchMatcher(corpus.matcher, self.bits)
        shape = len(corpus), matcher.layout.row_bytes
        arrays, done = {name: corpus.zeros(shape, np.uint8) for name in self.columns}, 0
        for batch in corpus.batches(256):
            for name, sketches in arrays.items():
                sketches[done : done + len(batch)] = matcher.sketch(batch.columns[name])
            done += len(batch)
        return arrays

    def attach(self, arrays: Arrays, corpus: Corpus) -> None:
        self._fleet, self._matcher = corpus.fleet, _SketchMatcher(corpus.matcher, self.bits)
        layout = self._matcher.layout
        for name in self.columns:
            check_form(arrays, name, np.uint8, len(corpus), layout.row_bytes)
        if isinstance(arrays, Stored):
            source = Source.of(Shard.of(arrays.file, layout))
        else:
            source = Source.of(Templates(layout, {name: arrays[name] for name in self.columns}))
        (block,) = corpus.fleet.load([source])
        self._sketches = Span(block, 0, len(corpus))

    def shortlist(self, probe: Templates, size: int) -> Shortlist | None:
        return self.shortlists(probe, size)[0]

    def shortlists(self, probes: Templates, size: int) -> list[Shortlist | None]:
        found = self._fleet.query(self._matcher, probes).closest([self._sketches], k=size)
        each = np.split(found, found["probe"].searchsorted(np.arange(1, len(probes))))
        return [Shortlist(hits["row"], -hits["score"]) if len(hits) else None for hits in each]


def _spaced(length: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced places."""
    count = min(count, length)
    return (2 * np.arange(count) + 1) * length // (2 * count)
