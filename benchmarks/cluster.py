"""What Ray costs: workers of one thread each, beside one process with as many threads.

The cluster is started here, on a network that has only loopback. See docs/cluster.md.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import loopback
from common import check_answers, hardware, mates, parser, race, synthetic_gallery

import gpusearch as gs


def cpu_seconds() -> float:
    """Of all processes in this namespace, and so of Ray's own too."""
    lines = (path.read_text() for path in Path("/proc").glob("[0-9]*/stat"))
    ticks = sum(int(field) for line in lines for field in line.rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def cpu_cost(search: partial) -> float:
    started, before, count = time.perf_counter(), cpu_seconds(), 0
    while time.perf_counter() < started + 2:
        search()
        count += 1
    return (cpu_seconds() - before) / count


def measure(
    far: gs.Searcher, near: gs.Searcher, layout: str, count: int, index: str | None, seconds: float
) -> None:
    probes = mates(layout, len(near.gallery), count)
    searches = [partial(searcher.identify, probes, index=index) for searcher in (far, near)]
    for _ in range(3):  # From its second search on, a shard keeps its tiles.
        found, expected = (search() for search in searches)
        assert [(list(r), r.threshold) for r in found] == [(list(r), r.threshold) for r in expected]
    if index is None:
        check_answers(layout, probes, found)
    with_ray, without = race(*searches, seconds=seconds)
    cpu_ratio = cpu_cost(searches[0]) / cpu_cost(searches[1])
    print(
        f"{layout:5} x {len(near.gallery):,}, {count:3} probes, {index or 'exact'}: "
        f"{with_ray * 1000:.1f} ms on the {far.device}, {without * 1000:.1f} ms in one process: "
        f"{with_ray / without:.2f}x, and {cpu_ratio:.2f}x in CPU time"
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--probes", type=int, nargs="+", default=[1, 32, 256])
    arguments.add_argument("--index", help="search through this; the gallery then keeps it")
    arguments.add_argument("--seconds", type=float, default=20, help="for each comparison")
    options = arguments.parse_args()
    if not loopback.is_isolated():
        if reason := loopback.why_not_isolated():
            sys.exit(f"This needs Linux with user namespaces: {reason}")
        sys.exit(loopback.run_isolated([sys.executable, "-u", *sys.argv]).returncode)
    print(hardware(options.threads))
    loopback.start_head()
    for number in range(options.threads):
        loopback.start_worker(2 + number)
    for layout in options.layouts:
        with (
            synthetic_gallery(layout, options.count, options.keep) as gallery,
            gs.Searcher(gallery, device="cpu", cluster=loopback.ADDRESS) as far,
            gs.Searcher(gallery, device="cpu", threads=options.threads) as near,
        ):
            for count in options.probes:
                measure(far, near, layout, count, options.index, options.seconds)


if __name__ == "__main__":
    main()
