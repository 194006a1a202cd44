"""Chooses the kernels for a device and a matcher, from trials whose results are cached on disk."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import gpusearch
from gpusearch import files
from gpusearch.backends.cuda import compiler, trial
from gpusearch.backends.cuda.device import Device
from gpusearch.backends.cuda.kernels import (
    KERNELS,
    SUPPORT_SOURCE,
    JobType,
    Kernel,
    list_candidates,
    specialise_kernel,
)
from gpusearch.backends.cuda.trial import TrialResult
from gpusearch.errors import DeviceError, InputError
from gpusearch.parallel import core_count, parallel_map
from gpusearch.scoring import Matcher

log = logging.getLogger(__name__)

KERNEL_VARIABLE = "GPUSEARCH_CUDA_KERNEL"
_TRIAL_SUFFIX = ".trial"


class Candidate(NamedTuple):
    kernel: Kernel
    result: TrialResult


def get_requested_kernel_name() -> str | None:
    name = os.environ.get(KERNEL_VARIABLE) or None
    if name is not None and name not in KERNELS:
        raise InputError(f"{KERNEL_VARIABLE} must be one of {', '.join(KERNELS)}, not {name!r}")
    return name


def evaluate_candidates(
    device: Device, matcher: Matcher, requested_name: str | None
) -> list[Candidate]:
    """Return the trial of the requested kernel, or of each one that suits the device."""
    names = [requested_name] if requested_name else list_candidates(device.capability)
    specialised = (specialise_kernel(name, matcher, device.max_shared_bytes) for name in names)
    kernels = [kernel for kernel in specialised if kernel is not None]
    if not kernels:
        raise DeviceError(
            f"kernel {requested_name} needs more shared memory for layout {matcher.layout} than "
            f"the {device.name} has; unset {KERNEL_VARIABLE}"
        )
    results = {kernel: _read_result(device, kernel) for kernel in kernels}
    untried_kernels = [kernel for kernel in kernels if results[kernel] is None]
    if untried_kernels:
        log.info("Testing and timing the kernels on the %s, once for these settings.", device.name)
        results |= _run_trials(device, untried_kernels, matcher)
    candidates = [Candidate(kernel, result) for kernel, result in results.items() if result]
    for kernel, result in candidates:
        if result.error_message:
            log.warning(
                "Kernel %s is not used on the %s: %s",
                kernel.name,
                device.name,
                result.error_message,
            )
    return candidates


def choose_candidate(candidates: Sequence[Candidate], job: JobType) -> Candidate:
    """Return the fastest that passed. A single probe gets a batch kernel only if no other did."""
    usable_candidates = [
        candidate for candidate in candidates if not candidate.result.error_message
    ]
    if not usable_candidates:
        kernel, result = candidates[-1]
        raise DeviceError(
            f"no kernel works on this GPU ({kernel.name}: {result.error_message}); use --device "
            "cpu, or run `gpusearch devices`, which repeats the trials, and report its output"
        )
    if job == "single":
        usable_candidates = [
            candidate for candidate in usable_candidates if candidate.kernel.spec.job == job
        ] or usable_candidates
    return max(usable_candidates, key=lambda candidate: candidate.result.pairs_per_second)


def clear_trial_results() -> None:
    for path in compiler.get_cache_directory().glob(f"*{_TRIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def _run_trials(
    device: Device, kernels: Sequence[Kernel], matcher: Matcher
) -> dict[Kernel, TrialResult]:
    def compile_kernel(kernel: Kernel) -> TrialResult | None:
        try:
            device.compile_source(kernel.source)
        except (DeviceError, OSError) as error:
            return TrialResult(error_message=str(error))
        return None

    with device.activate():
        device.compile_source(SUPPORT_SOURCE)
    # A compiler error is not cached, because a repaired installation has the same cache key.
    failures = parallel_map(compile_kernel, kernels, threads=core_count())
    results = {
        kernel: failure for kernel, failure in zip(kernels, failures, strict=True) if failure
    }
    compiled_kernels = [kernel for kernel in kernels if kernel not in results]
    trial_results = trial.run_isolated_trials(device, compiled_kernels, matcher)
    for kernel, result in zip(compiled_kernels, trial_results, strict=True):
        results[kernel] = result
        with suppress(OSError), files.stage_file(_get_result_path(device, kernel)) as path:
            path.write_text(json.dumps(result), "utf-8")
    return results


def _read_result(device: Device, kernel: Kernel) -> TrialResult | None:
    with suppress(OSError, ValueError, TypeError):
        return TrialResult(*json.loads(_get_result_path(device, kernel).read_bytes()))
    return None


def _get_result_path(device: Device, kernel: Kernel) -> Path:
    hardware = device.model, device.multiprocessor_count, device.driver_version
    software = gpusearch.__version__, device.nvrtc_version, kernel.source.text, SUPPORT_SOURCE.text
    return compiler.get_cache_path((hardware, software, kernel), _TRIAL_SUFFIX)
