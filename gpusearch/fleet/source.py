"""Templates as they lie on the host, before any device has them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpusearch.gallery.shard import Shard
from gpusearch.templates import Templates

BITS = "codes", "masks"
_STEP_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Source:
    """Some rising rows of a shard, or of templates in memory."""

    origin: Shard | Templates
    rows: range | np.ndarray

    @classmethod
    def of(cls, origin: Shard | Templates) -> Self:
        return cls(origin, range(origin.rows if isinstance(origin, Shard) else len(origin)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return len(self) * self.template_bytes

    @property
    def template_bytes(self) -> int:
        return 2 * self.origin.layout.row_bytes

    def cut(self, start: int, stop: int) -> "Source":
        return Source(self.origin, self.rows[start:stop])

    def pick(self, places: np.ndarray) -> "Source":
        rows = self.rows
        return Source(self.origin, places + rows.start if isinstance(rows, range) else rows[places])

    def verify(self, *, keep_mapped: bool) -> None:
        """Checksums cover whole shards, so one is not kept mapped for a part of it."""
        if isinstance(shard := self.origin, Shard):
            for name in BITS:
                shard.verify(name, keep_mapped=keep_mapped and len(self) == shard.rows)

    def read(self, *, keep_mapped: bool = True) -> Templates:
        """The codes and masks, verified. A run of rows stays where it lies; others are copied.

        Touching one row maps up to 2 MB. Unless told to `keep_mapped`, a copy gives that up.
        """
        origin, rows = self.origin, self.rows
        if keep_mapped or isinstance(rows, range):
            read = origin.read if isinstance(origin, Shard) else origin.column
            return Templates(origin.layout, {name: read(name)[self._chosen] for name in BITS})
        parts, steps = [], rows // -(-_STEP_BYTES // self.template_bytes)
        for near in np.split(rows, np.flatnonzero(np.diff(steps)) + 1):
            parts.append((part := Source(origin, near)).read())
            part.release()
        return Templates.concatenate(parts)

    @property
    def _chosen(self) -> slice | np.ndarray:
        rows = self.rows
        return slice(rows.start, rows.stop) if isinstance(rows, range) else rows

    def release(self) -> None:
        """Take whatever `read` has mapped out of this process's memory."""
        if isinstance(self.origin, Shard) and len(self):
            self.origin.release_bits(int(self.rows[0]), int(self.rows[-1]) + 1)
