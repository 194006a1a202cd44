"""Keeping duplicates out: newcomers are compared with the gallery and each other as they enrol."""

import math
from dataclasses import dataclass

import numpy as np

from gpusearch.duplicates.pairs import (
    PAIR,
    Criterion,
    row_batches,
    subject_numbers,
    subjects_differ,
)
from gpusearch.duplicates.uncheckable import find_uncheckable_rows
from gpusearch.errors import InputError, Rejection
from gpusearch.gallery import Gallery, Snapshot
from gpusearch.search import Searcher
from gpusearch.search.cohort import COHORT_SIZE
from gpusearch.search.decisions import DEFAULT_FPIR, check_decision, reject_searcher_options
from gpusearch.search.indexing import Progress
from gpusearch.search.resident import LABELS, Resident


@dataclass(frozen=True, kw_only=True)
class DuplicateScreen:
    """The `screen` for `Gallery.enroll` that refuses a template which matches another subject's.

    Of newcomers that match each other, the first gets in. One that is refused then counts as a
    sample of the subject that it matched. Unless a `threshold` is given, an enrolment without
    duplicates, of whatever size, has any template refused with probability `false_alarm`, by
    default 0.001. A template that is too sparse or too coarse to match its mate is refused too.
    The other options are `Searcher`'s; or instead give a `searcher` of the gallery that is open
    already, so that nothing is loaded again.
    """

    false_alarm: float | None = None
    threshold: float | None = None
    device: str | None = None
    score: str | None = None
    max_shift: int | None = None
    min_bits: int | None = None
    threads: int | None = None
    progress: Progress = lambda share: None
    searcher: Searcher | None = None

    def __post_init__(self) -> None:
        if self.searcher:
            reject_searcher_options(
                device=self.device,
                score=self.score,
                max_shift=self.max_shift,
                min_bits=self.min_bits,
                threads=self.threads,
            )
        score = self.searcher.named_score if self.searcher else self.score
        check_decision("false_alarm", self.false_alarm, self.threshold, score)

    def __call__(self, gallery: Gallery, draft: Snapshot) -> list[Rejection]:
        def work() -> list[Rejection]:
            base = searcher.refresh()  # Nobody else can commit, so the draft begins with it.
            resident = Resident(draft, base.fleet, base.matcher, base.blocks)
            return self._refused(resident, base)

        if self.searcher:
            searcher = self.searcher
            if not searcher.gallery.path.samefile(gallery.path):
                raise InputError(f"the screen's searcher is not one of {gallery.path}")
            return searcher.with_fallback(work)
        with Searcher(
            gallery,
            device="auto" if self.device is None else self.device,
            score=self.score,
            max_shift=self.max_shift,
            min_bits=self.min_bits,
            threads=self.threads,
        ) as searcher:
            return searcher.with_fallback(work)

    def _refused(self, resident: Resident, base: Resident) -> list[Rejection]:
        draft, enrolled = resident.snapshot, len(base.snapshot)

        def pairs_until(count: int) -> int:
            return math.comb(count, 2) - math.comb(enrolled, 2)

        if len(draft) == enrolled:
            return []
        total = max(pairs_until(len(draft)), 1)
        criterion = Criterion(
            resident,
            pairs=total,
            false_alarm=self.false_alarm or DEFAULT_FPIR,
            threshold=self.threshold,
            basis=base if self.threshold is None and _is_swamped(resident, base) else None,
        )
        # For a row that is refused, the template that it duplicates. For any other, itself.
        originals = np.arange(draft.offsets[-1], dtype=np.uint32)
        found, done = list[np.ndarray](), enrolled
        uncheckable_reasons = dict[int, str]()
        is_uncheckable = np.zeros(len(originals), bool)
        self.progress(0)
        for rows in row_batches(resident, enrolled):
            batch_reasons = find_uncheckable_rows(criterion, rows)
            uncheckable_reasons |= batch_reasons
            is_uncheckable[list(batch_reasons)] = True
            parts = [np.empty(0, PAIR)]
            for all_hits in criterion.hits(rows, 0, int(rows[-1])):
                # An uncheckable template is not enrolled, so it must not keep a later one out.
                hits = all_hits[~is_uncheckable[all_hits["b"]]]
                # Earlier batches are settled, so one duplicate there is enough.
                is_settled = hits["b"] < rows[0]
                settled = hits[is_settled]
                both = np.stack([settled["a"], originals[settled["b"]]], dtype=np.int64)
                settled = criterion.matches(settled[subjects_differ(draft, both)])
                parts.append(_reasons(settled, originals))
                parts.append(criterion.matches(hits[~is_settled & (hits["b"] < hits["a"])]))
            found += _in_turn(draft, np.concatenate(parts), originals)
            self.progress(pairs_until(done := done + len(rows)) / total)
        rejections = []
        if found:
            first_new_row = int(base.snapshot.offsets[-1])
            rejections = _rejections(draft, np.concatenate(found), originals, first_new_row)
        # One that was recognised as a duplicate all the same is reported as that.
        rows = np.array([row for row in uncheckable_reasons if originals[row] == row], np.int64)
        if len(rows):
            reasons = map(uncheckable_reasons.__getitem__, rows.tolist())
            rejections += map(Rejection, draft.take(rows, ["ids"]).ids, reasons)
        return rejections


