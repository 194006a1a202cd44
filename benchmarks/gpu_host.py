"""The `host` step of gpu.py: the time that a GPU search spends in Python. It needs no GPU.

The whole search runs, but CuPy is replaced by calls that do nothing, and each download receives
the bytes that the CPU computed for it beforehand. So CuPy's and the driver's time is left out.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import common
import numpy as np

import gpusearch as gs
from gpusearch.backends import cuda
from gpusearch.backends.cuda import choice, kernels, trial
from gpusearch.backends.cuda.device import Device
from gpusearch.backends.cuda.memory import Block
from gpusearch.fleet import Query


def measure_host_seconds(
    layout_name: str, template_count: int, batch_size: int, seconds: float, directory: Path
) -> dict[str, Any]:
    figures = {}
    with common.synthetic_gallery(layout_name, template_count, directory) as gallery:
        for probe_count in 1, batch_size:
            probes = common.mates(layout_name, template_count, probe_count)
            with open_replaying_searcher(gallery, probes) as searcher:
                (duration,) = common.race(partial(searcher.identify, probes), seconds=seconds)
            figures[f"{probe_count}_probes"] = {"seconds_a_probe": duration / probe_count}
    return figures


@contextmanager
def open_replaying_searcher(gallery: gs.Gallery, probes: gs.Templates) -> Iterator[gs.Searcher]:
    """Yield a GPU searcher that can only identify `probes`, any number of times."""
    expected, downloads = _record_downloads(gallery, probes)
    # The last two, the cohort's scores and the nearest rows, recur in every search.
    replayed = itertools.chain(downloads, itertools.cycle(downloads[-2:]))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(sys.modules, cupy=_NullCupy(replayed)))
        for owner, name, replacement in (
            (choice, "evaluate_candidates", _list_untested_candidates),
            (Device, "load_function", lambda *_: _do_nothing),
            (cuda, "upload_templates", lambda _, rows: Block((), 0, 2 * rows.layout.row_bytes)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        searcher = stack.enter_context(gs.Searcher(gallery, device="gpu"))
        assert searcher.identify(probes) == searcher.identify(probes) == expected
        yield searcher


def _record_downloads(
    gallery: gs.Gallery, probes: gs.Templates
) -> tuple[gs.Identification, list[np.ndarray]]:
    downloads = []

    def record_results(submit_work: Callable[..., Any]) -> Callable[..., Any]:
        def submit_and_record(*arguments: Any, **options: Any) -> Callable[[], np.ndarray]:
            hits = submit_work(*arguments, **options)()
            downloads.append(hits.ravel().view(np.uint8).copy())
            return lambda: hits

        return submit_and_record

    recorders = {
        name: record_results(getattr(Query, name)) for name in ("submit_table", "submit_closest")
    }
    with mock.patch.multiple(Query, **recorders), gs.Searcher(gallery, device="cpu") as searcher:
        return searcher.identify(probes), downloads


def _list_untested_candidates(device: Device, matcher: Any, _: object) -> list[choice.Candidate]:
    rates = {"and-single": 1e9, "wgmma-batch": 1e11}
    return [
        choice.Candidate(
            kernels.specialise_kernel(name, matcher, device.max_shared_bytes),
            trial.TrialResult(rate),
        )
        for name, rate in rates.items()
    ]


def _do_nothing(*arguments: object, **options: object) -> int:
    return 0


class _NullCupy:
    """An H100 whose arrays have a size but no memory."""

    def __init__(self, downloads: Iterator[np.ndarray]) -> None:
        self._downloads, self._pinned_buffers = downloads, dict[int, bytearray]()
        self._pointer = SimpleNamespace(ptr=0, record=_do_nothing)
        properties = {"name": b"replay", "major": 9, "minor": 0, "multiProcessorCount": 132}
        properties |= {"sharedMemPerBlockOptin": 227 << 10, "totalGlobalMem": 80 << 30}
        self.cuda = SimpleNamespace(
            Event=lambda disable_timing: self._pointer,
            Stream=lambda non_blocking: nullcontext(),
            alloc_pinned_memory=self._allocate_pinned,
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            memory=SimpleNamespace(OutOfMemoryError=MemoryError),
            runtime=SimpleNamespace(
                getDeviceProperties=lambda _: properties,
                memGetInfo=lambda: (80 << 30, 80 << 30),
                **dict.fromkeys(("driverGetVersion", "eventQuery", "getDeviceCount"), _do_nothing),
                **dict.fromkeys(("getDevice", "setDevice"), _do_nothing),
            ),
        )
        pool = SimpleNamespace(free_bytes=_do_nothing, free_all_blocks=_do_nothing)
        self.get_default_memory_pool = self.get_default_pinned_memory_pool = lambda: pool

    def empty(self, size: int, dtype: type) -> SimpleNamespace:
        return SimpleNamespace(size=size, data=self._pointer, get=self._replay_download)

    def asarray(self, array: np.ndarray) -> SimpleNamespace:
        return self.empty(array.size, np.uint8)

    def _allocate_pinned(self, size: int) -> bytearray:
        """Pooled by size, as in CuPy."""
        return self._pinned_buffers.get(size) or self._pinned_buffers.setdefault(
            size, bytearray(size)
        )

    def _replay_download(self, *, out: np.ndarray, blocking: bool) -> None:
        out[:] = next(self._downloads)
