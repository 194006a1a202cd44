"""What an index must do: turn a probe into a shortlist. It never scores or decides."""

import math
import mmap
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from gpusearch.fleet import Fleet
from gpusearch.fleet.parts import Arrays, forms
from gpusearch.gallery import Snapshot
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates


class Shortlist(NamedTuple):
    """Positions in the corpus, the likeliest first; and, if there are any, the index's own scores.

    A higher score is likelier. Scores let `evaluate` apply one cut to all probes.
    """

    positions: np.ndarray
    scores: np.ndarray | None = None


class Corpus:
    """The templates to index, numbered from 0 in order of enrolment, and how they are searched."""

    def __init__(
        self,
        snapshot: Snapshot,
        rows: np.ndarray,
        columns: tuple[str, ...],
        matcher: Matcher,
        fleet: Fleet,
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        self.layout, self.matcher, self.fleet = matcher.layout, matcher, fleet
        self.threads = fleet.threads
        # For temporary files, which are as private as the gallery and may be too large for /tmp.
        self.scratch = snapshot.folder if os.access(snapshot.folder, os.W_OK) else None
        self._snapshot, self._rows, self._columns = snapshot, rows, columns
        self._progress = progress

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self, size: int = 1024) -> Iterator[Templates]:
        """All the templates, in order. Going through them drives the progress bar."""
        for start, batch in enumerate(self._snapshot.batches(size, self._rows, self._columns)):
            yield batch
            self._progress((start * size + len(batch)) / len(self))

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """An array for the index. Under a memory limit it lies in a temporary file."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not (size and self.fleet.budget.is_limited):
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            # Written out, since a full disk would otherwise show as a bus error.
            file.writelines(bytes(min(size - done, 1 << 20)) for done in range(0, size, 1 << 20))
            file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)

    def read_bits(self, positions: np.ndarray) -> Templates:
        """Return the codes and masks at `positions`, in that order."""
        return self._snapshot.take(self._rows[positions], ("codes", "masks"))

    def sample(self, count: int) -> Templates:
        """Up to `count` templates to train on, the same ones every time."""
        chosen = np.random.default_rng(0).choice(self._rows, min(count, len(self)), replace=False)
        batches = self._snapshot.batches(64, np.sort(chosen), self._columns)
        return Templates.concatenate(list(batches))


class Index(ABC):
    """Subclass this to try your own index. One instance serves one searcher.

    Templates that are enrolled after `build` are compared exactly, and deleted ones are dropped
    from shortlists, so an index need not follow the gallery.
    """

    # What `build` reads. With "keypoints" among them, only templates that have some are indexed.
    columns: ClassVar[tuple[str, ...]] = ("codes", "masks", "ids", "subjects", "eyes")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def nbytes(self) -> int:
        """The index's size, for reports. By default, that of its NumPy attributes."""
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    @abstractmethod
    def build(self, corpus: Corpus) -> None: ...

    @abstractmethod
    def shortlist(self, probe: Templates, size: int) -> Shortlist | np.ndarray | None:
        """Return up to `size` positions for one probe, or None to have it compared with all."""


class StoredIndex(Index):
    """An index that a gallery keeps, as plain arrays. Subclasses are dataclasses of settings."""

    kind: ClassVar[str]
    # The settings that `compute` depends on. The others may change from search to search.
    build_settings: ClassVar[tuple[str, ...]] = ()
    # Whether its own settings bound a shortlist's length, whatever size is requested. A search
    # must then query it even at a penetration of 1, where the exact scan replaces the others.
    has_bounded_shortlist: ClassVar[bool] = False

    def build(self, corpus: Corpus) -> None:
        self.attach(self.compute(corpus), corpus)

    def shortlists(self, probes: Templates, size: int) -> Sequence[Shortlist | np.ndarray | None]:
        """An index that asks the fleet does so once for all of these."""
        return [self.shortlist(probe, size) for probe in probes]

    @abstractmethod
    def compute(self, corpus: Corpus) -> Arrays: ...

    @abstractmethod
    def attach(self, arrays: Arrays, corpus: Corpus) -> None:
        """Take up arrays, which may be read-only maps. Raises `ValueError` if they do not fit.

        Some of the corpus's templates may have been erased since: only its length is still good.
        """


def expect(arrays: Arrays, name: str, dtype: type, *shape: int | None) -> np.ndarray:
    """Return a stored array, provided that it has this type and shape. None allows any length."""
    check_form(arrays, name, dtype, *shape)
    return arrays[name]


def check_form(arrays: Arrays, name: str, dtype: type, *shape: int | None) -> None:
    """As `expect` does, without reading the array."""
    found, sides = forms(arrays).get(name, (None, ()))
    if (found, len(sides)) != (dtype, len(shape)) or any(
        want not in (None, side) for want, side in zip(shape, sides, strict=True)
    ):
        raise ValueError(f"its {name} are not as expected")


def likeliest(positions: np.ndarray, scores: np.ndarray, size: int) -> Shortlist:
    """The `size` highest scores. Give positions in rising order, so that the first wins a tie."""
    if len(scores) > size:
        within = np.flatnonzero(scores >= np.partition(scores, -size)[-size])
        positions, scores = positions[within], scores[within]
    order = np.argsort(-scores, kind="stable")[:size]
    return Shortlist(positions[order], scores[order])
