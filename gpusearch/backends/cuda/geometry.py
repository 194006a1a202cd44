"""The order of a template's bits on the device, in which a rotation is an offset.

A track is one bit of a ring's cell, followed through `segment_units` consecutive columns. A segment
is 128 tracks, and its unit `u` holds each of them `u` columns after its start. So the next unit of
a probe is also the same unit at the next shift, and one wrapped copy of it serves all shifts.
A population count ignores the order of bits, so the choice of tracks does not affect any score.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpusearch.layout import CHUNK_BYTES, Layout

UNIT_BITS = 128
CHUNK_UNITS = 8 * CHUNK_BYTES // UNIT_BITS


class Geometry(NamedTuple):
    """A row takes exactly as many bytes on the device as it does in a shard."""

    ring_count: int
    column_count: int
    cell_bits: int
    row_bytes: int
    segment_units: int
    supports_wrapping: bool  # If not, these columns are not the layout's, and probes are rotated.

    @property
    def unit_count(self) -> int:
        return 8 * self.row_bytes // UNIT_BITS

    @property
    def segment_count(self) -> int:
        return self.unit_count // self.segment_units

    def build_tracks(self) -> np.ndarray:
        """Return the `Track` structs of convert.cu: int32 of shape (segment_count * 128, 2)."""
        rings, first_columns, cell_indices = np.meshgrid(
            np.arange(self.ring_count),
            np.arange(0, self.column_count, self.segment_units),
            np.arange(self.cell_bits),
            indexing="ij",
        )
        first_bits = rings * self.column_count * self.cell_bits + cell_indices
        tracks = np.full((self.segment_count * UNIT_BITS, 2), (-1, 0), np.int32)
        tracks[: first_bits.size, 0] = first_bits.ravel()
        tracks[: first_bits.size, 1] = first_columns.ravel()
        return tracks


@lru_cache(maxsize=64)
def choose_geometry(layout: Layout) -> Geometry:
    """Use the longest segments that add no padding. They make the wrapped probe smallest."""
    ring_count, column_count = layout.shape[:2]
    cell_bits = layout.bits // (ring_count * column_count)
    if column_count % CHUNK_UNITS:
        padded_ring_count = 8 * layout.row_bytes // CHUNK_UNITS
        return Geometry(padded_ring_count, CHUNK_UNITS, 1, layout.row_bytes, CHUNK_UNITS, False)
    unit_count = 8 * layout.row_bytes // UNIT_BITS
    # Segments of one chunk always qualify.
    segment_units = max(
        length
        for length in range(CHUNK_UNITS, unit_count + 1, CHUNK_UNITS)
        if column_count % length == 0 and unit_count % length == 0
    )
    return Geometry(ring_count, column_count, cell_bits, layout.row_bytes, segment_units, True)
