"""Templates as the edge scan reads them: `TILE` at a time, with their bits transposed.

A *line* is a register that holds one bit position of all of a tile's templates. A *run* is the
lines round one ring, for one bit of a cell: either "usable and 1" or "usable and 0". A *slab* is
the runs of a few rings. A tile is its templates' usable bits, then its slabs. Places count words.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpusearch.backends.cpu import lanes, slices
from gpusearch.backends.cpu.lanes import CHAINS, WIDTH
from gpusearch.compiled import inlined, kernel
from gpusearch.layout import Layout

TILE = 32 * WIDTH
WRAP = CHAINS - 1  # Lines that a run repeats at its end, since each chain reads the next.
ZERO, FIRST_RUN = 0, 2 * WIDTH  # In a slab. Between them, a line takes other slabs' bits.
_SLAB_BITS = 2048  # A slab then stays in the second-level cache for all probes.
_STRIDE = TILE + WIDTH  # Not a power of two, so that words fall in different sets of the cache.


class Geometry(NamedTuple):
    columns: int
    runs: int  # In a full slab.
    slabs: np.ndarray  # Where each starts in a tile; and last, the tile's size.
    words: np.ndarray  # Each slab's first and last word of a packed row.
    places: np.ndarray  # (slabs, ones and zeros, bits from the slab's first word on, low first)


class Workspace(NamedTuple):
    """One thread's."""

    starts: np.ndarray
    words: np.ndarray  # Codes, then masks: (word, 32 registers).


def workspace() -> Workspace:
    return Workspace(np.empty(TILE, np.int64), lanes.aligned(2 * WIDTH * _STRIDE))


@lru_cache(maxsize=16)
def geometry(layout: Layout) -> Geometry:
    rings, columns = layout.shape[:2]
    ring_bits, run = layout.bits // rings, (columns + WRAP) * WIDTH
    cell, slab_rings = ring_bits // columns, min(max(_SLAB_BITS // ring_bits, 1), rings)
    firsts = np.arange(0, layout.bits, slab_rings * ring_bits)
    stops = np.minimum(firsts + slab_rings * ring_bits, layout.bits)
    slabs = np.cumsum([TILE, *(FIRST_RUN + 2 * (stops - firsts) // columns * run)])
    words = np.stack([firsts // TILE, -(-stops // TILE)], axis=1) * WIDTH
    # Bytes are packed high bit first, and words are little-endian.
    bits = 32 * words[:, :1] + (np.arange(32 * np.diff(words).max()) ^ 7)
    ring, column, part = np.unravel_index(
        bits % (slab_rings * ring_bits), (slab_rings, columns, cell)
    )
    ones = FIRST_RUN + 2 * (ring * cell + part) * run + column * WIDTH
    is_own = (firsts[:, None] <= bits) & (bits < stops[:, None])
    places = np.stack([np.where(is_own, at, WIDTH) for at in (ones, ones + run)], axis=1)
    return Geometry(columns, 2 * slab_rings * cell, slabs, words, places.astype(np.int32))


@kernel
def begin(masks: np.ndarray, number: int, tile: np.ndarray, space: Workspace) -> None:
    """Choose the rows of the tile with this number. Lanes past the last row repeat it."""
    for lane in range(TILE):
        row = min(number * TILE + lane, len(masks) - 1)
        space.starts[lane], tile[lane] = row * masks.shape[1], _count_bits(masks[row])


@inlined
def _count_bits(words: np.ndarray) -> int:
    bits = 0
    for word in range(len(words)):
        bits += lanes.count_bits(np.uint64(words[word]))
    return bits


@kernel
def fill_slab(
    codes: np.ndarray,
    masks: np.ndarray,
    number: int,
    shape: Geometry,
    slab: np.ndarray,
    space: Workspace,
) -> None:
    words, first_word, mask_at = space.words, shape.words[number, 0], WIDTH * _STRIDE
    for word in range(first_word, shape.words[number, 1], WIDTH):
        for row in range(0, TILE, WIDTH):
            slices.transpose_words(codes, space.starts[row:], word, words, row, _STRIDE)
            slices.transpose_words(masks, space.starts[row:], word, words, mask_at + row, _STRIDE)
        for step in range(WIDTH):
            for zeros in range(2):
                places = shape.places[number, zeros, 32 * (word + step - first_word) :]
                at = step * _STRIDE
                slices.slice_bits(words, at, mask_at + at, -zeros, slab, places)
    slab[ZERO : ZERO + WIDTH] = 0
    size, turn = shape.slabs[number + 1] - shape.slabs[number], shape.columns * WIDTH
    for start in range(FIRST_RUN, size, turn + WRAP * WIDTH):
        for at in range(start, start + WRAP * WIDTH, WIDTH):
            lanes.store(slab, at + turn, lanes.load_register(slab, at))


@kernel
def fill(
    codes: np.ndarray,
    masks: np.ndarray,
    shape: Geometry,
    tiles: np.ndarray,
    taken: np.ndarray,
    space: Workspace,
) -> None:
    """Fill whole tiles, from number `taken[0]` on. Threads share the work by `taken`."""
    while True:
        number = lanes.claim(taken, 0)
        if number >= len(tiles):
            return
        begin(masks, number, tiles[number], space)
        for slab in range(len(shape.words)):
            fill_slab(codes, masks, slab, shape, tiles[number, shape.slabs[slab] :], space)
