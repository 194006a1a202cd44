from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import cv2
import numpy as np
import pytest

from gpusearch.imaging import (
    QUALITY_MEASURES,
    Circle,
    NoIrisError,
    draw_preview,
    encode_eye,
    synthetic_eye,
)


def closest(a, b):
    """Return the least Hamming distance, and the shift of `a` that gives it."""
    return min(
        ((np.roll(a.code, shift, 1) != b.code)[np.roll(a.mask, shift, 1) & b.mask].mean(), shift)
        for shift in range(-15, 16)
    )


def quality(image):
    return dict(zip(QUALITY_MEASURES, encode_eye(image).quality, strict=True))


def test_arrays_have_the_stored_shapes():
    eye = encode_eye(synthetic_eye(0).image)

    assert (eye.code.dtype, eye.code.shape) == (bool, (16, 256, 2, 2))
    assert (eye.mask.dtype, eye.mask.shape) == (bool, (16, 256, 2, 2))
    assert (eye.quality.dtype, eye.quality.shape) == (np.float32, (4,))
    assert (eye.keypoints.dtype, eye.keypoints.shape) == (np.uint8, (100, 20))


def test_mates_are_close_and_strangers_are_not():
    eyes = {(i, s): encode_eye(synthetic_eye(i, s).image) for i in range(6) for s in range(3)}

    for a, b in combinations(eyes, 2):
        distance, _ = closest(eyes[a], eyes[b])
        assert distance < 0.25 if a[0] == b[0] else distance > 0.4


@pytest.mark.parametrize("columns", [-10, 6])
def test_a_clockwise_turn_is_a_positive_shift(columns):
    upright = encode_eye(synthetic_eye(1, 0, rotation=0).image)
    turned = encode_eye(synthetic_eye(1, 1, rotation=columns * 360 / 256).image)

    assert closest(upright, turned)[1] == columns


def test_scaling_and_padding_leave_the_code_alone():
    image = synthetic_eye(2, width=320, height=240).image
    enlarged = np.pad(cv2.resize(image, None, fx=2, fy=2), ((30, 210), (290, 30)))

    assert closest(encode_eye(image), encode_eye(enlarged))[0] < 0.08


def test_threads_give_identical_templates():
    image = synthetic_eye(3).image
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(encode_eye, [image] * 8)

    for name in ("code", "mask", "quality", "keypoints"):
        assert all(np.array_equal(getattr(first, name), getattr(eye, name)) for eye in others)


def test_each_quality_measure_follows_its_cause():
    image = synthetic_eye(4, openness=1, dilation=0.35).image
    good = quality(image)

    assert good["usable"] > 0.85
    assert good["dilation"] == pytest.approx(0.35, abs=0.02)
    assert quality(synthetic_eye(4, openness=0.5).image)["usable"] < 0.65
    assert quality(cv2.GaussianBlur(image, (0, 0), 2.5))["focus"] < 0.8 * good["focus"]
    assert quality(image // 2 + 100)["contrast"] < 0.6 * good["contrast"]


def clouds(seed):
    noise = np.random.default_rng(seed).normal(size=(240, 320))
    smooth = cv2.GaussianBlur(noise, (0, 0), 1 + 3 * seed)
    return cv2.normalize(smooth, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def discs(*radii_and_greys):
    image = np.full((480, 640), 200, np.uint8)
    for radius, grey in radii_and_greys:
        cv2.circle(image, (320, 240), radius, grey, cv2.FILLED)
    return image


NOT_IRISES = {
    "black": np.zeros((480, 640), np.uint8),
    "white": np.full((480, 640), 255, np.uint8),
    "one pixel": np.ones((1, 1), np.uint8),
    "one row": np.ones((1, 5000), np.uint8),
    "noise": np.random.default_rng(0).integers(256, size=(480, 640), dtype=np.uint8),
    "chessboard": np.kron(np.indices((12, 16)).sum(axis=0) % 2, np.full((40, 40), 255)),
    "text": cv2.putText(discs(), "Oo0 8.", (20, 300), cv2.FONT_HERSHEY_SIMPLEX, 5, 0, 12),
    "dot": discs((40, 20)),
    "target": discs((110, 100), (40, 20)),
    "closed eye": synthetic_eye(5, openness=0).image,
    "nearly closed eye": synthetic_eye(5, openness=0.12).image,
    **{f"clouds {seed}": clouds(seed) for seed in range(8)},
}


@pytest.mark.parametrize("name", NOT_IRISES)
def test_no_iris_means_no_template_but_a_preview(name):
    image = NOT_IRISES[name].astype(np.uint8)

    with pytest.raises(NoIrisError, match=r"pupil|iris") as refusal:
        encode_eye(image)

    found = refusal.value.segmentation
    assert len(draw_preview(image, found, str(refusal.value))) > len(draw_preview(image, found))


def test_given_circles_do_not_make_a_blank_an_iris():
    with pytest.raises(NoIrisError, match="no texture"):
        encode_eye(discs(), pupil=Circle(320, 240, 40), iris=Circle(320, 240, 110))


def test_an_iris_mostly_out_of_the_frame_is_refused():
    with pytest.raises(NoIrisError, match="is visible"):
        encode_eye(clouds(1), pupil=Circle(0, 0, 150), iris=Circle(0, 0, 320))


def test_the_preview_draws_the_pupil_where_it_is():
    eye = synthetic_eye(6, width=768, height=576)

    picture = draw_preview(eye.image, encode_eye(eye.image))

    blue, green, red = picture[:576].astype(int).transpose(2, 0, 1)
    y, x = np.nonzero((green > red + 60) & (green > blue + 60))
    assert len(x) > 200
    assert abs(x + 1j * y - eye.pupil.centre) == pytest.approx(eye.pupil.radius, abs=2.5)


def test_synthetic_eyes_are_fixed_by_their_seeds():
    assert np.array_equal(synthetic_eye(7, 1).image, synthetic_eye(7, 1).image)
    assert not np.array_equal(synthetic_eye(7, 1).image, synthetic_eye(7, 2).image)
