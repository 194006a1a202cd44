"""A scan kernel that is loaded on a device, with the constants of one matcher."""

import math
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from gpusearch.backends.cuda.device import Device
from gpusearch.backends.cuda.geometry import CHUNK_UNITS
from gpusearch.backends.cuda.kernels import MAX_SELECTED_COUNT, SUPPORT_SOURCE, Kernel
from gpusearch.backends.cuda.memory import CONVERSION_THREAD_COUNT, launch_kernel, pack_bit_order
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

# The structs of these names in job.cu, convert.cu and select.cu.
_MATCHER = struct.Struct("2Q4d3f5i4I")
_LAUNCH = struct.Struct("8I")
_PROBE_CONVERSION = struct.Struct("2Q4IQ6i")
_SELECTION = struct.Struct("4Q2I")

_SELECTION_THREAD_COUNT = 256
_SELECTION_SHARED_BYTES = 8 * MAX_SELECTED_COUNT + 4 * _SELECTION_THREAD_COUNT + 32
# A thread block scans at least this many chunks per warp, which amortises staging its probes.
_MIN_WARP_CHUNKS = 128


class Program:
    """All methods, the constructor included, need the device to be active."""

    def __init__(self, device: Device, kernel: Kernel, matcher: Matcher) -> None:
        self.device, self.kernel = device, kernel
        self._scan = device.load_function(kernel.source, "scan")
        self._convert_probes = device.load_function(SUPPORT_SOURCE, "convert_probes")
        self._select_nearest = device.load_function(SUPPORT_SOURCE, "select_nearest")
        geometry, self._max_shift = kernel.geometry, int(matcher.shifts.max())
        self._group_bytes, self._plane_words = kernel.group_bytes, kernel.plane_words
        tables = matcher.gains, matcher.shifts, geometry.build_tracks()
        gains, shifts, tracks = self._tables = [device.upload_bytes(table) for table in tables]
        self._shifts_address = shifts.data.ptr
        self._bit_order = pack_bit_order(geometry, tracks)
        self._matcher_struct = _MATCHER.pack(
            *(gains.data.ptr, shifts.data.ptr, *matcher.gate_parameters, *matcher.constants),
            *(kernel.shift_count, self._max_shift, geometry.unit_count // CHUNK_UNITS),
            *(geometry.segment_units // CHUNK_UNITS, kernel.pass_count),
            *(kernel.plane_words, kernel.pass_words, kernel.segment_gap_words, 0),
        )
        device.wait_for_event(device.record_event())  # Other threads' streams read the tables.

    def upload_probes(self, matcher: Matcher, probes: Templates) -> Any:
        """Return the probes' planes, in the form that the kernel reads."""
        kernel = self.kernel
        if kernel.rotates_on_device:
            stored_rows = self.device.upload_bytes(
                np.concatenate([probes.codes, probes.masks], axis=1)
            )
        else:
            stored_rows = self.device.upload_bytes(np.ascontiguousarray(matcher.rotations(probes)))
        group_count = math.ceil(len(probes) / kernel.group_size)
        planes = self.device.cupy.empty(group_count * self._group_bytes, np.uint8)
        argument = self._bit_order + _PROBE_CONVERSION.pack(
            *(stored_rows.data.ptr, planes.data.ptr, len(probes), group_count, kernel.group_size),
            *(self._plane_words, self._shifts_address, kernel.is_wrapped),
            *(not kernel.rotates_on_device, kernel.shift_count, self._max_shift),
            *(kernel.pass_columns, 0),
        )
        block_count = math.ceil(group_count * self._plane_words / CONVERSION_THREAD_COUNT)
        launch_kernel(self._convert_probes, block_count, CONVERSION_THREAD_COUNT, argument)
        return planes

    def launch_scan(self, request: bytes, probe_count: int, tiles: range) -> None:
        """Enqueue a scan of `tiles`. `request` is the struct `Request` of job.cu."""
        if not tiles:
            return
        limits = self.device.multiprocessor_count, self.device.max_shared_bytes
        launch, block_count, shared_bytes = _plan_launch(self.kernel, *limits, probe_count, tiles)
        argument = self._matcher_struct + request + launch
        launch_kernel(
            self._scan, block_count, self.kernel.spec.thread_count, argument, shared_bytes
        )

    def launch_selection(self, probe_count: int, *fields: int) -> None:
        """Enqueue select.cu's kernel. `fields` are those of its struct `Selection`."""
        argument = _SELECTION.pack(*fields)
        launch_kernel(
            self._select_nearest,
            probe_count,
            _SELECTION_THREAD_COUNT,
            argument,
            _SELECTION_SHARED_BYTES,
        )


@lru_cache(maxsize=256)
def _plan_launch(
    kernel: Kernel,
    multiprocessor_count: int,
    max_shared_bytes: int,
    probe_count: int,
    tiles: range,
) -> tuple[bytes, int, int]:
    """Return the struct `Launch` of job.cu, the number of thread blocks, and their shared bytes."""
    spec, group_count = kernel.spec, math.ceil(probe_count / kernel.group_size)
    block_groups = spec.max_block_groups
    # With a remainder, some warps of the last thread block would be idle.
    if group_count % block_groups or kernel.count_shared_bytes(block_groups) > max_shared_bytes:
        block_groups = 1
    range_blocks = group_count // block_groups
    group_warps = spec.thread_count // 32 // block_groups
    step_count = math.ceil(len(tiles) / group_warps)

    # The thread blocks should fill an integer number of waves.
    wave_blocks = multiprocessor_count * spec.min_resident_blocks
    full_wave_count = spec.wave_count * range_blocks // math.gcd(range_blocks, wave_blocks)
    warp_chunks = range_blocks * step_count * kernel.geometry.unit_count // CHUNK_UNITS
    wave_count = max(min(full_wave_count, warp_chunks // (wave_blocks * _MIN_WARP_CHUNKS)), 1)
    range_count = max(min(wave_count * wave_blocks // range_blocks, step_count), 1)
    ranges = range_blocks, *divmod(step_count, range_count)
    launch = _LAUNCH.pack(tiles.start, tiles.stop, block_groups, group_warps, *ranges, 0)
    return launch, range_blocks * range_count, kernel.count_shared_bytes(block_groups)
