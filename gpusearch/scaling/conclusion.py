"""The trials of a grid, brought together as one result."""

import itertools
from collections.abc import Mapping, Sequence

from gpusearch.evaluation.results import EXACT
from gpusearch.reports import provenance
from gpusearch.scaling import analysis, machine, plan
from gpusearch.scaling.analysis import Forecast
from gpusearch.scaling.fpir_check import DUPLICATE_SIZE_FACTOR, describe_fpir_excess
from gpusearch.scaling.journal import Journal
from gpusearch.scaling.measuring import Record, open_searcher
from gpusearch.scaling.plan import Grid, Method, Trial
from gpusearch.scaling.results import Build, Conditions, Errors, Scaling, Timing, is_mostly_padding
from gpusearch.scaling.sources import Enrolled, Source, Synthetic
from gpusearch.scaling.subsets import Subset


def conclude(
    journal: Journal,
    source: Source,
    grid: Grid,
    method: Method,
    outcomes: Mapping[Trial, Record],
    failed: int,
) -> Scaling:
    records = {trial: record for trial, record in outcomes.items() if "error" not in record}
    further = [size for size in plan.PROJECTED_SIZES if size > grid.sizes[-1]]
    strict_sizes = [DUPLICATE_SIZE_FACTOR * size for size in grid.sizes]
    forecast_sizes = [*grid.sizes, *further, *strict_sizes]
    forecasts = _compute_forecasts(journal, source, method, records, grid.basis, forecast_sizes)
    # Beyond the full size, `identify` would decide by the stored calibration too.
    calibrated_records = {
        trial: record for trial, record in records.items() if record.get("is_calibrated")
    }
    projection_forecasts = forecasts | _compute_forecasts(
        journal, source, method, calibrated_records, grid.sizes[-1], forecast_sizes
    )
    gallery_size = source.size if isinstance(source, Enrolled) else grid.sizes[-1]
    if is_mostly_padding(source.padding_count, gallery_size):
        projection_forecasts = {}
    fpir_warning = describe_fpir_excess(records, forecasts, source, method.fpir)

    timings, errors, builds = list[Timing](), list[Errors](), list[Build]()
    for trial, record in records.items():
        ahead = forecasts.get(trial.max_shift)
        timings += analysis.timings(trial, record)
        errors += analysis.errors(trial, record, source, ahead, method.fpir)
        if build := record["build"]:
            builds.append(Build(trial.device, trial.index, trial.max_shift, trial.size, **build))
    order = list(dict.fromkeys(row.configuration for row in errors))
    timings.sort(key=lambda row: (order.index(row.configuration), row.batch))
    errors.sort(key=lambda row: order.index(row.configuration))

    layout, projections = source.probes.layout, []
    for (configuration, _), group in itertools.groupby(
        timings, lambda t: (t.configuration, t.batch)
    ):
        measured, ahead = list(group), projection_forecasts.get(configuration.max_shift)
        for size in further if configuration.index == EXACT and not fpir_warning else ():
            projections.append(analysis.project(measured, size, ahead, layout.row_bytes, method))

    conditions = Conditions(
        gallery=None if isinstance(source, Synthetic) else source.path.resolve().name,
        seed=source.identity.get("seed"),
        synthetic=layout.is_synthetic,
        encoder=layout.encoder,
        shape=layout.shape,
        mated=int((~source.is_stranger).sum()),
        strangers=int(source.is_stranger.sum()),
        left_out=source.left_out,
        failed=failed,
        devices=list(dict.fromkeys(record["device"] for record in records.values())),
        hardware=machine.hardware(),
        versions=provenance.versions() | journal.earlier_release(),
        finished=provenance.now(),
        device_names={trial.device: record["device"] for trial, record in records.items()},
        gallery_size=gallery_size,
        padding_count=source.padding_count,
        uses_stored_calibration=bool(calibrated_records),
    )
    failures = [f"{t}: {outcomes[t]['error']}" for t in outcomes if t not in records]
    return Scaling(
        conditions, grid, method, timings, errors, builds, projections, failures, fpir_warning
    )


def _compute_forecasts(
    journal: Journal,
    source: Source,
    method: Method,
    records: Mapping[Trial, Record],
    basis_size: int,
    sizes: Sequence[int],
) -> dict[int, Forecast]:
    """Return a forecast for each shift range. Every device gives the same scores."""
    forecasts = dict[int, Forecast]()
    for trial, record in records.items():
        if (trial.size, trial.index) == (basis_size, EXACT) and trial.max_shift not in forecasts:
            source.provide(trial.size)
            subset = Subset(source.path, trial.size, source.mate_rows, journal.folder)
            with open_searcher(subset, trial, method) as basis:
                forecasts[trial.max_shift] = analysis.forecast(
                    basis, record, source, method.fpir, sizes
                )
    return forecasts
