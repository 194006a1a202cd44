"""One-to-one accuracy, over every comparable pair of a probe and a template."""

from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.accuracy.binomial import Binomial, moments
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap, Estimate, estimate, ratio
from gpusearch.evaluation.accuracy.curves import FEWEST_ERRORS, GRID, Curve, Det, OperatingPoint
from gpusearch.evaluation.accuracy.impostors import FINE_GRID, Impostors, OverlapTable, to_grid
from gpusearch.search.comparison import Verifier
from gpusearch.search.decisions import DEFAULT_FMR
from gpusearch.search.resident import Resident
from gpusearch.templates import Templates

FMRS = 1e-2, 1e-3, 1e-4, 1e-5, 1e-6
_BATCH_PAIR_COUNT = 2048  # Pairs whose enrolled templates are copied at a time.


@dataclass(frozen=True)
class DecisionCounts:
    """What `verify` decides at its default FMR. It cannot choose a threshold with hindsight."""

    model: str  # "prior" or "gallery".
    target_fmr: float
    mated_pairs: int  # Including those that are not comparable, which are false non-matches.
    false_non_matches: int
    non_mated_pairs: int  # A random sample, if there are too many.
    false_matches: int


@dataclass(frozen=True)
class Distribution:
    pairs: int
    mean: float
    deviation: float
    counts: list[int]  # Of scores up to each edge and above the one before; then of the rest.


@dataclass(frozen=True)
class Verification:
    eer: Estimate
    eer_threshold: float
    eer_extrapolated: bool  # It is below what the pairs of one kind can resolve.
    d_prime: Estimate | None  # None if no score differs from the others of its kind.
    points: list[OperatingPoint]  # FNMR at each of `FMRS`.
    det: Det
    edges: list[float]
    genuine: Distribution
    impostor: Distribution
    unshifted: Distribution | None  # The impostors at shift 0.
    model: Binomial | None
    by_overlap: list[OverlapTable]  # Without normalisation, and with.
    decisions: list[DecisionCounts]


def count_decisions(
    resident: Resident, probes: Templates, mated_hits: np.ndarray, non_mated_hits: np.ndarray
) -> list[DecisionCounts]:
    """Decide the pairs as `verify` does: by the prior, and by the gallery's model if it has one."""
    verifiers = {"prior": Verifier(resident.matcher)}
    gallery_verifier = Verifier(resident.matcher, resident.calibration)
    if gallery_verifier.uses_gallery:
        verifiers["gallery"] = gallery_verifier
    decisions = []
    for model_name, verifier in verifiers.items():
        batches = probes.batches(resident.matcher.batch_size)
        probe_spreads = np.concatenate(list(map(verifier.measure_probe_spreads, batches)))
        true_match_count = _count_matches(resident, verifier, probe_spreads, mated_hits)
        decisions.append(
            DecisionCounts(
                model=model_name,
                target_fmr=DEFAULT_FMR,
                mated_pairs=len(mated_hits),
                false_non_matches=len(mated_hits) - true_match_count,
                non_mated_pairs=len(non_mated_hits),
                false_matches=_count_matches(resident, verifier, probe_spreads, non_mated_hits),
            )
        )
    return decisions


def _count_matches(
    resident: Resident, verifier: Verifier, probe_spreads: np.ndarray, hits: np.ndarray
) -> int:
    hits = hits[hits["bits"] > 0]
    # The enrolled template can only lower a threshold, so it is read for few non-mated pairs.
    max_thresholds = verifier.compute_thresholds(probe_spreads[hits["probe"]], hits, DEFAULT_FMR)
    hits, match_count = hits[hits["score"] <= max_thresholds], 0
    for start_index in range(0, len(hits), _BATCH_PAIR_COUNT):
        batch = hits[start_index : start_index + _BATCH_PAIR_COUNT]
        templates = resident.calibration.read_templates(batch["row"])
        spreads = verifier.measure_pair_spreads(probe_spreads[batch["probe"]], templates, batch)
        thresholds = verifier.compute_thresholds(spreads, batch, DEFAULT_FMR)
        match_count += int(np.count_nonzero(batch["score"] <= thresholds))
    return match_count


def measure(
    bootstrap: Bootstrap,
    edges: np.ndarray,
    genuine: np.ndarray,
    impostors: Impostors,
    model: Binomial | None,
    decisions: list[DecisionCounts],
) -> Verification | None:
    """Returns None unless both kinds have comparable pairs."""
    if not len(genuine) or not impostors.best.any():
        return None
    probes, scores = genuine["probe"], genuine["score"].astype(float)
    curve = Curve(bootstrap, edges, probes, genuine["score"], impostors.by_group)
    eer, threshold = curve.equal_error()

    mean = bootstrap.means(probes, scores)
    variance = np.maximum(bootstrap.means(probes, scores**2) - mean**2, 0)
    other_mean, other_variance = moments(edges, bootstrap.totals(impostors.by_group))
    d_prime = ratio(abs(mean - other_mean), np.sqrt((variance + other_variance) / 2).round(7))
    counts = np.bincount(GRID.searchsorted(genuine["score"]), minlength=len(GRID) + 1)
    once = to_grid(FINE_GRID, impostors.unshifted)
    fewest = min(len(genuine), int(impostors.best.sum()))
    subjects = bootstrap.count_subjects(probes)
    return Verification(
        eer=eer,
        eer_threshold=threshold,
        eer_extrapolated=round(eer.value * fewest) < FEWEST_ERRORS,
        d_prime=None if np.isnan(d_prime[0]) else estimate(d_prime, subjects),
        points=[curve.at(fmr, model) for fmr in FMRS],
        det=curve.det(),
        edges=GRID.astype(float).round(3).tolist(),
        genuine=_distribution(counts, mean[0], variance[0]),
        impostor=_distribution(impostors.best, other_mean[0], other_variance[0]),
        unshifted=_distribution(once, *moments(FINE_GRID, impostors.unshifted))
        if once.any()
        else None,
        model=model,
        by_overlap=impostors.tables,
        decisions=decisions,
    )


def _distribution(counts: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> Distribution:
    return Distribution(int(counts.sum()), float(mean), float(variance**0.5), counts.tolist())
