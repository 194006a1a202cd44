"""What a scale experiment found. docs/scale.md defines each figure."""

from dataclasses import asdict, dataclass
from typing import Any

from gpusearch.evaluation.metrics import Rate
from gpusearch.scaling.plan import Grid, Method

FORMAT, VERSION = "gpusearch-scale", 1


def is_mostly_padding(padding_count: int, gallery_size: int) -> bool:
    """Return whether templates with no subject dominate the impostor model."""
    return 2 * padding_count > gallery_size


@dataclass(frozen=True)
class Configuration:
    """One way to search, followed through all sizes."""

    device: str
    index: str  # "exact" for none.
    target_penetration: float | None
    max_shift: int


@dataclass(frozen=True)
class Timing:
    """Searches of `batch` probes each, from call to result."""

    configuration: Configuration
    size: int
    batch: int
    searches: int
    median_seconds: float
    p99_seconds: float | None  # Withheld if there were too few searches.
    probes_per_second: float
    host_bytes: int | None
    private_bytes: int | None
    card_bytes: int | None


@dataclass(frozen=True)
class Errors:
    """Observed rates beside those predicted. With no stranger among the probes there is no FPIR."""

    configuration: Configuration
    size: int
    penetration: float
    bin_miss: Rate | None  # The exact search has none.
    threshold: float  # The median of the probes'.
    predicted_threshold: float | None
    fpir: Rate | None
    predicted_fpir: float  # What the thresholds were set for: a bound.
    fixed_threshold: float | None  # The same at every size. It passes a few strangers at the basis.
    fixed_fpir: Rate | None
    predicted_fixed_fpir: float | None  # None for an index, which compares fewer templates.
    fnir: Rate
    predicted_fnir: float | None


@dataclass(frozen=True)
class Build:
    device: str
    index: str
    max_shift: int
    size: int
    index_bytes: int
    build_seconds: float
    build_host_bytes: int | None


@dataclass(frozen=True)
class Projection:
    """The exact search at a size that was not run. None is what the measurements cannot support."""

    configuration: Configuration
    size: int
    batch: int
    median_seconds: float | None
    probes_per_second: float | None
    gallery_bytes: int  # Of codes and masks alone.
    host_bytes: int | None
    card_bytes: int | None
    threshold: float | None
    fnir: float | None
    fixed_fpir: float | None


@dataclass(frozen=True)
class Conditions:
    gallery: str | None  # The folder's name; None for a synthetic population.
    seed: int | None
    synthetic: bool
    encoder: str
    shape: tuple[int, ...]
    mated: int
    strangers: int
    left_out: int  # Probes that are themselves enrolled.
    failed: int  # Inputs that gave no probe.
    devices: list[str]  # With their models.
    hardware: dict[str, Any]
    versions: dict[str, str]
    finished: str
    device_names: dict[str, str]  # Each of `devices`, by its name in the grid.
    gallery_size: int
    padding_count: int  # The gallery's templates with no subject.
    uses_stored_calibration: bool  # At the gallery's full size.


@dataclass(frozen=True)
class Scaling:
    conditions: Conditions
    grid: Grid
    method: Method
    timings: list[Timing]
    errors: list[Errors]
    builds: list[Build]
    projections: list[Projection]
    failures: list[str]  # A sentence for each trial that gave no result.
    fpir_warning: str | None = None  # Why the FPIR is not to be trusted. Nothing is then projected.

    @property
    def configurations(self) -> list[Configuration]:
        return list(dict.fromkeys(timing.configuration for timing in self.timings))

    def summary(self) -> dict[str, Any]:
        """Everything, as plain values for JSON."""
        summary = {"format": FORMAT, "version": VERSION, **asdict(self)}
        summary["grid"]["basis"] = self.grid.basis
        return summary
