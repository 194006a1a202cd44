"""Time the CPU's choice of kernel beside each kernel alone, on layouts that it was not tuned to."""

import tempfile
from functools import partial
from pathlib import Path

import common
import numpy as np

import gpusearch as gs

# Shape, shifts each way, and the share of column steps at which a bit changes.
CASES = [
    ((20, 240, 2), 8, 0.12),
    ((6, 64, 512), 2, 0.2),
    ((384, 512), 10, 0.1),
    ((48, 512, 7), 16, 0.15),
    ((7, 333, 3), 40, 0.25),
    ((1, 1000), 1, 0.3),
    ((3, 17), 1, 0.4),
]
GALLERY_BITS, MOST_TEMPLATES = 1 << 30, 300_000


def runs(shape: tuple[int, ...], count: int, changing: float, seed: int) -> gs.Templates:
    random = np.random.default_rng(seed)

    def plane(rate: float) -> np.ndarray:
        flips = random.integers(256, size=(count, *shape), dtype=np.uint8) < 256 * rate
        flips[:, :, 0] = random.integers(2, size=flips[:, :, 0].shape)
        return np.logical_xor.accumulate(flips, axis=2)

    return gs.Templates.from_arrays(plane(changing), plane(0.02) | plane(0.02))


def main() -> None:
    threads = common.parser(__doc__).parse_args().threads
    print(f"{common.hardware(threads)}; synthetic runs of bits")
    for shape, max_shift, changing in CASES:
        count = min(GALLERY_BITS // int(np.prod(shape)), MOST_TEMPLATES)
        layout = gs.Layout(shape, max_shift=max_shift)
        with tempfile.TemporaryDirectory() as folder:
            gallery = gs.Gallery.create(Path(folder, "gallery"), layout=layout)
            gallery.enroll(runs(shape, count, changing, seed=0), min_bits=0)
            searchers = [gs.Searcher(gallery, device="cpu", threads=threads)]
            searchers += [
                common.with_kernel(gallery, threads, edge_scan=on) for on in (False, True)
            ]
            for size in 1, 32:
                probes = runs(shape, size, changing, seed=1)
                searches = [partial(searcher.identify, probes) for searcher in searchers]
                assert searches[0]() == searches[1]() == searches[2]()
                chosen, popcount, edges = common.race(*searches, seconds=1)
                print(
                    f"{layout!s:20} x {count:7,}, {size:2} probes: {chosen * 1e3:7.1f} ms; "
                    f"popcount {popcount / chosen:4.1f}x that, edge scan {edges / chosen:4.1f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
