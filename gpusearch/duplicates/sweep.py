"""All the duplicates in a gallery: each template in turn is a probe against those after it."""

import logging
import math
import os
from collections.abc import Iterator

import numpy as np

from gpusearch.duplicates.checkpoint import Checkpoint
from gpusearch.duplicates.pairs import PAIR, Criterion, as_pairs, ends, row_batches
from gpusearch.duplicates.results import Duplicates
from gpusearch.duplicates.uncheckable import find_uncheckable_rows
from gpusearch.errors import InputError, whole_number
from gpusearch.gallery import Gallery
from gpusearch.indexes import Index, StoredIndex
from gpusearch.search import Searcher
from gpusearch.search.decisions import check_decision
from gpusearch.search.indexing import BoundIndex, Progress
from gpusearch.search.ranking import check_penetration, shortlist_size
from gpusearch.search.searcher import DEFAULT_K, DEFAULT_PENETRATION

log = logging.getLogger(__name__)

DEFAULT_FALSE_ALARM = 0.05
DEFAULT_MAX_PAIRS = 1_000_000


def find_duplicates(
    gallery: Gallery | str | os.PathLike[str],
    *,
    false_alarm: float | None = None,
    threshold: float | None = None,
    index: str | Index | None = None,
    penetration: float | None = None,
    max_pairs: int | None = None,
    resume: bool = True,
    device: str = "auto",
    score: str | None = None,
    max_shift: int | None = None,
    min_bits: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    cluster: str | None = None,
    progress: Progress = lambda share: None,
) -> Duplicates:
    """Return the pairs of templates that match but belong to different subjects.

    Unless a `threshold` is given, a gallery without duplicates yields any pair with probability
    `false_alarm`, by default 0.05. Every pair is compared, unless an `index` shortlists a share of
    the gallery for each template: `penetration`, by default 0.01. More than `max_pairs`
    duplicates, by default a million, raise `InputError`. A call that was interrupted is carried
    on, if `resume` and if the gallery has not changed. The other options are `Searcher`'s.
    """
    check_decision("false_alarm", false_alarm, threshold, score)
    if penetration is not None:
        check_penetration(penetration, has_index=index is not None)
    most = whole_number("max_pairs", DEFAULT_MAX_PAIRS if max_pairs is None else max_pairs, least=1)
    rate, share = false_alarm or DEFAULT_FALSE_ALARM, penetration or DEFAULT_PENETRATION

    def work() -> Duplicates:
        resident, bound = searcher.refresh(), None
        size = shortlist_size(share, len(resident.snapshot), DEFAULT_K)
        if index is not None and len(resident.snapshot) > 1:
            bound = searcher.open_index(index)
            resident = bound.resident
            bound = bound if bound.can_prune(size) else None
        if not (pairs := math.comb(len(resident.snapshot), 2)):
            return Duplicates(resident, np.empty(0, PAIR), exact=True)
        criterion = Criterion(resident, pairs=pairs, false_alarm=rate, threshold=threshold)
        sweep = _Shortlisted(criterion, bound, size) if bound else _Sweep(criterion)
        checkpoint = sweep.checkpoint(rate if threshold is None else None, threshold)
        return Duplicates(resident, sweep.run(checkpoint, resume, most, progress), exact=not bound)

    with Searcher(
        gallery,
        device=device,
        score=score,
        max_shift=max_shift,
        min_bits=min_bits,
        threads=threads,
        memory_limit=memory_limit,
        cluster=cluster,
    ) as searcher:
        return searcher.with_fallback(work)


