"""A scale experiment as tables and sentences, which the terminal and the page share."""

import re
from collections.abc import Iterable

from gpusearch.evaluation.metrics import Rate
from gpusearch.reports.words import ABSENT, SYNTHETIC, Table, between, number, of, percent, score
from gpusearch.scaling.measuring import FEWEST_FOR_TAIL
from gpusearch.scaling.results import (
    Conditions,
    Configuration,
    Errors,
    Projection,
    Scaling,
    Timing,
    is_mostly_padding,
)

TOO_FEW = "too few"


def name(scaling: Scaling, way: Configuration) -> str:
    """Says only what tells configurations apart."""
    share = way.target_penetration
    parts = [f"{way.index} {percent(share)}" if share else way.index]
    parts += [way.device] * (len(scaling.grid.devices) > 1)
    parts += [f"shift {way.max_shift}"] * (len(scaling.grid.max_shifts) > 1)
    return ", ".join(parts)


def tables(scaling: Scaling) -> dict[str, tuple[Table, str]]:
    """By heading, each table that has rows, and a note on it."""
    tail = f"A 99th percentile needs {FEWEST_FOR_TAIL} searches; --seconds allows more."
    tail += f" {whose_memory(scaling)}"
    basis = f"Predictions are from the basis, the gallery of {scaling.grid.basis:,} templates."
    fixed = {row.configuration.max_shift: row.fixed_threshold for row in scaling.errors}
    if scores := [score(value) for value in fixed.values() if value is not None]:
        basis += f" The fixed threshold is {' and '.join(scores)}{', by shift' * (len(fixed) > 1)}."
    doubt = (
        f"Not measured: projected from at most {max(t.size for t in scaling.timings):,} templates, "
        "as if one device had the memory for them all. Thresholds extend the impostor model far "
        "beyond what its data can show."
    )
    if not all(one.median_seconds and one.host_bytes for one in scaling.projections):
        doubt += " A time or memory that never doubled between the sizes is not projected."
        doubt += " Nor is memory under a limit." * bool(scaling.method.memory_limit)
    found = {
        "Speed and memory": (_speed_table(scaling), tail),
        "Errors, observed and predicted": (_errors_table(scaling), basis),
        "Indexes": (_indexes_table(scaling), "Each is built anew, in memory, for each size."),
        "Projection": (_projection_table(scaling), doubt),
    }
    return {heading: (table, note) for heading, (table, note) in found.items() if table.rows}


def _speed_table(scaling: Scaling) -> Table:
    def row(timing: Timing) -> list[str]:
        return [
            name(scaling, timing.configuration),
            *map(number, (timing.batch, timing.size, timing.searches)),
            _milliseconds(timing.median_seconds),
            _milliseconds(timing.p99_seconds) if timing.p99_seconds else TOO_FEW,
            number(timing.probes_per_second),
            *(_in(1e6, n) for n in (timing.host_bytes, timing.private_bytes, timing.card_bytes)),
        ]

    header = ["search", "batch", "templates", "searches", "median, ms", "99th, ms", "probes/s"]
    return _table([*header, "host, MB", "private, MB", "card, MB"], map(row, scaling.timings))


def _errors_table(scaling: Scaling) -> Table:
    def row(errors: Errors) -> list[str]:
        return [
            name(scaling, errors.configuration),
            number(errors.size),
            *(score(errors.threshold), score(errors.predicted_threshold)),
            *(_rate(errors.fpir), percent(errors.predicted_fpir)),
            *(_rate(errors.fixed_fpir), percent(errors.predicted_fixed_fpir)),
            *(_rate(errors.fnir), percent(errors.predicted_fnir)),
        ]

    header = ["search", "templates", "threshold", "predicted", "FPIR", "bound", "FPIR, fixed"]
    return _table([*header, "predicted", "FNIR", "predicted"], map(row, scaling.errors))


def _indexes_table(scaling: Scaling) -> Table:
    builds = {(b.device, b.index, b.max_shift, b.size): b for b in scaling.builds}

    def row(errors: Errors, bin_miss: Rate) -> list[str]:
        way = errors.configuration
        build = builds[way.device, way.index, way.max_shift, errors.size]
        return [
            name(scaling, way),
            number(errors.size),
            percent(errors.penetration),
            _rate(bin_miss),
            between(bin_miss.low, bin_miss.high),
            _in(errors.size, build.index_bytes),
            number(build.build_seconds),
            _in(1e6, build.build_host_bytes),
        ]

    header = ["search", "templates", "penetration", "bin-miss", "95% interval", "bytes a template"]
    rows = (row(errors, errors.bin_miss) for errors in scaling.errors if errors.bin_miss)
    return _table([*header, "build, s", "build, MB"], rows)


