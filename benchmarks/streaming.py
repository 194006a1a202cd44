"""Time the CPU under a memory limit of a quarter of the gallery, and watch its memory. Linux only.

With --beyond-memory, give a --count that is larger than the machine's memory. There is then no
limit, and the time and the bytes of a batch are set beside those of merely reading the shards.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import common

import gpusearch as gs
from gpusearch.scaling.machine import Peak, watching_memory

BATCHES = 1, 32


def peak(path: Path, probes: gs.Templates, threads: int, limit: int) -> Peak:
    with (
        gs.Searcher(path, device="cpu", threads=threads, memory_limit=limit) as searcher,
        watching_memory(searcher.refresh().fleet) as watched,
    ):
        for count in *BATCHES, *BATCHES:
            searcher.identify(probes[:count])
    return watched


def under_a_limit(gallery: gs.Gallery, layout: str, threads: int) -> None:
    limit = len(gallery) * 2 * gallery.layout.row_bytes // 4
    search = partial(gs.Searcher, gallery.path, device="cpu", threads=threads)
    with search() as whole, search(memory_limit=limit) as limited:
        for count in BATCHES:
            probes = common.mates(layout, len(gallery), count)
            searches = [partial(searcher.identify, probes) for searcher in (whole, limited)]
            for _ in range(2):  # The second keeps tiles.
                common.check_answers(layout, probes, found := searches[0]())
                assert searches[1]() == found
            free, held = common.race(*searches, rounds=7)
            print(f"{layout:5} {count:2} probes: {held:.3f} s, {held / free:.2f}x {free:.3f} s")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        most = fresh.submit(peak, gallery.path, probes, threads, limit).result()
    print(
        f"{layout:5} limit {limit / 1e6:.0f} MB: at most {most.private / 1e6:.0f} MB allocated, "
        f"{most.host / 1e6:.0f} MB with libraries and mapped shards"
    )


def read_from_disk() -> int:
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])


def beyond_memory(gallery: gs.Gallery, layout: str, threads: int) -> None:
    def report(what: str, work: partial) -> None:
        started, before = time.perf_counter(), read_from_disk()
        work()
        seconds, size = time.perf_counter() - started, read_from_disk() - before
        print(f"{layout:5} {what}: {seconds:.1f} s, {size / 1e9:.1f} GB from the disk", flush=True)

    def read_shards(buffer: bytearray) -> None:
        for path in sorted(gallery.path.glob("shard-*")):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def identify(probes: gs.Templates) -> None:
        common.check_answers(layout, probes, searcher.identify(probes))

    print(f"{layout:5} {len(gallery) * 2 * gallery.layout.row_bytes / 1e9:.1f} GB of templates")
    for _ in range(2):
        report("reading", partial(read_shards, bytearray(1 << 22)))
    with gs.Searcher(gallery, device="cpu", threads=threads) as searcher:
        report("opening", partial(searcher.refresh))
        for count in 1, 1, 1, 1, 32:
            report(f"{count} probes", partial(identify, common.mates(layout, len(gallery), count)))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--beyond-memory", action="store_true")
    options = parser.parse_args()
    print(f"{common.hardware(options.threads)}; synthetic templates")
    for layout in options.layouts:
        with common.synthetic_gallery(layout, options.count, options.keep) as gallery:
            measure = beyond_memory if options.beyond_memory else under_a_limit
            measure(gallery, layout, options.threads)


if __name__ == "__main__":
    main()
