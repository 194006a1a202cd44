"""Inverted lists as one machine holds them, and the scan for entries close to a probe's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpusearch.backends.cpu import lanes
from gpusearch.compiled import compiled
from gpusearch.indexes.contract import Arrays

ANGLES = 256
SECTOR = 16  # Angles.
SECTORS = ANGLES // SECTOR
_WORTH_A_THREAD = 100_000  # Entries of the lookups' own sectors.
_AHEAD = 8  # Lookups for which memory is fetched before it is needed.
_ARRAYS = "starts", "places", "signatures"

MATCH = np.dtype([("position", "u4"), ("lookup", "u2"), ("turn", "u1"), ("distance", "u1")])


class Features(NamedTuple):
    """A probe's have a row for each feature and a column for each word that it is looked up under.

    They may cross a network, so what a row shares takes only one column, and types are narrow.
    """

    words: np.ndarray
    angles: np.ndarray  # From 0 to ANGLES.
    signatures: np.ndarray  # uint32 or uint64.


class Lists:
    """Those of all templates, or a `cut` of them."""

    def __init__(self, arrays: Arrays, threads: int) -> None:
        self._arrays = [arrays[name].view() for name in _ARRAYS]
        for array in self._arrays:
            array.flags.writeable = False  # As when mapped, so that Numba compiles once.
        # Starting threads for each probe would take as long as its scan.
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)

    def matches(self, lookups: Features, reach: int, radius: int) -> np.ndarray:
        def flat(field: np.ndarray, dtype: DTypeLike) -> np.ndarray:
            return np.broadcast_to(field, lookups.words.shape).astype(dtype, order="C").ravel()

        words, angles = flat(lookups.words, np.int64), flat(lookups.angles, np.int64)
        signatures = flat(lookups.signatures, lookups.signatures.dtype)

        def scan(part: slice) -> np.ndarray:
            wanted = words[part], angles[part], signatures[part]
            found = _scan(*self._arrays, *wanted, reach, radius)
            found["lookup"] += part.start
            return found

        starts, places, _ = self._arrays
        entries = len(words) * len(places) // len(starts)
        size = max(-(-len(words) // min(self._threads, entries // _WORTH_A_THREAD + 1)), 1)
        parts = [slice(start, start + size) for start in range(0, max(len(words), 1), size)]
        helpers = [self._pool.submit(scan, part) for part in parts[1:]]
        return join([scan(parts[0]), *(helper.result() for helper in helpers)])


def match_all(probes: list[Features], reach: int, radius: int, part: Lists) -> list[np.ndarray]:
    return [part.matches(lookups, reach, radius) for lookups in probes]


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part.view(np.uint64) for part in parts]).view(MATCH)


def cut(count: int, arrays: Arrays, start: int, stop: int) -> Arrays:
    """The same lists, with the entries of only some of the `count` templates."""
    whole = {name: arrays[name] for name in _ARRAYS}
    if stop - start == count:
        return whole
    kept = _keep(*whole.values(), start * ANGLES, stop * ANGLES)
    return dict(zip(_ARRAYS, kept, strict=True))


@compiled
def _keep(
    starts: np.ndarray, places: np.ndarray, signatures: np.ndarray, low: int, high: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count = 0
    for place in places:
        count += low <= place < high
    kept_places, kept_signatures = (
        np.empty(count, np.uint32),
        np.zeros(count + lanes.RUN, signatures.dtype),
    )
    kept_starts, count = np.zeros(len(starts), np.uint32), 0
    for number in range(1, len(starts)):
        for at in range(starts[number - 1], starts[number]):
            if low <= places[at] < high:
                kept_places[count], kept_signatures[count] = places[at], signatures[at]
                count += 1
        kept_starts[number] = count
    return kept_starts, kept_places[:count], kept_signatures


@compiled
def _scan(
    starts: np.ndarray,
    places: np.ndarray,
    signatures: np.ndarray,
    words: np.ndarray,
    angles: np.ndarray,
    wanted: np.ndarray,
    reach: int,
    radius: int,
) -> np.ndarray:
    # Each pass touches memory in an order that the processor cannot guess, so each is on its own,
    # with its loads issued early: the lists' bounds, their signatures, and the matches' places.
    ranges, count, total = np.empty((2 * len(words) + _AHEAD, 3), np.int64), 0, 0
    for lookup in range(len(words)):
        ahead = min(lookup + 2 * _AHEAD, len(words) - 1)
        lanes.prefetch(starts, words[ahead] * SECTORS + angles[ahead] // SECTOR)
        first = (angles[lookup] - reach) // SECTOR
        length = min((angles[lookup] + reach) // SECTOR + 1 - first, SECTORS)
        bounds, first = starts[words[lookup] * SECTORS :], first % SECTORS
        for low, high in (first, min(first + length, SECTORS)), (0, first + length - SECTORS):
            if high > low:
                start, stop = np.int64(bounds[low]), np.int64(bounds[high])
                ranges[count] = start, stop, lookup
                count, total = count + 1, total + int(stop - start)
    ranges[count : count + _AHEAD] = 0

    close, found = np.empty(total, np.int64), 0  # Only the pages that are written cost memory.
    line = 64 // signatures.itemsize
    for index in range(count):
        soon = ranges[index + _AHEAD]
        for at in range(soon[0], min(soon[1] + line, soon[0] + 16 * line), line):
            lanes.prefetch(signatures, at)
        start, stop, lookup = ranges[index]
        for at in range(start, stop, lanes.RUN):
            lanes.prefetch(signatures, min(at + 16 * line, stop))
            near = lanes.within(signatures, at, wanted[lookup], radius)
            near &= (1 << min(stop - at, lanes.RUN)) - 1
            while near:
                entry = at + lanes.count_bits(~near & near - 1)
                distance = lanes.count_bits(np.uint64(signatures[entry] ^ wanted[lookup]))
                close[found] = lookup << 40 | distance << 32 | entry
                found, near = found + 1, near & near - 1

    matches, kept = np.empty(found, MATCH), 0
    for number in range(found):
        lanes.prefetch(places, close[min(number + 4 * _AHEAD, found - 1)] & 0xFFFFFFFF)
        lookup, place = close[number] >> 40, places[close[number] & 0xFFFFFFFF]
        turn = (place - angles[lookup] + ANGLES // 2) % ANGLES
        match = matches[kept]
        match.position, match.lookup, match.turn = place // ANGLES, lookup, turn
        match.distance = close[number] >> 32 & 0xFF
        kept += abs(turn - ANGLES // 2) <= reach
    return matches[:kept]
