"""What an experiment varies, and what it holds still."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpusearch import indexes
from gpusearch.errors import InputError, whole_number
from gpusearch.evaluation.results import EXACT

PROJECTED_SIZES = 100_000_000, 1_000_000_000
_LEAST_BASIS = 1000  # From here on the calibration's cohort is full, whatever the size.


@dataclass(frozen=True)
class Trial:
    """What one process measures, at every penetration and batch size."""

    size: int
    device: str
    index: str  # EXACT for none.
    max_shift: int
    penetrations: tuple[float | None, ...]
    batches: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.size:,} templates, {self.index}, {self.device}, max shift {self.max_shift}"


@dataclass(frozen=True)
class Method:
    """What all trials share. Results under two methods are never mixed."""

    score: str
    min_bits: int
    fpir: float
    threads: int | None  # None for all that each worker of a cluster has.
    seconds: float  # For each timing.
    memory_limit: int | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class Grid:
    sizes: tuple[int, ...]
    devices: tuple[str, ...]
    indexes: tuple[str, ...]
    penetrations: tuple[float, ...]
    batches: tuple[int, ...]
    max_shifts: tuple[int, ...]

    @property
    def basis(self) -> int:
        """The size from which the errors at all others are predicted."""
        return next((size for size in self.sizes if size >= _LEAST_BASIS), self.sizes[-1])

    def trials(self) -> list[Trial]:
        """The smallest first, since a synthetic gallery grows as it is needed."""
        axes = self.sizes, self.devices, (EXACT, *self.indexes), self.max_shifts
        return [
            Trial(
                size,
                device,
                index,
                shift,
                (None,) if index == EXACT else self.penetrations,
                self.batches,
            )
            for size, device, index, shift in itertools.product(*axes)
        ]


def several(values: Any) -> tuple[Any, ...]:
    """One value or many, each once."""
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return (values,) if is_one else tuple(dict.fromkeys(values))


def rising(name: str, values: Any, *, least: int) -> tuple[int, ...]:
    if not (numbers := sorted(whole_number(name, n, least=least) for n in several(values))):
        raise InputError(f"give at least one {name}")
    return tuple(numbers)


def index_names(specs: Any) -> tuple[str, ...]:
    """Check the names. The exact search is measured in any case."""
    names = tuple(spec for spec in several(specs) if spec != EXACT)
    for name in names:
        if not isinstance(name, str):
            raise InputError(
                "each trial has a process of its own, which cannot be given an object; "
                "name your index as 'module:Class'"
            )
        indexes.parse(name)
    return tuple(map(str, names))
