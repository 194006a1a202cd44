"""From probes to their rankings: thresholds, then the exact scan or shortlists."""

import logging
import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from gpusearch.backends.contract import HIT, Span
from gpusearch.backends.selection import rank
from gpusearch.errors import InputError
from gpusearch.fleet import Query
from gpusearch.layout import Layout
from gpusearch.search.decisions import Calibration
from gpusearch.search.indexing import BoundIndex, Progress
from gpusearch.search.norms import Outcome
from gpusearch.search.outliers import CandidateTemplates
from gpusearch.search.resident import LABELS, Resident
from gpusearch.search.results import BatchHits, Identification, Ranking, select_matches
from gpusearch.templates import Templates, check_templates

log = logging.getLogger(__name__)

# A candidate with a higher false match chance than this, and than `fpir`, is not checked for being
# an outlier. That excludes nearly all impostors.
_MAX_CHECKED_FPIR = 0.1


@dataclass(frozen=True)
class Request:
    k: int | None
    fpir: float
    threshold: float | None
    index: BoundIndex | None
    shortlist_size: int
    norm: str | None = None


def check_probes(probes: Templates, layout: Layout) -> None:
    if problem := layout.mismatch(check_templates(probes).layout):
        raise InputError(f"{probes.name}: {problem}")


def check_penetration(share: float, *, has_index: bool) -> None:
    if not has_index:
        raise InputError("penetration is the size of an index's shortlist; name an index too")
    if not (isinstance(share, Real) and 0 < share <= 1):
        raise InputError(f"penetration is a share of the gallery, from 0 to 1, not {share!r}")


def shortlist_size(penetration: float, gallery_size: int, k: int) -> int:
    return max(k, math.ceil(round(penetration * gallery_size, 6)))  # 0.07 * 100 is not quite 7.


def identify(
    resident: Resident, probes: Templates, request: Request, progress: Progress
) -> Identification:
    generation = resident.snapshot.manifest.generation
    found = Identification(
        device=resident.fleet.name,
        score=resident.matcher.score,
        generation=generation,
        norm=request.norm,
    )
    for batch in probes.batches(resident.matcher.batch_size):
        found += _rank_batch(resident, batch, request)
        progress(len(found) / len(probes))
    return found


def _rank_batch(resident: Resident, probes: Templates, request: Request) -> list[Ranking]:
    snapshot, device, given = resident.snapshot, resident.fleet.name, request.threshold
    if not len(snapshot):
        threshold = float(np.float32(-np.inf if given is None else given))
        return [Ranking(id_, threshold, 0, device) for id_ in probes.ids]
    query, calibration = resident.query(probes), resident.calibration
    wait_for_table, wait_for_hits = calibration.submit_hits(query), None
    if request.k and not request.index and not request.norm:
        # This scan needs no thresholds, so a GPU runs it while the host computes them.
        wait_for_hits = query.submit_closest(
            resident.everything, k=request.k, deleted=snapshot.deleted
        )
    table = wait_for_table()
    risks, compared = calibration.risks(probes, table), np.full(len(probes), len(snapshot))
    if given is None:
        # An index picks the most similar strangers, so it earns no laxer threshold.
        thresholds = risks.thresholds(request.fpir)
    else:
        thresholds = np.full(len(probes), given, np.float32)
    max_checked_scores = risks.thresholds(max(request.fpir, _MAX_CHECKED_FPIR))
    if wait_for_hits:
        hits = wait_for_hits()
        judged = hits["score"]
    else:
        hits, thresholds, judged = _search(resident, query, request, table, thresholds, compared)

    is_checked = judged <= max_checked_scores.take(hits["probe"])
    batch = BatchHits(
        hits=hits,
        labels=snapshot.take(hits["row"], LABELS),
        judged_scores=judged,
        risks=risks,
        candidate_templates=_read_candidate_templates(calibration, hits, is_checked),
        matcher=resident.matcher,
        probes=probes,
        has_norm=request.norm is not None,
    )
    boundaries = hits["probe"].searchsorted(np.arange(len(probes) + 1)).tolist()
    hit_ranges, fpir = (
        map(range, boundaries, boundaries[1:]),
        request.fpir if given is None else None,
    )
    rows = zip(probes.ids, thresholds.tolist(), compared.tolist(), hit_ranges, strict=True)
    rankings = [
        Ranking(probe, threshold, count, device, hit_indices, batch, probe_index, fpir)
        for probe_index, (probe, threshold, count, hit_indices) in enumerate(rows)
    ]
    return rankings if request.k else [select_matches(ranking) for ranking in rankings]


def _read_candidate_templates(
    calibration: Calibration, hits: np.ndarray, is_checked: np.ndarray
) -> CandidateTemplates | None:
    """Copy the bits now, since a ranking must not keep the gallery's files open."""
    (hit_indices,) = is_checked.nonzero()
    if not len(hit_indices):
        return None
    templates = calibration.read_templates(hits["row"][hit_indices])
    return CandidateTemplates(calibration.checker, hit_indices, templates)


def _search(
    resident: Resident,
    query: Query,
    request: Request,
    table: np.ndarray,
    thresholds: np.ndarray,
    compared: np.ndarray,
) -> Outcome:
    """Rank under the request's norm, given the probes' hits on the cohort. Sets `compared`."""
    k, is_given, deleted = request.k, request.threshold is not None, resident.snapshot.deleted

    def closest(thresholds: np.ndarray) -> np.ndarray:
        limits = thresholds if k is None else np.full_like(thresholds, np.inf)
        if request.index:
            return _through_index(request.index, query, request, limits, compared)
        return query.closest(resident.everything, k=k, limits=limits, deleted=deleted)

    if request.norm is None:
        return Outcome(hits := closest(thresholds), thresholds, hits["score"])
    if request.norm == "t":
        outcome = resident.norms.by_probe(closest, table, thresholds, are_normalised=is_given)
    else:
        outcome = resident.norms.by_template(query, k, thresholds, are_normalised=is_given)
    hits, thresholds, judged = outcome
    is_kept = (hits["score"] <= thresholds[hits["probe"]]) | (k is not None)
    return Outcome(hits[is_kept], thresholds, judged[is_kept])


def _through_index(
    index: BoundIndex, batch: Query, request: Request, limits: np.ndarray, compared: np.ndarray
) -> np.ndarray:
    """Score each probe's shortlist and the rows that the index lacks. Sets `compared`."""
    resident, k = index.resident, request.k

    def closest(chosen: list[int], spans: list[Span]) -> np.ndarray:
        is_whole = len(chosen) == len(batch.probes)
        query = batch if is_whole else resident.query(batch.probes[chosen])
        deleted = resident.snapshot.deleted if spans is resident.everything else None
        hits = query.closest(spans, k=k, limits=limits[chosen], deleted=deleted)
        hits["probe"] = np.take(chosen, hits["probe"])
        return hits

    parts, served, unserved = [np.empty(0, HIT)], list[int](), list[int]()
    size = request.shortlist_size
    for number, found in enumerate(index.closest(batch, size, k=k, limits=limits)):
        if found is None:
            unserved.append(number)
            continue
        length, hits = found
        hits["probe"], compared[number] = number, length + len(index.unindexed)
        served.append(number)
        parts.append(hits)
        if k is None and len(hits) == size:
            name = batch.probes[number].name
            log.warning("All of %s's shortlist matches; raise the penetration to see more.", name)
    for chosen, spans in (served, index.unindexed_spans), (unserved, resident.everything):
        if chosen and spans:
            parts.append(closest(chosen, spans))
    return rank(parts, k)
