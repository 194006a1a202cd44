"""Which templates belong together. Labels stay in arrays, since a gallery has millions."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from gpusearch.gallery import Snapshot
from gpusearch.templates import Templates

LEFT, RIGHT, UNLABELLED = range(3)
# By the eyes of two templates: which of a subject's three scores their pair counts towards.
UNLIKE = -1
SIDES = np.array([[LEFT, UNLIKE, UNLABELLED], [UNLIKE, RIGHT, UNLABELLED], [UNLABELLED] * 3])

CHUNK = 1 << 15  # Labels at a time. Each may have a kilobyte.


@dataclass(frozen=True, eq=False)
class Roster:
    """Rows by subject. A template with no subject is its own. Subjects' numbers mean nothing."""

    members: np.ndarray  # The live rows, subject after subject.
    starts: np.ndarray  # Where each subject's begin, and where the last one's end.
    eyes: np.ndarray  # Of every row, deleted or not.

    @classmethod
    def of_templates(cls, templates: Templates) -> "Roster":
        subjects = templates.column("subjects")
        groups = _group(np.arange(len(templates)), subjects.__getitem__)
        return cls(*groups, _eye_numbers(templates.column("eyes")))

    @classmethod
    def of_gallery(cls, snapshot: Snapshot) -> "Roster":
        """Made once for each generation."""
        if (roster := _rosters.get(snapshot)) is None:
            rows = np.delete(np.arange(snapshot.offsets[-1]), snapshot.deleted)
            groups = _group(rows, lambda rows: subjects_of(snapshot, rows))
            eyes = (shard.templates(("ids", "eyes")).column("eyes") for shard in snapshot.shards)
            numbers = np.concatenate([np.empty(0, np.int8), *map(_eye_numbers, eyes)])
            roster = _rosters[snapshot] = cls(*groups, numbers)
        return roster

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def owners(self) -> np.ndarray:
        """The subject of each row, or -1 if it is deleted."""
        owners = np.full(len(self.eyes), -1, np.int32)
        owners[self.members] = np.repeat(np.arange(len(self), dtype=np.int32), self.sizes)
        return owners

    @cached_property
    def firsts(self) -> np.ndarray:
        """Each subject's first row, which breaks ties."""
        return np.minimum.reduceat(self.members, self.starts[:-1])

    @cached_property
    def meets(self) -> np.ndarray:
        """For each kind of eye, whether any template here is compared with it."""
        return (SIDES[:, np.bincount(self.eyes[self.members], minlength=3) > 0] != UNLIKE).any(1)

    def rows(self, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These subjects' rows, and for each row its subject's place among them."""
        sizes = self.sizes[subjects]
        places = np.repeat(np.arange(len(subjects)), sizes)
        steps = self.starts[subjects] - (sizes.cumsum() - sizes)
        return self.members[np.arange(len(places)) + steps[places]], places

    def samples(self, subjects: np.ndarray) -> np.ndarray:
        """How many templates these subjects have of each kind of eye."""
        rows, places = self.rows(subjects)
        return np.bincount(3 * places + self.eyes[rows], minlength=3 * len(subjects)).reshape(-1, 3)

    def in_order(self) -> Iterator[np.ndarray]:
        """Each subject's rising rows, in the order of their first ones. For probes: it is slow."""
        for subject in self.firsts.argsort():
            yield np.sort(self.members[self.starts[subject] : self.starts[subject + 1]])


_rosters = WeakKeyDictionary[Snapshot, Roster]()


def subjects_of(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """The stored subjects of one or more rows."""
    return snapshot.take(rows, ["subjects"]).columns.get("subjects", np.zeros(len(rows), "S1"))


def _eye_numbers(eyes: np.ndarray) -> np.ndarray:
    return (UNLABELLED - 2 * (eyes == b"L") - (eyes == b"R")).astype(np.int8)


def _group(
    rows: np.ndarray, labels: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `members` and `starts`. Hashes sort many times faster than labels do."""

    def chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (labels(rows[start : start + CHUNK]) for start in range(0, len(rows), CHUNK))

    for seed in itertools.count():
        hashes = np.concatenate([np.empty(0, np.uint64), *(_hash(c, seed) for c in chunks(rows))])
        order = hashes.argsort()
        members, hashes = rows[order], hashes[order]
        repeats = np.flatnonzero((hashes[1:] == hashes[:-1]) & (hashes[1:] != 0)) + 1
        # Should two labels share a hash, another seed parts them.
        if all(map(np.array_equal, chunks(members[repeats]), chunks(members[repeats - 1]))):
            break
    return members, np.delete(np.arange(len(rows) + 1), repeats)


def _hash(labels: np.ndarray, seed: int) -> np.ndarray:
    """Zero for a blank label alone, and the same whatever the width of the column."""
    count = -(-labels.itemsize // 8)
    words = labels.astype(f"S{8 * count}").view(np.uint64).reshape(-1, count)
    hashes = np.zeros(len(labels), np.uint64)
    for word, factor in zip(words.T, np.random.PCG64(seed).random_raw(count) | 1, strict=True):
        mixed = word * factor
        hashes += (mixed ^ mixed >> 32) * factor
    return hashes | (labels != b"")
