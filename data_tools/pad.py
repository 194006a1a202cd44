"""Pad a real gallery with distractors, codes and keypoints alike, for experiments at scale.

A distractor joins four quadrants of enrolled templates, each turned by at least 60 degrees, so it
has real texture and matches nobody. Distractors are easier to reject than real strangers: with
--probes this prints by how much, for the exact score and for each --index.

The result is made from real eyes. Keep it as private as the gallery that it came from.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gpusearch as gs
from gpusearch.imaging.keypoints import RECORD
from gpusearch.parallel import parallel_map

POOL = 40_000  # Turned templates that quadrants are cut from.
BATCH = 2048
STRIP_COLUMNS = 512
PENETRATION = 0.001


def turned(real: gs.Templates, random: np.random.Generator) -> gs.Templates:
    """Real templates at many angles."""
    layout, parts = real.layout, []
    for share in np.linspace(1 / 6, 5 / 6, 80):
        chosen, shift = (
            real[random.integers(len(real), size=POOL // 80)],
            int(share * layout.columns),
        )
        codes, masks = (layout.pack(np.roll(bits, shift, axis=2)) for bits in chosen.unpack())
        points = chosen.column("keypoints").copy()
        records = points.view(RECORD)
        records["column"] = (
            records["column"] + shift * STRIP_COLUMNS // layout.columns
        ) % STRIP_COLUMNS
        parts.append(gs.Templates(layout, {"codes": codes, "masks": masks, "keypoints": points}))
    return gs.Templates.concatenate(parts)


def distractors(real: gs.Templates, count: int, seed: int) -> Iterator[gs.Templates]:
    layout, pool = real.layout, turned(real, np.random.default_rng(seed))
    quadrant_of = np.indices(layout.shape)[1] * 4 // layout.columns
    quadrants = layout.pack(np.stack([quadrant_of == quadrant for quadrant in range(4)]))
    points = pool.column("keypoints").view(RECORD)[..., 0]

    def make(start: int) -> gs.Templates:
        size = min(BATCH, count - start)
        donors = np.random.default_rng([seed, start]).integers(len(pool), size=(size, 4))
        columns = {
            name: np.bitwise_or.reduce(pool.columns[name][donors] & quadrants, axis=1)
            for name in ("codes", "masks")
        }
        if "keypoints" in real.columns:
            inside = points["column"][donors] * 4 // STRIP_COLUMNS == np.arange(4)[:, None]
            strengths = (points["strength"][donors] * inside).reshape(size, -1)
            strongest = np.argsort(~strengths, axis=1, kind="stable")[:, : points.shape[1]]
            quadrant, point = np.divmod(strongest, points.shape[1])
            kept = pool.column("keypoints")[np.take_along_axis(donors, quadrant, axis=1), point]
            kept[np.take_along_axis(strengths, strongest, axis=1) == 0] = 0
            columns["keypoints"] = kept
        names = (f"distractor-{number}" for number in range(start, start + size))
        return gs.Templates(layout, columns).with_labels(ids=names)

    return parallel_map(make, range(0, count, BATCH))


def ease(
    searcher: gs.Searcher, real: gs.Templates, probes: gs.Templates, index: str | None
) -> float:
    """How much more often than a distractor a real stranger gets into the top 0.1%."""
    size, reached, padding = round(PENETRATION * len(searcher.gallery)), 0, 0
    for probe in probes:
        (ranking,) = searcher.identify(
            probe, k=size, index=index, penetration=index and PENETRATION
        )
        padding += sum(c.id.startswith("distractor-") for c in ranking)
        reached += sum(c.subject not in (None, probe.subjects[0]) for c in ranking)
    return reached / len(real) / (padding / (len(searcher.gallery) - len(real)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gallery", type=Path, help="the real gallery, which is not changed")
    parser.add_argument(
        "out", type=Path, help="the padded gallery; one that exists is only measured"
    )
    parser.add_argument("--count", type=int, default=1_000_000, help="templates in all")
    parser.add_argument("--probes", nargs="+", help="labelled probes, of which 200 are used")
    parser.add_argument("--index", action="append", default=[])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    real = gs.Templates.concatenate(list(gs.Gallery.open(options.gallery).batches()))
    padded = gs.Gallery.create(options.out, layout=real.layout, exist_ok=True)
    if not len(padded):
        stream = distractors(real, options.count - len(real), options.seed)
        padded.enroll(itertools.chain([real], stream), min_bits=0)
    print(f"{options.out}: {len(real):,} real templates among {len(padded):,}")
    if options.probes:
        probes = gs.read_templates(options.probes)
        probes = probes[:: max(len(probes) // 200, 1)][:200]
        with gs.Searcher(padded) as searcher:
            for index in None, *options.index:
                ratio = ease(searcher, real, probes, index)
                print(
                    f"{index or 'exact'}: real strangers reach the top 0.1% {ratio:.1f}x as often"
                )


if __name__ == "__main__":
    main()
