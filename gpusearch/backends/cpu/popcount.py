"""The plain kernel: masked Hamming distances by vector popcounts, straight from packed rows.

The words of `LANES` templates are transposed, so that a vector holds the same word of all of them.
A probe's words are then scalars, each lane sums its own template's counts, and nothing is ever
added across lanes.
"""

from typing import NamedTuple

import numpy as np

from gpusearch.backends.cpu import lanes, scoring, slices
from gpusearch.backends.cpu.lanes import LANES, WIDTH
from gpusearch.backends.cpu.scoring import PAIR
from gpusearch.compiled import inlined, kernel
from gpusearch.layout import CHUNK_BYTES

CHUNK = CHUNK_BYTES // 4  # Words that meet every shift while they are in the first-level cache.
PROBES_PER_TASK = 32  # Enough to pay for a transposition; few enough to share a small gallery out.


class Workspace(NamedTuple):
    """One thread's."""

    starts: np.ndarray
    words: np.ndarray  # For each word of a row, a vector of codes and one of masks.
    counts: np.ndarray


def workspace(words: int, shifts: int) -> Workspace:
    starts = np.empty(WIDTH, np.int64)
    return Workspace(starts, lanes.aligned(words * PAIR), scoring.workspace(shifts))


@kernel
def _fill(codes: np.ndarray, masks: np.ndarray, first: int, last: int, space: Workspace) -> None:
    """Transpose rows `first` to `last`. Lanes past them repeat the last."""
    words, starts, target = codes.shape[1], space.starts, space.words
    for lane in range(0, LANES, WIDTH):
        for row in range(WIDTH):
            starts[row] = min(first + lane + row, last) * words
        for word in range(0, words, WIDTH):
            slices.transpose_words(codes, starts, word, target, word * PAIR + lane, PAIR)
            slices.transpose_words(masks, starts, word, target, word * PAIR + lane + LANES, PAIR)


@inlined
def _count_chunk(
    words: np.ndarray, rotation: np.ndarray, chunk: int, counts: np.ndarray, at: int
) -> None:
    """Add a chunk's disagreeing and compared bits, at one shift, to `counts[at:]`."""
    disagreeing = bits = lanes.splat(0)
    for step in range(CHUNK):
        word = np.uint64(chunk + step)  # Unsigned, or Numba would allow for a negative index.
        code, mask = lanes.load(words, word * PAIR), lanes.load(words, word * PAIR + LANES)
        usable = lanes.and_(mask, lanes.splat(rotation[1, word]))
        differing = lanes.and_(usable, lanes.xor(code, lanes.splat(rotation[0, word])))
        disagreeing, bits = lanes.tally(disagreeing, differing), lanes.tally(bits, usable)
    disagreeing, bits = lanes.total(disagreeing), lanes.total(bits)
    if chunk:
        disagreeing = lanes.add(disagreeing, lanes.load(counts, at))
        bits = lanes.add(bits, lanes.load(counts, at + LANES))
    lanes.store(counts, at, disagreeing)
    lanes.store(counts, at + LANES, bits)


@kernel
def _count(
    codes: np.ndarray, masks: np.ndarray, ahead: int, rotations: np.ndarray, space: Workspace
) -> None:
    """Count one probe at every shift. Meanwhile fetch the rows from `ahead` on, unless it is -1."""
    words, shifts = codes.shape[1], len(rotations)
    fetching, fetched = ahead * words, (ahead + LANES) * words if ahead >= 0 else -words
    lines_per_step = -(-LANES // shifts)
    for chunk in range(0, words, CHUNK):
        for index in range(shifts):
            if fetching < fetched:
                for _ in range(lines_per_step):
                    lanes.prefetch(codes, fetching)
                    lanes.prefetch(masks, fetching)
                    fetching += CHUNK
            _count_chunk(space.words, rotations[index], chunk, space.counts, index * PAIR)


@kernel
def scan(
    codes: np.ndarray,
    masks: np.ndarray,
    start: int,
    stop: int,
    offset: int,
    tasks_taken: np.ndarray,
    query: scoring.Query,
    rotations: np.ndarray,
    space: Workspace,
) -> None:
    """Report the pairs of rows `start` to `stop`. Threads share the work by `tasks_taken`."""
    groups = -(-len(rotations) // PROBES_PER_TASK)
    tasks = -(-(stop - start) // LANES) * groups
    following = lanes.claim(tasks_taken, 0)
    while following < tasks:
        task, following = following, lanes.claim(tasks_taken, 0)
        first, ahead = start + task // groups * LANES, start + following // groups * LANES
        _fill(codes, masks, first, stop - 1, space)
        first_probe = task % groups * PROBES_PER_TASK
        for probe in range(first_probe, min(first_probe + PROBES_PER_TASK, len(rotations))):
            _count(codes, masks, ahead, rotations[probe], space)
            scoring.report(space.counts, offset + first, 0, stop - first, probe, query)
            ahead = -1
