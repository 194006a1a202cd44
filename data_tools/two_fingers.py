"""Compare the fusion rules on two square matrices of similarities, such as NIST BSSR1's fingers.

Each is a CSV file with a header row and a first column of names, and mates on the diagonal. The
subjects in odd and in even places train rules for each other. Training is timed on all the scores.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

from gpusearch import fusion
from gpusearch.subjects.evaluation.study import is_missed

FAR = 1e-4


def split(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_genuine = np.eye(len(scores), dtype=bool)
    return scores[is_genuine], scores[~is_genuine]


def trained(name: str, scores: np.ndarray) -> fusion.Fusion:
    if name == "weighted":
        return fusion.Mean(fusion.decidability_weights(*split(scores), similarities=True))
    return fusion.train(name, *split(scores), similarities=True)


def accept_rates(odd: np.ndarray, even: np.ndarray) -> str:
    """Of the halves' fused similarities under one cut, and of the even half under its own."""
    both = map(np.concatenate, zip(split(odd), split(even), strict=True))
    missed = [is_missed(-genuine, -impostor, [FAR]) for genuine, impostor in (both, split(even))]
    return " ".join(f"{1 - some.mean():6.1%}" for some in missed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrices", nargs=2, type=Path)
    parser.add_argument("--rules", nargs="+", default=["weighted", *fusion.TRAINED])
    options = parser.parse_args()
    tables = (np.genfromtxt(path, delimiter=",", skip_header=1) for path in options.matrices)
    scores = np.stack([table[:, 1:] for table in tables], axis=-1)
    odd, even = scores[::2, ::2], scores[1::2, 1::2]

    print(f"Genuine accepts at {FAR:.2%} false accepts: both halves, then the even one.")
    for source, path in enumerate(options.matrices):
        print(f"{path.stem:14}{accept_rates(odd[..., source], even[..., source])}")
    for name, rule in fusion.UNTRAINED.items():
        print(f"{name:14}{accept_rates(rule.fuse(odd), rule.fuse(even))}")
    for name in options.rules:
        rates = accept_rates(trained(name, even).fuse(odd), trained(name, odd).fuse(even))
        wall, cpu = time.perf_counter(), time.process_time()
        trained(name, scores)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
        print(f"{name:14}{rates}  {wall:5.1f} s, {cpu:5.1f} s of CPU, peak so far {peak:.0f} MiB")


if __name__ == "__main__":
    main()
