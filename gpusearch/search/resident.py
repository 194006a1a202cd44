"""One generation of a gallery, as a fleet holds it."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.fleet import Fleet, Query, Source
from gpusearch.fleet.pieces import Block
from gpusearch.gallery import Snapshot
from gpusearch.gallery.shard import Shard
from gpusearch.scoring import Matcher
from gpusearch.search.decisions import Calibration, picks_of
from gpusearch.search.norms import Norms
from gpusearch.templates import Templates

LABELS = "ids", "subjects", "eyes"


class Resident:
    """Verifies and loads the snapshot's shards, but for those that are `loaded` already."""

    def __init__(
        self, snapshot: Snapshot, fleet: Fleet, matcher: Matcher, loaded: Mapping[Shard, Block]
    ) -> None:
        self.snapshot, self.fleet, self.matcher = snapshot, fleet, matcher
        new = [shard for shard in snapshot.shards if shard not in loaded]
        self.blocks = {**loaded, **dict(zip(new, fleet.load([*map(Source.of, new)]), strict=True))}
        for shard in new:
            for name in shard.extents.keys() & LABELS:
                shard.verify(name, keep_mapped=False)

    def query(self, probes: Templates) -> Query:
        return self.fleet.query(self.matcher, probes)

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self.snapshot, self.matcher, self.fleet, self.everything)

    @cached_property
    def norms(self) -> Norms:
        return Norms(self.calibration, self.everything)

    @cached_property
    def everything(self) -> list[Span]:
        shards = zip(self.snapshot.shards, self.snapshot.offsets.tolist(), strict=False)
        return [Span(self.blocks[shard], 0, shard.rows, offset) for shard, offset in shards]

    def spans(self, rows: np.ndarray) -> Iterator[Span]:
        """Cover rising rows with a span for each run of them."""
        for index, _, within in self.snapshot.by_shard(rows):
            for run in np.split(within, np.flatnonzero(np.diff(within) > 1) + 1):
                yield self.everything[index]._replace(start=int(run[0]), stop=int(run[-1]) + 1)

    def gather(self, rows: np.ndarray) -> Span:
        """Copy rising rows into a block of their own, in which they are numbered from 0."""
        assert (rows[1:] >= rows[:-1]).all()
        picks = picks_of(self.snapshot, self.everything, rows)
        return Span(self.fleet.gather(picks), 0, len(rows))
