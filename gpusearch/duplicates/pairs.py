"""What a duplicate is: two templates of different subjects, within the threshold of their pair."""

import logging
from collections.abc import Iterator

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.fleet import Query
from gpusearch.fleet.source import BITS
from gpusearch.gallery import Snapshot
from gpusearch.search import thorough
from gpusearch.search.cohort import draw
from gpusearch.search.decisions import Calibration
from gpusearch.search.outliers import count_assumed_outliers
from gpusearch.search.resident import Resident
from gpusearch.search.risks import any_of

log = logging.getLogger(__name__)

# Two rows of a snapshot at their best shift, with `a` as the probe.
PAIR = np.dtype(
    [
        ("a", "<u4"),
        ("b", "<u4"),
        ("score", "<f4"),
        ("disagreeing", "<i4"),
        ("bits", "<i4"),
        ("shift", "<i4"),
        ("threshold", "<f4"),
    ]
)

CROWD = 4096  # The most hits of one probe that are held at once.
_SAMPLE = 256  # Templates whose thresholds set the ceiling.
# A tail read from a tenth of a large job's pairs needs less margin than the cohort's.
LARGE_JOB, _MOST_REFIT_PAIRS = 10**8, 10**9


class Criterion:
    """Decides pairs so that, of `pairs` between strangers, any matches with chance `false_alarm`.

    A pair's threshold is the mean of its two templates' own, so neither counts as the probe. They
    cost more than a scan on a GPU, so scans use a `ceiling`, and only their hits get thresholds.
    Those are fitted to `basis`, by default the gallery itself.
    """

    def __init__(
        self,
        resident: Resident,
        *,
        pairs: int,
        false_alarm: float,
        threshold: float | None,
        basis: Resident | None = None,
    ) -> None:
        self.resident, snapshot, basis = resident, resident.snapshot, basis or resident
        # A pair within the mean is within one of the two thresholds, so each gets half the risk.
        self._fpir = false_alarm / 2 * min(len(basis.snapshot) / pairs, 1)
        self.calibration = _fit_calibration(basis, pairs) if threshold is None else None
        given = np.nan if threshold is None else threshold
        self._known = np.full(snapshot.offsets[-1], given, np.float32)
        self.sample_thresholds = self._thresholds(draw(snapshot, _SAMPLE))
        self.ceiling = float(self.sample_thresholds.max())

    def query(self, rows: np.ndarray) -> Query:
        resident = self.resident
        return resident.query(resident.snapshot.take(rows, BITS))

    def hits(self, rows: np.ndarray, start: int, stop: int) -> Iterator[np.ndarray]:
        """Pair a batch of rows with those from `start` to `stop` that are within the ceiling."""
        query, deleted = self.query(rows), self.resident.snapshot.deleted

        def within(start: int, stop: int, k: int | None) -> np.ndarray:
            spans = _between(self.resident, start, stop)
            return query.closest(spans, k=k, limits=self.ceiling, deleted=deleted)

        hits = within(start, stop, CROWD)
        if len(hits) < CROWD or np.bincount(hits["probe"]).max() < CROWD:
            yield as_pairs(hits, rows)
            return
        # Some probe may have more, as when one template was enrolled thousands of times.
        for first in range(start, stop, CROWD):
            yield as_pairs(within(first, min(first + CROWD, stop), None), rows)

    def duplicates(self, pairs: np.ndarray) -> np.ndarray:
        """Keep those of these pairs that are duplicates, and fill in their thresholds."""
        return self.matches(pairs[subjects_differ(self.resident.snapshot, ends(pairs))])

    def matches(self, pairs: np.ndarray) -> np.ndarray:
        """The same, whatever their subjects."""
        thresholds = self._thresholds(ends(pairs))
        pairs["threshold"] = np.minimum(thresholds.mean(axis=0), self.ceiling)
        is_match = pairs["score"] <= pairs["threshold"]
        # The laxer template's threshold does not hold if the stricter template is an outlier.
        indices = np.flatnonzero(is_match & (pairs["score"] > thresholds.min(axis=0)))
        if len(indices):
            is_a_stricter = thresholds[0, indices] < thresholds[1, indices]
            is_match[indices] = self._check_templates(pairs[indices], is_a_stricter)
        return pairs[is_match]

    def estimate_pair_thresholds(self, rows: np.ndarray) -> np.ndarray:
        """Return the threshold that each of `rows` would have with a typical template."""
        return (self._thresholds(rows) + np.median(self.sample_thresholds)) / 2

    def _check_templates(self, pairs: np.ndarray, is_a_checked: np.ndarray) -> np.ndarray:
        """Return whether each pair is within the own threshold of its template `a`, or else `b`."""
        calibration, hits = self.calibration, pairs.copy()
        assert calibration is not None  # An explicit threshold is the same for both templates.
        hits["shift"][is_a_checked] *= -1
        templates = self.resident.snapshot.take(
            np.where(is_a_checked, pairs["a"], pairs["b"]), BITS
        )
        fmrs = calibration.checker.estimate_fmrs(templates, hits, calibration.model.spread)
        return any_of(count_assumed_outliers(len(calibration.snapshot)), fmrs) <= self._fpir

    def _thresholds(self, rows: np.ndarray) -> np.ndarray:
        if self.calibration is None:
            return self._known[rows]
        unknown, size = (
            np.unique(rows[np.isnan(self._known[rows])]),
            self.resident.matcher.batch_size,
        )
        for start in range(0, len(unknown), size):
            batch = unknown[start : start + size]
            self._known[batch] = self.calibration.thresholds(self.query(batch), self._fpir)
        return self._known[rows]


