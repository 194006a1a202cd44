"""Search on an NVIDIA GPU through CuPy."""

import threading
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from gpusearch.backends.contract import Scan
from gpusearch.backends.cuda import choice
from gpusearch.backends.cuda.device import Device, count_devices
from gpusearch.backends.cuda.kernels import JobType, list_candidates
from gpusearch.backends.cuda.memory import Block, gather_rows, upload_templates
from gpusearch.backends.cuda.program import Program
from gpusearch.backends.cuda.scan import CudaScan
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

__all__ = ["CudaBackend", "count_devices"]

# Long enough to amortise a launch, and far below the 2 s after which a display's watchdog resets.
_SCAN_SECONDS = 0.1

# Serialises trials, so that identical GPUs share one and no two disturb each other's timing.
_trial_lock = threading.Lock()

type _Programs = dict[JobType, tuple[Program, int]]  # Each with its bit comparisons per scan.


class CudaBackend:
    """One of the visible GPUs."""

    def __init__(self, index: int = 0) -> None:
        self._requested_kernel_name = choice.get_requested_kernel_name()
        self.device = Device(index)
        self.name = self.device.name
        has_tensor_kernels = len(list_candidates(self.device.capability)) > 1
        self.pace = 1 << (45 if has_tensor_kernels else 41)
        self._programs = WeakKeyDictionary[Matcher, _Programs]()

    def load(self, templates: Templates, release: Callable[[], None] = lambda: None) -> Block:
        with self.device.activate_upload_stream():
            block = upload_templates(self.device, templates)
        release()
        return block

    def gather(self, picks: Sequence[tuple[Block, np.ndarray]]) -> Block:
        with self.device.activate():
            return gather_rows(self.device, picks)

    def prepare(self, matcher: Matcher, probes: Templates) -> Scan:
        programs = self._programs.get(matcher) or self._load_programs(matcher)
        program, bit_comparisons_per_scan = programs["single" if len(probes) == 1 else "batch"]
        return CudaScan(program, matcher, probes, bit_comparisons_per_scan)

    def close(self) -> None:
        self._programs.clear()
        self.device.close()

    def _load_programs(self, matcher: Matcher) -> _Programs:
        with _trial_lock:
            candidates = choice.evaluate_candidates(
                self.device, matcher, self._requested_kernel_name
            )
        pair_bits = 8 * matcher.layout.row_bytes * len(matcher.shifts)
        programs: _Programs = {}
        for job in ("single", "batch"):
            kernel, result = choice.choose_candidate(candidates, job)
            with self.device.activate():
                program = Program(self.device, kernel, matcher)
            programs[job] = program, round(result.pairs_per_second * pair_bits * _SCAN_SECONDS)
        self._programs[matcher] = programs
        return programs
