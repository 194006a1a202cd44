"""Give one sample of each of ten eyes a new subject, and see whether de-duplication reports them.

Also lists the duplicates in the set as it is labelled, which are label errors or false pairs.
"""

import argparse
import tempfile
from collections import Counter

import numpy as np

import gpusearch as gs
from gpusearch.duplicates import Duplicates, find_duplicates
from gpusearch.formats import accepted

RELABELLED = 10


def duplicates_in(templates: gs.Templates, false_alarm: float | None) -> Duplicates:
    with tempfile.TemporaryDirectory() as folder:
        gallery = gs.Gallery.create(folder, layout=templates.layout)
        gallery.enroll(templates)
        return find_duplicates(gallery, false_alarm=false_alarm, resume=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a manifest, or a template file with subjects and eyes")
    parser.add_argument("--false-alarm", type=float)
    parser.add_argument("--seed", type=int, default=0, help="chooses the ten samples")
    options = parser.parse_args()
    read = gs.Templates.concatenate(list(accepted(gs.stream_templates(options.input), skipped=[])))
    templates = read[read.usable_bits() >= read.layout.min_bits]
    eyes = list(zip(templates.subjects, templates.eyes, strict=True))
    eye_of, samples = dict(zip(templates.ids, eyes, strict=True)), Counter(eyes)
    mated = [row for row, eye in enumerate(eyes) if samples[eye] > 1]

    def reported(rows: list[int]) -> list[bool]:
        subjects = np.array(templates.subjects, object)
        subjects[rows] = [f"new subject {row}" for row in rows]
        found = duplicates_in(templates.with_labels(subjects=subjects), options.false_alarm)
        true = (pair for pair in found if eye_of[pair.id_a] == eye_of[pair.id_b])
        ids = {name for pair in true for name in (pair.id_a, pair.id_b)}
        return [templates.ids[row] in ids for row in rows]

    found = duplicates_in(templates, options.false_alarm)
    print(f"As labelled: {len(found):,} pairs among {len(templates):,} templates.")
    for group in found.groups:
        scores = [pair.score for pair in found if pair.group == group.number]
        members = Counter("/".join(eye_of[name]) for name in group.ids)
        print(f"  {len(scores)} pairs from {min(scores):.3f} to {max(scores):.3f}: {dict(members)}")

    shuffled = np.random.default_rng(options.seed).permutation(mated).tolist()
    chosen = list({eyes[row]: row for row in shuffled}.values())[:RELABELLED]
    print(f"Of {len(chosen)} samples with a new subject, {sum(reported(chosen))} are reported.")
    print(f"Of all {len(mated):,} that have a mate, relabelled, {sum(reported(mated)):,} are.")


if __name__ == "__main__":
    main()
