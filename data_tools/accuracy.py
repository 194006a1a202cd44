"""Measure rank-1 and the equal error rate on a labelled set of templates or images.

The first sample of each eye is enrolled and the others are probes. Inputs that cannot be read or
enrolled count as misses.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gpusearch as gs
from gpusearch.formats import accepted


class LabelledSet:
    """Every row of a manifest, with the templates of those that can be enrolled."""

    def __init__(self, manifest: Path, encoded: Path | None = None) -> None:
        with manifest.open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        self.ids = np.array([row.get("id") or row["path"] for row in rows])
        self.subjects = np.array([row["subject"] for row in rows])
        self.eyes = np.array([f"{row['subject']}/{row.get('eye', '')}" for row in rows])
        self.eye_of = dict(zip(self.ids, self.eyes, strict=True))
        self.is_first = np.zeros(len(rows), bool)
        self.is_first[np.unique(self.eyes, return_index=True)[1]] = True
        self.is_even = np.array([subject[-1:] in set("02468") for subject in self.subjects])
        stream = gs.stream_templates(encoded or manifest)
        read = gs.Templates.concatenate(list(accepted(stream, skipped=[])))
        self.templates = read[read.usable_bits() >= read.layout.min_bits]

    def take(self, chosen: np.ndarray) -> gs.Templates:
        return self.templates[np.isin(self.templates.ids, self.ids[chosen])]

    @contextmanager
    def gallery(self, chosen: np.ndarray) -> Iterator[gs.Gallery]:
        with tempfile.TemporaryDirectory() as folder:
            gallery = gs.Gallery.create(folder, layout=self.templates.layout)
            gallery.enroll(self.take(chosen))
            yield gallery

    def mates_first(self, found: gs.Identification) -> list[gs.Candidate]:
        return [r[0] for r in found if r and self.eye_of[r[0].id] == self.eye_of[r.probe]]


def rank_1(data: LabelledSet, chosen: np.ndarray, score: str) -> str:
    probes = chosen & ~data.is_first
    with data.gallery(chosen & data.is_first) as gallery:
        found, reference = (
            gs.Searcher(gallery, device=device, score=score).identify(data.take(probes))
            for device in ("cpu", "reference")
        )
    assert found == reference
    hits = len(data.mates_first(found))
    return f"{hits:,} of {probes.sum():,} ({hits / probes.sum():.2%})"


def equal_error_rate(data: LabelledSet, chosen: np.ndarray) -> float:
    """Over all pairs. A pair with no score is rejected at every threshold."""
    place = {name: index for index, name in enumerate(data.ids[chosen])}
    scores = np.full((len(place), len(place)), np.inf)
    with data.gallery(chosen) as gallery, gs.Searcher(gallery, device="cpu") as searcher:
        for probes in data.take(chosen).batches(64):
            for ranking in searcher.identify(probes, k=len(place)):
                columns = [place[candidate.id] for candidate in ranking]
                scores[place[ranking.probe], columns] = [candidate.score for candidate in ranking]
    pairs = np.triu(np.ones(scores.shape, bool), 1)
    are_mates = np.equal.outer(data.eyes[chosen], data.eyes[chosen])
    genuine, impostor = np.sort(scores[pairs & are_mates]), np.sort(scores[pairs & ~are_mates])
    fnmr = 1 - np.arange(1, len(genuine) + 1) / len(genuine)
    fmr = impostor.searchsorted(genuine, side="right") / len(impostor)
    return float(np.maximum(fnmr, fmr).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="with the columns path, subject and eye")
    parser.add_argument("--encoded", type=Path, help="its templates, from gpusearch encode")
    options = parser.parse_args()
    data = LabelledSet(options.manifest, options.encoded)
    everyone = np.ones(len(data.ids), bool)

    print(f"Failures to enrol: {len(data.ids) - len(data.templates)} of {len(data.ids):,}")
    for name, chosen in ("All subjects", everyone), ("Even-numbered subjects", data.is_even):
        if chosen.any():
            print(f"{name}: EER {equal_error_rate(data, chosen):.3%}")
            for score in "sqrt", "raw":
                print(
                    f"  rank-1 with {score}, as the reference has it: {rank_1(data, chosen, score)}"
                )


if __name__ == "__main__":
    main()
