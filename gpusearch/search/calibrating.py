"""Calibrating a gallery on purpose, and describing what was found."""

import math
import os
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import NormalDist

import numpy as np

from gpusearch.errors import InputError
from gpusearch.gallery import Gallery
from gpusearch.scoring import Matcher
from gpusearch.search import stored_model, thorough
from gpusearch.search.decisions import Calibration, check_decision, scores_of
from gpusearch.search.fitting import FEWEST_EYES
from gpusearch.search.impostors import ImpostorModel
from gpusearch.search.indexing import Progress
from gpusearch.search.resident import Resident
from gpusearch.search.risks import Risks

DEFAULT_PAIRS = 10**9


@dataclass(frozen=True)
class CalibrationReport:
    """What strangers score in a gallery, under the searcher's rule, and the thresholds for it."""

    score: str
    templates: int
    # Of the cohort's pairs of different eyes: at shift 0, and at their best of `shifts`.
    cohort_eyes: int
    mean: float
    deviation: float
    degrees_of_freedom: float
    shifts: int
    best_mean: float
    best_deviation: float
    effective_shifts: float
    # Of the pairs that the tail was read from.
    pairs: int
    repeats: int  # Templates set aside, by labels or scores, as further samples of an eye.
    is_stored: bool
    _typical: Risks = field(repr=False, compare=False)

    def threshold(self, size: int, fpir: float) -> float:
        """A typical probe's threshold among `size` templates like the gallery's."""
        _check_question(size, fpir)
        return float(replace(self._typical, size=size).thresholds(fpir)[0])

    def is_extrapolated(self, size: int, fpir: float) -> bool:
        """Whether so rare a false match would not have been seen among the pairs."""
        _check_question(size, fpir)
        return fpir / size * self.pairs < 1


def _check_question(size: float, fpir: float) -> None:
    check_decision("fpir", fpir, None, None)
    if not (isinstance(size, Real) and 1 <= size < 1e30):
        raise InputError(f"size must be a number of templates, 1 or more, not {size!r}")


def calibrate(
    gallery: Gallery, resident: Resident, pairs: int, progress: Progress, *, store: bool
) -> CalibrationReport:
    snapshot = resident.snapshot
    if not len(snapshot) or not resident.calibration.fit.model.pairs:
        raise InputError(
            f"{snapshot.folder} has fewer than {FEWEST_EYES} different eyes, too few to fit; "
            "searches use a cautious prior until you enroll more"
        )
    if store and not os.access(snapshot.folder, os.W_OK):
        raise InputError(f"{snapshot.folder} is read-only; use --no-store (in Python, store=False)")
    model, repeats = thorough.refit(resident, pairs, progress)
    calibration, matcher = resident.calibration, resident.matcher
    still = Matcher(matcher.layout, score=matcher.score, max_shift=0, min_bits=matcher.min_bits)
    unshifted, best = (_strangers(calibration, each) for each in (still, matcher))
    bulk = NormalDist(unshifted.mean(), unshifted.std())
    report = CalibrationReport(
        score=matcher.score,
        templates=len(snapshot),
        cohort_eyes=calibration.fit.eye_count,
        mean=bulk.mean,
        deviation=bulk.stdev,
        degrees_of_freedom=bulk.mean * (1 - bulk.mean) / bulk.variance,
        shifts=len(matcher.shifts),
        best_mean=float(best.mean()),
        best_deviation=float(best.std()),
        effective_shifts=min(_effective_shifts(bulk, best), float(len(matcher.shifts))),
        pairs=model.pairs,
        repeats=repeats,
        is_stored=store,
        _typical=calibration.typical(model),
    )
    if store:
        _store(gallery, resident, model)
    return report


def _store(gallery: Gallery, resident: Resident, model: ImpostorModel) -> None:
    record = stored_model.record(model, resident.snapshot, resident.matcher)
    with gallery.transaction() as change:
        # Writers did not wait for the fit, and one may have erased a template that it saw.
        if change.draft.enrolled_before(record.next_sequence) != record.templates:
            raise InputError(
                f"templates were deleted from {gallery.path} meanwhile; calibrate again"
            )
        change.set_calibration(record)


def _strangers(calibration: Calibration, matcher: Matcher) -> np.ndarray:
    """The scores of the cohort's pairs of different eyes."""
    eyes = calibration.distinct
    scores = scores_of(calibration.table(calibration.cohort[eyes], matcher))[:, eyes]
    return scores[np.tri(len(eyes), k=-1, dtype=bool) & np.isfinite(scores)].astype(float)


def _effective_shifts(bulk: NormalDist, best: np.ndarray) -> float:
    """How many independent shifts would have the same median for their best."""
    below = min(max(bulk.cdf(float(np.median(best))), 1e-9), 0.5)
    return math.log(0.5) / math.log1p(-below)
