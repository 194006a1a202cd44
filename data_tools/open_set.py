"""Test the default decision on a labelled set: enrol half the subjects, and search with all.

The first sample of each eye is enrolled. Mates that cannot be read or enrolled count as misses.
"""

import argparse
from pathlib import Path

import numpy as np
from accuracy import LabelledSet
from scipy.stats import binom

import gpusearch as gs
from gpusearch.scoring import RULES

RATES = 0.01, 0.001


def chances(found: gs.Identification) -> np.ndarray:
    """A probe has a match at any `fpir` from its best candidate's chance up."""
    return np.array([ranking[0].false_match_chance if ranking else 1 for ranking in found])


def half(data: LabelledSet, chosen: np.ndarray, seed: int, options: argparse.Namespace) -> list:
    """For each rule: strangers, those accepted at each rate, and the share of mates at the last."""
    random = np.random.default_rng(seed)
    subjects = random.permutation(np.unique(data.subjects[chosen]))
    known = np.isin(data.subjects, subjects[: len(subjects) // 2])
    eyes = random.permutation(np.unique(data.eyes[known]))[: options.eyes]
    enrolled = np.isin(data.eyes, eyes)
    strangers, mates = data.take(chosen & ~known), data.take(enrolled & ~data.is_first)
    if not len(data.take(enrolled & data.is_first)):
        return [[len(strangers), 0, 0, 0 if len(mates) else np.nan]] * len(options.score)
    rows = []
    with data.gallery(enrolled & data.is_first) as gallery:
        for score in options.score:
            with gs.Searcher(gallery, device="cpu", score=score) as searcher:
                false = chances(searcher.identify(strangers, k=1, norm=options.norm))
                found = searcher.identify(mates, k=1, fpir=RATES[-1], norm=options.norm)
            matched = sum(candidate.is_match for candidate in data.mates_first(found))
            share = matched / ((enrolled & ~data.is_first).sum() or np.nan)
            rows.append([len(false), *((false <= rate).sum() for rate in RATES), share])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="with the columns path, subject and eye")
    parser.add_argument("--encoded", type=Path, help="its templates, from gpusearch encode")
    parser.add_argument("--splits", type=int, default=30, help="random halves to decide on")
    parser.add_argument("--score", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--norm", choices=["z", "t"])
    parser.add_argument("--eyes", type=int, help="enrol no more than so many")
    parser.add_argument("--even", action="store_true", help="use even-numbered subjects only")
    options = parser.parse_args()
    data = LabelledSet(options.manifest, options.encoded)
    chosen = data.is_even | (not options.even)
    halves = np.array([half(data, chosen, seed, options) for seed in range(options.splits)])
    for score, (strangers, *accepted, mates) in zip(
        options.score, halves.transpose(1, 2, 0), strict=True
    ):
        line = f"{score:7}about {strangers.mean():,.0f} strangers;"
        for rate, false in zip(RATES, accepted, strict=True):
            bounds = binom.ppf(0.95, strangers.astype(int), rate)
            line += (
                f" at {rate}: {false.sum() / strangers.sum():.3%}, worst {false.max():.0f},"
                f" bound {np.median(bounds):.0f}, {(false > bounds).sum()} halves over;"
            )
        print(f"{line} mates {np.nanmean(mates):.1%}, worst {np.nanmin(mates):.1%}")


if __name__ == "__main__":
    main()
