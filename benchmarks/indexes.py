"""Time one probe through each index, beside the exact scan, on a gallery of your own.

data_tools/pad.py makes a large one from real eyes. Indexes that it lacks are built first.
"""

import argparse
import functools
import itertools
from collections.abc import Callable

import common

import gpusearch as gs
from gpusearch.backends import cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gallery")
    parser.add_argument("probes", nargs="+", help="labelled mates, of which 100 are used")
    parser.add_argument("--index", nargs="+", default=["keypoints", "patches", "sketch"])
    parser.add_argument("--penetration", type=float, default=0.001)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    probes = gs.read_templates(options.probes)
    probes = probes[:: max(len(probes) // 100, 1)][:100]

    # The yardstick is the popcount scan, whose speed does not depend on the codes.
    cpu.CpuBackend = functools.partial(cpu.CpuBackend, edge_scan=False)
    with gs.Searcher(options.gallery, device=options.device) as searcher:
        firsts: dict[str | None, list[gs.Candidate | None]] = {}

        def one_by_one(index: str | None) -> Callable[[], None]:
            waiting, penetration = itertools.cycle(probes), index and options.penetration
            searcher.identify(probes[0], index=index, penetration=penetration)

            def search() -> None:
                (ranking,) = searcher.identify(next(waiting), index=index, penetration=penetration)
                firsts.setdefault(index, []).append(ranking[0] if ranking else None)

            return search

        contestants = map(one_by_one, [None, *options.index])
        exact, *indexed = common.race(*contestants, seconds=0, rounds=len(probes))
        print(f"{common.hardware(searcher.threads)}; {len(searcher.gallery):,} templates")
        print(f"{'exact':10}{exact * 1000:7.1f} ms on the {searcher.device}")
    for index, seconds in zip(options.index, indexed, strict=True):
        same = sum(a == b for a, b in zip(firsts[index], firsts[None], strict=True))
        agreement = f"the exact scan's first candidate for {same} of {len(probes)}"
        print(f"{index:10}{seconds * 1000:7.1f} ms {exact / seconds:5.1f}x; {agreement}")


if __name__ == "__main__":
    main()
