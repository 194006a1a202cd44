"""Which templates stand for a gallery when its thresholds are fitted."""

import itertools

import numpy as np

from gpusearch.gallery import Snapshot

COHORT_SIZE = 512
_STEADY_FROM = 10_000  # In a smaller gallery, too many commits would touch the cohort anyway.
_SPARSEST = 20  # Enrolments for each template that is left.


def draw(snapshot: Snapshot, count: int) -> np.ndarray:
    """Up to `count` live rows, rising. Seeded, so that thresholds repeat; not evenly spaced, since
    galleries have periods.
    """
    size = len(snapshot)
    positions = np.random.default_rng(0).choice(size, min(count, size), replace=False)
    return snapshot.live_rows(np.sort(positions))


def cohort_rows(snapshot: Snapshot) -> np.ndarray:
    """Like `draw`, but a small commit to a large gallery seldom changes which templates they are.

    They are drawn by enrolment number, and every live template has the same chance.
    """
    size, enrolments = len(snapshot), snapshot.manifest.next_sequence
    if not _STEADY_FROM <= size <= enrolments <= _SPARSEST * size:
        return draw(snapshot, COHORT_SIZE)
    step = 10 ** (len(str(size)) - 3)
    rows, seeds = dict[int, None](), itertools.count()
    while len(rows) < COHORT_SIZE:  # More are drawn for those that have been deleted.
        found = snapshot.rows_of(_numbers(next(seeds), enrolments // step * step, enrolments))
        rows |= dict.fromkeys(found[found >= 0].tolist())
    return np.sort(list(rows)[:COHORT_SIZE])


def _numbers(seed: int, settled: int, count: int) -> np.ndarray:
    """Numbers below `count`, drawn evenly. Most stay as they are while `settled` does.

    Each is drawn below `settled`, and then gives way to a later number n with chance 1 / (n + 1).
    The newest templates may be of a coarser kind, so they must not be left out.
    """
    random = np.random.default_rng(seed)
    numbers = random.choice(settled, COHORT_SIZE, replace=False)
    successors = np.full(COHORT_SIZE, settled - 1.0)
    while (successors < count).any():
        successors = np.floor((successors + 1) / (1 - random.random(COHORT_SIZE)))
        numbers = np.where(successors < count, successors, numbers)
    return numbers.astype(np.uint64)
