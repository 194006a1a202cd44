"""Time the CPU's exact search beside NumKong's kernel, and beside just reading the gallery.

NumKong does less: it ignores masks and selects nothing. Needs the extra `bench`.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import common
import numkong
import numpy as np

import gpusearch as gs
from gpusearch.backends import cpu
from gpusearch.synthetic import LAYOUTS

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+avx,+fma,+popcnt,+bmi,+bmi2"}


def on_all(threads: int, work: Callable[[list], object], parts: list) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, (parts[thread::threads] for thread in range(threads))))


def fastest_numkong(codes: list[np.ndarray], queries: np.ndarray, threads: int) -> Callable:
    """A scan of `codes`, packed beforehand in the tiles that are fastest on a part of them."""

    def scan(tiles: list) -> None:
        outputs = {}
        for rows, tile in tiles:
            outputs[rows] = numkong.hammings_packed(queries, tile, out=outputs.get(rows))

    def prepared(arrays: list[np.ndarray], size: int) -> Callable:
        tiles = [array[at : at + size] for array in arrays for at in range(0, len(array), size)]
        return partial(on_all, threads, scan, [(len(t), numkong.hammings_pack(t)) for t in tiles])

    sizes = 32, 64, 256, 1024, 4096
    trials = common.race(*(prepared([codes[0][:20_000]], size) for size in sizes), seconds=0)
    return prepared(codes, sizes[int(np.argmin(trials))])


def with_avx2(path: Path, probes: gs.Templates, threads: int) -> list[list[gs.Candidate]]:
    """Runs in a process whose Numba has been told that the CPU lacks AVX-512."""
    return [list(ranking) for ranking in _searcher(path, threads).identify(probes)]


@cache
def _searcher(path: Path, threads: int) -> gs.Searcher:
    assert cpu.lanes.WIDTH == 8
    return gs.Searcher(path, device="cpu", threads=threads)


def measure(name: str, gallery: gs.Gallery, probes: gs.Templates, threads: int) -> None:
    def report(what: str, yardstick: str, count: int, *contestants: Callable) -> None:
        ours, theirs = common.race(*contestants, seconds=3, rounds=7)
        rate = f"{count * len(gallery) / ours / 1e6:6.1f} million/s"
        print(f"{name:5} {what:22}{rate}: {theirs / ours:4.2f}x {yardstick}", flush=True)

    searcher = gs.Searcher(gallery, device="cpu", threads=threads)
    plain = common.with_kernel(gallery, threads, edge_scan=False)
    batch, one = partial(searcher.identify, probes), partial(searcher.identify, probes[0])
    assert one(k=10_000) == plain.identify(probes[0], k=10_000)
    expected = batch()
    if name in LAYOUTS:
        common.check_answers(name, probes, expected)
    else:
        assert expected == plain.identify(probes)

    shards = [shard.templates() for shard in gallery.snapshot().shards]
    queries = searcher.matcher.rotations(probes)[:, :, 0].reshape(-1, gallery.layout.row_bytes)
    peer = fastest_numkong([shard.codes for shard in shards], queries, threads)
    report("32 probes", "NumKong", 32, batch, peer)
    del peer

    planes = [half for s in shards for half in (s.codes.view(np.uint64), s.masks.view(np.uint64))]
    read = partial(on_all, threads, lambda arrays: [a.max() for a in arrays], planes)
    report("one probe", "reading the gallery", 1, one, read)
    report("one probe, k=10,000", "k=10", 1, partial(one, k=10_000), one)

    bits = np.random.default_rng(0).random((2, 8, *gallery.layout.shape))
    noise = gs.Templates.from_arrays(bits[0] < 0.5, bits[1] < 0.8, encoder=gallery.layout.encoder)
    assert searcher.identify(noise) == plain.identify(noise)
    contestants = (partial(either.identify, noise) for either in (searcher, plain))
    report("8 random probes", "the popcount kernel", 8, *contestants)

    if cpu.lanes.WIDTH == 16:
        with (
            mock.patch.dict(os.environ, AVX2),
            multiprocessing.get_context("spawn").Pool(1) as pool,
        ):
            narrow = partial(pool.apply, with_avx2, (gallery.path, probes, threads))
            assert narrow() == narrow() == expected
            report("32 probes, AVX2 alone", "AVX-512", 32, narrow, batch)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--own", nargs=2, metavar=("GALLERY", "PROBES"), help="instead of synthetic"
    )
    options = parser.parse_args()
    print(f"{common.hardware(options.threads)}; NumKong {numkong.__version__}")
    if options.own:
        gallery, probes = gs.Gallery.open(options.own[0]), gs.read_templates(options.own[1])
        spread = np.arange(32) * len(probes) // 32
        return measure("own", gallery, probes[spread], options.threads)
    print("Synthetic templates")
    for layout in options.layouts:
        with common.synthetic_gallery(layout, options.count, options.keep) as gallery:
            measure(layout, gallery, common.mates(layout, len(gallery), 32), options.threads)
    return None


if __name__ == "__main__":
    main()
