"""Arrays other than codes and masks that a fleet divides among its machines, such as an index."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from gpusearch.gallery.arrayfile import ArrayFile

Arrays = Mapping[str, np.ndarray]

# Puts a picklable question to every part, and returns the answers in the order of the templates.
Divided = Callable[[Callable[[Any], Any]], list[Any]]


class Cut(Protocol):
    def __call__(self, arrays: Arrays, start: int, stop: int) -> Arrays:
        """What the arrays hold on these templates."""


class Stored(Arrays):
    """The arrays of a file, each read only once it is needed, and maybe on another machine."""

    def __init__(self, file: ArrayFile) -> None:
        self.file = file

    def __getitem__(self, name: str) -> np.ndarray:
        return self.file.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.file.extents)

    def __len__(self) -> int:
        return len(self.file.extents)


def forms(arrays: Arrays) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """The type and shape of each, for which nothing is read."""
    described = arrays.file.extents if isinstance(arrays, Stored) else arrays
    return {name: (np.dtype(each.dtype), tuple(each.shape)) for name, each in described.items()}
