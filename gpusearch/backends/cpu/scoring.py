"""From counts to hits, for both of the CPU's kernels."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from gpusearch.backends.cpu import lanes
from gpusearch.backends.cpu.lanes import LANES, operation
from gpusearch.compiled import inlined, kernel
from gpusearch.scoring import GATE_SCALE

PAIR = 2 * LANES  # Counts are, for each shift, a vector of disagreeing bits and one of compared.
_INFINITY = int(np.float32(np.inf).view(np.uint32))
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class Query(NamedTuple):
    """How probes are scored, and where their pairs go: to the `histogram`, if it is not empty."""

    shifts: np.ndarray
    constants: np.ndarray  # Viewed as uint32, like the gains.
    gains: np.ndarray
    gates: np.ndarray
    limits: np.ndarray
    hits: np.ndarray
    found: np.ndarray  # It counts on when the hits are full.
    edges: np.ndarray
    overlap_step: int
    histogram: np.ndarray


def workspace(shifts: int) -> np.ndarray:
    """Room for the counts of `LANES` templates, and after them for scores and their shifts."""
    return lanes.aligned((shifts + 1) * PAIR)


@inlined
def report(counts: np.ndarray, row: int, first: int, stop: int, probe: int, query: Query) -> None:
    """Report lanes `first` to `stop` of the counts. Lane 0 is the template at `row`."""
    slope, cut = query.gates[probe, 0], query.gates[probe, 1]
    widest = _margin(counts, 0, slope)
    for index in range(1, len(query.shifts)):
        widest = lanes.greater(widest, _margin(counts, index * PAIR, slope))
    passed = lanes.at_least(widest, lanes.splat(cut))
    if passed:
        _score_lanes(counts, probe, query)
        _report_lanes(counts, passed, row, first, stop, probe, query)


@inlined
def _margin(counts: np.ndarray, at: int, slope: int) -> Any:
    """See `Matcher.gates`."""
    allowed = lanes.multiply(lanes.load(counts, at + LANES), lanes.splat(slope))
    return lanes.subtract(allowed, lanes.multiply(lanes.load(counts, at), lanes.splat(GATE_SCALE)))


@kernel
def _score_lanes(counts: np.ndarray, probe: int, query: Query) -> None:
    """Leave each lane's best score and its shift's index, of the shifts that may hold a hit."""
    slope, cut, spare = query.gates[probe, 0], query.gates[probe, 1], len(query.shifts) * PAIR
    pivot, lowest, highest = query.constants[0], query.constants[1], query.constants[2]
    best, chosen = lanes.splat(_INFINITY), lanes.splat(0)
    for index in range(len(query.shifts)):
        at = index * PAIR
        if not lanes.at_least(_margin(counts, at, slope), lanes.splat(cut)):
            continue
        for lane in range(LANES):
            counts[np.uint64(spare + lane)] = query.gains[counts[np.uint64(at + LANES + lane)]]
        disagreeing, bits = lanes.load(counts, at), lanes.load(counts, at + LANES)
        scores = _scores(disagreeing, bits, lanes.load(counts, spare), pivot, lowest, highest)
        best, chosen = _closer(best, chosen, scores, lanes.splat(index))
    lanes.store(counts, spare, best)
    lanes.store(counts, spare + LANES, chosen)


@kernel
def _report_lanes(
    counts: np.ndarray, passed: np.uint64, row: int, first: int, stop: int, probe: int, query: Query
) -> None:
    spare, (_, overlaps, width) = len(query.shifts) * PAIR, query.histogram.shape
    while passed:
        lane, passed = lanes.lowest_bit(passed), passed & (passed - np.uint64(1))
        score, index = (
            np.uint32(counts[spare + lane]).view(np.float32),
            counts[spare + LANES + lane],
        )
        if not first <= lane < stop or score > query.limits[probe] or score == np.inf:
            continue
        bits = counts[index * PAIR + LANES + lane]
        if overlaps:
            line = probe * overlaps + min(np.int64(bits) // query.overlap_step, overlaps - 1)
            cell = line * width + _edges_below(query.edges, score)
            lanes.claim(query.histogram, cell)
            continue
        slot = lanes.claim(query.found, 0)
        if slot < len(query.hits):
            hit = query.hits[slot]
            hit.probe, hit.row, hit.score, hit.shift = probe, row + lane, score, query.shifts[index]
            hit.disagreeing, hit.bits = counts[index * PAIR + lane], bits


@inlined
def _edges_below(edges: np.ndarray, score: float) -> int:
    """A binary search without branches, which would be guessed wrong half of the time."""
    low, size = 0, len(edges) + 1
    while size > 1:
        half = size >> 1
        low += half * (edges[np.uint64(low + half - 1)] < score)
        size -= half
    return low


@operation(lanes.lanes)
def _scores(builder: Any, disagreeing: Any, bits: Any, gains: Any, *constants: Any) -> Any:
    """`Matcher.scores`, bit for bit. Floats come and go as their 32 bits."""
    vectors = gains, *(lanes.repeat(builder, constant, gains.type) for constant in constants)
    gain, pivot, lowest, highest = (builder.bitcast(vector, _FLOATS) for vector in vectors)
    distance = builder.fdiv(builder.sitofp(disagreeing, _FLOATS), builder.sitofp(bits, _FLOATS))
    score = builder.fsub(pivot, builder.fmul(builder.fsub(pivot, distance), gain))
    for beyond, end in ("<", lowest), (">", highest):  # Keeps NaN.
        score = builder.select(builder.fcmp_ordered(beyond, score, end), end, score)
    return builder.bitcast(score, gains.type)


@operation(lanes.two)
def _closer(builder: Any, best: Any, chosen: Any, scores: Any, index: Any) -> tuple[Any, Any]:
    """An earlier shift keeps a tie, and NaN never wins."""
    wins = builder.fcmp_ordered("<", *(builder.bitcast(v, _FLOATS) for v in (scores, best)))
    return builder.select(wins, scores, best), builder.select(wins, index, chosen)
