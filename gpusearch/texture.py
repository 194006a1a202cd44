"""Detecting codes that carry no iris texture, such as a zeroed buffer or a fill pattern.

In an iris code, about half of the usable bits are set, and distant bits are independent. Each test
measures one fraction, and its limit is far outside the range of real codes: see docs/galleries.md.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpusearch.errors import Rejection
from gpusearch.layout import Layout
from gpusearch.parallel import parallel_map
from gpusearch.templates import Templates

_BATCH_BYTES = 1 << 19  # With smaller batches, the threads contend for the interpreter lock.
_MIN_MINORITY_FRACTION = 0.2
_MIN_DISAGREEMENT = 0.05
_MIN_RING_DISAGREEMENT = 0.02  # Lower, because the rings of an iris are correlated.
_MIN_CHANGES_PER_RING = 4
_FILL_PATTERN_LAG = 840  # In bits: a multiple of every period from 1 to 8.
_MAX_BLANK_FRACTION = 0.2
_MIN_BLANK_WORD_BITS = 32  # With fewer usable bits, a word may be constant by chance.
_MIN_Z_SCORE = 7  # In a small code, a fraction must also be this far from that of random bits.
_REMEDY = "check the encoder, or capture the eye again"


class _LagTest(NamedTuple):
    """Compares each bit of the flattened code with the bit `lag` positions later."""

    lag: int
    pair_mask: np.ndarray  # uint64 (word_count, 1): the positions at which a pair may start.
    min_disagreement: float
    cause: str


def find_textureless_rows(templates: Templates) -> dict[int, Rejection]:
    """Return a rejection that names the cause, by row, for each code that has no iris texture."""
    batch_row_count = max(_BATCH_BYTES // templates.layout.row_bytes, 1)
    starts = range(0, len(templates), batch_row_count)

    def check_batch(start: int) -> dict[int, Rejection]:
        batch, rejections = templates[start : start + batch_row_count], dict[int, Rejection]()
        for is_degenerate, cause in _run_tests(batch):
            reason = f"its code has no iris texture: {cause}; {_REMEDY}"
            for row in np.flatnonzero(is_degenerate).tolist():
                rejections.setdefault(start + row, Rejection(batch.ids[row], reason))
        return rejections

    results = parallel_map(check_batch, starts) if len(starts) > 1 else map(check_batch, starts)
    return {row: rejections[row] for rejections in results for row in sorted(rejections)}


def _run_tests(batch: Templates) -> Iterator[tuple[np.ndarray, str]]:
    """Yield, for each test, a bool array of the rows that fail it, and the cause."""
    layout = batch.layout
    codes, masks = _transpose_words(batch.codes), _transpose_words(batch.masks)
    cause = f"over {1 - _MIN_MINORITY_FRACTION:.0%} of its usable bits have the same value"
    yield _is_unbalanced(codes, masks, _MIN_MINORITY_FRACTION, layout), cause
    for test in _build_lag_tests(layout):
        lagged_codes, lagged_masks = _shift_bits(codes, test.lag), _shift_bits(masks, test.lag)
        word_count = len(lagged_codes)
        lagged_codes ^= codes[:word_count]
        lagged_masks &= masks[:word_count]
        lagged_masks &= test.pair_mask[:word_count]
        yield _is_unbalanced(lagged_codes, lagged_masks, test.min_disagreement, layout), test.cause
    # The planes of a phase code change within every word. A single plane may have long runs.
    if math.prod(layout.shape[2:]) > 1 and layout.columns == max(layout.shape):
        cause = f"over {_MAX_BLANK_FRACTION:.0%} of its usable bits are in blank regions"
        yield _is_partly_blank(codes, masks, layout), cause


def _is_partly_blank(codes: np.ndarray, masks: np.ndarray, layout: Layout) -> np.ndarray:
    """Whether over _MAX_BLANK_FRACTION of the usable bits lie in constant 64-bit words."""
    word_counts, set_bits = np.bitwise_count(masks), codes & masks
    is_blank = ((set_bits == 0) | (set_bits == masks)) & (word_counts >= _MIN_BLANK_WORD_BITS)
    blank_counts = (word_counts * is_blank).sum(axis=0, dtype=np.int32)
    usable_counts = word_counts.sum(axis=0, dtype=np.int32)
    return blank_counts > np.maximum(_MAX_BLANK_FRACTION * usable_counts, layout.min_bits)


def _is_unbalanced(
    bits: np.ndarray, masks: np.ndarray, min_fraction: float, layout: Layout
) -> np.ndarray:
    """Whether under `min_fraction` of the usable `bits` are set, or under that fraction are clear.

    False where under `layout.min_bits` are usable: a small part of a real code can be uniform.
    """
    usable_counts = np.bitwise_count(masks).sum(axis=0, dtype=np.int32)
    set_counts = np.bitwise_count(bits & masks).sum(axis=0, dtype=np.int32)
    minority_counts = np.minimum(set_counts, usable_counts - set_counts)
    is_significant = usable_counts - 2 * minority_counts > _MIN_Z_SCORE * np.sqrt(usable_counts)
    is_measurable = usable_counts >= layout.min_bits
    return (minority_counts < min_fraction * usable_counts) & is_significant & is_measurable


@lru_cache(maxsize=8)
def _build_lag_tests(layout: Layout) -> list[_LagTest]:
    ring_count, column_count = layout.shape[:2]
    column_bits = math.prod(layout.shape[2:])
    ring_bits = column_count * column_bits
    positions = np.arange(layout.bits)

    def build_test(lag: int, period: int, min_disagreement: float, cause: str) -> _LagTest:
        """Both bits of a pair must be in the same run of `period` bits."""
        pair_mask = layout.pack((positions % period + lag < period)[None])
        return _LagTest(lag, _transpose_words(pair_mask), min_disagreement, cause)

    min_change_rate = min(_MIN_CHANGES_PER_RING / column_count, _MIN_DISAGREEMENT)
    half_ring_lag = column_count // 2 * column_bits
    radial_lag = ring_count // 2 * ring_bits
    tests = [
        build_test(column_bits, ring_bits, min_change_rate, "its rows are constant or alternate"),
        build_test(half_ring_lag, ring_bits, _MIN_DISAGREEMENT, "its columns repeat a pattern"),
        build_test(radial_lag, layout.bits, _MIN_RING_DISAGREEMENT, "its rows repeat a pattern"),
        build_test(_FILL_PATTERN_LAG, layout.bits, _MIN_DISAGREEMENT, "its bits repeat a pattern"),
    ]
    return [test for test in tests if 0 < test.lag < layout.bits]


def _transpose_words(packed: np.ndarray) -> np.ndarray:
    """Return uint64 (word_count, row_count), with each word's first bit as its highest."""
    return packed.view(">u8").T.astype(np.uint64, order="C")


def _shift_bits(words: np.ndarray, lag: int) -> np.ndarray:
    """Return a copy of transposed `words` without the first `lag` bits of each template."""
    word_lag, bit_lag = divmod(lag, 64)
    shifted_words = words[word_lag:] << bit_lag
    if bit_lag:
        shifted_words[:-1] |= words[word_lag + 1 :] >> (64 - bit_lag)
    return shifted_words
