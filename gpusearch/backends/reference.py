"""The definition of a search, in NumPy. Every other backend must give exactly these hits."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT, Scan, Span
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates


def match(matcher: Matcher, probe: Templates, others: Templates) -> np.ndarray:
    """Return the hit of one probe on each of `others`; its score is inf if not comparable."""
    hits = np.zeros(len(others), HIT)
    hits["row"], hits["score"] = np.arange(len(others)), np.inf
    for shift, (code, mask) in zip(matcher.shifts, matcher.rotations(probe)[0], strict=True):
        usable = mask & others.masks
        bits, disagreeing = _count(usable), _count((code ^ others.codes) & usable)
        scores = matcher.scores(disagreeing, bits)
        closer = scores < hits["score"]  # An earlier shift keeps a tie, and NaN never wins.
        hits["score"][closer] = scores[closer]
        hits["disagreeing"][closer] = disagreeing[closer]
        hits["bits"][closer] = bits[closer]
        hits["shift"][closer] = shift
    return hits


def _count(packed: np.ndarray) -> np.ndarray:
    return np.bitwise_count(packed.view(np.uint64)).sum(axis=1, dtype=np.int32)


class ReferenceBackend:
    name = "reference"
    pace = 1 << 31

    def load(self, templates: Templates, release: Callable[[], None] = lambda: None) -> Templates:
        return templates

    def gather(self, picks: Sequence[tuple[Templates, np.ndarray]]) -> Templates:
        return Templates.concatenate([block[rows] for block, rows in picks])

    def prepare(self, matcher: Matcher, probes: Templates) -> Scan:
        return _Scan(matcher, probes)

    def close(self) -> None:
        pass


class _Scan(Scan):
    bit_comparisons_per_scan = ReferenceBackend.pace

    def __init__(self, matcher: Matcher, probes: Templates) -> None:
        self._matcher, self._probes = matcher, probes

    def hits(self, spans: Sequence[Span], limits: np.ndarray, capacity: int) -> np.ndarray | None:
        found = [hits[hits["score"] <= limits[hits["probe"]]] for hits in self._pairs(spans)]
        hits = np.concatenate([np.empty(0, HIT), *found])
        return hits if len(hits) <= capacity else None

    def tally(self, spans: Sequence[Span], bins: Bins, counts: np.ndarray) -> None:
        for hits in self._pairs(spans):
            bins.add(hits, counts)

    def _pairs(self, spans: Sequence[Span]) -> Iterator[np.ndarray]:
        for block, start, stop, offset in spans:
            for index, probe in enumerate(self._probes):
                hits = match(self._matcher, probe, block[start:stop])
                hits["probe"] = index
                hits["row"] += offset + start
                yield hits[hits["bits"] > 0]
