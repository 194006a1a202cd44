"""What de-duplication returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np

from gpusearch.duplicates.pairs import ends, subject_numbers
from gpusearch.search.resident import LABELS, Resident


@dataclass(frozen=True, slots=True)
class DuplicatePair:
    """Two templates as `compare(a, b)` measures them. `a` was enrolled first."""

    id_a: str
    id_b: str
    score: float
    group: int  # From 1.
    subject_a: str | None
    subject_b: str | None
    eye_a: str | None
    eye_b: str | None
    distance: float
    bits: int
    shift: int
    threshold: float


@dataclass(frozen=True, slots=True)
class DuplicateGroup:
    """Subjects that pairs link, directly or through others, and the templates in those pairs."""

    number: int  # From 1, in the order of each group's closest pair.
    subjects: tuple[str, ...]
    ids: tuple[str, ...]


class Duplicates(Sequence[DuplicatePair]):
    """The duplicate pairs of one generation of a gallery, closest first."""

    def __init__(self, resident: Resident, pairs: np.ndarray, *, exact: bool) -> None:
        snapshot = resident.snapshot
        self.device, self.score = resident.fleet.name, resident.matcher.score
        self.generation, self.templates = snapshot.manifest.generation, len(snapshot)
        self.exact = exact  # Whether every pair was compared.
        self._pairs = pairs[np.lexsort((pairs["b"], pairs["a"], pairs["score"]))]
        rows, places = np.unique(ends(self._pairs), return_inverse=True)
        self._ends = places.reshape(2, -1)  # From here on, templates are numbered as `rows` are.
        self._labels = snapshot.take(rows, LABELS)
        self._groups = _groups(subject_numbers(snapshot, rows), self._ends) if len(rows) else rows

    @cached_property
    def groups(self) -> list[DuplicateGroup]:
        order, labels = self._groups.argsort(kind="stable"), self._labels
        groups = []
        for number, members in enumerate(np.split(order, np.bincount(self._groups).cumsum())):
            if len(members):
                subjects = dict.fromkeys(labels.subjects[member] for member in members)
                ids = tuple(labels.ids[member] for member in members)
                groups.append(DuplicateGroup(number, tuple(filter(None, subjects)), ids))
        return groups

    @overload
    def __getitem__(self, place: int) -> DuplicatePair: ...
    @overload
    def __getitem__(self, place: slice) -> list[DuplicatePair]: ...
    def __getitem__(self, place: int | slice) -> DuplicatePair | list[DuplicatePair]:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        _, _, score, disagreeing, bits, shift, threshold = self._pairs[place].item()
        (a, b), labels = self._ends[:, place].tolist(), self._labels
        return DuplicatePair(
            id_a=labels.ids[a],
            id_b=labels.ids[b],
            score=score,
            group=int(self._groups[a]),
            subject_a=labels.subjects[a] or None,
            subject_b=labels.subjects[b] or None,
            eye_a=labels.eyes[a] or None,
            eye_b=labels.eyes[b] or None,
            distance=disagreeing / bits,
            bits=bits,
            shift=shift,
            threshold=threshold,
        )

    def __iter__(self) -> Iterator[DuplicatePair]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self._pairs)

    def __repr__(self) -> str:
        return f"<Duplicates: {len(self):,} among {self.templates:,} templates>"


def _groups(subjects: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each template's group. Groups are numbered from 1, in the order of their first pairs."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = subjects.max() + 1
    links = coo_array((np.ones(ends.shape[1], bool), tuple(subjects[ends])), shape=(count, count))
    components = connected_components(links, directed=False)[1][subjects]
    present, firsts = np.unique(components[ends[0]], return_index=True)
    return firsts.argsort().argsort()[present.searchsorted(components)] + 1
