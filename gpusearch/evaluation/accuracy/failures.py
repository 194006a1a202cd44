"""Inputs that gave no template, and pairs that gave no score."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from gpusearch.errors import InputError, Rejection
from gpusearch.formats import accepted, stream_templates
from gpusearch.formats.failures import FailedSample, get_failures
from gpusearch.formats.tables import read_table
from gpusearch.text import as_written, printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failures:
    probes: int  # Inputs that gave no probe.
    probes_offered: int
    enrolments: list[Rejection] | None  # None if they were not given: a gallery keeps no record.
    enrolments_offered: int  # With the gallery's templates that have a subject.
    genuine_pairs: int  # Not comparable.
    genuine_pairs_offered: int
    impostor_pairs: int
    impostor_pairs_offered: int
    mated_probes: int = 0  # Those of `probes` whose labels name an enrolled eye.
    unlabelled_probes: int = 0  # Those of `probes` with no subject.
    mated_probes_acquired: int = 1

    @property
    def fta(self) -> float:
        """The rate of failure to acquire."""
        return self.probes / self.probes_offered

    @property
    def mated_fta(self) -> float:
        """The FTA of mated probes. Only their failures are misses.

        Failures with no subject are taken to be mated as often as the acquired probes are.
        """
        mated_fraction = self.mated_probes_acquired / (self.probes_offered - self.probes)
        failure_count = self.mated_probes + self.unlabelled_probes * mated_fraction
        return failure_count / (failure_count + self.mated_probes_acquired)

    @property
    def fte(self) -> float | None:
        """The rate of failure to enrol."""
        return None if self.enrolments is None else len(self.enrolments) / self.enrolments_offered

    def added_to(self, miss_rate: float, *, of_pairs: bool = False) -> float:
        """The miss rate if every failure is a miss too. That of searches has the pairs' already."""
        unscored = self.genuine_pairs / self.genuine_pairs_offered if of_pairs else 0
        for failed in self.mated_fta, self.fte or 0, unscored:
            miss_rate += (1 - miss_rate) * failed
        return miss_rate


def exclude_probe_failures(
    enrolment_failures: list[Rejection], probe_failures: list[Rejection]
) -> list[Rejection] | None:
    """Return `enrolment_failures` without `probe_failures`, or None if they were the same list."""

    def normalise_failure(failure: Rejection) -> tuple[str, ...]:
        return tuple(printable(text).strip() for text in failure)  # As a CSV file returns it.

    # A plain rejection may name a file of many samples, which can hold both kinds.
    probe_samples = [failure for failure in probe_failures if isinstance(failure, FailedSample)]
    probe_keys = set(map(normalise_failure, probe_samples))
    remaining = [item for item in enrolment_failures if normalise_failure(item) not in probe_keys]
    if len(remaining) == len(enrolment_failures):
        return remaining
    log.warning(
        "%d of the failures to enrol (--enroll-rejects) are inputs of the probes. "
        "They count as failures to acquire, not to enrol.",
        len(enrolment_failures) - len(remaining),
    )
    return remaining or None


def read_rejects(path: str | os.PathLike[str]) -> list[Rejection]:
    """Read the list that `--rejects` writes, or the failures that an encoded file stores."""
    if Path(path).suffix.lower() in (".h5", ".hdf5", ".npz"):
        batches = accepted(stream_templates(path))
        failures = [failure for batch in batches for failure in get_failures(batch)]
        if not failures:  # A file from 0.3.0 or from `export` does not record that none failed.
            raise InputError(f"{path} stores no failures; give the list that --rejects wrote")
        return failures
    rejections = []
    try:
        for line, row in read_table(Path(path), required=("input", "reason"), optional=()):
            if isinstance(row, InputError):
                raise InputError(f"line {line}: {row}")
            if not row["reason"]:  # Such as a row of totals, which would count as a failure.
                raise InputError(f"line {line} has no reason")
            rejections.append(Rejection(as_written(row["input"]), as_written(row["reason"])))
    except InputError as error:
        raise InputError(f"{path}: {error}; give the file that enroll --rejects wrote") from None
    return rejections
