"""Fitting the impostor model to templates among which some may be of the same eye."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpusearch.search.impostors import SOUND_AREAS, ImpostorModel
from gpusearch.templates import Templates

FEWEST_EYES = 30  # A smaller cohort gets the prior.
TAIL_RANKS = 20, 200, 2000  # Where a tail is read. Lower ranks are too noisy.
# Templates of any bits may make up this fraction of a gallery. They barely move the model.
MAX_OUTLIER_FRACTION = 0.01
MAX_SPREAD_RATIO = 1.5  # A template's impostor spread over the median. Beyond it lie outliers.
MAX_TAIL_RATIO = 1.03  # The most that the few templates of the nearest pairs may widen the tail.
# A template's correlation area over the median: beyond these, an outlier and a degenerate code.
_MAX_AREA_RATIO, _DEGENERATE_AREA_RATIO = 2, 4
_COHORT_TAIL_PAIR_COUNT = 16_384  # Enough for `TAIL_RANKS` after the outliers' pairs are removed.


class Fit(NamedTuple):
    model: ImpostorModel
    distinct: np.ndarray  # The templates that it kept: one of each eye, without outliers.
    tail: float  # The spread that their closest pairs demand. The bulk may demand more.
    eye_count: int  # Including the outliers.


class Tail(NamedTuple):
    spread: float
    # The pairs that support `spread`: fewer than were compared if the nearest were discounted.
    pair_count: int


def fit(
    prior: ImpostorModel,
    cohort: Templates,
    areas: np.ndarray,
    scores: tuple[np.ndarray, np.ndarray],
) -> Fit:
    """Fit a model to the scores of all pairs of a cohort, at their best shift and at shift 0.

    A pair with no score has infinity.
    """
    (best, unshifted), firsts = scores, first_of_label(cohort)
    # The generic prior finds the plain duplicates, and the first fit the rest.
    model = ImpostorModel.prior(cohort.layout.reference_bits, prior.shifts)
    eyes = np.empty(0, int)
    for _ in range(2):
        spreads = model.spreads(areas)
        near = np.nonzero(np.tril(best <= model.thresholds(1 / len(best), spreads)[:, None], -1))
        previous_eyes, eyes = eyes, one_of_each_eye(model, spreads, firsts, near, best[near])
        if np.array_equal(eyes, previous_eyes):
            break
        eye_scores = unshifted.take(eyes, axis=0).take(eyes, axis=1)
        is_scored = np.isfinite(eye_scores) & ~np.eye(len(eyes), dtype=bool)
        has_enough_pairs = np.count_nonzero(is_scored) >= 2 * math.comb(FEWEST_EYES, 2)
        is_inlier = np.ones(len(eyes), bool)
        if has_enough_pairs:
            is_inlier = ~_find_outliers(eye_scores, is_scored, areas[eyes])
        kept = eyes[is_inlier]
        is_scored &= is_inlier & is_inlier[:, None] & np.tri(len(eyes), dtype=bool)
        bulk, area = eye_scores[is_scored].astype(np.float64), float(np.median(areas[kept]))
        if not has_enough_pairs or not bulk.size or not bulk.std() or bulk.mean() <= 0:
            # Even a few eyes show what is coarse for their encoder.
            model = replace(prior, area=min(prior.area, SOUND_AREAS * area))
            return Fit(model, kept, prior.spread, len(eyes))
        spread = bulk.std() * (1 + 1 / math.sqrt(2 * len(bulk)))  # Plus its standard error.
        # In an uneven gallery the coarsest members make the tail, beyond their share of the bulk.
        spread *= max(np.mean((areas[kept] / area) ** 2), 1) ** 0.25
        model = ImpostorModel(
            min(float(bulk.mean()), 0.5), float(spread), area, prior.shifts, len(bulk)
        )
    impostor_scores = best.take(kept, axis=0).take(kept, axis=1)
    np.fill_diagonal(impostor_scores, np.inf)
    ordered_scores = np.sort(impostor_scores, axis=1)
    if (likeness := float(np.median(model.likenesses(ordered_scores)))) > 0:
        model = replace(model, likeness=likeness)
    widths = model.widths(areas[kept], ordered_scores)
    pair_count = impostor_scores.size - len(kept)
    tail_fraction = min(_COHORT_TAIL_PAIR_COUNT / pair_count, 1)
    # Every eighth row estimates the quantile well enough.
    max_score = np.quantile(ordered_scores[::8], tail_fraction, method="lower")
    near = np.nonzero(impostor_scores <= max_score)
    reaches = model.reaches(impostor_scores[near]) / widths[near[0]]
    tail = fit_tail(model, near, reaches, len(kept), pair_count).spread
    return Fit(replace(model, spread=max(model.spread, tail)), kept, tail, len(eyes))


def count_max_outliers(sample_size: int) -> int:
    """Return an upper bound on the outliers in a random sample of a gallery's templates."""
    expected_count = MAX_OUTLIER_FRACTION * sample_size
    return math.ceil(expected_count + 3.5 * math.sqrt(expected_count))


