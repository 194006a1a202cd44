"""The scores that rules are trained and tested on, in two halves that share no subject."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpusearch.errors import InputError
from gpusearch.search.indexing import Progress
from gpusearch.search.resident import Resident
from gpusearch.subjects.person import Person
from gpusearch.subjects.roster import CHUNK, LEFT, RIGHT, SIDES, UNLABELLED, Roster, subjects_of
from gpusearch.templates import Templates

# Subjects meet only within panels, of which there are as many as keep the pairs to about this.
MOST_PAIRS = 1_000_000


class Pairs(NamedTuple):
    """A row for each visit and enrolled subject that have like eyes."""

    scores: np.ndarray  # Left, right and unlabelled. NaN if not compared, or not comparable.
    is_offered: np.ndarray  # Like `scores`: whether both have a template for it.
    is_genuine: np.ndarray
    subjects: np.ndarray  # The visitor's, as a number.
    halves: np.ndarray  # 0 or 1.


def score_pairs(resident: Resident, probes: Templates, progress: Progress) -> Pairs:
    people, roster = Roster.of_templates(probes), Roster.of_gallery(resident.snapshot)
    samples = list(people.in_order())
    enrolled = _find(resident, probes.column("subjects")[[rows[0] for rows in samples]])
    mated = np.flatnonzero(enrolled >= 0)
    visits = [list(_visits(rows, people.eyes[rows])) for rows in samples]
    halved = -(-sum(map(len, visits)) * len(mated) // (2 * MOST_PAIRS))
    count = 2 * max(min(halved, len(mated) // 4), 1)
    panels = np.arange(len(samples)) % count
    panels[mated] = np.arange(len(mated)) % count
    parts = []
    for number, panel in enumerate(panels.tolist()):
        others = enrolled[mated[panel::count]]
        has_eye = roster.samples(others) > 0
        for rows in visits[number]:
            eyes = people.eyes[rows]
            is_offered = has_eye @ (SIDES[eyes][..., None] == range(3)).any(axis=0)
            is_like = is_offered.any(axis=1)
            scores = Person(resident, probes[rows], eyes).scores(others[is_like])
            labels = (np.full(len(scores), label, np.int32) for label in (number, panel % 2))
            parts.append(
                (scores, is_offered[is_like], others[is_like] == enrolled[number], *labels)
            )
        progress((number + 1) / len(samples))
    pairs = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
    if not pairs.is_genuine.any():
        raise InputError(
            f"no probe has a like eye of its subject in {resident.snapshot.folder}; enroll with a "
            "manifest whose subject and eye columns agree with those of the probes"
        )
    return pairs


def _visits(rows: np.ndarray, eyes: np.ndarray) -> Iterator[list[int]]:
    """A subject's first left and right samples, then the second ones, and so on."""
    for both in itertools.zip_longest(rows[eyes == LEFT], rows[eyes == RIGHT]):
        yield [row for row in both if row is not None]
    yield from ([row] for row in rows[eyes == UNLABELLED])


def _find(resident: Resident, wanted: np.ndarray) -> np.ndarray:
    """The gallery's number for each of these distinct subjects, or -1."""
    firsts = Roster.of_gallery(resident.snapshot).firsts
    found, order = np.full(len(wanted), -1), wanted.argsort()
    for start in range(0, len(firsts), CHUNK):
        labels = subjects_of(resident.snapshot, firsts[start : start + CHUNK])
        nearest = order[wanted.searchsorted(labels, sorter=order).clip(max=len(wanted) - 1)]
        same = np.flatnonzero(wanted[nearest] == labels)
        found[nearest[same]] = start + same
    return found
