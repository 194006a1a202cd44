"""The lines of a tile that each probe adds up in the edge scan.

At the lowest shift, a probe's usable bit disagrees with the line of the other value, and a masked
one hides both lines from the overlap. At each next shift, these counts change only at the edges.
"""

from typing import NamedTuple

import numpy as np

from gpusearch.backends.cpu import tiles
from gpusearch.backends.cpu.counters import GROUP, LEVELS
from gpusearch.backends.cpu.lanes import CHAINS, LANES, WIDTH
from gpusearch.backends.cpu.tiles import FIRST_RUN, WRAP, ZERO, Geometry
from gpusearch.compiled import compiled
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates


class Plan(NamedTuple):
    """A probe has four lists in each slab, by `bounds`.

    Two are for its lowest shift: lines that disagree, and lines that it hides. Two are for the
    steps from there, for the same counts: lines to add and to subtract, in turn.
    """

    shape: Geometry
    order: np.ndarray  # Of each shift from the lowest up, its index in `Matcher.shifts`.
    lines: np.ndarray
    ends: np.ndarray  # For each line in a list of edges, where its run ends, before its wrap.
    bounds: np.ndarray  # (probes, slabs, 5)
    lengths: np.ndarray  # (probes, 4): of each list, over all slabs.

    @property
    def passes(self) -> int:
        """Over the lists of edges, each for `CHAINS` steps."""
        return -(-(len(self.order) - 1) // CHAINS)

    @property
    def cost(self) -> int:
        """The lines that all the probes add for one tile: twice over, if no cache holds a slab."""
        first, stepping = self.lengths.reshape(-1, 2, 2).sum(axis=(0, 2)).tolist()
        is_cached = 4 * self.shape.slabs[1] < 1 << 20
        return (first + stepping * self.passes * CHAINS) * (1 if is_cached else 2)

    @property
    def fits_counters(self) -> bool:
        return bool((self.lengths < np.array([CHAINS, CHAINS, 1, 1]) << LEVELS).all())


def plan(probes: Templates, matcher: Matcher) -> Plan:
    shape, lowest = tiles.geometry(matcher.layout), int(matcher.shifts.min())
    # Each bit as 0, 1 or 2 for masked, in runs: (probes, ring and bit of the cell, columns).
    codes, masks = (bits.reshape(*bits.shape[:3], -1).view(np.uint8) for bits in probes.unpack())
    symbols = np.roll((codes & masks) + 2 * (1 - masks), lowest, axis=2).swapaxes(2, 3)
    symbols = np.ascontiguousarray(symbols).reshape(len(probes), -1, shape.columns)
    lines, ends, bounds = _list_lines(symbols, shape.runs // 2)
    order = matcher.shifts.argsort()
    return Plan(shape, order, lines, ends, bounds, np.diff(bounds).sum(axis=1))


@compiled
def _list_lines(symbols: np.ndarray, slab_runs: int) -> tuple[np.ndarray, ...]:
    probes, runs, columns = symbols.shape
    slabs, pitch = -(-runs // slab_runs), (columns + WRAP) * WIDTH
    bounds, end = np.empty((probes, slabs, 5), np.int64), 0
    # Its tail is slack for the vectors that read the last list.
    lines = np.empty(probes * slabs * (5 * slab_runs * columns + 10 * GROUP) + LANES, np.uint32)
    ends = np.empty_like(lines)
    for probe in range(probes):
        for slab in range(slabs):
            own = symbols[probe, slab * slab_runs : (slab + 1) * slab_runs]
            bounds[probe, slab, 0] = end
            for kind in range(4):
                start = end
                for run in range(2 * len(own)):
                    # Runs of ones come first. They disagree with a 0, and runs of zeros with a 1.
                    wanted, place = 2 if kind % 2 else run % 2, FIRST_RUN + run * pitch
                    if kind < 2:
                        end += _list_bits(own[run // 2], wanted, place, lines[end:])
                    else:
                        count = _list_edges(own[run // 2], wanted, place, lines[end:])
                        ends[end : end + count], end = place + columns * WIDTH, end + count
                # A line less itself is nothing too.
                while (end - start) % (GROUP if kind >= 2 else CHAINS * GROUP):
                    lines[end] = FIRST_RUN if kind >= 2 else ZERO
                    ends[end], end = FIRST_RUN + columns * WIDTH, end + 1
                bounds[probe, slab, kind + 1] = end
    return lines[: end + LANES], ends[: end + LANES], bounds


@compiled
def _list_bits(symbols: np.ndarray, wanted: int, place: int, lines: np.ndarray) -> int:
    count = 0
    for column, symbol in enumerate(symbols):
        lines[count] = place + column * WIDTH
        count += symbol == wanted
    return count


@compiled
def _list_edges(symbols: np.ndarray, wanted: int, place: int, lines: np.ndarray) -> int:
    """A turn brings each column the bit before it. Round a ring, gains and losses alternate."""
    count, was = 0, symbols[-1] == wanted
    swap = 0 if was else 1  # So that a gain comes first in each pair.
    for column, symbol in enumerate(symbols):
        if (symbol == wanted) != was:
            lines[count ^ swap], count, was = place + column * WIDTH, count + 1, not was
    return count
