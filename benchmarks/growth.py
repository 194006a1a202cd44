"""Time the CPU's exact search on a gallery beside one ten times as large."""

from functools import partial

import common

import gpusearch as gs


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(layouts=["short"])
    options = parser.parse_args()
    print(f"{common.hardware(options.threads)}; synthetic templates")
    search = partial(gs.Searcher, device="cpu", threads=options.threads)
    for layout in options.layouts:
        with (
            common.synthetic_gallery(layout, options.count, options.keep) as small,
            common.synthetic_gallery(layout, 10 * options.count, options.keep) as large,
            search(small) as first,
            search(large) as second,
        ):
            for count in 1, 32:
                probes = common.mates(layout, options.count, count)
                searches = [partial(searcher.identify, probes) for searcher in (first, second)]
                for identify in searches:
                    common.check_answers(layout, probes, identify())
                less, more = common.race(*searches)
                print(f"{layout:5} {count:2} probes: {more:.3f} s, {more / less:.1f}x {less:.4f} s")


if __name__ == "__main__":
    main()
