"""Checks that the non-mated probes behave as the impostor model assumes."""

from collections.abc import Mapping

import numpy as np
from scipy.special import bdtrc

from gpusearch.evaluation.results import EXACT
from gpusearch.reports.words import percent
from gpusearch.scaling.analysis import Forecast
from gpusearch.scaling.measuring import Record
from gpusearch.scaling.plan import Trial
from gpusearch.scaling.sources import Source

# A non-mated probe that would match even in a gallery this many times as large is no chance match.
DUPLICATE_SIZE_FACTOR = 10_000
_SIGNIFICANCE_LEVEL = 0.05


def describe_fpir_excess(
    records: Mapping[Trial, Record], forecasts: Mapping[int, Forecast], source: Source, fpir: float
) -> str | None:
    """Return a warning if the exact search accepts too many non-mated probes to be chance.

    `forecasts` is by shift range, and has thresholds for DUPLICATE_SIZE_FACTOR times each size.
    """
    probe_count = int(source.is_stranger.sum())
    for trial, record in reversed(list(records.items())):
        if trial.index != EXACT or not probe_count:
            continue
        outcomes = record["settings"][0]["probes"]
        best_scores = np.where(source.is_stranger, outcomes["best"], np.inf)
        accepted_count = int(np.count_nonzero(best_scores <= outcomes["threshold"]))
        duplicate_count = 0
        if forecast := forecasts.get(trial.max_shift):
            strict_thresholds = forecast.thresholds[DUPLICATE_SIZE_FACTOR * trial.size]
            duplicate_count = int(np.count_nonzero(best_scores <= strict_thresholds))
        p_value = bdtrc(accepted_count - 1, probe_count, fpir)
        if not accepted_count or not (duplicate_count or p_value < _SIGNIFICANCE_LEVEL):
            continue
        example_id = source.probes.ids[int(best_scores.argmin())]
        cause = (
            f"{duplicate_count:,} of them match as closely as a mate, such as {example_id}, so "
            "the set has duplicate identities: one eye under two subjects"
            if duplicate_count
            else f"The closest is {example_id}. Either the set has duplicate identities, or the "
            "impostor model does not fit it"
        )
        return (
            f"Warning: among {trial.size:,} templates the FPIR is "
            f"{percent(accepted_count / probe_count)} ({accepted_count:,} of {probe_count:,} "
            f"strangers), against a bound of {percent(fpir)}. {cause}. Nothing is projected; "
            "check the labels with `gpusearch evaluate` and `gpusearch dedupe`."
        )
    return None