def _fit_calibration(basis: Resident, pair_count: int) -> Calibration:
    """Return the calibration for a job of `pair_count` pairs. That of `basis` is not changed."""
    calibration = basis.calibration
    is_calibrated = calibration.model is not calibration.fit.model
    if is_calibrated or pair_count < LARGE_JOB:
        return calibration
    sample_pair_count = min(pair_count // 10, _MOST_REFIT_PAIRS)
    log.info("Fitting the thresholds to %s pairs.", f"{sample_pair_count:,}")
    model, _ = thorough.refit(basis, sample_pair_count, lambda share: None)
    return calibration.replace_model(model)


def as_pairs(hits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Turn the hits of the probes at `rows` into pairs, which have no thresholds yet."""
    pairs = np.zeros(len(hits), PAIR)
    pairs["a"], pairs["b"] = rows[hits["probe"]], hits["row"]
    for name in "score", "disagreeing", "bits", "shift":
        pairs[name] = hits[name]
    return pairs


def ends(pairs: np.ndarray) -> np.ndarray:
    """The rows of the pairs: `(a and b, pairs)`."""
    return np.stack([pairs["a"], pairs["b"]], dtype=np.int64)


def subject_numbers(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """Number the rows' subjects. A template with no subject is its own."""
    distinct, places = np.unique(rows, return_inverse=True)
    labels = snapshot.take(distinct, ("ids", "subjects")).column("subjects")
    numbers = np.unique(labels, return_inverse=True)[1]
    own = len(labels) + np.arange(len(labels))
    return np.where(labels == b"", own, numbers)[places].reshape(rows.shape)


def subjects_differ(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """For each pair of rows: `(2, pairs)`."""
    return np.not_equal(*subject_numbers(snapshot, rows)) if rows.size else np.empty(0, bool)


def row_batches(resident: Resident, start: int) -> Iterator[np.ndarray]:
    """The live rows, from the one at position `start` among them, a batch of probes at a time."""
    snapshot, size = resident.snapshot, resident.matcher.batch_size
    for first in range(start, len(snapshot), size):
        yield (rows := snapshot.live_rows(np.arange(first, min(first + size, len(snapshot)))))
        # Taking probes maps their shards again, beside the device's copy.
        for passed in range(*snapshot.offsets.searchsorted([rows[0], rows[-1] + 1], "right") - 1):
            snapshot.shards[passed].release()


def _between(resident: Resident, start: int, stop: int) -> list[Span]:
    clipped = (
        span._replace(start=max(start - span.offset, 0), stop=min(stop - span.offset, span.stop))
        for span in resident.everything
    )
    return [span for span in clipped if span.start < span.stop]
