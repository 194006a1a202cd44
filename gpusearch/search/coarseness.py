"""How coarse a code is. An eyelid or a pupil's edge that the mask missed gives long runs of equal
bits, and such templates resemble each other far more than irises do.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpusearch.layout import Layout
from gpusearch.templates import Templates

_BATCH_WORDS = 1 << 13  # So that every pass stays in the cache.
_BLANK_WEIGHT = 3


def correlation_areas(templates: Templates) -> np.ndarray:
    """About how many bits of each code amount to one independent bit.

    The rows and the columns are each taken as a Markov chain. That understates a blank patch, whose
    bits may all agree with a stranger's, so their share counts besides.
    """
    layout, codes, masks = templates.layout, templates.codes, templates.masks
    neighbours, batch_size = _locate_neighbours(layout), -(-8 * _BATCH_WORDS // layout.row_bytes)
    areas = np.empty(len(codes))
    for start in range(0, len(codes), batch_size):
        rows = slice(start, start + batch_size)
        areas[rows] = _compute_areas(neighbours, codes[rows], masks[rows])
    return areas


class _Neighbours(NamedTuple):
    """Where each bit's neighbours are. The first axis is the direction: next row, next column."""

    word_offsets: tuple[int, ...]
    bit_offsets: tuple[int, ...]
    has_neighbour: np.ndarray  # uint64 of shape (2, 1, words of a template)
    max_lengths: np.ndarray  # The template's rows and columns, of shape (2, 1)
    blank_dtype: np.dtype  # A word of this type spans 16 columns or more, if any does.


def _compute_areas(neighbours: _Neighbours, codes: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """A step joins two usable neighbours. It is blank if no step of its word changes the bit.

    Every search runs this for its probes, so it makes few NumPy calls.
    """
    word_count = codes.size // 8
    # Templates lie end to end, high bit first, so a neighbour is a fixed number of bits ahead.
    words = np.zeros((2, word_count + neighbours.word_offsets[0] + 1), np.uint64)
    words[0, :word_count] = codes.view(">u8").ravel()
    words[1, :word_count] = masks.view(">u8").ravel()
    shifted_words = np.empty((2, 2, word_count), np.uint64)
    for direction, start in enumerate(neighbours.word_offsets):
        bit_offset, target = neighbours.bit_offsets[direction], shifted_words[:, direction]
        np.left_shift(words[:, start : start + word_count], bit_offset, out=target)
        if bit_offset:
            target |= words[:, start + 1 : start + 1 + word_count] >> (64 - bit_offset)
    changes, steps = shifted_words[0], shifted_words[1]
    changes ^= words[0, :word_count]
    steps &= words[1, :word_count]
    by_template = shifted_words.reshape(2, 2, len(codes), -1)
    by_template[1] &= neighbours.has_neighbour
    changes &= steps
    # Floats hold these counts exactly, and spare the conversions below.
    counts = np.add.reduce(np.bitwise_count(by_template), axis=3, dtype=np.uint32).astype(float)
    change_counts, step_counts = counts[0], counts[1] + 1
    is_blank = (changes[1] | ~steps[1]).view(neighbours.blank_dtype) == 0
    blank_counts = np.add.reduce(is_blank.reshape(len(codes), -1), axis=1, dtype=float)
    blank_weight = _BLANK_WEIGHT * 8 * neighbours.blank_dtype.itemsize

    # The added halves make a template with no steps look like noise, and keep areas finite.
    correlations = np.square(1.0 - (2.0 * change_counts + 1.0) / step_counts)
    lengths = np.minimum((1.0 + correlations) / (1.0 - correlations), neighbours.max_lengths)
    return lengths[0] * lengths[1] * (1.0 + blank_weight * blank_counts / step_counts[1])


@lru_cache(maxsize=8)
def _locate_neighbours(layout: Layout) -> _Neighbours:
    has_neighbour = np.ones((2, *layout.shape), bool)
    has_neighbour[0, -1] = has_neighbour[1, :, -1] = False
    row_bits = layout.bits // layout.shape[0]
    cell_bits = row_bits // layout.columns
    return _Neighbours(
        word_offsets=(row_bits // 64, cell_bits // 64),
        bit_offsets=(row_bits % 64, cell_bits % 64),
        has_neighbour=layout.pack(has_neighbour).view(">u8").astype(np.uint64)[:, None],
        max_lengths=np.array(layout.shape[:2], float)[:, None],
        blank_dtype=np.dtype(np.uint32 if cell_bits <= 2 else np.uint64),
    )
