import datetime

import numpy as np
import pytest
from helpers import contents, random_bits, random_templates

import gpusearch as gs


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (20, 240, 2), (16, 256, 2, 2)])
def test_packed_and_plain_arrays_give_the_same_templates(shape):
    codes, masks = random_bits(5, shape)
    packed = (np.packbits(bits.reshape(5, -1), axis=1) for bits in (codes, masks))

    templates = gs.Templates.from_packed(*packed, shape=shape)

    assert contents(templates) == contents(gs.Templates.from_arrays(codes, masks))
    assert np.array_equal(templates.unpack(), [codes, masks])


def test_bits_past_the_code_are_never_usable():
    ones = np.full((1, 2), 0xFF, np.uint8)
    assert gs.Templates.from_packed(ones, ones, shape=(3, 3)).usable_bits() == [9]


@pytest.mark.parametrize(
    "saved", [np.uint8, np.int64, np.float32, np.asfortranarray, np.ndarray.tolist]
)
def test_zeros_and_ones_of_any_kind_are_bits(saved):
    codes, masks = random_bits(3)
    templates = gs.Templates.from_arrays(saved(codes), saved(masks))
    assert np.array_equal(templates.unpack(), [codes, masks])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": np.full((2, 4, 8), 255)}, "only 0 and 1, but hold 255"),
        ({"masks": np.full((2, 4, 8), np.nan)}, "only 0 and 1, but hold nan"),
        ({"codes": np.zeros((4, 8))}, r"\(n, rows, columns"),
        ({"masks": np.zeros((2, 4, 9))}, "masks have the shape"),
        ({"ids": ["a"]}, "1 ids for 2 templates"),
        ({"ids": "ab"}, "list of labels"),
        ({"ids": ["a", ""]}, "empty id"),
        ({"ids": ["a", "b\0"]}, "NUL"),
        ({"ids": ["a", "b" * 1025]}, "1024 bytes at most"),
        ({"ids": ["a", "\udc80"]}, "UTF-8"),
        ({"eyes": ["L", "2"]}, "neither left"),
        ({"captured": ["2020-01-01", "1/2/2020"]}, "YYYY-MM-DD"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    good = {"codes": np.zeros((2, 4, 8)), "masks": np.ones((2, 4, 8))}
    with pytest.raises(gs.InputError, match=message):
        gs.Templates.from_arrays(**good | change)


def test_labels_have_one_spelling():
    templates = random_templates(
        3,
        ids=np.array([7, 8, 9]),
        subjects=["Zoë", None, 12.0],
        eyes=["left", "OD", np.nan],
        captured=[datetime.date(2020, 2, 1), "2021-03-04T10:00", None],
    )
    assert templates.ids == ["7", "8", "9"]
    assert templates.subjects == ["Zoë", "", "12"]
    assert templates.eyes == ["L", "R", ""]
    assert templates.captured == ["2020-02-01", "2021-03-04", ""]


def test_joining_fills_in_missing_labels():
    joined = gs.Templates.concatenate([random_templates(1), random_templates(1, subjects=["s"])])
    assert joined.subjects == ["", "s"]


@pytest.mark.parametrize(
    ("layout", "max_shift", "reference_bits"),
    [
        (gs.Layout((8, 128, 2)), 8, 1365),
        (gs.Layout((16, 256, 2, 2)), 15, 10923),
        (gs.Layout((16, 200, 2, 2), "open-iris"), 15, 8533),
        (gs.Layout((20, 240, 2), "masek"), 8, 6400),
        (gs.Layout((8, 128, 2), "daugman"), 8, 911),
        (gs.Layout((3, 4)), 1, 8),
    ],
)
def test_layout_defaults(layout, max_shift, reference_bits):
    assert (layout.max_shift, layout.reference_bits) == (max_shift, reference_bits)


def test_a_huge_layout_is_refused():
    with pytest.raises(gs.InputError, match="past the limit"):
        gs.Layout((1024, 1025))
