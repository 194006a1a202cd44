"""Choosing shard boundaries so that a few long labels do not widen the labels of every row.

A label column has the width of its longest value. Rows must stay in order, and each additional
shard adds work to every search, so only the runs of short labels that save most are split off.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gpusearch.gallery.manifest import ShardRecord
from gpusearch.templates import Templates

VARIABLE_COLUMNS = "ids", "subjects"
_MAX_PADDING_FRACTION = 0.1  # Of the bytes of the codes and masks.
_MIN_SAVING_FRACTION = 0.01  # For each run, also of the bytes of the codes and masks.
_MIN_SAVING_BYTES = 1 << 16
_MAX_RUN_COUNT = 24


def measure_label_lengths(templates: Templates) -> np.ndarray:
    """Return int16 (row_count, 2): the bytes of each id and subject, and 1 for an empty one."""
    lengths = [np.strings.str_len(templates.column(name)) for name in VARIABLE_COLUMNS]
    return np.stack(lengths, axis=1).clip(min=1).astype(np.int16)


def get_label_widths(record: ShardRecord) -> list[int]:
    """Return the stored widths, in the form of a row of `measure_label_lengths`."""
    extents = map(record.datasets.get, VARIABLE_COLUMNS)
    return [np.dtype(extent.dtype).itemsize if extent else 1 for extent in extents]


def narrow_labels(templates: Templates) -> Templates:
    """Return `templates` with each label column no wider than its longest value."""
    columns = dict(templates.columns)
    for name in columns.keys() & VARIABLE_COLUMNS:
        width = np.strings.str_len(columns[name]).max(initial=1)
        columns[name] = columns[name].astype(f"S{width}", copy=False)
    return Templates(templates.layout, columns)


def partition_rows(label_lengths: np.ndarray, row_bytes: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of each shard for rows with these `measure_label_lengths`."""
    row_count, template_bytes = len(label_lengths), 2 * row_bytes
    if not row_count:
        return []
    row_lengths = label_lengths[:, 0] + label_lengths[:, 1]
    max_short_length = np.median(row_lengths) + _MAX_PADDING_FRACTION * template_bytes
    long_rows = np.flatnonzero(row_lengths > max_short_length)
    starts, stops = np.append(0, long_rows + 1), np.append(long_rows, row_count)
    min_saving = max(_MIN_SAVING_FRACTION * row_count * template_bytes, _MIN_SAVING_BYTES)

    def sum_widths(start: int, stop: int) -> int:
        return sum(int(lengths[start:stop].max(initial=0)) for lengths in label_lengths.T)

    boundaries, full_width = {0, row_count}, sum_widths(0, row_count)
    for index in np.argsort(starts - stops, kind="stable")[:_MAX_RUN_COUNT]:
        start, stop = int(starts[index]), int(stops[index])
        if (stop - start) * (full_width - sum_widths(start, stop)) >= min_saving:
            boundaries |= {start, stop}
    return list(pairwise(sorted(boundaries)))


def is_merge_wasteful(records: Sequence[ShardRecord], row_bytes: int) -> bool:
    """Whether merging these shards would add more label padding than a split would tolerate."""
    widths = np.array([get_label_widths(record) for record in records])
    row_counts = np.array([record.live_rows for record in records])
    padding_bytes = row_counts @ (widths.max(axis=0) - widths).sum(axis=1)
    max_padding_bytes = _MAX_PADDING_FRACTION * row_counts.sum() * 2 * row_bytes
    return bool(padding_bytes > max(max_padding_bytes, _MIN_SAVING_BYTES))
