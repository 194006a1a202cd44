"""A kernel must reproduce the reference on a device before it serves a search."""

import math
from collections.abc import Iterator

import numpy as np

from gpusearch.backends import reference
from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT, NearestRequest, Span
from gpusearch.backends.cuda.kernels import TILE_ROWS
from gpusearch.backends.cuda.memory import gather_rows, upload_templates
from gpusearch.backends.cuda.program import Program
from gpusearch.backends.cuda.scan import CudaScan
from gpusearch.backends.selection import rank
from gpusearch.errors import DeviceError
from gpusearch.layout import Layout
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

_FILL_COUNT = 3  # The rows fill every warp that the device can hold this many times.
_MAX_REFERENCE_BYTES = 1 << 26  # Of codes that NumPy compares, which bounds the test's duration.
_MAX_BLOCK_BYTES = 1 << 22
_K = 5


def generate_random_templates(layout: Layout, count: int) -> Templates:
    """Return seeded random codes, with three quarters of their bits usable."""
    random = np.random.default_rng(count)
    data = random.bytes(3 * count * layout.row_bytes)
    codes, *mask_parts = np.frombuffer(data, np.uint8).reshape(3, count, layout.row_bytes)
    masks = mask_parts[0] | mask_parts[1]
    return Templates(layout, {"codes": layout.pad(codes), "masks": layout.pad(masks)})


def run_self_test(program: Program, matcher: Matcher) -> None:
    """Raise `DeviceError` unless every kind of scan gives the reference's result."""
    for description, actual, expected in _generate_results(program, matcher):
        if actual is None:
            difference = "a list overflowed"
        elif actual.shape != expected.shape:
            difference = f"the shape is {actual.shape}, expected {expected.shape}"
        elif len(indices := np.flatnonzero(actual != expected)):
            actual_value, expected_value = actual.flat[indices[0]], expected.flat[indices[0]]
            difference = (
                f"{len(indices):,} of {expected.size:,} differ; "
                f"at index {indices[0]}, got {actual_value}, expected {expected_value}"
            )
        else:
            continue
        raise DeviceError(f"self-test failed on {description}: {difference}")


def _generate_results(
    program: Program, matcher: Matcher
) -> Iterator[tuple[str, np.ndarray | None, np.ndarray]]:
    """The rows repeat a few distinct templates in random order, so the reference stays cheap."""
    layout, spec = matcher.layout, program.kernel.spec
    # This fills one thread block's groups, and part of the next one's.
    probe_count = (2 * spec.max_block_groups - 1) * program.kernel.group_size + 1
    comparison_bytes = probe_count * len(matcher.shifts) * layout.row_bytes
    distinct_rows = generate_random_templates(
        layout, min(_MAX_REFERENCE_BYTES // comparison_bytes + 3, 67)
    )
    distinct_rows.masks[1] = 0  # This template is not comparable.
    probes = distinct_rows[np.arange(probe_count) % len(distinct_rows)]
    spans, template_indices = _upload_spans(program, distinct_rows)
    scan = CudaScan(program, matcher, probes, 0)

    distinct_matrix = np.stack([reference.match(matcher, probe, distinct_rows) for probe in probes])
    matrix = distinct_matrix.take(template_indices, axis=1)
    matrix["probe"], matrix["row"] = np.ogrid[:probe_count, : len(template_indices)]
    is_comparable = matrix["bits"] > 0
    first_columns = slice(spans[0].stop - spans[0].start)
    expected_matrix = np.where(
        is_comparable[:, first_columns], matrix[:, first_columns], np.zeros(1, HIT)
    )
    yield "the score matrices", scan.submit_matrix(spans[0])(), expected_matrix

    limits = np.sort(distinct_matrix["score"], axis=1)[:, 2].copy()
    expected_hits = rank([matrix[is_comparable & (matrix["score"] <= limits[:, None])]], None)
    hits = scan.hits(spans, limits, len(expected_hits))
    yield "the hits", hits if hits is None else rank([hits], None), expected_hits

    deleted_rows = np.unique(expected_hits["row"][:3]).astype(np.int64)
    request = NearestRequest(_K, np.full_like(limits, np.inf), deleted_rows, 0, 1 << 16)
    wait_for_hits = scan.submit_nearest(spans, request)
    live_hits = matrix[is_comparable & ~np.isin(matrix["row"], deleted_rows)]
    yield "the nearest rows", wait_for_hits and wait_for_hits(), rank([live_hits], _K)

    edges = np.unique(limits[np.isfinite(limits)])
    bins = Bins(edges, step=layout.bits * 9 // 16 + 1, overlaps=2)
    counts, expected_counts = bins.empty(probe_count), bins.empty(probe_count)
    scan.tally(spans, bins, counts)
    bins.add(matrix[is_comparable], expected_counts)
    yield "the histograms", counts, expected_counts


def _upload_spans(program: Program, distinct_rows: Templates) -> tuple[list[Span], np.ndarray]:
    """Return ragged spans, contiguous and gathered, and their indices in `distinct_rows`."""
    device, spec, random = program.device, program.kernel.spec, np.random.default_rng(0)
    warp_count = device.multiprocessor_count * spec.min_resident_blocks * spec.thread_count // 32
    min_row_count = _FILL_COUNT * warp_count * TILE_ROWS
    row_count = (
        min(min_row_count * 3 // 4, _MAX_BLOCK_BYTES // (2 * distinct_rows.layout.row_bytes)) + 5
    )
    block_indices = random.integers(len(distinct_rows), size=row_count)
    gathered_rows = random.integers(row_count, size=2 * TILE_ROWS + 3)
    with device.activate():
        block = upload_templates(device, distinct_rows[block_indices])
        gathered_block = gather_rows(device, [(block, gathered_rows)])
    spans, parts, first_row = [], [], 0
    for index in range(math.ceil(min_row_count / row_count) + 1):
        is_gathered, start = index == 1, index % 3
        indices = block_indices[gathered_rows] if is_gathered else block_indices
        spans.append(
            Span(gathered_block if is_gathered else block, start, len(indices), first_row - start)
        )
        parts.append(indices[start:])
        first_row += len(parts[-1])
    return spans, np.concatenate(parts)
