"""From the trials' records to figures: observed, predicted and projected."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpusearch.evaluation.metrics import Rate, error_rate
from gpusearch.evaluation.results import EXACT
from gpusearch.scaling.measuring import FEWEST_FOR_TAIL, Record
from gpusearch.scaling.plan import Method, Trial
from gpusearch.scaling.results import Configuration, Errors, Projection, Timing
from gpusearch.scaling.sources import Source
from gpusearch.scaling.strangers import FixedThreshold, fixed_threshold
from gpusearch.search import Searcher


@dataclass(frozen=True)
class Forecast:
    """What the exact search of one gallery, the basis, says of other sizes. Arrays go by probe."""

    mates: np.ndarray  # Their scores, as `measure` gives them.
    thresholds: Mapping[int, np.ndarray]  # By size.
    fixed: FixedThreshold | None

    def threshold(self, size: int) -> float:
        return float(np.median(self.thresholds[size]))

    def fnir(self, size: int, is_mated: np.ndarray, is_missed: np.ndarray | bool = False) -> float:
        """A mate's score does not depend on the gallery. Only its threshold does."""
        is_rejected = (self.mates > self.thresholds[size]) | is_missed
        return float(is_rejected[is_mated & ~np.isnan(self.mates)].mean())

    def fixed_fpir(self, size: int) -> float | None:
        return self.fixed.fpir(size) if self.fixed else None


def grown(fpir: float, factor: float) -> float:
    """The FPIR at the same threshold, in a gallery that is `factor` times as large."""
    return -math.expm1(factor * math.log1p(-fpir)) if fpir < 1 else 1.0


def forecast(
    basis: Searcher, record: Record, source: Source, fpir: float, sizes: Sequence[int]
) -> Forecast:
    resident, parts = basis.refresh(), []
    count, outcomes = len(resident.snapshot), record["settings"][0]["probes"]
    # A larger gallery needs the threshold that this one would need for a lower FPIR.
    rates = [min(grown(fpir, count / size), 1 - 1e-9) for size in sizes]
    for batch in source.probes.batches(resident.matcher.batch_size):
        query = resident.query(batch)
        parts.append([resident.calibration.thresholds(query, rate) for rate in rates])
    thresholds = dict(zip(sizes, np.concatenate(parts, axis=1), strict=True))
    fixed = fixed_threshold(resident, source.probes[source.is_stranger])
    return Forecast(np.array(outcomes["mate"]), thresholds, fixed)


def timings(trial: Trial, record: Record) -> Iterator[Timing]:
    for configuration, setting in _settings(trial, record):
        for batch, timed in zip(trial.batches, setting["timings"], strict=True):
            laps, memory = np.array(timed["seconds"]), timed["memory"]
            yield Timing(
                configuration,
                trial.size,
                batch,
                searches=len(laps),
                median_seconds=float(np.median(laps)),
                p99_seconds=float(np.quantile(laps, 0.99))
                if len(laps) >= FEWEST_FOR_TAIL
                else None,
                probes_per_second=float(batch / laps.mean()),
                host_bytes=memory["host"],
                private_bytes=memory["private"],
                card_bytes=memory["card"],
            )


def errors(
    trial: Trial, record: Record, source: Source, ahead: Forecast | None, fpir: float
) -> Iterator[Errors]:
    subjects, is_stranger = source.probes.column("subjects"), source.is_stranger
    fixed = ahead.fixed.score if ahead and ahead.fixed else None

    def rate(is_error: np.ndarray, among: np.ndarray) -> Rate:
        return error_rate(is_error[among], subjects[among])

    def accepted(best: np.ndarray, thresholds: np.ndarray | float) -> Rate | None:
        return rate(best <= thresholds, is_stranger) if is_stranger.any() else None

    for configuration, setting in _settings(trial, record):
        best, mates, thresholds, compared, is_missed = (
            np.array(setting["probes"][name])
            for name in ("best", "mate", "threshold", "compared", "is_missed")
        )
        is_mated = ~np.isnan(mates)
        yield Errors(
            configuration,
            trial.size,
            penetration=float(compared.mean() / trial.size),
            bin_miss=rate(is_missed, is_mated) if configuration.target_penetration else None,
            threshold=float(np.median(thresholds)),
            predicted_threshold=ahead.threshold(trial.size) if ahead else None,
            fpir=accepted(best, thresholds),
            predicted_fpir=fpir,
            fixed_threshold=fixed,
            fixed_fpir=None if fixed is None else accepted(best, fixed),
            predicted_fixed_fpir=ahead.fixed_fpir(trial.size)
            if ahead and trial.index == EXACT
            else None,
            fnir=rate(mates > thresholds, is_mated),
            predicted_fnir=ahead.fnir(trial.size, is_mated, is_missed) if ahead else None,
        )


def project(
    measured: Sequence[Timing], size: int, ahead: Forecast | None, row_bytes: int, method: Method
) -> Projection:
    """`measured` is one configuration and batch size, through rising sizes."""

    def extended(values: Sequence[float | None]) -> float | None:
        return extend([(t.size, v) for t, v in zip(measured, values, strict=True) if v], size)

    each = extended([1 / timing.probes_per_second for timing in measured])
    host = extended([timing.host_bytes for timing in measured])
    card = extended([timing.card_bytes for timing in measured])
    # Fixed costs and noise can flatten the measured slope below the size of a template.
    largest = measured[-1]
    added_bytes = 2 * row_bytes * (size - largest.size)
    if method.memory_limit or (method.cluster and largest.card_bytes):
        host = card = None  # The measured memory does not hold the whole gallery.
    elif largest.card_bytes:
        card = card and max(card, largest.card_bytes + added_bytes, 2 * row_bytes * size)
    elif largest.host_bytes:
        host = host and max(host, largest.host_bytes + added_bytes, 2 * row_bytes * size)
    return Projection(
        measured[0].configuration,
        size,
        measured[0].batch,
        median_seconds=extended([timing.median_seconds for timing in measured]),
        probes_per_second=1 / each if each else None,
        gallery_bytes=2 * row_bytes * size,
        host_bytes=round(host) if host else None,
        card_bytes=round(card) if card else None,
        threshold=ahead.threshold(size) if ahead else None,
        fnir=ahead.fnir(size, ~np.isnan(ahead.mates)) if ahead else None,
        fixed_fpir=ahead.fixed_fpir(size) if ahead else None,
    )


def extend(points: Sequence[tuple[int, float]], size: int) -> float | None:
    """Follow the line through the last point and the latest with at most half its value and size.

    If there is none, fixed costs or noise hide the slope, and nothing can be said.
    """
    for earlier, then in reversed(points):
        last, now = points[-1]
        if 2 * then <= now and 2 * earlier <= last:
            return now + (now - then) / (last - earlier) * (size - last)
    return None


def _settings(trial: Trial, record: Record) -> Iterator[tuple[Configuration, Record]]:
    for share, setting in zip(trial.penetrations, record["settings"], strict=True):
        yield Configuration(trial.device, trial.index, share, trial.max_shift), setting
