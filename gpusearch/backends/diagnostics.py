"""Tests and times each device of this machine, for `gpusearch devices`."""

import platform
import time
from collections.abc import Iterator

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

import gpusearch
from gpusearch.backends import open_backend
from gpusearch.backends.contract import Backend, Span
from gpusearch.backends.cpu import lanes
from gpusearch.backends.cuda import CudaBackend, choice, count_devices
from gpusearch.backends.cuda.kernels import KERNELS
from gpusearch.backends.jobs import Ready
from gpusearch.backends.reference import ReferenceBackend
from gpusearch.backends.selection import Closest
from gpusearch.errors import DeviceError
from gpusearch.parallel import core_count
from gpusearch.scoring import Matcher
from gpusearch.synthetic import Population
from gpusearch.templates import Templates

RATE_SECONDS = 1.0
ROW_COUNT = 4096
_PROBE_COUNT = 64
_MIN_SEARCH_FRACTION = 0.05  # Of RATE_SECONDS. A shorter search would mostly time its launches.


def describe_devices() -> Iterator[str]:
    """Yield the lines of a report. The GPU kernels' trials are repeated, and cached anew."""
    population = Population("long")
    rows = population.templates(range(ROW_COUNT))
    probes = population.templates(range(min(_PROBE_COUNT, ROW_COUNT)), sample=1)
    matcher = Matcher(rows.layout)
    yield f"gpusearch {gpusearch.__version__}, Python {platform.python_version()}"
    yield platform.platform()
    yield f"Rates are for synthetic {rows.layout.bits:,}-bit codes at {len(matcher.shifts)} shifts."
    yield ""
    yield f"CPU: {get_host_cpu_name()}, {core_count()} threads, Numba {numba.__version__}"
    preposition = "with" if lanes.COUNTS_WORDS else "without"
    yield f"  {32 * lanes.WIDTH}-bit vectors, {preposition} a popcount instruction"
    yield "  Kernel: edge scan or popcount, by the estimated cost of each scan"
    yield from _describe_search(open_backend("cpu", threads=core_count()), matcher, rows, probes)
    try:
        device_count = count_devices()
    except DeviceError as error:
        yield from ("", f"GPU: {str(error).removesuffix('; use --device cpu')}")
        return
    choice.clear_trial_results()
    for index in range(device_count):
        yield ""
        try:
            backend = CudaBackend(index)
            yield from _describe_gpu(backend, matcher)
            yield from _describe_search(backend, matcher, rows, probes)
        except DeviceError as error:
            yield f"GPU {index} cannot be used: {error}"


def _describe_gpu(backend: CudaBackend, matcher: Matcher) -> Iterator[str]:
    device, requested_name = backend.device, choice.get_requested_kernel_name()
    yield (
        f"GPU {device.index}: {device.model}, compute capability {device.capability / 10}, "
        f"{device.multiprocessor_count} multiprocessors, {device.memory_bytes / 1e9:.0f} GB"
    )
    nvrtc_version = ".".join(map(str, device.nvrtc_version))
    driver = f"Driver for {device.driver_version}"
    yield f"  {driver}, NVRTC {nvrtc_version}, CuPy {device.cupy.__version__}"
    candidates = choice.evaluate_candidates(device, matcher, requested_name)
    name_width = max(map(len, KERNELS))
    for kernel, result in candidates:
        outcome = (
            result.error_message or f"self-test passed, {_format_rate(result.pairs_per_second)}"
        )
        yield f"  {kernel.name:{name_width}}  {outcome}"
    reason = f"set by {choice.KERNEL_VARIABLE}" if requested_name else "the fastest that passed"
    yield f"  For one probe: {choice.choose_candidate(candidates, 'single').kernel.name} ({reason})"
    yield f"  For batches: {choice.choose_candidate(candidates, 'batch').kernel.name} ({reason})"


def _describe_search(
    backend: Backend, matcher: Matcher, rows: Templates, probes: Templates
) -> Iterator[str]:
    """Search copies of `rows` for `RATE_SECONDS`, and check the first probe's nearest rows."""
    try:
        block, ready = backend.load(rows), Ready(backend, matcher, probes)
        reference = Ready(ReferenceBackend(), matcher, probes[0])
        expected_hits = Closest(10).run(reference, [[Span(rows, 0, len(rows))]])
        spans = [Span(block, 0, len(rows))]
        # The CPU compiles its kernels and transposes its rows during the first searches.
        results = [Closest(10).run(ready, [spans])[:10] for _ in range(3)]
        is_correct = all(np.array_equal(hits, expected_hits) for hits in results)
        yield f"  Search against the reference: {'passed' if is_correct else 'FAILED'}"
        pair_count, total_seconds = 0, 0.0
        while total_seconds < RATE_SECONDS:
            start_time = time.perf_counter()
            Closest(10).run(ready, [spans])
            seconds = time.perf_counter() - start_time
            pair_count += len(probes) * len(rows) * len(spans)
            total_seconds += seconds
            if seconds < _MIN_SEARCH_FRACTION * RATE_SECONDS:
                spans = [Span(block, 0, len(rows), i * len(rows)) for i in range(2 * len(spans))]
        rate = _format_rate(pair_count / total_seconds)
        yield f"  {len(probes)} probes for {RATE_SECONDS:g} s: {rate}"
    finally:
        backend.close()


def _format_rate(pairs_per_second: float) -> str:
    return f"{pairs_per_second / 1e6:,.1f} million pairs a second"
