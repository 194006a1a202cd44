"""Measure the decisions of `verify` on a labelled set, and the statistics of the encoder's prior.

The first sample of each eye is enrolled, and every other sample is compared with all of those.
"""

import argparse
from pathlib import Path

import numpy as np
from accuracy import LabelledSet

import gpusearch as gs
from gpusearch.search.comparison import Verifier

FMRS = 1e-3, 1e-4, 1e-6


def report_decisions(data: LabelledSet, searcher: gs.Searcher) -> None:
    resident = searcher.refresh()
    probes, templates = data.take(~data.is_first), data.take(data.is_first)
    batches = probes.batches(searcher.matcher.batch_size)
    table = np.concatenate([resident.query(part).table(resident.everything[0]) for part in batches])
    probe_eyes, template_eyes = ([data.eye_of[id_] for id_ in t.ids] for t in (probes, templates))
    is_mated = np.equal.outer(probe_eyes, template_eyes)
    is_comparable = table["bits"] > 0
    mated_hits = table[is_mated & is_comparable]
    print(f"Median mated distance {np.median(mated_hits['disagreeing'] / mated_hits['bits']):.3f}")

    verifiers = {"prior": Verifier(searcher.matcher), "gallery": Verifier.from_searcher(searcher)}
    for model_name, verifier in verifiers.items():
        probe_spreads = verifier.measure_probe_spreads(probes)
        # The enrolled template can only lower a threshold, so other pairs match at no FMR.
        indices = np.nonzero(is_comparable)
        max_thresholds = verifier.compute_thresholds(
            probe_spreads[indices[0]], table[indices], max(FMRS)
        )
        is_near = table["score"][indices] <= max_thresholds
        probe_indices, rows = (axis[is_near] for axis in indices)
        hits, is_mated_hit = table[probe_indices, rows], is_mated[probe_indices, rows]
        spreads = verifier.measure_pair_spreads(probe_spreads[probe_indices], templates[rows], hits)
        for fmr in FMRS:
            is_match = hits["score"] <= verifier.compute_thresholds(spreads, hits, fmr)
            miss_count = is_mated.sum() - (is_match & is_mated_hit).sum()
            print(
                f"{model_name:8}at {fmr:g}: {(is_match & ~is_mated_hit).sum():,} of "
                f"{(~is_mated).sum():,} non-mated pairs match; {miss_count:,} of "
                f"{is_mated.sum():,} mated pairs do not ({miss_count / is_mated.sum():.1%})"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="with the columns path, subject and eye")
    parser.add_argument("--encoded", type=Path, help="its templates, from gpusearch encode")
    options = parser.parse_args()
    data = LabelledSet(options.manifest, options.encoded)
    with data.gallery(data.is_first) as gallery, gs.Searcher(gallery, device="cpu") as searcher:
        print(searcher.refresh().calibration.model)
        report_decisions(data, searcher)


if __name__ == "__main__":
    main()
