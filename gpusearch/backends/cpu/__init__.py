"""Search on the CPU's vector units."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpusearch.backends.contract import Scan
from gpusearch.backends.cpu import lanes
from gpusearch.backends.cpu.blocks import Block
from gpusearch.backends.cpu.scan import CpuScan
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates


class CpuBackend:
    """`edge_scan` overrides the choice of kernel."""

    def __init__(self, threads: int, *, edge_scan: bool | None = None) -> None:
        self.name = "cpu"
        self.pace = threads << 38
        self._threads, self._edge_scan = threads, edge_scan
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="gpusearch")

    def load(self, templates: Templates, release: Callable[[], None] = lambda: None) -> Block:
        return Block(templates.codes.view(np.uint32), templates.masks.view(np.uint32), release)

    def gather(self, picks: Sequence[tuple[Block, np.ndarray]]) -> Block:
        count, done = sum(len(rows) for _, rows in picks), 0
        planes = lanes.aligned(2 * count * picks[0][0].codes.shape[1]).reshape(2, count, -1)
        for block, rows in picks:
            for source, target in zip((block.codes, block.masks), planes, strict=True):
                # In its default mode, `take` would copy twice.
                source.take(rows, axis=0, out=target[done : done + len(rows)], mode="clip")
            done += len(rows)
        return Block(planes[0], planes[1], lambda: None)

    def prepare(self, matcher: Matcher, probes: Templates) -> Scan:
        return CpuScan(self._run, self._edge_scan, matcher, probes, self.pace)

    def close(self) -> None:
        self._pool.shutdown()

    def _run(self, work: Callable[[], None], threads: int = 1 << 30) -> None:
        """Run on up to so many threads at once, this one among them."""
        helpers = [self._pool.submit(work) for _ in range(min(threads, self._threads) - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():  # One that has not begun has nothing left to do.
                helper.result()
