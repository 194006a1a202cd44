"""Templates in device memory: uploading them, and describing spans of them to a kernel."""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.cuda.device import Device
from gpusearch.backends.cuda.geometry import Geometry, choose_geometry
from gpusearch.backends.cuda.kernels import SUPPORT_SOURCE, TILE_ROWS
from gpusearch.templates import Templates

SLICE_BYTES = 1 << 23
_MIN_SLICE_BYTES = 1 << 14
CONVERSION_THREAD_COUNT = 128

# The structs of these names in convert.cu and job.cu.
_BIT_ORDER = struct.Struct("Q4i")
_ROW_CONVERSION = struct.Struct("2Q2I")
_SPAN = struct.Struct("2Q4I")


class Block(NamedTuple):
    """Rows in the device's bit order: contiguous at `address`, or listed in a table there."""

    allocations: tuple[Any, ...]  # All memory that the rows occupy, to keep it allocated.
    address: int
    template_bytes: int
    row_addresses: np.ndarray | None = None  # The host's copy of the table.

    def get_row_addresses(self, rows: np.ndarray) -> np.ndarray:
        if self.row_addresses is not None:
            return self.row_addresses[rows]
        return self.address + self.template_bytes * rows.astype(np.uint64)


def launch_kernel(
    function: Any, block_count: int, thread_count: int, argument: bytes, shared_bytes: int = 0
) -> None:
    """Every kernel takes one struct. CuPy passes an array of one element by value."""
    value = np.frombuffer(argument, _get_struct_dtype(len(argument)))
    function((block_count,), (thread_count,), (value,), shared_mem=shared_bytes)


@cache
def _get_struct_dtype(byte_count: int) -> np.dtype:
    return np.dtype((np.void, byte_count))


def pack_bit_order(geometry: Geometry, tracks: Any) -> bytes:
    sizes = geometry.column_count, geometry.cell_bits, geometry.row_bytes, geometry.segment_units
    return _BIT_ORDER.pack(tracks.data.ptr, *sizes)


def upload_templates(device: Device, templates: Templates) -> Block:
    """Upload and convert in slices. The host fills one pinned buffer while the other is copied."""
    geometry, template_bytes = choose_geometry(templates.layout), 2 * templates.layout.row_bytes
    converted_rows = device.cupy.empty(len(templates) * template_bytes, np.uint8)
    # The unconverted slice also occupies device memory, so it is a fraction of a large upload.
    slice_bytes = min(
        max(converted_rows.size // 4, _MIN_SLICE_BYTES), converted_rows.size, SLICE_BYTES
    )
    slice_rows = max(slice_bytes // template_bytes, 1)
    stored_rows = device.cupy.empty(slice_rows * template_bytes, np.uint8)
    tracks = device.upload_bytes(geometry.build_tracks())
    convert_rows = device.load_function(SUPPORT_SOURCE, "convert_rows")
    buffers = [device.allocate_pinned(stored_rows.size) for _ in range(2)]
    copy_events = [device.record_event() for _ in buffers]
    try:
        for slice_index, start in enumerate(range(0, len(templates), slice_rows)):
            rows, buffer_index = slice(start, start + slice_rows), slice_index % 2
            row_count = min(slice_rows, len(templates) - start)
            buffer = buffers[buffer_index][: row_count * template_bytes]
            device.wait_for_event(copy_events[buffer_index])
            np.stack(
                [templates.codes[rows], templates.masks[rows]], out=buffer.reshape(2, row_count, -1)
            )
            stored_rows[: buffer.size].set(buffer)
            copy_events[buffer_index] = device.record_event()
            addresses = stored_rows.data.ptr, converted_rows.data.ptr + start * template_bytes
            argument = pack_bit_order(geometry, tracks) + _ROW_CONVERSION.pack(
                *addresses, row_count, 0
            )
            # One thread per word, until the device is full.
            block_count = math.ceil(buffer.size / 8 / CONVERSION_THREAD_COUNT)
            block_count = min(block_count, 16 * device.multiprocessor_count)
            launch_kernel(convert_rows, block_count, CONVERSION_THREAD_COUNT, argument)
    finally:
        # The buffers return to CuPy's pool next, and scans on other streams may read the block.
        device.wait_for_event(device.record_event())
    return Block((converted_rows,), converted_rows.data.ptr, template_bytes)


def gather_rows(device: Device, selections: Sequence[tuple[Block, np.ndarray]]) -> Block:
    """Upload only the rows' addresses. Scans read the rows in place."""
    row_addresses = np.concatenate([block.get_row_addresses(rows) for block, rows in selections])
    table = device.upload_bytes(row_addresses)
    allocations = table, *(block.allocations for block, _ in selections)
    return Block(allocations, table.data.ptr, selections[0][0].template_bytes, row_addresses)


def pack_spans(spans: Sequence[Span]) -> tuple[bytes, int, int]:
    """Return the non-empty spans as structs, their number, and the number of their tiles."""
    structs, first_tile = [], 0
    for block, start, stop, offset in spans:
        if start == stop:
            continue
        if block.row_addresses is None:
            addresses = block.address + int(start) * block.template_bytes, 0
        else:
            addresses = 0, block.address + int(start) * block.row_addresses.itemsize
        end_tile = first_tile + (int(stop - start) + TILE_ROWS - 1) // TILE_ROWS
        structs.append(_SPAN.pack(*addresses, stop - start, offset + start, first_tile, end_tile))
        first_tile = end_tile
    return b"".join(structs), len(structs), first_tile
