"""A fusion rule as a search uses it: on a left, a right and an unlabelled score."""

import functools
from typing import NamedTuple

import numpy as np

from gpusearch.errors import InputError
from gpusearch.fusion import Fusion, Maximum, Mean, Minimum, Trained
from gpusearch.scoring import Matcher
from gpusearch.subjects.roster import LEFT, RIGHT, UNLABELLED

BOTH = 3  # Beside LEFT, RIGHT and UNLABELLED: what a fused score can rest on.
# They cut an eye's scores into cells, with one more at either end. Strangers' lie below 0.5.
EDGES = np.linspace(0, 0.5, 257)
_ROUNDING = 1e-9  # A rule's bound and its value need not round alike.


class Cells(NamedTuple):
    """The cells of one eye, or pairs of them, in the order of their lowest fused scores."""

    order: np.ndarray  # Numbered with the right eye's running fastest.
    scores: np.ndarray


class SubjectRule:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion

    def fuse(self, scores: np.ndarray) -> np.ndarray:
        """From `(n, 3)` to float32. An unlabelled eye may repeat either, so it stands alone."""
        scores = scores.astype(float)
        fused = np.array(self.fusion.fuse(scores[:, :UNLABELLED]), np.float32)
        if len(some := np.flatnonzero(~np.isnan(scores[:, UNLABELLED]))):
            fused[some] = np.fmin(fused[some], self._alone(UNLABELLED, scores[some, UNLABELLED]))
        return fused

    def grounds(self, scores: np.ndarray) -> np.ndarray:
        """What each of `fuse`'s scores rests on."""
        has_left, has_right = ~np.isnan(scores[:, :UNLABELLED].T)
        labelled = np.where(has_left & has_right, BOTH, np.where(has_left, LEFT, RIGHT))
        is_labelled = self.fuse(scores * [1, 1, np.nan]) == self.fuse(scores)
        return np.where(is_labelled, labelled, UNLABELLED)

    def reach(self, fused: float, *, has_both: bool) -> float:
        """A subject whose fused score is at most this has a pair that scores at most the result.

        That may be lower for one who `has_both`: a left and a right score, and no other.
        """
        place = self._floors[int(has_both)].searchsorted(np.float32(fused), side="right")
        return float(EDGES[place]) if place < len(EDGES) else np.inf

    @functools.cached_property
    def favours_one_eye(self) -> bool:
        """Whether an eye alone can do better than two that are as close, as when odds add up."""
        anyone, both = self._floors
        return bool((anyone < both).any())

    @functools.cached_property
    def cells(self) -> list[Cells]:
        """For LEFT, RIGHT, UNLABELLED and BOTH. A cell is judged by its corners."""
        corners = np.concatenate([[-1], EDGES, [1]])
        lines = [self._alone(side, corners) for side in (LEFT, RIGHT, UNLABELLED)]
        square = self.fusion.fuse(_pairs(corners))
        lines.append(np.minimum(square[:, :-1], square[:, 1:]))
        lowest = (np.minimum(line[:-1], line[1:]).astype(np.float32).ravel() for line in lines)
        return [Cells(order := scores.argsort(), scores[order]) for scores in lowest]

    @functools.cached_property
    def _floors(self) -> np.ndarray:
        """For each edge, the least fused score of a subject with no pair below it.

        The first row is for any subject, and the second for one with both eyes.
        """
        low, high = EDGES, np.append(EDGES[1:], np.inf)
        square = self.fusion.least(_pairs(low), _pairs(high))
        # Each pair of cells counts towards the lower one of the two, and all edges below that.
        both = np.where(np.tri(len(low), dtype=bool), np.minimum(square, square.T), np.inf).min(0)
        alone = (self.fusion.least(_only(side, low), _only(side, high)) for side in (LEFT, RIGHT))
        floors = np.stack([np.min([both, *alone], axis=0), both])
        floors = np.minimum.accumulate(floors[:, ::-1], axis=1)[:, ::-1]
        return (floors - _ROUNDING).astype(np.float32)

    def _alone(self, side: int, scores: np.ndarray) -> np.ndarray:
        """An unlabelled eye gets the less favourable of the two readings."""
        sides = (LEFT, RIGHT) if side == UNLABELLED else (side,)
        return np.max([self.fusion.fuse(_only(side, scores)) for side in sides], axis=0)


def conditions(matcher: Matcher) -> dict[str, str]:
    """What a trained rule's scores mean. Saved rules hold these words, so they must not change."""
    layout, shape = matcher.layout, "x".join(map(str, matcher.layout.shape))
    described = f"{shape} ({layout.encoder}), {layout.reference_bits} reference bits"
    return {"score": matcher.score, "layout": described}


def subject_rule(fusion: Fusion, matcher: Matcher) -> SubjectRule:
    """Refuses a rule that was made for other scores."""
    if isinstance(fusion, Trained):
        if fusion.similarities:
            raise InputError(f"this {fusion.name} rule was trained on similarities, not distances")
        for name, ours in conditions(matcher).items():
            if (theirs := fusion.conditions.get(name, ours)) != ours:
                other = f"search with --score {theirs}, or " if name == "score" else ""
                raise InputError(
                    f"this {fusion.name} rule was trained with the {name} {theirs}, not {ours}; "
                    f"{other}train another with `gpusearch evaluate --by subject`"
                )
    try:
        fusion.fuse(np.zeros((1, 2)))
    except InputError:
        raise InputError(f"the rule {fusion.name} is not for two eyes, left then right") from None
    is_fixed = type(fusion) in (Mean, Minimum, Maximum, Trained)  # A user's own may change.
    return _prepared(fusion) if is_fixed else SubjectRule(fusion)


_prepared = functools.lru_cache(maxsize=8)(SubjectRule)  # Its tables take longer than a search.


def _pairs(scores: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(scores, scores, indexing="ij"), axis=-1)


def _only(side: int, scores: np.ndarray) -> np.ndarray:
    both = np.full((len(scores), 2), np.nan)
    both[:, side] = scores
    return both
