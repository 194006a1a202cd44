"""A batch of probes on a GPU, and its scans in the backend contract."""

import struct
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT, NearestRequest, Scan, Span
from gpusearch.backends.cuda.kernels import MAX_SELECTED_COUNT, TILE_ROWS
from gpusearch.backends.cuda.memory import pack_spans
from gpusearch.backends.cuda.program import Program
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

PREFETCHED_HIT_COUNT = 2048  # Downloaded with their count. More hits need a second copy.

_REQUEST = struct.Struct("7Q8I")  # As in job.cu.
_COUNT_BYTES = 4
# Scoring and selecting this many hits takes about as long as launching another stage.
_STAGE_HIT_COUNT = 4096
_MIN_GROWTH = 8


class _Mode(IntEnum):
    APPEND_TO_ONE_LIST = 0
    APPEND_BY_PROBE = 1
    WRITE_MATRIX = 2
    ADD_TO_HISTOGRAM = 3


class CudaScan(Scan):
    def __init__(
        self, program: Program, matcher: Matcher, probes: Templates, bit_comparisons_per_scan: int
    ) -> None:
        self.bit_comparisons_per_scan = bit_comparisons_per_scan
        self._program, self._device, self._probe_count = program, program.device, len(probes)
        with self._device.activate():
            self._planes = program.upload_probes(matcher, probes)

    def hits(self, spans: Sequence[Span], limits: np.ndarray, capacity: int) -> np.ndarray | None:
        device, (span_structs, span_count, tile_count) = self._device, pack_spans(spans)
        with device.activate():
            inputs = device.upload_bytes(span_structs + limits.tobytes())
            output = device.cupy.empty(_COUNT_BYTES + capacity * HIT.itemsize, np.uint8)
            output.data.memset_async(0, _COUNT_BYTES)
            request = self._pack_request(
                _Mode.APPEND_TO_ONE_LIST,
                inputs.data.ptr,
                span_count,
                limits=inputs.data.ptr + len(span_structs),
                counts=output.data.ptr,
                hits=output.data.ptr + _COUNT_BYTES,
                capacity=capacity,
            )
            self._program.launch_scan(request, self._probe_count, range(tile_count))
            prefetched_bytes = _COUNT_BYTES + PREFETCHED_HIT_COUNT * HIT.itemsize
            downloaded = device.submit_download(output[:prefetched_bytes])()
            hit_count = int(downloaded[:_COUNT_BYTES].view(np.uint32)[0])
            if hit_count > capacity:
                return None
            used_bytes = _COUNT_BYTES + hit_count * HIT.itemsize
            if used_bytes > prefetched_bytes:
                downloaded = device.submit_download(output[:used_bytes])()
        return downloaded[_COUNT_BYTES:used_bytes].copy().view(HIT)

    def tally(self, spans: Sequence[Span], bins: Bins, counts: np.ndarray) -> None:
        device, (span_structs, span_count, tile_count) = self._device, pack_spans(spans)
        if not tile_count:
            return
        with device.activate():
            inputs = device.upload_bytes(span_structs + bins.edges.tobytes())
            # Row numbers have 32 bits, so a probe's counts fit in 32 bits too.
            histogram = device.cupy.zeros(counts.size * _COUNT_BYTES, np.uint8)
            request = self._pack_request(
                _Mode.ADD_TO_HISTOGRAM,
                inputs.data.ptr,
                span_count,
                edges=inputs.data.ptr + len(span_structs),
                counts=histogram.data.ptr,
                bin_sizes=(len(bins.edges), bins.step, bins.overlaps),
            )
            self._program.launch_scan(request, self._probe_count, range(tile_count))
            counts += device.submit_download(histogram)().view(np.uint32).reshape(counts.shape)

    def submit_matrix(self, span: Span) -> Callable[[], np.ndarray]:
        device, (span_structs, span_count, tile_count) = self._device, pack_spans([span])
        shape = self._probe_count, span.stop - span.start
        with device.activate():
            inputs = device.upload_bytes(span_structs)
            matrix = device.cupy.empty(shape[0] * shape[1] * HIT.itemsize, np.uint8)
            request = self._pack_request(
                _Mode.WRITE_MATRIX, inputs.data.ptr, span_count, hits=matrix.data.ptr
            )
            self._program.launch_scan(request, self._probe_count, range(tile_count))
            wait_for_download = device.submit_download(matrix)
        return lambda: wait_for_download().copy().view(HIT).reshape(shape)

    def submit_nearest(
        self, spans: Sequence[Span], nearest: NearestRequest
    ) -> Callable[[], np.ndarray | None] | None:
        """Scan in stages that grow. After each, the device selects and tightens the limits."""
        device, probe_count, k = self._device, self._probe_count, nearest.k
        # A stage yields about k hits per probe for each multiple of the rows before it.
        hits_per_growth = 2 * k + 16  # The margin makes an overflow very improbable.
        growth = max(_STAGE_HIT_COUNT // (probe_count * k), _MIN_GROWTH)
        growth = min(growth, nearest.capacity // (probe_count * hits_per_growth))
        if k > MAX_SELECTED_COUNT or growth < 2:
            return None
        span_structs, span_count, tile_count = pack_spans(spans)
        capacity = min(growth * hits_per_growth, max(tile_count, 1) * TILE_ROWS)
        deleted_rows = nearest.deleted_rows.astype(np.uint32)
        parts = span_structs, nearest.limits.tobytes(), bytes(probe_count * _COUNT_BYTES)
        with device.activate():
            inputs = device.upload_bytes(b"".join([*parts, deleted_rows.tobytes()]))
            limits = inputs.data.ptr + len(span_structs)
            counts = limits + nearest.limits.nbytes
            lists = device.cupy.empty(probe_count * capacity * HIT.itemsize, np.uint8)
            results = device.cupy.empty(probe_count * k * HIT.itemsize, np.uint8)
            request = self._pack_request(
                _Mode.APPEND_BY_PROBE,
                inputs.data.ptr,
                span_count,
                limits=limits,
                deleted_rows=(counts + probe_count * _COUNT_BYTES, len(deleted_rows)),
                counts=counts,
                hits=lists.data.ptr,
                capacity=capacity,
            )
            selection = lists.data.ptr, counts, limits, results.data.ptr, capacity, k
            # The first stage has no tighter limit yet, so all its pairs may be hits.
            first_row_count = max(_STAGE_HIT_COUNT // probe_count, growth * hits_per_growth // 2)
            first_row_count = min(first_row_count, capacity)
            for tiles in _plan_stages(tile_count, first_row_count, nearest.scanned_count, growth):
                self._program.launch_scan(request, probe_count, tiles)
                self._program.launch_selection(probe_count, *selection)
            wait_for_download = device.submit_download(results)

        def wait_for_hits() -> np.ndarray | None:
            hits = wait_for_download().view(HIT)
            overlaps = hits["bits"]
            return None if np.minimum.reduce(overlaps) < 0 else hits.compress(overlaps)

        return wait_for_hits

    def _pack_request(
        self,
        mode: _Mode,
        spans: int,
        span_count: int,
        *,
        limits: int = 0,
        deleted_rows: tuple[int, int] = (0, 0),
        edges: int = 0,
        counts: int = 0,
        hits: int = 0,
        capacity: int = 0,
        bin_sizes: tuple[int, int, int] = (0, 0, 0),
    ) -> bytes:
        """Arrays are given by their device addresses; `deleted_rows` also by its length."""
        deleted_address, deleted_count = deleted_rows
        addresses = self._planes.data.ptr, spans, limits, deleted_address, edges, counts, hits
        sizes = self._probe_count, span_count, deleted_count, *bin_sizes, capacity
        return _REQUEST.pack(*addresses, *sizes, mode)


def _plan_stages(
    tile_count: int, first_row_count: int, scanned_count: int, growth: int
) -> Iterator[range]:
    """Yield at least one range. Each is up to `growth` times as long as all rows before it."""
    scanned_tiles = scanned_count // TILE_ROWS
    start, stop = 0, max(first_row_count // TILE_ROWS, scanned_tiles * growth, 1)
    while stop < tile_count:
        yield range(start, stop)
        start, stop = stop, stop + (scanned_tiles + stop) * growth
    yield range(start, tile_count)
