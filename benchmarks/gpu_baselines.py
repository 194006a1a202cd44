"""What gpu.py compares batches with, on the same card."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import common
import numpy as np

import gpusearch as gs
from gpusearch.backends import reference
from gpusearch.backends.contract import Span
from gpusearch.backends.cuda import CudaBackend
from gpusearch.backends.jobs import Ready
from gpusearch.backends.selection import Closest
from gpusearch.scoring import Matcher

INT8_ROWS = 8192  # With 256 probes at 31 shifts, a product large enough to fill any card.
PEER_SHAPE, PEER_ROWS, PEER_COPIES, PEER_LIMIT = (16, 200, 2, 2), 4096, 64, 0.3


def int8_products(cupy: Any, layout: str, count: int, seconds: float) -> dict[str, Any]:
    """cuBLAS on a byte for each bit: masks give the overlap, and signs agreeing less disagreeing.

    Only those two products are timed. Scoring and selection are left out, in the baseline's favour.
    """
    rows = gs.Population(layout).templates(range(INT8_ROWS))
    probes, matcher = common.mates(layout, INT8_ROWS, count), Matcher(rows.layout)
    rotations = matcher.rotations(probes).reshape(-1, 2, rows.layout.row_bytes)

    def widen(codes: np.ndarray, masks: np.ndarray) -> tuple[Any, Any]:
        bits, usable = (np.unpackbits(plane, axis=1).view(np.int8) for plane in (codes, masks))
        return cupy.asarray(usable), cupy.asarray(usable * (1 - 2 * bits))

    lefts, rights = widen(rows.codes, rows.masks), widen(rotations[:, 0], rotations[:, 1])
    products = [cupy.empty((len(rotations), len(rows)), np.int32) for _ in lefts]
    cublas, runtime, card = cupy.cuda.cublas, cupy.cuda.runtime, cupy.cuda.Device()
    one, zero, depth = np.ones(1, np.int32), np.zeros(1, np.int32), 8 * rows.layout.row_bytes

    def multiply() -> None:
        for left, right, product in zip(lefts, rights, products, strict=True):
            cublas.gemmEx(
                *(card.cublas_handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
                *(len(rows), len(rotations), depth),
                *(one.ctypes.data, left.data.ptr, runtime.CUDA_R_8I, depth),
                *(right.data.ptr, runtime.CUDA_R_8I, depth),
                *(zero.ctypes.data, product.data.ptr, runtime.CUDA_R_32I, len(rows)),
                *(cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT),
            )
        card.synchronize()

    multiply()
    (taken,) = common.race(multiply, seconds=seconds)
    bits, balance = (product[-len(matcher.shifts) :].get() for product in products)
    scores = np.fmin.reduce(matcher.scores((bits - balance) // 2, bits), initial=np.inf)
    assert np.array_equal(scores, reference.match(matcher, probes[-1], rows)["score"])
    return {"pairs_a_second": count * len(rows) / taken}


def cuda_iris_matcher(count: int, seconds: float) -> dict[str, Any]:
    """Both find the pairs within a raw distance, at its 200 columns and 31 shifts."""
    if not find_spec("cuda_iris_matcher"):
        return {"status": "skipped", "output": "cuda_iris_matcher is not installed"}
    import cuda_iris_matcher as peer
    import torch

    random = np.random.default_rng(0)
    codes = random.integers(2, size=(PEER_ROWS, *PEER_SHAPE), dtype=np.uint8)
    masks = (random.integers(8, size=codes.shape, dtype=np.uint8) > 0).view(np.uint8)
    mates = [np.roll(plane[:count], 3, axis=2) for plane in (codes, masks)]

    backend, rows = CudaBackend(), gs.Templates.from_arrays(codes, masks)
    block = backend.load(rows[np.tile(np.arange(PEER_ROWS), PEER_COPIES)])
    spans, total = [Span(block, 0, PEER_ROWS * PEER_COPIES)], PEER_ROWS * PEER_COPIES
    matcher = Matcher(rows.layout, score="raw", max_shift=15)
    ready = Ready(backend, matcher, gs.Templates.from_arrays(*mates))
    ours = partial(Closest(None, PEER_LIMIT).run, ready, [spans])

    def pack(plane: np.ndarray, copies: int) -> Any:
        return peer.pack_theta_major(torch.from_numpy(plane).cuda()).repeat(copies, 1)

    planes = *(pack(p, PEER_COPIES) for p in (codes, masks)), *(pack(p, 1) for p in mates)
    # Without labels it returns every pair. With these, whatever matches is a "false match".
    labels = [torch.full((n,), i, dtype=torch.int32).cuda() for i, n in enumerate((total, count))]

    def theirs() -> np.ndarray:
        options = {"match_threshold": PEER_LIMIT, "include_flags": peer.INCLUDE_FM}
        return peer.masked_hamming_ab_cuda(*planes, *labels, **options)[0].cpu().numpy()

    expected = [(row, row % PEER_ROWS) for row in range(total) if row % PEER_ROWS < count]
    assert sorted(ours()[["row", "probe"]].tolist()) == expected
    assert sorted(map(tuple, theirs().tolist())) == expected
    our_time, their_time = common.race(ours, theirs, seconds=seconds)
    return {"pairs_a_second": count * total / their_time, "our_speedup": their_time / our_time}
