"""Templates as the CPU holds them: the rows where they lie, and tiles for those that recur."""

import threading
from collections.abc import Callable

import numpy as np

from gpusearch.backends.cpu import lanes, tiles
from gpusearch.backends.cpu.tiles import TILE
from gpusearch.memory import spare_bytes

Run = Callable[[Callable[[], None]], None]  # On all threads.

FEWEST_TILES = 4  # Fewer are transposed in no time.
_STEP_BYTES = 1 << 26  # Of tiles, between releases of the rows that they replace.


class Block:
    def __init__(self, codes: np.ndarray, masks: np.ndarray, release: Callable[[], None]) -> None:
        # Mapped shards are read-only, and Numba would compile again for arrays that are not.
        codes.flags.writeable = masks.flags.writeable = False
        self.codes, self.masks, self.tiles = codes, masks, np.empty((0, 0), np.uint32)
        self._release, self._lock, self._unscanned = release, threading.Lock(), len(codes)

    def is_recurring(self, rows: int) -> bool:
        """Note that so many rows are being scanned. True if all have been before."""
        unscanned, self._unscanned = self._unscanned, self._unscanned - rows
        return unscanned <= 0

    def keep_tiles(self, shape: tiles.Geometry, run: Run) -> None:
        """Transpose the rows once and for all, if there is memory to spare."""
        count, words = len(self.codes) // TILE, int(shape.slabs[-1])
        with self._lock:
            if len(self.tiles) or count < FEWEST_TILES:
                return
            # Rings of a few columns would be mostly wrap.
            if count * words > 1.2 * 2 * self.codes.size or 4 * count * words > spare_bytes():
                self._unscanned = 16 * len(self.codes)  # Not to ask again soon.
                return
            kept = lanes.aligned(count * words).reshape(count, words)

            def fill(first: int, stop: int) -> None:
                arguments = self.codes, self.masks, shape, kept[:stop], np.array([first])
                run(lambda: tiles.fill(*arguments, tiles.workspace()))
                self._release()

            for first in range(0, count, step := -(-_STEP_BYTES // (4 * words))):
                fill(first, first + step)
            self.tiles = kept
