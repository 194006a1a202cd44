"""Runs the trials of a grid that its journal lacks."""

import itertools
import logging
from dataclasses import replace

from gpusearch import indexes
from gpusearch.errors import InputError
from gpusearch.evaluation.results import EXACT
from gpusearch.scaling import worker
from gpusearch.scaling.journal import Journal
from gpusearch.scaling.measuring import Record
from gpusearch.scaling.plan import Grid, Method, Trial
from gpusearch.scaling.sources import Source

log = logging.getLogger(__name__)

_REHEARSAL_SIZE, _REHEARSAL_BATCH = 10_000, 32
# The kinds with inverted lists, whose entries wait on the disk during a build; and their bytes
# for one template, at most.
_SPILLING, _SPILL_BYTES = {indexes.AUTO, "keypoints", "patches"}, 1600


def disk_needed(journal: Journal, source: Source, grid: Grid) -> int:
    """The most that the rest of the run will take at one time."""
    source.bytes_to_write(grid.sizes[-1])

    def is_done(trial: Trial) -> bool:
        devices = ("cpu", "gpu", "auto") if trial.device == "auto" else (trial.device,)
        return any(journal.load(replace(trial, device=device)) for device in devices)

    waiting = [trial for trial in grid.trials() if not is_done(trial)]
    largest = max(grid.basis, _rehearsal_size(grid), *(trial.size for trial in waiting))
    spilling = (trial.size for trial in waiting if trial.index.partition(":")[0] in _SPILLING)
    return source.bytes_to_write(largest) + _SPILL_BYTES * max(spilling, default=0)


def run(
    journal: Journal, source: Source, grid: Grid, method: Method
) -> tuple[Grid, dict[Trial, Record]]:
    """Returns the grid with the devices that were found, and each trial's record or error."""
    names = _rehearse(journal, source, grid, method)
    grid = replace(grid, devices=tuple(names))
    trials = grid.trials()
    records = {trial: record for trial in trials if (record := journal.load(trial))}
    for trial, record in records.items():
        if record["device"] != names[trial.device]:
            raise InputError(
                f"{journal.out} holds a run on the {record['device']}, not the "
                f"{names[trial.device]}; name another folder for --out"
            )
    if records:
        log.info("Resuming: %d of %d trials are done.", len(records), len(trials))
    for number, trial in enumerate(trials, 1):
        if trial not in records:
            source.provide(trial.size)
            log.info("Trial %d of %d: %s.", number, len(trials), trial)
            records[trial] = worker.run(source, trial, method, journal.folder, judge=True)
            source.provide(trial.size)  # A gallery that changed meanwhile spoils the trial.
            if error := records[trial].get("error"):
                log.warning("It failed: %s", error)
            else:
                journal.save(trial, records[trial])
    if all("error" in record for record in records.values()):
        raise InputError("every trial failed; try a smaller --size")
    return grid, {trial: records[trial] for trial in trials}


def _rehearse(journal: Journal, source: Source, grid: Grid, method: Method) -> dict[str, str]:
    """Try each device and index briefly, and return the full name of each device.

    What cannot work then fails at once, and no trial counts the compiler's memory as its own.
    """
    log.info("Trying each device and index.")
    size, names = _rehearsal_size(grid), {}
    source.provide(size)
    hasty = replace(method, seconds=0)
    for device, index in itertools.product(grid.devices, (EXACT, *grid.indexes)):
        shares = (None,) if index == EXACT else grid.penetrations[:1]
        trial = Trial(size, device, index, grid.max_shifts[-1], shares, (1, _REHEARSAL_BATCH))
        record = worker.run(source, trial, hasty, journal.folder, judge=False)
        if error := record.get("error"):
            raise InputError(error if index == EXACT else f"index {index}: {error}")
        # On a cluster, "auto" stays: its nodes may differ.
        names[device if method.cluster else record["device"].partition(" ")[0]] = record["device"]
    return names


def _rehearsal_size(grid: Grid) -> int:
    return min(grid.sizes[-1], _REHEARSAL_SIZE)
