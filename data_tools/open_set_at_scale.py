"""Test the default decision on `gpusearch synth`'s data, beside the best possible threshold.

That is the one score which, with hindsight, lets exactly the allowed share of strangers pass.
"""

import argparse
from pathlib import Path

import numpy as np
from open_set import RATES, chances
from scipy.stats import binom

import gpusearch as gs
from gpusearch.scoring import RULES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with gallery, mates.h5 and strangers.h5")
    parser.add_argument("--score", choices=RULES, default="sqrt")
    options = parser.parse_args()
    mates, strangers = (
        gs.read_templates([options.folder / name]) for name in ("mates.h5", "strangers.h5")
    )
    with gs.Searcher(options.folder / "gallery", score=options.score) as searcher:
        mated, unmated = searcher.identify(mates, k=1), searcher.identify(strangers, k=1)
    is_first = np.array([ranking[0].subject for ranking in mated]) == mates.subjects
    genuine = np.array([ranking[0].score for ranking in mated])
    closest = np.sort([ranking[0].score for ranking in unmated])
    for rate in RATES:
        accepted = np.mean(is_first & (chances(mated) <= rate))
        possible = np.mean(is_first & (genuine < closest[int(rate * len(closest))]))
        print(
            f"At {rate}: {(chances(unmated) <= rate).sum()} of {len(closest):,} strangers "
            f"(bound {binom.ppf(0.95, len(closest), rate):.0f}); {accepted:.1%} of mates, "
            f"which is {accepted / possible:.1%} of the best possible"
        )


if __name__ == "__main__":
    main()
