"""Which enrolled templates are each probe's mates, and which probes are fit to be judged on."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpusearch.errors import GalleryError, InputError, Rejection
from gpusearch.fleet.source import BITS
from gpusearch.formats.failures import get_labels
from gpusearch.gallery import Snapshot
from gpusearch.search import Ranking
from gpusearch.search.resident import LABELS
from gpusearch.templates import Templates

log = logging.getLogger(__name__)

_NOBODY = -1


class Truth:
    """The labels of probes and of a gallery's rows. Probes go by their number."""

    def __init__(self, snapshot: Snapshot, probes: Templates) -> None:
        self.snapshot, self.probes = snapshot, probes
        eyes, self._probe_eyes = np.unique(_eye_keys(probes), return_inverse=True)
        self._row_eyes = np.full(snapshot.offsets[-1], _NOBODY, np.int32)
        # Real templates have a subject. The others are distractors, which pad a gallery.
        self.is_real = np.zeros(snapshot.offsets[-1], bool)
        done = 0
        for batch in snapshot.batches(1 << 16, columns=LABELS):
            rows, keys = snapshot.live_rows(done + np.arange(len(batch))), _eye_keys(batch)
            nearest = eyes.searchsorted(keys).clip(max=len(eyes) - 1)
            self._row_eyes[rows] = np.where(eyes[nearest] == keys, nearest, _NOBODY)
            self.is_real[rows] = batch.column("subjects") != b""
            done += len(batch)
        self._rows_with_probes = np.flatnonzero(self._row_eyes != _NOBODY)
        self.mated = np.flatnonzero(self.count_mates(self.is_real))
        if not len(self.mated):
            raise InputError(
                f"no probe has a mate in {snapshot.folder}; enroll with a manifest whose subject "
                "and eye columns agree with those of the probes"
            )

    def check_current(self, snapshot: Snapshot) -> None:
        """Refuse a later generation whose rows are others. One that adds an index is fine."""
        if snapshot.manifest.shards != self.snapshot.manifest.shards:
            raise GalleryError(f"{snapshot.folder} changed meanwhile; evaluate it again")

    def count_mates(self, is_counted: np.ndarray) -> np.ndarray:
        """How many of the marked rows are mates of each probe."""
        eyes = self._row_eyes[is_counted]
        return np.bincount(eyes[eyes != _NOBODY], minlength=len(self.probes))[self._probe_eyes]

    def mate_rows(self, probes: np.ndarray) -> np.ndarray:
        """The rows that are a mate of any of these probes, in rising order."""
        rows = self._rows_with_probes
        return rows[np.isin(self._row_eyes[rows], self._probe_eyes[probes])]

    def is_mate(self, probe: int | np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._row_eyes[rows] == self._probe_eyes[probe]

    def mate_rank(self, probe: int, ranking: Ranking) -> int:
        """The rank of the closest mate among the candidates, or 0."""
        eye = self.probes.subjects[probe], self.probes.eyes[probe] or None
        ranks = (rank for rank, found in enumerate(ranking, 1) if (found.subject, found.eye) == eye)
        return next(ranks, 0)

    def subjects(self, probes: np.ndarray) -> np.ndarray:
        return self.probes.column("subjects")[probes]


def count_mated_failures(snapshot: Snapshot, failures: Sequence[Rejection]) -> tuple[int, int]:
    """Return how many of `failures` have an enrolled mate, and how many have no subject."""
    eye_keys = [
        f"{labels.get('eyes', '')}:{labels['subjects']}".encode(errors="replace")
        for labels in map(get_labels, failures)
        if "subjects" in labels
    ]
    is_mated = np.zeros(len(eye_keys), bool)
    for batch in snapshot.batches(1 << 16, columns=LABELS) if eye_keys else ():
        is_mated |= np.isin(eye_keys, _eye_keys(batch))
    return int(is_mated.sum()), len(failures) - len(eye_keys)


def check_labelled(probes: Templates) -> None:
    if (is_blank := probes.column("subjects") == b"").any():
        raise InputError(
            f"{probes[is_blank].name}: a probe needs a subject to be evaluated; "
            "give the probes as a manifest with a subject column (see `gpusearch manifest`)"
        )
    if repeated_ids := [name for name, count in Counter(probes.ids).items() if count > 1]:
        log.warning(
            "Probe ids that occur more than once: %d, such as %s. Each occurrence counts in the "
            "rates, so check that no input is given twice.",
            len(repeated_ids),
            repeated_ids[0],
        )


def without_enrolled(snapshot: Snapshot, probes: Templates) -> tuple[Templates, list[Rejection]]:
    """Set aside the probes that are themselves enrolled: finding those proves nothing."""
    reasons = {
        n: f"its bits are enrolled as {twin}" for n, twin in _twins(snapshot, probes).items()
    }
    same_ids = np.flatnonzero(snapshot.find(probes.column("ids")) >= 0).tolist()
    reasons |= dict.fromkeys(same_ids, "its id is enrolled")
    if len(reasons) == len(probes):
        raise InputError(
            "every probe is itself enrolled, by id or by bits; probe with other samples "
            "(see `gpusearch manifest --split`), or use --id-prefix if only the ids are the same"
        )
    kept = [number for number in range(len(probes)) if number not in reasons]
    return probes[kept], [Rejection(probes.ids[n], reasons[n]) for n in sorted(reasons)]


def _twins(snapshot: Snapshot, probes: Templates) -> dict[int, str]:
    """For each probe that has one, the id of a template with the same code and mask."""
    twins, sums = dict[int, str](), _code_sums(probes)
    for batch in snapshot.batches(4096, columns=("ids", *BITS)):
        for suspect in batch[np.isin(_code_sums(batch), sums)]:
            for number in np.flatnonzero(sums == _code_sums(suspect)).tolist():
                if all((probes.columns[n][number] == suspect.columns[n]).all() for n in BITS):
                    twins.setdefault(number, suspect.ids[0])
    return twins


def _code_sums(templates: Templates) -> np.ndarray:
    return templates.codes.view(np.uint64).sum(axis=1)


def _eye_keys(templates: Templates) -> np.ndarray:
    """Equal for mates. An eye is L, R or blank, so the first colon always ends it."""
    return np.strings.add(
        np.strings.add(templates.column("eyes"), b":"), templates.column("subjects")
    )
