"""The edge scan: the counts of every shift, without a single popcount.

Iris codes are runs. Turning the probe by one column changes its counts against a template only
where the probe has an edge, by the template's bit there. With templates transposed so that a
register holds one bit of each, that is a short list of registers to add up.
"""

from typing import NamedTuple

import numpy as np

from gpusearch.backends.cpu import counters, lanes, scoring, slices, tiles
from gpusearch.backends.cpu.counters import LEVEL, LEVELS
from gpusearch.backends.cpu.edge_plan import Plan
from gpusearch.backends.cpu.lanes import CHAINS, LANES, WIDTH
from gpusearch.backends.cpu.scoring import PAIR
from gpusearch.backends.cpu.tiles import TILE
from gpusearch.compiled import kernel

# A few probes' counters stay in the second-level cache, but it takes more to pay for making a tile.
PROBES_PER_KEPT_TILE, PROBES_PER_NEW_TILE = 8, 32


class Workspace(NamedTuple):
    """One thread's."""

    filling: tiles.Workspace
    tile: np.ndarray  # For rows that have none kept. It has room for one slab.
    # (probes of a task, the lowest shift and then CHAINS steps each, disagreeing and hidden, words)
    counters: np.ndarray
    adding: counters.Workspace
    sums: np.ndarray  # Of one probe's counters, as a word for each template.
    counts: np.ndarray


def workspace(plan: Plan) -> Workspace:
    shape = min(len(plan.lengths), PROBES_PER_NEW_TILE), 1 + plan.passes, 2, LEVELS * LEVEL
    return Workspace(
        filling=tiles.workspace(),
        tile=lanes.aligned(plan.shape.slabs[1]),
        counters=lanes.aligned(int(np.prod(shape))).reshape(shape),
        adding=counters.workspace(),
        sums=lanes.aligned(CHAINS * (1 + plan.passes) * TILE),
        counts=scoring.workspace(len(plan.order)),
    )


@kernel
def _add_slab(
    slab: np.ndarray,
    number: int,
    probe: int,
    plan: Plan,
    own: np.ndarray,
    space: counters.Workspace,
) -> None:
    if number == 0:
        counters.reset(own)
    bounds, turn = plan.bounds[probe], plan.shape.columns * WIDTH
    for kind in range(4):
        added = 0
        for earlier in range(number):
            added += bounds[earlier, kind + 1] - bounds[earlier, kind]
        start, stop = bounds[number, kind], bounds[number, kind + 1]
        if kind < 2:
            counters.add_lines(slab, plan.lines[start:stop], own[0, kind], added, space)
        else:
            lines, ends = plan.lines[start:stop], plan.ends[start:stop]
            counters.add_edges(slab, lines, ends, turn, own[1:], kind - 2, added, space)


@kernel
def _read_counters(own: np.ndarray, lengths: np.ndarray, sums: np.ndarray) -> None:
    """A template's word in `sums` has the hidden bits in its high half."""
    for index, pair in enumerate(own):
        for kind in range(2):
            counters.settle(pair[kind], lengths[2 + kind] if index else lengths[kind] // CHAINS)
        for chain in range(CHAINS):
            slices.join_bits(pair, chain * WIDTH, LEVEL, sums, (CHAINS * index + chain) * TILE)


@kernel
def _report(
    usable: np.ndarray,
    row: int,
    first: int,
    stop: int,
    probe: int,
    plan: Plan,
    query: scoring.Query,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Report templates `first` to `stop` of a tile, whose template 0 is at `row`."""
    # Subtracting a line adds 1 - line, so each step gains one for each pair of lines.
    excess, hidden_excess = plan.lengths[probe, 2] // 2, plan.lengths[probe, 3] // 2
    for lane in range(first // LANES * LANES, stop, LANES):
        disagreeing, bits = lanes.splat(0), lanes.load(usable, lane)
        for chain in range(CHAINS - 1):
            low, high = lanes.halves(lanes.load(sums, chain * TILE + lane))
            disagreeing, bits = lanes.add(disagreeing, low), lanes.subtract(bits, high)
        for step, index in enumerate(plan.order):
            low, high = lanes.halves(lanes.load(sums, (CHAINS - 1 + step) * TILE + lane))
            disagreeing, bits = lanes.add(disagreeing, low), lanes.subtract(bits, high)
            lanes.store(counts, index * PAIR, disagreeing)
            lanes.store(counts, index * PAIR + LANES, bits)
            disagreeing = lanes.subtract(disagreeing, lanes.splat(excess))
            bits = lanes.add(bits, lanes.splat(hidden_excess))
        scoring.report(counts, row + lane, first - lane, stop - lane, probe, query)


@kernel
def scan(
    codes: np.ndarray,
    masks: np.ndarray,
    start: int,
    stop: int,
    offset: int,
    tasks_taken: np.ndarray,
    query: scoring.Query,
    kept: np.ndarray,
    plan: Plan,
    space: Workspace,
) -> None:
    """Like `popcount.scan`. `kept` has the first tiles of the rows; the rest are made here."""
    shape, slabs = plan.shape, len(plan.shape.words)
    group = PROBES_PER_KEPT_TILE if len(kept) else PROBES_PER_NEW_TILE
    # A group of probes meets all the tiles in turn, so that its lists of lines stay in the cache.
    count = -(-stop // TILE) - start // TILE
    tasks = count * -(-len(plan.lengths) // group)
    following = lanes.claim(tasks_taken, 0)
    while following < tasks:
        task, following = following, lanes.claim(tasks_taken, 0)
        number, coming = start // TILE + task % count, start // TILE + following % count
        first_probe = task // count * group
        probes = min(group, len(plan.lengths) - first_probe)
        row, is_kept = number * TILE, number < len(kept)
        tile = kept[number] if is_kept else space.tile
        if not is_kept:
            tiles.begin(masks, number, tile, space.filling)
        for index in range(slabs):
            slab = tile[shape.slabs[index] if is_kept else TILE :]
            if is_kept:  # The next slab, which may be another tile's, in two halves.
                is_last, size = index + 1 == slabs, shape.slabs[1]
                at = coming * kept.shape[1] if is_last else number * kept.shape[1]
                at += 0 if is_last else shape.slabs[index + 1]
                counters.fetch(kept, at, kept, at + size // 2, size // 2, space.adding)
            else:  # A share of the next task's rows.
                tiles.fill_slab(codes, masks, index, shape, slab, space.filling)
                share = TILE * codes.shape[1] // slabs
                at = coming * TILE * codes.shape[1] + index * share
                counters.fetch(codes, at, masks, at, share, space.adding)
            for probe in range(first_probe, first_probe + probes):
                own = space.counters[probe - first_probe if slabs > 1 else 0]
                _add_slab(slab, index, probe, plan, own, space.adding)
                if index + 1 == slabs:
                    _read_counters(own, plan.lengths[probe], space.sums)
                    lane, end = max(start - row, 0), min(stop - row, TILE)
                    _report(
                        tile, offset + row, lane, end, probe, plan, query, space.sums, space.counts
                    )
