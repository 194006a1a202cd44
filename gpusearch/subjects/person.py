"""One person's probes, and their scores against chosen subjects."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpusearch.backends.contract import HIT
from gpusearch.backends.jobs import CAPACITY
from gpusearch.fleet import Query
from gpusearch.search.resident import Resident
from gpusearch.subjects.roster import SIDES, UNLIKE, Roster
from gpusearch.templates import Templates

_GATHERED_BYTES = 1 << 25


class Person:
    """Keeps those of the templates that can be compared with anything in the gallery."""

    def __init__(self, resident: Resident, templates: Templates, eyes: np.ndarray) -> None:
        self.resident, self.roster = resident, Roster.of_gallery(resident.snapshot)
        self.name = templates.subjects[0] or templates.ids[0]
        is_usable = (templates.usable_bits() >= resident.matcher.min_bits) & self.roster.meets[eyes]
        self.templates, self.eyes = templates[is_usable], eyes[is_usable]

    def scores(self, subjects: np.ndarray) -> np.ndarray:
        """Each subject's lowest left, right and unlabelled score: `(subjects, 3)`, NaN if none."""
        scores = np.full(3 * len(subjects), np.nan, np.float32)
        for cells, _, table in self._tables(subjects):
            closest = np.fmin.reduce(np.where(table["bits"] > 0, table["score"], np.nan))
            np.fmin.at(scores, cells, closest)
        return scores.reshape(-1, 3)

    def closest_pairs(self, subjects: np.ndarray) -> np.ndarray:
        """The hits behind `scores`. Where there is none, the score is inf."""
        best = np.zeros(3 * len(subjects), HIT)
        best["score"] = np.inf
        for cells, rows, table in self._tables(subjects):
            table["row"], table["score"][table["bits"] == 0] = rows, np.inf
            hits = np.concatenate([best[cells], table[table["score"].argmin(0), range(len(rows))]])
            order = np.lexsort((hits["row"], hits["score"]))
            won, winners = np.unique(np.tile(cells, 2)[order], return_index=True)
            best[won] = hits[order[winners]]
        return best.reshape(-1, 3)

    def _tables(self, subjects: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield rows, which of the flattened `scores` each counts towards, and their hits."""
        rows, places = self.roster.rows(subjects)
        order = rows.argsort()
        rows, places = rows[order], places[order]
        fitting = _GATHERED_BYTES // (2 * self.templates.layout.row_bytes)
        for eye, query in self._queries:
            sides = SIDES[eye][self.roster.eyes[rows]]
            like, most = (
                np.flatnonzero(sides != UNLIKE),
                min(fitting, CAPACITY // len(query.probes)),
            )
            for start in range(0, len(like), most):
                part = like[start : start + most]
                table = query.table(self.resident.gather(rows[part]))
                yield 3 * places[part] + sides[part], rows[part], table

    @cached_property
    def _queries(self) -> list[tuple[int, Query]]:
        fleet, matcher = self.resident.fleet, self.resident.matcher
        return [
            (eye, fleet.query(matcher, batch))
            for eye in np.unique(self.eyes).tolist()
            for batch in self.templates[self.eyes == eye].batches(matcher.batch_size)
        ]
