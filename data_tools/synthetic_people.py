"""Time the search by subject beside the plain one, and count the strangers that it accepts.

The gallery has two synthetic eyes for each person. It is built in FOLDER, unless it is there.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

import gpusearch as gs
from gpusearch.subjects import identify_subjects
from gpusearch.subjects.evaluation import evaluate_subjects

POPULATION = gs.Population("short")


def people(numbers: np.ndarray, sample: int = 0) -> gs.Templates:
    eyes = (2 * numbers[:, None] + [0, 1]).ravel()
    subjects = [f"person-{eye // 2}" for eye in eyes.tolist()]
    return POPULATION.templates(eyes, sample=sample).with_labels(
        subjects=subjects, eyes=["L", "R"] * len(numbers)
    )


def time_searches(searcher: gs.Searcher, probes: gs.Templates, rules: dict) -> None:
    """The contestants take turns. Their first round is a warm-up."""
    searches = {"plain": partial(searcher.identify, probes)}
    for name, rule in rules.items():
        searches[name] = partial(identify_subjects, searcher, probes, fusion=rule)
    times = {name: [] for name in searches}
    for _ in range(6):
        for name, search in searches.items():
            wall, cpu = time.perf_counter(), time.process_time()
            search()
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = {
        name: [*map(statistics.median, zip(*t[1:], strict=True))] for name, t in times.items()
    }
    for name, (wall, cpu) in medians.items():
        print(
            f"{len(probes)} templates, {name}: {1000 * wall:.0f} ms, "
            f"{wall / medians['plain'][0]:.2f}x plain; by CPU time {cpu / medians['plain'][1]:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--people", type=int, default=500_000)
    parser.add_argument("--strangers", type=int, default=0)
    parser.add_argument("--fpir", type=float, nargs="+", default=[0.001, 0.1])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not options.folder.exists():
        parts = np.array_split(np.arange(options.people), -(-options.people // 8192))
        gs.Gallery.create(options.folder, layout=POPULATION.layout).enroll(map(people, parts))

    with gs.Searcher(options.folder, device=options.device) as searcher:
        count = len(searcher.gallery) // 2
        mates = people(np.random.default_rng(0).choice(count, 300, replace=False), sample=1)
        models = evaluate_subjects(searcher.gallery, mates, device=options.device).models
        rules = {name: models.get(name, name) for name in ("mean", "min", "max", "llr", "igrvm")}
        if not options.strangers:
            for probes in mates[:2], mates[:32]:
                time_searches(searcher, probes, rules)
            return
        strangers = people(count + np.arange(options.strangers))
        for fpir in options.fpir:
            plain = searcher.identify(strangers[::2], k=None, fpir=fpir)
            print(f"plain, fpir {fpir}: {sum(map(bool, plain))} of {len(plain):,} left eyes")
            for name, rule in rules.items():
                found = identify_subjects(searcher, strangers, fusion=rule, k=None, fpir=fpir)
                print(f"{name}, fpir {fpir}: {sum(map(bool, found))} of {len(found):,} strangers")


if __name__ == "__main__":
    main()
