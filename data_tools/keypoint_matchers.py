"""Compare the iris code, SIFT and F-SIFT on the same pairs of a labelled set of eye images."""

import argparse
import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import gpusearch as gs
from gpusearch.imaging import (
    ENCODER,
    MATCHERS,
    NoIrisError,
    annular_iris,
    encode_eye,
    read_image,
)

STRICT_FMR = 1e-4


def code_score(a: gs.Templates, b: gs.Templates) -> float:
    score = gs.compare(a, b, score="sqrt", threshold=0).score
    return np.inf if score is None else score


def describe(path: Path) -> dict[str, Any] | None:
    """Return what each matcher compares, or None for a failure to enrol."""
    image = read_image(path)
    try:
        eye = encode_eye(image, keypoint_count=0)
    except NoIrisError:
        return None
    annulus = annular_iris(image, pupil=eye.segmentation.pupil, iris=eye.segmentation.iris)
    descriptors = {name: matcher.describe(annulus) for name, matcher in MATCHERS.items()}
    code = gs.Templates.from_arrays(eye.code[None], eye.mask[None], encoder=ENCODER)
    return {"iris code": code, **descriptors}


def choose_pairs(labels: Sequence[str], *, impostors: int, seed: int) -> list[np.ndarray]:
    """Return every pair of mates, and a sample of the other pairs."""
    eyes = np.unique(labels, return_inverse=True)[1]
    same = eyes[:, None] == eyes
    mates, others = (np.argwhere(np.triu(kind, 1)) for kind in (same, ~same))
    return [mates, np.random.default_rng(seed).permutation(others)[:impostors]]


def similarity(name: str) -> Callable[[Any, Any], float]:
    """Return a matcher's score, signed so that higher is closer."""
    if name in MATCHERS:
        return lambda a, b: len(MATCHERS[name].pair(a, b))
    return lambda a, b: -code_score(a, b)


def error_rates(mated: np.ndarray, impostor: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return rising thresholds, and at each the false match and false non-match rates."""
    thresholds = np.unique(np.concatenate([mated, impostor, [np.inf]]))
    fmr = 1 - np.searchsorted(np.sort(impostor), thresholds) / len(impostor)
    fnmr = np.searchsorted(np.sort(mated), thresholds) / len(mated)
    return thresholds, fmr, fnmr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="a CSV file with path, subject and eye")
    parser.add_argument("--impostors", type=int, default=100_000, help="impostor pairs to sample")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    with options.manifest.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    eyes = [describe(options.manifest.parent / row["path"]) for row in rows]
    labels = [f"{row['subject']}/{row['eye']}" for row in rows]
    pair_lists = choose_pairs(labels, impostors=options.impostors, seed=options.seed)
    print(f"{len(eyes)} images, {eyes.count(None)} failed to enrol and never match")
    print(f"{len(pair_lists[0])} mated pairs, {len(pair_lists[1])} impostor pairs")

    for name in ("iris code", *MATCHERS):
        score = similarity(name)
        mated, impostor = (
            np.array(
                [
                    score(a[name], b[name]) if (a := eyes[i]) and (b := eyes[j]) else -np.inf
                    for i, j in pairs
                ]
            )
            for pairs in pair_lists
        )
        thresholds, fmr, fnmr = error_rates(mated, impostor)
        strict = np.argmax(fmr <= STRICT_FMR)
        print(
            f"{name}: EER {np.interp(0, fnmr - fmr, fmr):.2%}; FNMR {fnmr[strict]:.2%} "
            f"at FMR {fmr[strict]:.4%}, threshold {abs(thresholds[strict]):.3g}"
        )
        if name in MATCHERS:
            default = MATCHERS[name].threshold
            print(
                f"  at the default of {default} pairs: FNMR {(mated < default).mean():.2%}, "
                f"FMR {(impostor >= default).mean():.4%}"
            )


if __name__ == "__main__":
    main()
