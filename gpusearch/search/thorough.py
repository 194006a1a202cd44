"""Reading the impostors' tail from far more pairs than a search has time for."""

import logging
import math
from dataclasses import replace

import numpy as np

from gpusearch.backends.contract import HIT
from gpusearch.search import fitting
from gpusearch.search.coarseness import correlation_areas
from gpusearch.search.cohort import COHORT_SIZE, draw
from gpusearch.search.decisions import scores_of
from gpusearch.search.impostors import ImpostorModel
from gpusearch.search.indexing import Progress
from gpusearch.search.resident import Resident

log = logging.getLogger(__name__)

_NEAREST = 32  # For each template. More than so many are its duplicates, not a tail.
_TELLING_PAIRS = 10**7  # With these, the tail speaks for itself and the bulk sets no floor.


def refit(resident: Resident, pairs: int, progress: Progress) -> tuple[ImpostorModel, int]:
    """Fit to all pairs of a sample that has about `pairs` of them, or of the whole gallery.

    Also returns how many templates of the sample were set aside as further samples of an eye.
    """
    snapshot, calibration = resident.snapshot, resident.calibration
    model = calibration.fit.model
    rows = draw(snapshot, math.isqrt(2 * pairs) + 1)
    if len(rows) <= COHORT_SIZE or not model.pairs:
        return model, len(calibration.cohort) - calibration.fit.eye_count
    sampled = len(rows)
    firsts = fitting.first_of_label(snapshot.take(rows, ("ids", "subjects", "eyes")))
    rows = rows[firsts == np.arange(sampled)]
    areas, widths, is_outlier, hits = _near_pairs(resident, rows, progress)

    near = hits["probe"].astype(int), hits["row"].astype(int)
    everyone = np.arange(len(rows))
    kept = fitting.one_of_each_eye(model, model.spreads(areas), everyone, near, hits["score"])
    repeat_count = sampled - len(kept)
    has_unlabelled_repeats = len(kept) < len(rows)
    kept = kept[~is_outlier[kept]]
    pair_count = math.comb(len(kept), 2)
    if pair_count <= model.pairs:
        return model, repeat_count
    hits = hits[np.isin(near, kept).all(axis=0)]
    reaches = model.reaches(hits["score"]) / widths[hits["probe"]]
    tail = fitting.fit_tail(model, (hits["probe"], hits["row"]), reaches, len(kept), pair_count)
    min_spread = calibration.fit.tail if pair_count >= _TELLING_PAIRS else model.spread
    spread = max(min_spread, tail.spread)
    if spread > model.spread and has_unlabelled_repeats:
        log.warning(
            "Some eyes in %s seem to be enrolled again without the same subject. Their poorer "
            "samples pass for strangers, which can make this calibration too strict. "
            "Label or delete them, and calibrate again; `gpusearch dedupe` lists them.",
            snapshot.folder,
        )
    elif tail.pair_count < pair_count:
        log.warning(
            "A few templates in %s resemble others far more than the model predicts, and were "
            "discounted as outliers. Probes of their kind may exceed the FPIR. "
            "`gpusearch dedupe --false-alarm 0.9` lists the nearest pairs.",
            snapshot.folder,
        )
    return replace(model, spread=spread, pairs=max(tail.pair_count, model.pairs)), repeat_count


def _near_pairs(
    resident: Resident, rows: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each row's area, width and outlier flag, and its hits on earlier rows in the tail."""
    calibration, sample = resident.calibration, resident.gather(rows)
    model, matcher = calibration.fit.model, calibration.normalised
    rate = min(fitting.TAIL_RANKS[-1] / max(math.comb(len(rows), 2), 1), 0.25)
    reach = model.depth(rate) * calibration.fit.tail
    areas, widths, spreads, parts, done = [], [], [], [np.empty(0, HIT)], 0
    for probes in resident.snapshot.batches(matcher.batch_size, rows, ("codes", "masks")):
        query = resident.fleet.query(matcher, probes)
        ordered = calibration.ordered(scores_of(calibration.hits(query)))
        areas.append(correlation_areas(probes))
        widths.append(model.widths(areas[-1], ordered))
        spreads.append(model.spreads(areas[-1], ordered))
        earlier = sample._replace(stop=done + len(probes))
        hits = query.closest([earlier], k=_NEAREST, limits=model.scores(reach * widths[-1]))
        hits["probe"] += done
        parts.append(hits[hits["row"] < hits["probe"]])
        done += len(probes)
        progress((done / len(rows)) ** 2)
    is_outlier = np.concatenate(spreads) > fitting.MAX_SPREAD_RATIO * model.spread
    return np.concatenate(areas), np.concatenate(widths), is_outlier, np.concatenate(parts)
