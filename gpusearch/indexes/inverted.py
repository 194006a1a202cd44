"""Inverted lists of local features, and the vote that demands one rotation.

A feature has a word, an angle and a binary signature. There is a list for each word and sector of
the iris, so a probe's feature meets only those that a small rotation could have brought there.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from gpusearch.backends.cpu import lanes
from gpusearch.compiled import compiled
from gpusearch.errors import InputError
from gpusearch.indexes.contract import Arrays, Corpus, Shortlist, check_form, expect, likeliest
from gpusearch.indexes.lists import (
    ANGLES,
    MATCH,
    SECTOR,
    SECTORS,
    Features,
    Lists,
    cut,
    join,
    match_all,
)
from gpusearch.parallel import parallel_map
from gpusearch.templates import Templates

MOST_TEMPLATES = (1 << 32) // ANGLES  # A place is a position and an angle, in 32 bits.
_SPILL_BATCH = 1 << 20

Weigh = Callable[[np.ndarray], np.ndarray]  # From matches to their weights. It must pickle.


def build_lists(
    corpus: Corpus,
    describe: Callable[[Templates], tuple[np.ndarray, Features]],
    words: int,
    signature: type,
) -> dict[str, np.ndarray]:
    """File the corpus. `describe` gives how many features each template of a batch has, and them.

    Entries wait on the disk until every list's size is known, so that memory holds them only once.
    """
    if len(corpus) >= MOST_TEMPLATES:
        raise InputError(f"this index takes under {MOST_TEMPLATES:,} templates; use sketch")
    entry = np.dtype([("list", "u4"), ("place", "u4"), ("signature", signature)])
    sizes, done = np.zeros(words * SECTORS + 1, np.uint32), 0
    # Every core has a batch of its own, so threads within a matrix product would only collide.
    with tempfile.TemporaryFile(dir=corpus.scratch) as spill, threadpool_limits(1, "blas"):
        for counts, features in parallel_map(describe, corpus.batches(256), threads=corpus.threads):
            positions = np.repeat(np.arange(done, done + len(counts)), counts)
            done += len(counts)
            entries = np.empty(len(positions), entry)
            entries["list"] = features.words * SECTORS + features.angles // SECTOR
            entries["place"] = positions * ANGLES + features.angles
            entries["signature"] = features.signatures
            np.add.at(sizes, entries["list"] + 1, np.uint32(1))
            spill.write(entries.data)
        starts = sizes.cumsum(dtype=np.uint32)
        places = corpus.zeros((int(starts[-1]),), np.uint32)
        signatures = corpus.zeros(
            (len(places) + lanes.RUN,), signature
        )  # The scan reads whole runs.
        ends = starts.copy()
        spill.seek(0)
        while data := spill.read(_SPILL_BATCH * entry.itemsize):
            _file(np.frombuffer(data, entry), ends, places, signatures)
    return {"starts": starts, "places": places, "signatures": signatures}


class InvertedLists:
    """Each machine of the fleet has the entries of some templates."""

    def __init__(
        self, arrays: Arrays, words: int, signature: type, corpus: Corpus, *, slack: int
    ) -> None:
        """`slack` is how many angles a feature may lie from where the rotation puts it."""
        starts = expect(arrays, "starts", np.uint32, words * SECTORS + 1)
        if (starts[1:] < starts[:-1]).any():  # The scan checks no bounds.
            raise ValueError("its lists overlap")
        check_form(arrays, "places", np.uint32, starts[-1])
        check_form(arrays, "signatures", signature, starts[-1] + lanes.RUN)
        self._parts = corpus.fleet.divide(arrays, len(corpus), partial(cut, len(corpus)), Lists)
        rotation = math.ceil(corpus.matcher.max_shift * ANGLES / corpus.layout.columns)
        self._reach, self._slack = min(rotation + slack, ANGLES // 2), slack

    def matches(self, probes: Sequence[Features | None], radius: int) -> list[np.ndarray]:
        """For each probe, a MATCH for each entry of a lookup's word within `radius` bits of it."""
        asked = [lookups for lookups in probes if lookups is not None]
        parts = self._parts(partial(match_all, asked, self._reach, radius)) if asked else []
        found = map(join, zip(*parts, strict=True))
        return [np.empty(0, MATCH) if lookups is None else next(found) for lookups in probes]

    def vote(self, matches: np.ndarray, weights: np.ndarray, size: int) -> Shortlist:
        """Score each template by the most weight that its matches give to any one rotation."""
        return _vote(matches, weights, self._slack, size)

    def shortlists(
        self, probes: Sequence[Features | None], radius: int, weigh: Weigh, size: int
    ) -> list[Shortlist | None]:
        """`matches` and `vote`, where each match has a weight of its own. Only winners travel."""
        asked = [lookups for lookups in probes if lookups is not None]
        question = partial(_vote_all, asked, self._reach, radius, weigh, self._slack, size)
        parts = self._parts(question) if asked else []
        found = (_best_of(winners, size) for winners in zip(*parts, strict=True))
        return [None if lookups is None else next(found) for lookups in probes]


def _vote_all(
    probes: list[Features],
    reach: int,
    radius: int,
    weigh: Weigh,
    slack: int,
    size: int,
    part: Lists,
) -> list[Shortlist]:
    found = (part.matches(lookups, reach, radius) for lookups in probes)
    return [_vote(matches, weigh(matches), slack, size) for matches in found]


def _best_of(parts: Sequence[Shortlist], size: int) -> Shortlist:
    """Parts are in the order of their templates, so ties go as they would in one."""
    positions, scores = map(np.concatenate, zip(*parts, strict=True))
    return likeliest(positions, scores, size) if len(parts) > 1 else parts[0]


def _vote(matches: np.ndarray, weights: np.ndarray, slack: int, size: int) -> Shortlist:
    votes = matches["position"].astype(np.uint64) << 32 | matches["turn"].astype(np.uint64) << 24
    votes |= np.minimum(weights * 4096, (1 << 24) - 1).astype(np.uint64)
    votes.sort()
    positions, scores = _best_rotations(votes, slack)
    return likeliest(positions, scores / 4096, size)


@compiled
def _file(
    entries: np.ndarray, ends: np.ndarray, places: np.ndarray, signatures: np.ndarray
) -> None:
    for entry in entries:
        at = ends[entry["list"]]
        places[at], signatures[at] = entry["place"], entry["signature"]
        ends[entry["list"]] = at + 1


@compiled
def _best_rotations(votes: np.ndarray, slack: int) -> tuple[np.ndarray, np.ndarray]:
    """Votes are sorted: position, turn and weight, in 32, 8 and 24 bits."""
    keys = votes.view(np.int64)
    positions, scores, count = np.empty(len(keys), np.int64), np.zeros(len(keys)), 0
    low = high = 0
    for key in keys:
        # A triangular window round this vote's turn. Other positions are never that near.
        place = (key >> 32) * 2 * ANGLES + (key >> 24) % ANGLES
        while (keys[low] >> 32) * 2 * ANGLES + (keys[low] >> 24) % ANGLES < place - slack:
            low += 1
        score, high = 0.0, low
        while high < len(keys):
            gap = (keys[high] >> 32) * 2 * ANGLES + (keys[high] >> 24) % ANGLES - place
            if gap > slack:
                break
            score += (keys[high] & 0xFFFFFF) * (1 - abs(gap) / (slack + 1))
            high += 1
        count += count == 0 or positions[count - 1] != key >> 32
        positions[count - 1], scores[count - 1] = key >> 32, max(scores[count - 1], score)
    return positions[:count], scores[:count]
