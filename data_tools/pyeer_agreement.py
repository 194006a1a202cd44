"""Compare EER, d' and CMC with pyeer's, on its example files and on reports' own score files.

Needs `pip install --no-deps pyeer`, whose package holds the examples. Exits with 1 if any differ.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np
from pyeer import cmc_stats, eer_stats

from gpusearch.backends.contract import HIT
from gpusearch.backends.selection import rank
from gpusearch.evaluation import metrics
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap
from gpusearch.evaluation.accuracy.curves import Curve, choose_edges

RANKS = 20
Comparison = tuple[str, list[float], list[float], float]  # A name, ours, pyeer's, a tolerance.


def our_eer(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Through the same binning as a report. Similarities become distances by their sign."""
    mated, others = -genuine.astype(np.float32), -impostor.astype(np.float32)
    bootstrap, edges = Bootstrap(np.zeros(1), seed=0), choose_edges(mated, others, ())
    counts = bootstrap.histogram(np.zeros(len(others), int), others, edges)
    curve = Curve(bootstrap, edges, np.zeros(len(mated), int), mated, counts)
    return curve.equal_error()[0].value


def our_cmc(scores: Path, mates: Path) -> list[float]:
    lines = np.loadtxt(scores, str)
    pairs = set(map(tuple, np.loadtxt(mates, str).tolist()))
    hits = np.zeros(len(lines), HIT)
    probes, hits["probe"] = np.unique(lines[:, 0], return_inverse=True)
    hits["row"], hits["score"] = np.arange(len(lines)), -lines[:, 2].astype(float)
    ranked = rank([hits], RANKS)
    is_mate = np.array([(probe, name) in pairs for probe, name, _ in lines[ranked["row"]].tolist()])
    return metrics.cmc(metrics.mate_ranks(ranked["probe"], is_mate, len(probes)), RANKS)


def their_eer(genuine: np.ndarray, impostor: np.ndarray) -> float:
    return eer_stats.get_eer_values(*eer_stats.calculate_roc(genuine, impostor)[1:])[3]


def their_cmc(scores: Path, mates: Path, ranks: int) -> list[float]:
    return cmc_stats.get_cmc_curve(cmc_stats.load_scores_from_file(scores, mates), ranks)


def examples(folder: Path) -> Iterator[Comparison]:
    for path in sorted(folder.glob("non_hist/*_true.txt")):
        scores = np.loadtxt(path), np.loadtxt(path.with_name(path.name.replace("true", "false")))
        yield f"EER, non_hist/{path.stem[:4]}", [our_eer(*scores)], [their_eer(*scores)], 1e-12

    genuine, counts = (np.loadtxt(folder / f"hist/exp1_{kind}.txt") for kind in ("true", "false"))
    theirs = eer_stats.get_eer_values(*eer_stats.calculate_roc_hist(genuine, counts)[1:])[3]
    impostor = np.arange(len(counts)).repeat(counts.astype(int))
    yield "EER, hist/exp1", [our_eer(genuine, impostor)], [theirs], 1e-12

    for path in sorted(folder.glob("cmc/*_scores.txt")):
        files = path, path.with_name(path.name.replace("scores", "tp"))
        yield f"CMC, cmc/{path.stem[:4]}", our_cmc(*files), their_cmc(*files, RANKS), 1e-12


def report(folder: Path) -> Iterator[Comparison]:
    accuracy = json.loads((folder / "summary.json").read_bytes())["accuracy"]
    cmc, pairs = [hit["value"] for hit in accuracy["closed_set"]["cmc"]], accuracy["verification"]
    theirs = their_cmc(folder / "pyeer_candidates.txt", folder / "pyeer_mates.txt", len(cmc))
    yield f"CMC, {folder}", cmc, theirs, 1e-9
    if accuracy["scores"]["impostor"] < pairs["impostor"]["pairs"]:
        print(f"{folder} holds only a sample of the impostors; raise --impostor-scores.")
        return
    genuine, impostor = (
        np.loadtxt(folder / f"pyeer_{kind}.txt") for kind in ("genuine", "impostor")
    )
    yield f"EER, {folder}", [pairs["eer"]["value"]], [their_eer(genuine, impostor)], 1e-12
    moments = genuine.mean(), genuine.std(), impostor.mean(), impostor.std()
    theirs = [eer_stats.get_decidability_value(*moments)]
    yield f"d', {folder}", [pairs["d_prime"]["value"]], theirs, 0.005  # Ours is from a histogram.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="*", help="folders that evaluate wrote")
    parser.add_argument("--examples", type=Path, default=resources.files("pyeer") / "example_files")
    options = parser.parse_args()
    agreed = []
    for comparisons in examples(options.examples), *map(report, options.reports):
        for name, ours, theirs, tolerance in comparisons:
            difference = abs(np.subtract(ours, theirs)).max()
            agreed.append(difference <= tolerance)
            print(
                f"{name}: {ours[0]:.8f}, pyeer {theirs[0]:.8f}, apart by {difference:.1e} at most"
            )
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
