"""Mehrotra's aging study: errors by time gap, on common subjects, and against quality."""

import logging
from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.accuracy import trends
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap, Estimate, estimate
from gpusearch.evaluation.accuracy.capture_dates import find_implausible_dates
from gpusearch.evaluation.accuracy.curves import OperatingPoint
from gpusearch.evaluation.accuracy.trends import Trend
from gpusearch.evaluation.truth import Truth
from gpusearch.templates import Templates

log = logging.getLogger(__name__)

YEAR = 365.25
_STRICTEST_FMR = 1e-4  # Further down, a few label errors would set the threshold.
_WIDTHS = YEAR * np.array([1 / YEAR, 7 / YEAR, 1 / 12, 1 / 4, 1 / 2, 1, 2, 5, 10, 100, 10_000])
_MOST_PERIODS = 7


@dataclass(frozen=True)
class Period:
    """The pairs of mates with about the same time between their captures."""

    least_days: int
    most_days: int
    mean_days: float
    pairs: int
    subjects: int
    score: Estimate  # The mean.
    fnmr: Estimate
    fnmr_at_zero_fmr: Estimate  # Mehrotra's own operating point.
    quality_change: dict[str, float | None]  # The mean of the later sample's less the earlier's.


@dataclass(frozen=True)
class QualityGap:
    """The mean absolute difference in one measure between the two samples of a pair."""

    measure: str
    accepted: Estimate
    rejected: Estimate
    excess: Estimate  # Of the rejected over the accepted.


@dataclass(frozen=True)
class Aging:
    fmr: float
    threshold: float
    undated_pairs: int  # Left out, with those that have an implausible date.
    implausible_dates: dict[str, str]  # By the id of the probe or template.
    periods: list[Period]
    common_periods: list[Period]  # Of the subjects that every period has.
    rejected_pairs: int
    accepted_later: int  # Those of them whose template accepts a probe after a longer gap.
    quality_gaps: list[QualityGap]  # Empty unless some pairs are accepted and some rejected.
    trend: Trend | None  # None if there is only one period.


def measure(
    bootstrap: Bootstrap,
    truth: Truth,
    genuine: np.ndarray,
    points: list[OperatingPoint],
    closest_impostor: float,
) -> Aging | None:
    """Returns None if no pair of mates has both of its dates."""
    if "captured" not in truth.probes.columns:
        return None
    rows, places = np.unique(genuine["row"], return_inverse=True)
    enrolled = truth.snapshot.take(rows, ("ids", "captured", "masks", "quality"))
    dates = np.stack([_dates(enrolled)[places], _dates(truth.probes)[genuine["probe"]]], axis=1)
    is_implausible = find_implausible_dates(dates, truth.subjects(genuine["probe"]))
    implausible_dates = {}
    for pair, side in np.argwhere(is_implausible).tolist():
        sample_id = truth.probes.ids[genuine["probe"][pair]] if side else enrolled.ids[places[pair]]
        implausible_dates[sample_id] = str(dates[pair, side])
    if implausible_dates:
        log.warning("%s", describe_implausible_dates(implausible_dates))
    gaps = dates[:, 1] - dates[:, 0]
    is_dated = ~np.isnat(gaps) & ~is_implausible.any(axis=1)
    if not is_dated.any():
        return None
    pairs, places, gaps = genuine[is_dated], places[is_dated], gaps[is_dated].astype(int)
    probes, scores, days = pairs["probe"], pairs["score"].astype(float), abs(gaps)
    measures, qualities = _qualities(enrolled, places, truth.probes, probes)
    qualities[gaps < 0] = qualities[gaps < 0, ::-1]  # The probe is the earlier sample.
    changes = dict(zip(measures, (qualities[:, 1] - qualities[:, 0]).T, strict=True))

    resolved = [p for p in points if not p.extrapolated and p.target >= _STRICTEST_FMR]
    point = resolved[-1] if resolved else points[0]
    is_rejected = scores > point.threshold

    def period(chosen: np.ndarray) -> Period:
        return Period(
            least_days=int(days[chosen].min()),
            most_days=int(days[chosen].max()),
            mean_days=float(days[chosen].mean()),
            pairs=int(chosen.sum()),
            subjects=bootstrap.count_subjects(probes[chosen]),
            score=bootstrap.mean(probes[chosen], scores[chosen]),
            fnmr=bootstrap.rate(probes[chosen], is_rejected[chosen]),
            fnmr_at_zero_fmr=bootstrap.rate(probes[chosen], scores[chosen] >= closest_impostor),
            quality_change={name: _known_mean(change[chosen]) for name, change in changes.items()},
        )

    periods, subjects = _periods(days), bootstrap.subjects(probes)
    is_common = np.all([np.isin(subjects, subjects[chosen]) for chosen in periods], axis=0)
    longest_accepted = np.full(len(rows), -1)
    np.maximum.at(longest_accepted, places[~is_rejected], days[~is_rejected])
    quality_gaps = (
        _quality_gap(bootstrap, name, probes, abs(change), is_rejected)
        for name, change in changes.items()
    )
    return Aging(
        fmr=point.target,
        threshold=point.threshold,
        undated_pairs=len(genuine) - len(pairs),
        implausible_dates=implausible_dates,
        periods=list(map(period, periods)),
        common_periods=[period(chosen & is_common) for chosen in periods if is_common.any()],
        rejected_pairs=int(is_rejected.sum()),
        accepted_later=int(np.count_nonzero(is_rejected & (longest_accepted[places] > days))),
        quality_gaps=list(filter(None, quality_gaps)),
        trend=trends.fit(bootstrap, probes, days / YEAR, scores, measures, qualities, is_common)
        if len(periods) > 1
        else None,
    )


