"""Detects shortlists that are in reverse order, from the exact scores of their two ends."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
from scipy.special import bdtr

from gpusearch.backends.reference import match
from gpusearch.indexes.contract import Corpus
from gpusearch.templates import Templates

_MAX_PROBE_COUNT = 100
_MAX_END_LENGTH = 16
# The best scores of two groups of non-mated templates seldom differ by this much.
_MIN_SCORE_DIFFERENCE = 0.04
_SIGNIFICANCE_LEVEL = 0.01


class OrderCheck:
    """A sign test of whether a probe's nearest template is at the start or the end of its list.

    It needs no labels, so it serves `identify` as well as `evaluate`.
    """

    def __init__(self, corpus: Corpus, positions_by_probe: Mapping[str, np.ndarray]) -> None:
        self._matcher = corpus.matcher
        self._ends_by_probe = {}
        lists = ((probe, row) for probe, row in positions_by_probe.items() if len(row) > 1)
        for probe_id, positions in islice(lists, _MAX_PROBE_COUNT):
            end_length = min(len(positions) // 2, _MAX_END_LENGTH)
            end_positions = np.r_[positions[:end_length], positions[-end_length:]]
            self._ends_by_probe[probe_id] = corpus.read_bits(end_positions)
        self._forward_count = self._reversed_count = 0
        self.is_reversed = False

    def add_probe(self, probe_id: str, probe: Templates) -> None:
        """Count `probe` once, unless the test has already reached a decision."""
        ends = self._ends_by_probe.pop(probe_id, None)
        if ends is None:
            return
        scores = match(self._matcher, probe, ends)["score"].clip(max=0.5)
        start_score, end_score = scores.reshape(2, -1).min(axis=1)
        self._forward_count += start_score < end_score - _MIN_SCORE_DIFFERENCE
        self._reversed_count += end_score < start_score - _MIN_SCORE_DIFFERENCE
        counts = int(self._forward_count), int(self._reversed_count)
        if sum(counts) and bdtr(min(counts), sum(counts), 0.5) < _SIGNIFICANCE_LEVEL:
            self.is_reversed = counts[1] > counts[0]
            self._ends_by_probe.clear()