class _Sweep:
    """The exact sweep, a batch of probes at a time."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion, self.resident = criterion, criterion.resident
        self.snapshot = criterion.resident.snapshot

    def hits(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The pairs within the ceiling that a batch of probes finds, with `a` before `b`."""
        for pairs in self.criterion.hits(rows, int(rows[0]) + 1, int(self.snapshot.offsets[-1])):
            yield pairs[pairs["a"] < pairs["b"]]

    def share(self, done: int) -> float:
        """How much of the work lies in the first `done` probes."""
        return 1 - math.comb(len(self.snapshot) - done, 2) / math.comb(len(self.snapshot), 2)

    def checkpoint(self, *options: object) -> Checkpoint | None:
        matcher = self.resident.matcher
        job = self.snapshot.folder.resolve(), matcher.score, matcher.max_shift, matcher.min_bits
        # Shards' records hold their checksums and deleted rows. The thresholds stand for the model.
        manifest, thresholds = self.snapshot.manifest, self.criterion.sample_thresholds.tolist()
        return Checkpoint(
            (*job, *options), (manifest.layout.to_dict(), manifest.shards, thresholds)
        )

    def run(
        self, checkpoint: Checkpoint | None, resume: bool, most: int, progress: Progress
    ) -> np.ndarray:
        done, known = checkpoint.load() if checkpoint and resume else (0, np.empty(0, PAIR))
        if done:
            log.info("Resuming with %d%% done.", 100 * self.share(done))
        # It may hold pairs of a batch that was cut short. Finding a pair again does no harm.
        found, count = [known], len(known)
        uncheckable_reasons = dict[int, str]()
        try:
            progress(self.share(done))
            for rows in row_batches(self.resident, done):
                uncheckable_reasons |= find_uncheckable_rows(self.criterion, rows)
                for hits in self.hits(rows):
                    if len(pairs := self.criterion.duplicates(hits)):
                        found.append(pairs)
                        if (count := count + len(pairs)) > most:
                            found = [self._distinct(found, most)]
                            count = len(found[0])
                done += len(rows)
                if checkpoint and checkpoint.is_due:
                    checkpoint.save(done, found)
                progress(self.share(done))
            result = self._distinct(found, most)
        except BaseException:
            if checkpoint and done and checkpoint.save(done, found):
                log.info("Stopped with %d%% done, which is saved.", 100 * self.share(done))
            raise
        if checkpoint:
            checkpoint.remove()
        if uncheckable_reasons:
            row, reason = min(uncheckable_reasons.items())
            log.warning(
                "Duplicates of %s of the templates may be missed. The first is %s: %s.",
                f"{len(uncheckable_reasons):,}",
                self.snapshot.take(np.array([row]), ["ids"]).name,
                reason,
            )
        return result

    def _distinct(self, found: list[np.ndarray], most: int) -> np.ndarray:
        pairs = np.concatenate(found)
        keys = pairs["a"].astype(np.uint64) << 32 | pairs["b"]
        pairs = pairs[np.unique(keys, return_index=True)[1]]
        if len(pairs) > most:
            counts = np.bincount(ends(pairs).ravel())
            worst = self.snapshot.take(np.array([counts.argmax()]), ["ids"]).name
            raise InputError(
                f"more than {most:,} pairs match, and {worst} alone is in {counts.max():,} so far; "
                "delete its copies, label the subjects, lower the threshold or raise --max-pairs"
            )
        return pairs


class _Shortlisted(_Sweep):
    """A pair is found if either template is on the other's shortlist, or has none of its own."""

    def __init__(self, criterion: Criterion, index: BoundIndex, size: int) -> None:
        super().__init__(criterion)
        self._index, self._size = index, size

    def hits(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(_earlier_first, self._both_ways(rows))

    def share(self, done: int) -> float:
        return done / len(self.snapshot)

    def checkpoint(self, *options: object) -> Checkpoint | None:
        built = self._index.built
        if not isinstance(built.index, StoredIndex):
            return None  # Nothing says whether a user's own index is the same as last time.
        return super().checkpoint(
            *options, built.index, built.file and built.file.path.name, self._size
        )

    def _both_ways(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        is_unserved = np.isin(rows, self._index.unindexed)
        if len(numbers := np.flatnonzero(~is_unserved)):
            batch = self.resident.query(self.snapshot.take(rows[numbers]))
            limits = np.full(len(numbers), self.criterion.ceiling, np.float32)
            outcomes = self._index.closest(batch, self._size, k=None, limits=limits)
            for number, found in zip(numbers.tolist(), outcomes, strict=True):
                if found is None:
                    is_unserved[number] = True
                else:
                    yield as_pairs(found[1], rows[number : number + 1])
        if is_unserved.any():
            yield from self.criterion.hits(rows[is_unserved], 0, int(self.snapshot.offsets[-1]))


def _earlier_first(pairs: np.ndarray) -> np.ndarray:
    pairs = pairs[pairs["a"] != pairs["b"]]
    pairs["shift"][pairs["a"] > pairs["b"]] *= -1
    pairs["a"], pairs["b"] = np.sort(ends(pairs), axis=0)
    return pairs
