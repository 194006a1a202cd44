import numpy as np
import pytest

from gpusearch.errors import InputError
from gpusearch.imaging import (
    MATCHERS,
    Keypoints,
    annular_iris,
    encode_eye,
    match_keypoints,
    pack_keypoints,
    synthetic_eye,
    unpack_keypoints,
)
from gpusearch.imaging.annulus import RADIUS, REACH, Annulus
from gpusearch.imaging.keypoints import find_keypoints


@pytest.fixture(scope="module")
def eye():
    return encode_eye(synthetic_eye(1, rotation=0).image, keypoint_count=300)


def test_the_stored_bytes_are_as_documented():
    descriptor = np.tile([-1.51, -0.45, 0.45, 1.51], 16) / 8
    point = Keypoints(np.array([5]), np.array([258]), np.array([0.0]), descriptor[None])

    packed = pack_keypoints(point, count=2)

    assert packed.tolist() == [[1, 5, 2, 1, *[0b11_10_01_00] * 16], [0] * 20]


def test_packing_keeps_positions_and_nearly_keeps_descriptors(eye):
    exact, stored = find_keypoints(eye.strip, count=300), unpack_keypoints(eye.keypoints)

    assert np.array_equal(stored.rows, exact.rows)
    assert np.array_equal(stored.columns, exact.columns)
    assert (stored.descriptors * exact.descriptors).sum(axis=1).min() > 0.88
    assert np.array_equal(pack_keypoints(stored), eye.keypoints[:100])


def test_points_are_usable_and_come_strongest_first(eye):
    points = unpack_keypoints(eye.keypoints)

    assert 100 < len(points.rows) < 300
    assert (np.diff(points.strengths) <= 0).all()
    assert eye.strip.usable[points.rows, points.columns].all()
    assert not eye.keypoints[len(points.rows) :].any()


def test_many_templates_or_none_unpack_at_once(eye):
    count = np.count_nonzero(eye.keypoints[:, 0])

    assert unpack_keypoints(np.stack([eye.keypoints] * 3)).descriptors.shape == (3 * count, 64)
    assert unpack_keypoints(np.zeros((100, 20), np.uint8)).descriptors.shape == (0, 64)
    assert encode_eye(synthetic_eye(1).image, keypoint_count=0).keypoints.shape == (0, 20)


def test_other_arrays_do_not_unpack():
    with pytest.raises(InputError, match="uint8"):
        unpack_keypoints(np.zeros((100, 16), np.uint8))


@pytest.mark.parametrize(("identity", "fewest", "most"), [(1, 50, 100), (2, 0, 3)])
def test_only_a_mates_points_agree_on_the_rotation(eye, identity, fewest, most):
    turned = synthetic_eye(identity, 1, rotation=12 * 360 / 512)
    enrolled, probe = (
        unpack_keypoints(encode_eye(turned.image).keypoints),
        unpack_keypoints(eye.keypoints),
    )

    nearest = (enrolled.descriptors @ probe.descriptors.T).argmax(axis=1)

    turns = (enrolled.columns - probe.columns[nearest]) % 512
    agree = (abs(turns - 12) <= 3) & (abs(enrolled.rows - probe.rows[nearest]) <= 3)
    assert fewest <= agree.sum() <= most


def test_the_annulus_keeps_the_sides_whole_and_half_of_the_rest():
    sectors = annular_iris(synthetic_eye(3, dilation=0.3).image).sectors
    near, far = int(0.5 * RADIUS), int(0.8 * RADIUS)

    assert sectors[REACH, [REACH - far, REACH - near, REACH + near, REACH + far]].all()
    assert sectors[[REACH - near, REACH + near], REACH].all()
    assert not sectors[[REACH - far, REACH, REACH + far], REACH].any()


@pytest.mark.parametrize("matcher", MATCHERS)
def test_matchers_accept_a_turned_mate_and_reject_a_stranger(matcher):
    image = synthetic_eye(4, 0, dilation=0.4, rotation=-5).image
    mate = synthetic_eye(4, 1, dilation=0.42, rotation=6, width=800, height=600).image

    assert match_keypoints(image, mate, matcher=matcher).is_match
    assert not match_keypoints(image, synthetic_eye(5).image, matcher=matcher).is_match


@pytest.mark.parametrize("matcher", MATCHERS.values(), ids=MATCHERS)
def test_each_point_pairs_with_itself_and_none_with_a_blank(matcher):
    annulus = annular_iris(synthetic_eye(6).image)
    points = matcher.describe(annulus)
    none = matcher.describe(Annulus(np.zeros_like(annulus.pixels), annulus.sectors))

    assert sorted(matcher.pair(points, points).tolist()) == [[i, i] for i in range(len(points))]
    assert matcher.pair(points, none).shape == matcher.pair(none, points).shape == (0, 2)


def test_an_unknown_matcher_is_refused():
    image = synthetic_eye(7).image

    with pytest.raises(InputError, match="sift or fsift"):
        match_keypoints(image, image, matcher="surf")
