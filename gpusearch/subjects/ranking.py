"""The exact ranking of subjects, from scans that know only templates and a limit.

The gallery is scanned in stages that grow. A subject with any pair within a person's limit is
scored in full. The k-th best fused score so far then sets the limit for the next stage: the
`reach` beyond which no subject can do as well, whichever of its eyes turn out to be usable.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.jobs import CAPACITY
from gpusearch.fleet import Query
from gpusearch.search.resident import Resident
from gpusearch.subjects.loners import few_loners
from gpusearch.subjects.person import Person
from gpusearch.subjects.roster import SIDES, UNLIKE
from gpusearch.subjects.rule import SubjectRule

FIRST_ROWS = 512
GROWTH = 6
# A stage takes a part of each, so that it meets both eyes even if they were enrolled apart.
_STRIPES = 4


class Leaders:
    """The subjects that are closest to one person so far, and no farther than `bar`."""

    def __init__(self, person: Person, rule: SubjectRule, k: int | None, bar: float) -> None:
        self.person, self.rule, self.k, self.bar = person, rule, k, bar
        self.subjects, self.scores = np.empty(0, np.int32), np.empty(0, np.float32)
        # Allowing for a single eye would let most strangers in, so those few are scored first.
        loners = few_loners(person) if k and rule.favours_one_eye else None
        self._rest_have_both = loners is not None
        if loners is not None and len(loners):
            self.consider(loners)

    @property
    def limit(self) -> float:
        """A subject who is yet to be scored needs a pair as close as this to join."""
        return self.rule.reach(self.bar, has_both=self._rest_have_both)

    def consider(self, subjects: np.ndarray) -> None:
        subjects = np.sort(subjects)
        subjects = subjects[np.diff(subjects, prepend=-1) > 0]
        scores = self.rule.fuse(self.person.scores(subjects))
        is_close = scores <= self.bar
        subjects, new = np.unique(np.append(self.subjects, subjects[is_close]), return_index=True)
        scores = np.append(self.scores, scores[is_close])[new]
        order = np.lexsort((self.person.roster.firsts[subjects], scores))[: self.k]
        self.subjects, self.scores = subjects[order], scores[order]
        if len(order) == self.k:
            self.bar = self.scores[-1]


def search(leaders: Sequence[Leaders], queries: Sequence[Query]) -> None:
    """Scan the whole gallery. `queries` hold the templates of the leaders' persons, in turn."""
    resident, roster = leaders[0].person.resident, leaders[0].person.roster
    eyes = np.concatenate([one.person.eyes for one in leaders])
    edges = np.cumsum([0, *(len(one.person.eyes) for one in leaders)])
    firsts = np.cumsum([0, *(len(query.probes) for query in queries)]).tolist()
    stripe = -(-len(roster.eyes) // _STRIPES)
    done, rows = 0, -(-FIRST_ROWS // _STRIPES)
    while done < stripe:
        spans = list(_stage(resident, stripe, done, min(done + rows, stripe)))
        limits = np.repeat([one.limit for one in leaders], np.diff(edges))
        found = []
        for query, first, last in zip(queries, firsts, firsts[1:], strict=False):
            hits = query.closest(spans, k=None, limits=limits[first:last])
            found.append([hits["probe"] + first, hits["row"]])
        probes, hit_rows = np.concatenate(found, axis=1)
        subjects = roster.owners[hit_rows]
        counts = (subjects >= 0) & (SIDES[eyes[probes], roster.eyes[hit_rows]] != UNLIKE)
        parts = np.split(subjects[counts], probes[counts].searchsorted(edges[1:-1]))
        for one, part in zip(leaders, parts, strict=True):
            if len(part):
                one.consider(part)
        done += rows
        rows = max(min(rows * GROWTH, rows * 2 * CAPACITY // max(len(probes), 1)), 1)


def _stage(resident: Resident, stripe: int, start: int, stop: int) -> Iterator[Span]:
    """Rows `start` to `stop` of every stripe."""
    for base in range(0, _STRIPES * stripe, stripe):
        for span in resident.everything:
            first, last = (
                max(base + start - span.offset, 0),
                min(base + stop - span.offset, span.stop),
            )
            if first < last:
                yield span._replace(start=first, stop=last)