def _is_swamped(draft: Resident, base: Resident) -> bool:
    """Whether samples of a few new eyes crowd the gallery's own out of the draft's cohort.

    A fit to so few eyes is cautious, so the more duplicates came, the fewer would be refused.
    """
    least = 2 * len(draft.calibration.distinct)
    return least <= min(len(base.snapshot), COHORT_SIZE) and least <= len(base.calibration.distinct)


def _in_turn(draft: Snapshot, pairs: np.ndarray, originals: np.ndarray) -> list[np.ndarray]:
    """Refuse newcomers in order, since a refusal changes whose sample a later one has matched."""
    both = np.stack([pairs["a"], originals[pairs["b"]]], dtype=np.int64)
    if not subjects_differ(draft, both).any():
        return []
    subjects, reasons = subject_numbers(draft, rows := np.unique(both)), []
    pairs = pairs[pairs["a"].argsort()]
    for own in np.split(pairs, np.flatnonzero(np.diff(pairs["a"])) + 1):
        ours, theirs = subjects[rows.searchsorted([own["a"], originals[own["b"]]])]
        if len(reason := _reasons(own[ours != theirs], originals)):
            originals[reason["a"]] = originals[reason["b"]]
            reasons.append(reason)
    return reasons


def _reasons(pairs: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Each newcomer's closest pair with a template that stays, or else with one that is refused."""
    is_refused = originals[pairs["b"]] != pairs["b"]
    pairs = pairs[np.lexsort((pairs["b"], pairs["score"], is_refused))]
    return pairs[np.unique(pairs["a"], return_index=True)[1]]


def _rejections(
    draft: Snapshot, pairs: np.ndarray, originals: np.ndarray, first_new_row: int
) -> list[Rejection]:
    rows = np.stack([pairs["a"], pairs["b"], originals[pairs["a"]]], dtype=np.int64)
    newcomers, matched, others = (draft.take(each, LABELS) for each in rows)
    rejections = []
    for name, link, other, subject, row, pair in zip(
        newcomers.ids, matched.ids, others.ids, others.subjects, rows[2], pairs, strict=True
    ):
        whose = f" of subject {subject}" if subject else ""
        where = "is enrolled" if row < first_new_row else "comes earlier in this enrolment"
        way = "" if link == other else f", by way of {link}"
        reason = (
            f"a duplicate of {other}{whose}, which {where}{way} (score {pair['score']:.4f}, "
            f"threshold {pair['threshold']:.4f}); leave it out, or give both the same subject"
        )
        rejections.append(Rejection(name, reason))
    return rejections
