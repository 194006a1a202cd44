"""Bit-sliced counters: carry-save sums of lines, at two logic instructions a line.

A counter is `CHAINS` side by side, for so many shifts or parts of a list. Each of its levels is a
plane of bits and a carry that waits for a second one. Which carries wait is the same for all
templates, and follows from `added`: how many lines each chain has had.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusearch.backends.cpu import lanes, slices
from gpusearch.backends.cpu.lanes import CHAINS, LANES, WIDTH
from gpusearch.compiled import inlined, kernel

GROUP = 16  # Lines that are added at once.
LEVELS = 16
LEVEL = 2 * LANES  # Words.
_BLOCK = 1024 // WIDTH  # Lines that go through all shifts while in the first-level cache.
_FETCH_BYTES = 2 * LANES  # Of each stream, for every four entries: about what they use up.


class Workspace(NamedTuple):
    """One thread's."""

    lines: np.ndarray  # A block of them, at the shifts in hand.
    # Two streams of memory to fetch between additions: the next address of the first, its last, and
    # the distance to the second.
    ahead: np.ndarray


def workspace() -> Workspace:
    return Workspace(lanes.aligned(_BLOCK), np.zeros(3, np.int64))


@inlined
def fetch(
    first: np.ndarray, at: int, second: np.ndarray, second_at: int, words: int, space: Workspace
) -> None:
    """Fetch so many words of each array during the next additions."""
    ahead, start = space.ahead, np.int64(first.ctypes.data) + 4 * at
    ahead[0], ahead[1] = start, start + 4 * words
    ahead[2] = np.int64(second.ctypes.data) + 4 * second_at - start


@inlined
def reset(counters: np.ndarray) -> None:
    for at in range(0, counters.size, LEVEL):
        lanes.store(counters, at, lanes.splat(0))


@inlined
def settle(counter: np.ndarray, added: int) -> None:
    """Add the waiting carries in, which leaves plain binary numbers in the planes."""
    carry, level = lanes.splat(0), 4
    while added >> level:
        at = level * LEVEL
        waiting = lanes.load(counter, at + LANES) if added >> level & 1 else lanes.splat(0)
        carry, plane = slices.full_add(lanes.load(counter, at), waiting, carry)
        lanes.store(counter, at, plane)
        level += 1


@inlined
def _fetch_some(at: int, stop: int, distance: int) -> int:
    """Little and often, at about the memory's pace. A burst would stall the additions."""
    for line in range(0, _FETCH_BYTES, 64):
        lanes.prefetch_address(at + line)
        lanes.prefetch_address(at + line + distance)
    return min(at + _FETCH_BYTES, stop)  # A branch would make the compiler spill the sums.


def _adder(load_two: Any, add_pair: Any) -> Any:
    @inlined
    def add_four(slab: np.ndarray, lines: np.ndarray, at: int, ones: Any, twos: Any) -> Any:
        a, b = load_two(slab, lines, at)
        first, ones = add_pair(ones, a, b)
        a, b = load_two(slab, lines, at + 2)
        second, ones = add_pair(ones, a, b)
        carry, twos = slices.full_add(twos, first, second)
        return carry, ones, twos

    @inlined
    def add(
        slab: np.ndarray,
        lines: np.ndarray,
        count: int,
        counter: np.ndarray,
        added: int,
        ahead: np.ndarray,
    ) -> None:
        """Add `count` entries, a multiple of GROUP."""
        # Three levels fill the registers.
        ones, twos = lanes.load(counter, 0), lanes.load(counter, LEVEL)
        fours = lanes.load(counter, 2 * LEVEL)
        cursor, stop, distance = ahead[0], ahead[1], ahead[2]
        for at in range(0, count, GROUP):
            a, ones, twos = add_four(slab, lines, at, ones, twos)
            cursor = _fetch_some(cursor, stop, distance)
            b, ones, twos = add_four(slab, lines, at + 4, ones, twos)
            cursor = _fetch_some(cursor, stop, distance)
            first, fours = slices.full_add(fours, a, b)
            a, ones, twos = add_four(slab, lines, at + 8, ones, twos)
            cursor = _fetch_some(cursor, stop, distance)
            b, ones, twos = add_four(slab, lines, at + 12, ones, twos)
            cursor = _fetch_some(cursor, stop, distance)
            second, fours = slices.full_add(fours, a, b)
            carry, eights = slices.full_add(lanes.load(counter, 3 * LEVEL), first, second)
            lanes.store(counter, 3 * LEVEL, eights)
            high, waiting = 4 * LEVEL, added + at >> 4
            while waiting & 1:
                carry, plane = slices.full_add(
                    lanes.load(counter, high), lanes.load(counter, high + LANES), carry
                )
                lanes.store(counter, high, plane)
                high, waiting = high + LEVEL, waiting >> 1
            lanes.store(counter, high + LANES, carry)
        ahead[0] = cursor
        lanes.store(counter, 0, ones)
        lanes.store(counter, LEVEL, twos)
        lanes.store(counter, 2 * LEVEL, fours)

    return add


_add_parts = _adder(slices.gather_two, slices.full_add)
_add_pairs = _adder(slices.load_two, slices.full_subtract)


@kernel
def add_lines(
    slab: np.ndarray, lines: np.ndarray, counter: np.ndarray, added: int, space: Workspace
) -> None:
    """Add lines after `added` others, an equal part of them to each chain."""
    _add_parts(slab, lines, len(lines) // CHAINS, counter, added // CHAINS, space.ahead)


@kernel
def add_edges(
    slab: np.ndarray,
    lines: np.ndarray,
    ends: np.ndarray,
    turn: int,
    counters: np.ndarray,
    kind: int,
    added: int,
    space: Workspace,
) -> None:
    """Add and subtract lines in turn, each one line further round its run for each next shift."""
    for start in range(0, len(lines), _BLOCK):
        count = min(_BLOCK, len(lines) - start)
        for index in range(len(counters)):
            for at in range(0, count, LANES):
                places = lanes.add(lanes.load(lines, start + at), lanes.splat(index * LANES))
                lanes.store(space.lines, at, lanes.wrap(places, lanes.load(ends, start + at), turn))
            _add_pairs(slab, space.lines, count, counters[index, kind], added + start, space.ahead)
