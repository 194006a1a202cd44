"""A kernel's first trial on a device: its self-test and its rate.

A fault in a kernel invalidates the CUDA context for the rest of the process, so trials run in a
subprocess, which executes this module.
"""

import json
import logging
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.cuda.device import Device
from gpusearch.backends.cuda.kernels import Kernel
from gpusearch.backends.cuda.memory import upload_templates
from gpusearch.backends.cuda.program import Program
from gpusearch.backends.cuda.scan import CudaScan
from gpusearch.backends.cuda.self_test import generate_random_templates, run_self_test
from gpusearch.errors import DeviceError, NoRoomError
from gpusearch.scoring import Matcher

log = logging.getLogger(__name__)

PROCESS_TIMEOUT_SECONDS = 120.0
_SCAN_TIMEOUT_SECONDS = 15.0
_BYTES_PER_MULTIPROCESSOR = 1 << 20  # Of the timed rows, which then exceed the L2 cache.
_BATCH_PROBE_COUNT = 64
_RECORD_PREFIX = "gpusearch-trial "


class TrialResult(NamedTuple):
    pairs_per_second: float = 0.0
    error_message: str | None = None


def run_trial(device: Device, kernel: Kernel, matcher: Matcher) -> TrialResult:
    """Test and time a kernel in this process. Lack of memory raises `NoRoomError`."""
    try:
        with device.activate():
            program = Program(device, kernel, matcher)
        run_self_test(program, matcher)
        return TrialResult(measure_pair_rate(program, matcher, min_seconds=0.01))
    except NoRoomError:
        raise
    except DeviceError as error:
        return TrialResult(error_message=str(error))


def run_isolated_trials(
    device: Device, kernels: Sequence[Kernel], matcher: Matcher
) -> Iterator[TrialResult]:
    """Yield each kernel's result. After a failure, a new subprocess takes the remaining kernels."""
    while kernels and (results := _run_subprocess(device, kernels, matcher)):
        yield from results
        kernels = kernels[len(results) :]
    # A GPU that is nearly full, or in exclusive mode, admits no second process.
    for kernel in kernels:
        with device.activate():  # This raises if an earlier kernel has invalidated the context.
            device.wait_for_event(device.record_event())
        yield run_trial(device, kernel, matcher)


def measure_pair_rate(program: Program, matcher: Matcher, *, min_seconds: float) -> float:
    """Return the pairs per second of a scan of random rows that lasts at least `min_seconds`."""
    device, layout = program.device, matcher.layout
    byte_count = device.multiprocessor_count * _BYTES_PER_MULTIPROCESSOR
    row_count = min(byte_count, device.get_free_bytes() // 4) // (2 * layout.row_bytes) + 1
    distinct_rows = generate_random_templates(layout, min(row_count, 256))
    probe_count = min(_BATCH_PROBE_COUNT, matcher.batch_size)
    probes = distinct_rows[: probe_count if program.kernel.spec.job == "batch" else 1]
    with device.activate():
        block = upload_templates(device, distinct_rows[np.arange(row_count) % len(distinct_rows)])
    scan = CudaScan(program, matcher, probes, 0)
    limits = np.full(len(probes), -np.inf, np.float32)

    def measure_seconds(spans: list[Span]) -> float:
        start_time = time.perf_counter()
        scan.hits(spans, limits, 0)
        return time.perf_counter() - start_time

    spans = [Span(block, 0, row_count)]
    # The result is cached, so it must not rest on one run that another process delayed.
    while (seconds := min(measure_seconds(spans) for _ in range(3))) < min_seconds:
        spans *= 2
    return len(spans) * row_count * len(probes) / seconds


def _run_subprocess(
    device: Device, kernels: Sequence[Kernel], matcher: Matcher
) -> list[TrialResult]:
    """Return the results up to the first failure; none if the subprocess cannot use the device."""
    # With -P and this PYTHONPATH, the subprocess imports the modules that this process has.
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve_trials; _serve_trials()"]
    try:
        process = subprocess.run(
            command,
            input=pickle.dumps((device.index, kernels, matcher)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=PROCESS_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        stdout, stderr = error.stdout or b"", error.stderr or b""
        error_message = f"its trial did not finish within {PROCESS_TIMEOUT_SECONDS:g} s"
    except OSError:
        return []
    else:
        stdout, stderr = process.stdout, process.stderr
        # SIGKILL comes from outside, as when the host is out of memory.
        was_killed = process.returncode == -9
        error_message = "" if was_killed else f"its trial exited with status {process.returncode}"
    lines = stdout.decode(errors="replace").splitlines()
    records = [
        json.loads(line.removeprefix(_RECORD_PREFIX))
        for line in lines
        if line.startswith(_RECORD_PREFIX)
    ]
    results = [TrialResult(*record) for record in records if isinstance(record, list)]
    if records[-1:] == ["started"] and error_message:
        results.append(TrialResult(error_message=error_message))
    if not results:
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        log.info("The trials run in this process, since a subprocess failed: %s", last_line)
    return results


def _serve_trials() -> None:
    """Print "started" and then the result for each kernel, until one fails."""

    def print_record(record: object) -> None:
        print(_RECORD_PREFIX + json.dumps(record), flush=True)

    device_index, kernels, matcher = pickle.load(sys.stdin.buffer)
    device = Device(device_index)
    device.timeout_seconds = _SCAN_TIMEOUT_SECONDS
    device.get_free_bytes()  # Creates the context, whose failure is not a kernel's.
    for kernel in kernels:
        print_record("started")
        try:
            result = run_trial(device, kernel, matcher)
        except (MemoryError, NoRoomError):
            print_record("cancelled")
            raise
        print_record(result)
        if result.error_message:
            os._exit(0)  # A normal exit frees device memory, which waits for a hung kernel.
