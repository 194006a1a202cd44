"""The worst misses and false matches by id, which is how label errors are found."""

from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.accuracy.identification import Searches
from gpusearch.evaluation.truth import Truth
from gpusearch.search.resident import LABELS

LISTED = 100
_SWAPPED, _TWO_LABELS = "left and right swapped?", "one eye under two labels?"


@dataclass(frozen=True)
class Case:
    """A probe, its closest mate and its closest template of another eye. Any may be None."""

    probe: str
    subject: str
    eye: str | None
    mate: str | None
    mate_score: float | None
    mate_bits: int | None
    mate_rank: int | None
    other: str | None
    other_subject: str | None
    other_eye: str | None
    other_score: float | None
    other_bits: int | None
    note: str | None

    @property
    def is_suspect(self) -> bool:
        """Whether the other eye is as close as a mate would be."""
        return self.note in (_SWAPPED, _TWO_LABELS)


def find(truth: Truth, searches: Searches) -> tuple[list[Case], list[Case]]:
    """The probes whose mate is farthest, and those that another eye is closest to."""
    own, other = searches.mates["score"], searches.others["score"]
    is_mated = np.isin(np.arange(len(own)), truth.mated)
    compared = np.flatnonzero(np.isfinite(other))
    like_a_mate = _like_a_mate(own[np.isfinite(own)], other[compared])

    def case(number: int) -> Case:
        probe, mate, rival = truth.probes[number], searches.mates[number], searches.others[number]
        names = truth.snapshot.take(np.array([mate["row"], rival["row"]]), LABELS)
        has_mate, has_rival = bool(mate["bits"]), bool(rival["bits"])
        note = None
        if rival["score"] <= like_a_mate:
            is_same = names.subjects[1] == probe.subjects[0]
            note = _SWAPPED if is_same else _TWO_LABELS
        elif is_mated[number] and not has_mate:
            note = "too few bits to compare"
        return Case(
            probe=probe.ids[0],
            subject=probe.subjects[0],
            eye=probe.eyes[0] or None,
            mate=names.ids[0] if is_mated[number] else None,
            mate_score=float(mate["score"]) if has_mate else None,
            mate_bits=int(mate["bits"]) or None,
            mate_rank=int(searches.ranks[number]) or None,
            other=names.ids[1] if has_rival else None,
            other_subject=names.subjects[1] or None if has_rival else None,
            other_eye=names.eyes[1] or None if has_rival else None,
            other_score=float(rival["score"]) if has_rival else None,
            other_bits=int(rival["bits"]) or None,
            note=note,
        )

    def first(probes: np.ndarray, keys: np.ndarray) -> list[Case]:
        return list(map(case, probes[np.argsort(keys[probes], kind="stable")[:LISTED]].tolist()))

    return first(truth.mated, -own), first(compared, other)


def _like_a_mate(own: np.ndarray, other: np.ndarray) -> float:
    """Up to this score, a pair is nearer to the typical mate than to the typical other eye."""
    if not len(own) or not len(other):
        return -np.inf
    mate, rival = np.median(own), np.median(other)
    spread = np.median(abs(other - rival))
    return float(min((mate + rival) / 2, rival - 6 * spread))  # Mates may be no closer at all.
