"""Measure what a second eye gains, and the default decision by subject, on a labelled set."""

import argparse
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import gpusearch as gs
from gpusearch.formats import accepted
from gpusearch.fusion import UNTRAINED
from gpusearch.subjects import identify_subjects
from gpusearch.subjects.evaluation import SubjectEvaluation, evaluate_subjects


def sample_numbers(templates: gs.Templates) -> np.ndarray:
    """0 for the first sample of each eye, 1 for the second, and so on."""
    seen = Counter()
    numbers = []
    for eye in zip(templates.subjects, templates.eyes, strict=True):
        numbers.append(seen[eye])
        seen[eye] += 1
    return np.array(numbers)


@contextmanager
def gallery_of(templates: gs.Templates) -> Iterator[gs.Gallery]:
    with tempfile.TemporaryDirectory() as folder:
        gallery = gs.Gallery.create(folder, layout=templates.layout)
        gallery.enroll(templates)
        yield gallery


def compare_rules(title: str, templates: gs.Templates, turns: int) -> SubjectEvaluation:
    """Enrol the first sample of each eye, then the second instead, and so on. Returns the first."""
    evaluations = []
    for turn in range(turns):
        is_enrolled = sample_numbers(templates) == turn
        with gallery_of(templates[is_enrolled]) as gallery:
            evaluations.append(evaluate_subjects(gallery, templates[~is_enrolled], device="cpu"))
    first = evaluations[0]
    print(f"{title}: {first.impostor_pairs:,} impostor pairs in the first turn.")
    for name, fmr in itertools.product(first.rules, first.fmrs[1:]):
        rates = [e.rules[name].misses[e.fmrs.index(fmr)] for e in evaluations]
        print(
            f"  {name} at FMR {fmr}: misses {sum(rate.errors for rate in rates)} of "
            f"{sum(rate.probes for rate in rates):,}, {[rate.errors for rate in rates]} by turn"
        )
    return first


def decide(templates: gs.Templates, seed: int, rules: dict, fpirs: list[float]) -> Counter:
    """Enrol half the subjects. Counts (setting, is a mate, is accepted)."""
    subjects, numbers = np.array(templates.subjects), sample_numbers(templates)
    everyone = np.random.default_rng(seed).permutation(np.unique(subjects))
    known, counts = everyone[: len(everyone) // 2], Counter()
    for eyes, samples in ("L", 1), ("LR", 1), ("LR", 2):
        is_enrolled = np.isin(subjects, known) & (numbers < samples)
        visits = [f"{subject}/{n // samples}" for subject, n in zip(subjects, numbers, strict=True)]
        is_probe = np.isin(templates.eyes, list(eyes)) & ~is_enrolled
        probes = templates.with_labels(subjects=visits)[is_probe]
        with gallery_of(templates[is_enrolled]) as gallery, gs.Searcher(gallery, device="cpu") as s:
            for rule, fpir in itertools.product(rules if eyes == "LR" else ["mean"], fpirs):
                for found in identify_subjects(s, probes, fusion=rules[rule], k=None, fpir=fpir):
                    subject = found.probe.rpartition("/")[0]
                    is_mate = subject in known
                    taken = any(c.subject == subject for c in found) if is_mate else bool(found)
                    counts[f"{samples} x {eyes}, {rule}, fpir {fpir}", is_mate, taken] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a manifest or template file, with subjects and eyes")
    parser.add_argument("--turns", type=int, default=1, help="samples to enrol, one at a time")
    parser.add_argument("--splits", type=int, default=5, help="random halves to decide on")
    parser.add_argument("--fpir", type=float, nargs="+", default=[0.001, 0.1])
    options = parser.parse_args()
    read = gs.Templates.concatenate(list(accepted(gs.stream_templates(options.input), skipped=[])))
    templates = read[read.usable_bits() >= read.layout.min_bits]
    is_even = np.array([subject[-1:] in set("02468") for subject in templates.subjects])

    compare_rules("All subjects", templates, options.turns)
    compare_rules("Even-numbered subjects", templates[is_even], options.turns)
    models = compare_rules("Odd-numbered subjects", templates[~is_even], 1).models
    rules = UNTRAINED | {name: models[name] for name in ("llr", "igrvm") if name in models}
    print(f"Accepted, over {options.splits} halves. The odd-numbered subjects trained the rules.")
    splits = (decide(templates, seed, rules, options.fpir) for seed in range(options.splits))
    counts = sum(splits, Counter())
    for setting in dict.fromkeys(key[0] for key in counts):
        refused, let_in, missed, found = (
            counts[setting, *outcome] for outcome in itertools.product((False, True), repeat=2)
        )
        print(
            f"  {setting}: {let_in} of {let_in + refused:,} strangers, "
            f"{found / (found + missed):.1%} of mates"
        )


if __name__ == "__main__":
    main()
