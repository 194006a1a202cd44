"""Time `Searcher.identify(k=10)` beside FAISS's flat binary index, and measure its memory.

FAISS does less: it ignores masks, takes one query for each shift, and does not merge them.
"""

import multiprocessing
import re
from functools import partial
from pathlib import Path

import common
import faiss

import gpusearch as gs


def peak_memory(path: Path, probes: gs.Templates, device: str, threads: int) -> int:
    """The peak resident bytes of this process after a search, mapped shards included. Linux."""
    gs.Searcher(path, device=device, threads=threads).identify(probes)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    faiss.omp_set_num_threads(options.threads)
    print(f"{common.hardware(options.threads)}; synthetic templates; FAISS {faiss.__version__}")
    for layout in options.layouts:
        with (
            common.synthetic_gallery(layout, options.count, options.keep) as gallery,
            gs.Searcher(gallery, device=options.device, threads=options.threads) as searcher,
        ):
            index = faiss.IndexBinaryFlat(gallery.layout.bits)
            for batch in gallery.batches():
                index.add(batch.codes)
            for count in 1, 32:
                probes = common.mates(layout, options.count, count)
                common.check_answers(layout, probes, searcher.identify(probes))
                queries = searcher.matcher.rotations(probes)[:, :, 0].reshape(-1, index.code_size)
                ours, theirs = common.race(
                    partial(searcher.identify, probes, k=10), partial(index.search, queries, 10)
                )
                print(
                    f"{layout:5} x {options.count:,}, {count:2} probes on the {searcher.device}: "
                    f"{ours * 1000:8.1f} ms, {count * options.count / ours / 1e6:6.1f} million/s; "
                    f"FAISS {theirs * 1000:8.1f} ms; {theirs / ours:4.1f}x",
                    flush=True,
                )
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                peak = fresh.apply(
                    peak_memory, (gallery.path, probes, options.device, options.threads)
                )
            size = gallery.info().bytes
            print(f"{layout:5} memory: {size / 1e6:,.0f} MB gallery + {(peak - size) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