def _find_outliers(scores: np.ndarray, is_scored: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Mark the outliers among distinct eyes, given the square matrix of their scores at shift 0."""
    pair_counts = np.maximum(is_scored.sum(axis=1), 1)
    scores = np.where(is_scored, scores, np.float32(0))
    deviations = (scores - np.median(scores.sum(axis=1) / pair_counts).item()) * is_scored
    spreads = np.sqrt((deviations**2).sum(axis=1) / pair_counts) + 1e-9
    spread_ratios, area_ratios = spreads / np.median(spreads), areas / np.median(areas)
    # A template with too narrow a spread is an outlier too: it would loosen the thresholds.
    excesses = np.maximum(
        np.maximum(spread_ratios, 1 / spread_ratios) / MAX_SPREAD_RATIO,
        area_ratios / _MAX_AREA_RATIO,
    )
    # More templates than this are a subpopulation, such as a second sensor. Its probes need
    # templates of their own kind in the cohort.
    max_excess = np.sort(excesses)[-1 - count_max_outliers(len(areas))]
    return (excesses > max(max_excess, 1)) | (area_ratios > _DEGENERATE_AREA_RATIO)


def fit_tail(
    model: ImpostorModel,
    near_pairs: tuple[np.ndarray, ...],
    reaches: np.ndarray,
    template_count: int,
    pair_count: int,
) -> Tail:
    """Fit the tail to the `reaches` of the nearest of `pair_count` impostor pairs.

    Any few templates can supply all of the nearest pairs, for example as partial copies of others.
    So the tail is also fitted without them, and may exceed that by `MAX_TAIL_RATIO` at most.
    """
    order = np.argsort(-reaches)
    reaches, pairs = reaches[order], np.stack(near_pairs, axis=1)[order]
    # A greedy matching, nearest first: a pair that an outlier causes removes that outlier.
    max_matching_size, removed_indices = count_max_outliers(template_count), set[int]()
    for pair in map(np.ndarray.tolist, pairs):
        if removed_indices.isdisjoint(pair):
            removed_indices.update(pair)
            if len(removed_indices) == 2 * max_matching_size:
                break
    is_retained = ~np.isin(pairs, list(removed_indices)).any(axis=1)
    retained_pair_count = pair_count * (1 - len(removed_indices) / template_count) ** 2
    spread = _compute_tail_spread(model, reaches, pair_count)
    retained_spread = _compute_tail_spread(model, reaches[is_retained], retained_pair_count)
    max_spread = MAX_TAIL_RATIO * max(retained_spread, model.spread)
    if spread <= max_spread:
        return Tail(spread, pair_count)
    # Rates below that of the removed pairs are now extrapolated, and get the margin for it.
    return Tail(max_spread, pair_count * TAIL_RANKS[0] // (TAIL_RANKS[0] + max_matching_size))


def _compute_tail_spread(model: ImpostorModel, reaches: np.ndarray, pair_count: float) -> float:
    """Return the least spread that explains the descending `reaches` among `pair_count` pairs."""
    ranks = (rank for rank in TAIL_RANKS if rank <= min(pair_count / 4, len(reaches)))
    spreads = (float(reaches[rank - 1]) / model.depth(rank / pair_count) for rank in ranks)
    return max(spreads, default=0.0)


def one_of_each_eye(
    model: ImpostorModel,
    spreads: np.ndarray,
    firsts: np.ndarray,
    near: tuple[np.ndarray, ...],
    scores: np.ndarray,
) -> np.ndarray:
    """Choose templates by `first_of_label` and by the scores of suspiciously near pairs."""
    (later, earlier), everyone = near, np.arange(len(firsts))
    # A low score between coarse templates is a tail, not a duplicate: the lower limit holds.
    limits = model.thresholds(0.1 / len(firsts) ** 2, spreads)
    is_same = scores <= np.minimum(limits[later], limits[earlier])
    eyes = _components(np.r_[everyone, later[is_same]], np.r_[firsts, earlier[is_same]])
    # Where an eye is enrolled many times without a label, its poorest samples only nearly match.
    is_repeated = np.isin(eyes, eyes[eyes != firsts])
    is_stray = np.zeros(len(eyes), bool)
    is_stray[later[is_repeated[earlier]]] = is_stray[earlier[is_repeated[later]]] = True
    return np.flatnonzero((eyes == everyone) & ((np.bincount(eyes)[eyes] > 1) | ~is_stray))


def first_of_label(templates: Templates) -> np.ndarray:
    """For each template, the first with its subject and eye: itself, if it has no subject."""
    subjects = templates.column("subjects")
    labels = np.rec.fromarrays([subjects, templates.column("eyes")])
    _, firsts, which = np.unique(labels, return_index=True, return_inverse=True)
    return np.where(subjects == b"", np.arange(len(templates)), firsts[which])


def _components(ends: np.ndarray, other_ends: np.ndarray) -> np.ndarray:
    """For each node of a graph, the lowest that it is connected to."""
    lowest = np.arange(ends.max() + 1)
    while (lowest[ends] != lowest[other_ends]).any():
        np.minimum.at(lowest, ends, lowest[other_ends])
        np.minimum.at(lowest, other_ends, lowest[ends])
        lowest = lowest[lowest]
    return lowest
