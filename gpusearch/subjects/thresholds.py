"""Thresholds on fused scores, which allow for the eyes and samples behind each.

Each probe's calibration gives the share of strangers in each cell of an eye's scores. The cells are
then admitted in the order of their fused scores, until the subject's share of `fpir` is spent.
docs/subjects.md gives the reasons.
"""

import math
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from gpusearch.fleet import Query
from gpusearch.search.impostors import rarity
from gpusearch.search.outliers import count_assumed_outliers
from gpusearch.search.resident import Resident
from gpusearch.subjects.person import Person
from gpusearch.subjects.roster import LEFT, RIGHT, SIDES, UNLABELLED
from gpusearch.subjects.rule import BOTH, EDGES, SubjectRule

# A margin. One person's irises are unrelated, but share a camera, a lid's shape and a segmenter.
CORRELATION = 0.1


def stranger_shares(resident: Resident, query: Query) -> np.ndarray:
    """For each probe, the share of strangers' templates that score at most each of `EDGES`."""
    calibration = resident.calibration
    risks = calibration.risks(query.probes, calibration.hits(query))
    shares = risks.rates(np.tile(EDGES, (len(query.probes), 1)))
    if risks.doubts:
        floors = [risks.doubts.floors(probe, EDGES) for probe in range(len(shares))]
        shares = np.maximum(shares, np.array(floors) / risks.size)
    return shares.clip(0, 1)


class Thresholds:
    """One person's, given the `stranger_shares` of their templates."""

    def __init__(self, person: Person, rule: SubjectRule, shares: np.ndarray, fpir: float) -> None:
        self._person, self._rule, self._shares = person, rule, shares
        self._allowed = -math.expm1(math.log1p(-fpir) / len(person.roster))
        self._spent: dict[int, np.ndarray] = {}

    def of(self, subjects: np.ndarray, hits: np.ndarray) -> np.ndarray:
        """For subjects with these left, right and unlabelled hits."""
        scores = np.where(hits["bits"] > 0, hits["score"], np.nan)
        left, right, _ = (samples := self._person.roster.samples(subjects)).T
        # The lowest of several scores is one of them, so the chances of all combinations add up.
        unlabelled = (samples @ (SIDES[self._person.eyes] == UNLABELLED).T).max(axis=1)
        tries = np.stack([left, right, unlabelled, left * right])
        is_there = ~np.isnan(scores)
        routes = 1 + (is_there[:, UNLABELLED] & is_there[:, :UNLABELLED].any(axis=1))
        grounds, thresholds = self._rule.grounds(scores), np.empty(len(subjects), np.float32)
        for ground in np.unique(grounds).tolist():
            which = grounds == ground
            thresholds[which] = self._at(ground, self._allowed / (tries[ground] * routes)[which])
        fused_scores = self._rule.fuse(scores)
        is_match = fused_scores <= thresholds
        if is_match.any():
            adjusted_scores = self._rule.fuse(self._adjust_for_outliers(hits[is_match]))
            thresholds[is_match] -= np.maximum(adjusted_scores - fused_scores[is_match], 0)
        return thresholds

    def _adjust_for_outliers(self, hits: np.ndarray) -> np.ndarray:
        """Return the scores of `hits`, with an outlier's raised to a typical one of equal FMR."""
        calibration, is_scored = self._person.resident.calibration, hits["bits"] > 0
        scored_hits, gallery_size = hits[is_scored], len(calibration.snapshot)
        templates = calibration.read_templates(scored_hits["row"])
        fmrs = np.zeros(hits.shape)
        fmrs[is_scored] = calibration.checker.estimate_fmrs(
            templates, scored_hits, calibration.model.spread
        )
        fmrs *= count_assumed_outliers(gallery_size) / gallery_size
        scores = np.where(is_scored, hits["score"], np.nan)
        for side in np.flatnonzero(is_scored.any(axis=0)).tolist():
            negated_rarities = -rarity(self._get_side_shares(side).mean(axis=0))
            equal_scores = np.interp(-rarity(fmrs[:, side]), negated_rarities, EDGES, left=-np.inf)
            scores[:, side] = np.maximum(scores[:, side], equal_scores)
        return scores

    def _get_side_shares(self, side: int) -> np.ndarray:
        return self._shares if side == UNLABELLED else self._shares[self._person.eyes == side]

    @cached_property
    def highest(self) -> float:
        """No subject gets a more lenient one."""
        eyes = set(self._person.eyes.tolist())
        grounds = eyes | {UNLABELLED} | ({BOTH} if eyes >= {LEFT, RIGHT} else set())
        return max(float(self._at(ground, self._allowed)) for ground in grounds)

    def _at(self, ground: int, allowed: np.ndarray | float) -> np.ndarray:
        cells = self._rule.cells[ground]
        if ground not in self._spent:
            self._spent[ground] = self._chances(ground).ravel()[cells.order].cumsum()
        first_refused = self._spent[ground][:-1].searchsorted(allowed, side="right")
        return np.nextafter(cells.scores[first_refused], np.float32("-inf"))

    def _chances(self, ground: int) -> np.ndarray:
        """How many of a stranger's pairs fall in each cell, for one enrolled sample of each eye."""
        if ground != BOTH:
            return self._one_eye(ground)[0]
        (left, x), (right, y) = self._one_eye(LEFT), self._one_eye(RIGHT)
        # A Gaussian copula, with as much as possible worked out along each axis.
        rest = 1 - CORRELATION**2
        left, right = (
            c * np.exp(-((CORRELATION * z) ** 2) / (2 * rest)) for c, z in ((left, x), (right, y))
        )
        return np.exp(np.outer(CORRELATION / rest * x, y)) * (left / rest**0.5)[:, None] * right

    def _one_eye(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """The chances of its cells, summed over the person's samples, and their normal deviates."""
        shares = self._get_side_shares(side)
        below = np.concatenate([[0], shares.mean(axis=0), [1]])
        return np.diff(below) * len(shares), ndtri((below[1:] + below[:-1]) / 2).clip(-12, 12)
