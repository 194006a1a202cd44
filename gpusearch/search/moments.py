"""The mean and deviation of impostors' scores, for a probe or for every template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.jobs import Pairs, Ready, Windows, slices
from gpusearch.search.fitting import FEWEST_EYES

ROUNDING = 1e-5  # More than float32 loses on the way to a normalised score and back.
_LEFT_OUT = 2  # The best scores on a cohort may be a mate's.
_TABLE_ROWS = 2048

# Of one row's scores: the best, and the count, sum and sum of squares of the others.
SUMMARY = np.dtype([("row", "u4"), ("best", "f4", _LEFT_OUT), ("sums", "f8", 3)])


class Moments(NamedTuple):
    means: np.ndarray
    deviations: np.ndarray

    def normalise(self, scores: np.ndarray, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        return ((scores - self.means[which]) / self.deviations[which]).astype(np.float32)

    def restore(self, scores: np.ndarray, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.means[which] + scores * self.deviations[which]


@dataclass(frozen=True)
class Summaries:
    """The job that gives a SUMMARY of each row's scores, so that they stay where the rows are."""

    def run(self, ready: Ready, windows: Windows) -> np.ndarray:
        groups = (group for window in windows for group in slices(window, _TABLE_ROWS))
        return np.concatenate([_summarise(ready, span) for group in groups for span in group])

    def merge(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(parts)
        return joined.take(joined["row"].argsort(kind="stable"))


def of_scores(ordered: np.ndarray, fallback: Moments) -> Moments:
    """Of each row of rising scores. One with too few, or all the same, gets the fallback."""
    return _of_sums(_sums(ordered), fallback)


def of_summaries(batches: Sequence[np.ndarray], fallback: Moments) -> Moments:
    """The same, from the summaries of the same rows for each batch of a cohort."""
    best = np.sort(np.concatenate([batch["best"] for batch in batches], axis=1), axis=1)
    return _of_sums(sum((batch["sums"] for batch in batches), _sums(best)), fallback)


def rows_of(spans: Sequence[Span]) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) + offset for _, start, stop, offset in spans])


def _summarise(ready: Ready, span: Span) -> np.ndarray:
    rows, hits = rows_of([span]), Pairs().run(ready, [[span]])
    scores = np.full((len(rows), ready.probes + _LEFT_OUT), np.inf, np.float32)
    scores.put((hits["row"] - rows[0]) * scores.shape[1] + hits["probe"], hits["score"])
    scores.sort(axis=1)
    summaries = np.empty(len(rows), SUMMARY)
    summaries["row"], summaries["best"] = rows, scores[:, :_LEFT_OUT]
    summaries["sums"] = _sums(scores)
    return summaries


def _sums(ordered: np.ndarray) -> np.ndarray:
    is_scored = np.isfinite(scores := ordered[:, _LEFT_OUT:])
    scores = np.where(is_scored, scores, 0).astype(np.float64)
    return np.stack([is_scored.sum(axis=1), scores.sum(axis=1), (scores**2).sum(axis=1)], axis=1)


def _of_sums(sums: np.ndarray, fallback: Moments) -> Moments:
    counts, totals, squares = sums.T
    means = totals / np.maximum(counts, 1)
    deviations = np.sqrt(np.maximum(squares / np.maximum(counts, 1) - means**2, 0))
    is_sound = (counts >= FEWEST_EYES // 2) & (deviations > ROUNDING)
    return Moments(*np.where(is_sound, (means, deviations), fallback))