def _projection_table(scaling: Scaling) -> Table:
    def row(one: Projection) -> list[str]:
        return [
            name(scaling, one.configuration),
            *map(number, (one.batch, one.size, one.median_seconds, one.probes_per_second)),
            *(_in(1e9, count) for count in (one.gallery_bytes, one.host_bytes, one.card_bytes)),
            score(one.threshold),
            percent(one.fnir),
        ]

    header = [
        "projection",
        "batch",
        "templates",
        "median, s",
        "probes/s",
        "gallery, GB",
        "host, GB",
    ]
    return _table([*header, "card, GB", "threshold", "FNIR"], map(row, scaling.projections))


def verdicts(scaling: Scaling) -> list[str]:
    """The exact search at its largest, on each device, over the widest range of shifts."""
    said = []
    for grid_device, device in scaling.conditions.device_names.items():
        way = Configuration(grid_device, "exact", None, scaling.grid.max_shifts[-1])
        if not (rows := [errors for errors in scaling.errors if errors.configuration == way]):
            continue
        errors = rows[-1]
        timings = [t for t in scaling.timings if (t.configuration, t.size) == (way, errors.size)]
        first, fastest = timings[0], max(timings, key=lambda timing: timing.probes_per_second)
        shown = re.sub("^[cg]pu", lambda found: found[0].upper(), device)
        accepted = errors.fpir and f" and accepts {_count(errors.fpir)} strangers"
        said.append(
            f"Among {errors.size:,} templates, the exact search on the {shown} takes "
            f"{_milliseconds(first.median_seconds)} ms for {probes(first.batch)}, and does "
            f"{number(fastest.probes_per_second)} probes a second at best. "
            f"It misses {_count(errors.fnir)} mates{accepted or ''}."
        )
    return said


def whose_memory(scaling: Scaling) -> str:
    if scaling.method.cluster:
        return "Memory is the sum over the driver and all workers, without Ray's own processes."
    has_cards = any(timing.card_bytes for timing in scaling.timings)
    return f"Memory is that of one process{', and the sum over its cards' * has_cards}."


def caveats(scaling: Scaling) -> list[str]:
    """What a reader must know before quoting a figure."""
    run, memory = scaling.conditions, scaling.conditions.hardware["memory_bytes"]
    notes = [SYNTHETIC] if run.synthetic else []
    if scaling.fpir_warning:
        notes.append(scaling.fpir_warning)
    if run.padding_count:
        notes.append(_describe_padding(run))
    if run.uses_stored_calibration:
        notes.append(
            f"At {run.gallery_size:,} templates, and in the projection, thresholds come from the "
            "gallery's stored calibration, as in identify. Smaller sizes are calibrated afresh."
        )
    notes += (f"No result for {failure.rstrip('.')}." for failure in scaling.failures)
    memory = None if scaling.method.cluster else memory  # The workers' is not known.
    if memory and any((timing.host_bytes or 0) > 0.8 * memory for timing in scaling.timings):
        notes.append(
            "The largest searches nearly filled the memory, so the disk may have slowed them."
        )
    if not run.strangers:
        notes.append("Every probe has a mate, so there is no FPIR; add probes of other eyes.")
    if (fewest := min(errors.fnir.probes for errors in scaling.errors)) < run.mated:
        notes.append(
            f"Small galleries cannot hold every mate: the smallest is judged on {fewest:,} of the "
            f"{run.mated:,} mated probes."
        )
    if run.left_out or run.failed:
        notes.append(
            f"In none of the rates: {run.left_out:,} probes that are themselves enrolled, and "
            f"{run.failed:,} inputs that gave no probe."
        )
    return notes


def _describe_padding(conditions: Conditions) -> str:
    padding_count, gallery_size = conditions.padding_count, conditions.gallery_size
    note = (
        f"Of the gallery's {gallery_size:,} templates, {padding_count:,} have no subject and "
        f"count as padding; {gallery_size - padding_count:,} are labelled. Padding is easier to "
        "reject than real eyes, so it flatters the error rates."
    )
    if is_mostly_padding(padding_count, gallery_size):
        note += " No threshold or error rate is projected."
    return note


def probes(count: int) -> str:
    return "one probe" if count == 1 else f"{count:,} probes"


def _table(header: list[str], rows: Iterable[list[str]]) -> Table:
    """Blanks repeated names, and leaves out the columns that would say nothing."""
    lines, names = list(rows), [""]
    for line in lines:
        names.append(line[0])
        line[0] *= names[-1] != names[-2]
    kept = [n for n in range(len(header)) if any(line[n] != ABSENT for line in lines)]
    return Table([header[n] for n in kept], [[line[n] for n in kept] for line in lines])


def _milliseconds(seconds: float) -> str:
    return number(1000 * seconds)


def _in(unit: float, count: int | None) -> str:
    return number(count and count / unit)


def _rate(rate: Rate | None) -> str:
    return percent(rate.rate if rate else None)


def _count(rate: Rate) -> str:
    return of(rate.errors, rate.probes)
