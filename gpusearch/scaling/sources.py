"""Where an experiment's templates and probes come from."""

import logging
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from gpusearch.errors import GalleryError, InputError
from gpusearch.evaluation.truth import Truth, check_labelled, without_enrolled
from gpusearch.gallery import Gallery
from gpusearch.gallery.manifest import checksum
from gpusearch.parallel import parallel_map
from gpusearch.search.ranking import check_probes
from gpusearch.synthetic import Population
from gpusearch.templates import Templates

log = logging.getLogger(__name__)

_FIRST_STRANGER = 1 << 40  # An eye that no gallery reaches.
_LABEL_BYTES = 64  # A synthetic template's id, subject, sequence number and place by id, at most.
_BATCH_BITS = 1 << 23


class Source(ABC):
    """A gallery that can be cut to any size, and the probes that go with all of them."""

    path: Path
    probes: Templates
    is_stranger: np.ndarray  # Has no mate at any size.
    mate_rows: np.ndarray  # Every subset starts with these, so that the same probes are mated.
    default_sizes: tuple[int, ...]
    identity: dict[str, Any]  # Differs between any two sources.
    left_out = 0  # Probes that are themselves enrolled.
    padding_count = 0  # Templates with no subject.

    @abstractmethod
    def bytes_to_write(self, size: int) -> int:
        """The disk that `provide` would take. Refuses a size that cannot be provided."""

    @abstractmethod
    def provide(self, size: int) -> None:
        """See that the gallery has at least `size` templates, and that they are still the same."""


class Synthetic(Source):
    default_sizes = 10_000, 100_000, 1_000_000

    def __init__(self, path: Path, layout: str, seed: int, probes: int) -> None:
        self.path, self._eyes = path, Population(layout, seed=seed)
        self.mate_rows = np.arange(probes)
        eyes = np.concatenate([self.mate_rows, self.mate_rows + _FIRST_STRANGER])
        self.probes, self.is_stranger = self._eyes.templates(eyes, sample=1), eyes >= probes
        self.identity = {"gallery": None, "layout": str(layout), "seed": int(seed), "mates": probes}

    def bytes_to_write(self, size: int) -> int:
        made = len(Gallery.open(self.path)) if Gallery.exists(self.path) else 0
        return max(size - made, 0) * (2 * self._eyes.layout.row_bytes + _LABEL_BYTES)

    def provide(self, size: int) -> None:
        gallery = Gallery.create(self.path, layout=self._eyes.layout, exist_ok=True)
        step = _BATCH_BITS // gallery.layout.bits
        if (made := len(gallery)) < size:
            log.info("Making synthetic templates, from %s to %s.", f"{made:,}", f"{size:,}")
        while made < size:  # A commit for each shard, so that an interruption costs one at most.
            eyes = range(made, min(made + gallery.snapshot().manifest.shard_rows, size))
            batches = (eyes[at : at + step] for at in range(0, len(eyes), step))
            gallery.enroll(parallel_map(self._eyes.templates, batches), min_bits=0)
            gallery, made = Gallery.open(self.path), eyes.stop  # Lets go of the mapped shards.


class Enrolled(Source):
    """The user's own gallery, which is only ever read."""

    def __init__(self, gallery: Gallery | str | os.PathLike[str], probes: Templates) -> None:
        self.path = (gallery if isinstance(gallery, Gallery) else Gallery.open(gallery)).path
        snapshot = Gallery.open(self.path).snapshot()
        self.size, self._shards = len(snapshot), snapshot.manifest.shards
        self._calibration = snapshot.manifest.calibration
        check_probes(probes, snapshot.manifest.layout)
        check_labelled(probes)
        self.probes, enrolled = without_enrolled(snapshot, probes)
        self.left_out = len(enrolled)
        truth = Truth(snapshot, self.probes)
        self.mate_rows = truth.mate_rows(np.arange(len(self.probes)))
        self.padding_count = self.size - int(truth.is_real.sum())
        self.is_stranger = ~np.isin(np.arange(len(self.probes)), truth.mated)
        self.default_sizes = tuple(sorted({max(self.size // part, 1) for part in (100, 10, 1)}))
        columns = map(self.probes.column, ("codes", "masks", "subjects", "eyes"))
        self.identity = {
            "gallery": checksum(repr([(s.name, s.deleted) for s in self._shards]).encode()),
            "probes": checksum(b"".join(column.tobytes() for column in columns)),
            "calibration": self._calibration and checksum(repr(self._calibration).encode()),
        }

    def bytes_to_write(self, size: int) -> int:
        if size > self.size:
            raise InputError(
                f"{self.path} has {self.size:,} templates, not {size:,}; give a smaller --size"
            )
        return 0

    def provide(self, size: int) -> None:
        manifest = Gallery.open(self.path).snapshot().manifest
        if (manifest.shards, manifest.calibration) != (self._shards, self._calibration):
            raise GalleryError(f"{self.path} changed meanwhile; start again with another --out")