def describe_implausible_dates(dates_by_id: dict[str, str]) -> str:
    sample_id, date = next(iter(dates_by_id.items()))
    return (
        f"Samples left out of the aging study for an implausible captured date: "
        f"{len(dates_by_id):,}, such as {sample_id} on {date}. Correct or empty those dates."
    )


def _dates(templates: Templates) -> np.ndarray:
    """A blank becomes NaT."""
    return np.array(templates.captured, "M8[D]")


def _periods(days: np.ndarray) -> list[np.ndarray]:
    """Round gaps to a unit of the calendar. Flooring would split the visits of one anniversary."""
    width = _WIDTHS[np.argmax(np.round(days.max() / _WIDTHS) < _MOST_PERIODS)]
    numbers = np.round(days / width)
    return [numbers == number for number in np.unique(numbers)]


def _qualities(
    enrolled: Templates, places: np.ndarray, probed: Templates, probes: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The measures that most pairs have; and their values by pair, sample and measure."""
    from gpusearch.imaging import QUALITY_MEASURES

    def of(templates: Templates) -> np.ndarray:
        values = templates.column("quality").astype(float)
        # Templates that came as codes have no quality, but they do have masks.
        values[:, QUALITY_MEASURES.index("usable")] = (
            templates.usable_bits() / templates.layout.bits
        )
        return values

    values = np.stack([of(enrolled)[places], of(probed)[probes]], axis=1)
    known = np.flatnonzero(np.isfinite(values).all(axis=1).mean(axis=0) >= 0.5)
    return [QUALITY_MEASURES[column] for column in known], values[:, :, known]


def _quality_gap(
    bootstrap: Bootstrap, name: str, probes: np.ndarray, gaps: np.ndarray, is_rejected: np.ndarray
) -> QualityGap | None:
    kinds = [kind & np.isfinite(gaps) for kind in (~is_rejected, is_rejected)]
    if not all(kind.any() for kind in kinds):
        return None
    accepted, rejected = (bootstrap.means(probes[kind], gaps[kind]) for kind in kinds)
    subjects = [bootstrap.count_subjects(probes[kind]) for kind in kinds]
    return QualityGap(
        measure=name,
        accepted=estimate(accepted, subjects[0]),
        rejected=estimate(rejected, subjects[1]),
        excess=estimate(rejected - accepted, min(subjects)),
    )


def _known_mean(values: np.ndarray) -> float | None:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else None
