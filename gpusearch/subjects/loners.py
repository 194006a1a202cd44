"""The subjects that may be scored on one eye alone. In many galleries there are hardly any.

Two masks overlap at least by what their usable bits together exceed the code. Shifts keep bits in
their rings, so the same holds in each half of the rings, and eyelids seldom reach the inner one.
"""

from weakref import WeakKeyDictionary

import numpy as np

from gpusearch.gallery import Snapshot
from gpusearch.layout import Layout
from gpusearch.subjects.person import Person
from gpusearch.subjects.roster import LEFT, RIGHT, UNLABELLED, Roster
from gpusearch.templates import Templates

FEW = 1 / 64  # Of the subjects. Scoring more in full would take longer than a scan.
_BATCH = 4096

_weaker_eyes = WeakKeyDictionary[Snapshot, np.ndarray]()


def few_loners(person: Person) -> np.ndarray | None:
    """The subjects without whom all have just a left and a right score. None if they are many."""
    snapshot, matcher = person.resident.snapshot, person.resident.matcher
    if set(person.eyes.tolist()) != {LEFT, RIGHT}:
        return None
    halves = _halves(matcher.layout)
    if (theirs := _weaker_eyes.get(snapshot)) is None:
        theirs = _weaker_eyes[snapshot] = _weaker_eye(snapshot, person.roster, halves)
    usable = _usable(person.templates, halves)
    ours = np.minimum(*(usable[:, person.eyes == eye].max(axis=1) for eye in (LEFT, RIGHT)))
    needed = np.bitwise_count(halves).sum(axis=1, dtype=np.int32) + matcher.min_bits - ours
    loners = np.flatnonzero((theirs < needed[:, None]).all(axis=0))
    return loners if len(loners) <= FEW * len(person.roster) else None


def _weaker_eye(snapshot: Snapshot, roster: Roster, halves: np.ndarray) -> np.ndarray:
    """By half and subject, the most usable bits that both eyes have. 0 with an unlabelled eye."""
    batches = (b for shard in snapshot.shards for b in shard.templates(["masks"]).batches(_BATCH))
    usable = np.hstack([_usable(batch, halves) for batch in batches])[:, roster.members]
    eyes, starts = roster.eyes[roster.members], roster.starts[:-1]
    left, right = (np.maximum.reduceat(usable * (eyes == e), starts, axis=1) for e in (LEFT, RIGHT))
    return np.minimum(left, right) * ~np.logical_or.reduceat(eyes == UNLABELLED, starts)


def _halves(layout: Layout) -> np.ndarray:
    """The first half of the rings and the second, as the words of two masks."""
    is_first = np.indices(layout.shape, sparse=True)[0] < layout.shape[0] // 2
    first = np.broadcast_to(is_first, layout.shape)
    return layout.pack(np.stack([first, ~first])).view(np.uint64)


def _usable(templates: Templates, halves: np.ndarray) -> np.ndarray:
    words = templates.masks.view(np.uint64) & halves[:, None]
    return np.bitwise_count(words).sum(axis=2, dtype=np.int32)
