import cv2
import numpy as np
import pytest

from gpusearch.errors import InputError
from gpusearch.imaging import Circle, NoIrisError, segment, synthetic_eye


def assert_found(found, eye):
    for fitted, truth in ((found.pupil, eye.pupil), (found.iris, eye.iris)):
        assert abs(fitted.centre - truth.centre) < 0.04 * eye.iris.radius
        assert abs(fitted.radius - truth.radius) < 0.03 * eye.iris.radius


@pytest.mark.parametrize("dilation", [0.2, 0.45, 0.72])
@pytest.mark.parametrize(
    ("width", "height", "iris_radius"),
    [(320, 240, 40), (320, 240, 105), (640, 480, 110), (1280, 960, 40), (1280, 960, 250)],
)
def test_boundaries_are_found_at_every_scale(width, height, iris_radius, dilation):
    eye = synthetic_eye(3, width=width, height=height, iris_radius=iris_radius, dilation=dilation)

    assert_found(segment(eye.image), eye)


def with_spectacles_and_brow(image):
    image = cv2.ellipse(image.copy(), (320, 250), (300, 190), 0, 0, 360, 15, 14)
    image = cv2.ellipse(image, (320, 30), (260, 35), 0, 0, 360, 10, cv2.FILLED)
    image = cv2.circle(image, (40, 420), 28, 5, cv2.FILLED)
    return cv2.ellipse(image, (400, 280), (22, 12), 20, 0, 360, 255, cv2.FILLED)


CAMERAS = {
    "dark": lambda image: image // 4,
    "hazy": lambda image: image // 3 + 120,
    "high gamma": lambda image: 255 * (image / 255) ** 2,
    "faint pupil": lambda image: np.maximum(image, 65),
    "dark corners": lambda image: image * np.outer(np.hanning(480), np.hanning(640)) ** 0.5,
    "blurred": lambda image: cv2.GaussianBlur(image, (0, 0), 3),
    "spectacles": with_spectacles_and_brow,
}


@pytest.mark.parametrize("camera", CAMERAS)
def test_boundaries_do_not_depend_on_the_camera(camera):
    eye = synthetic_eye(4)

    assert_found(segment(CAMERAS[camera](eye.image).astype(np.uint8)), eye)


def test_a_ring_of_reflected_lamps_is_not_the_pupil():
    eye = synthetic_eye(5, dilation=0.5)
    for lamp in Circle(eye.pupil.x, eye.pupil.y, 0.45 * eye.pupil.radius).outline(8):
        cv2.circle(eye.image, (round(lamp.real), round(lamp.imag)), 7, 255, cv2.FILLED)

    assert_found(segment(eye.image), eye)


@pytest.mark.parametrize("grey", [0, 255])
def test_padding_that_cuts_the_iris_is_outside_the_frame(grey):
    eye = synthetic_eye(9, openness=1)
    eye.image[round(eye.iris.y + 0.6 * eye.iris.radius) :] = eye.image[:, :90] = grey

    found = segment(eye.image)

    assert_found(found, eye)
    assert not found.visibility.at(np.array([[eye.iris.centre + 0.7j * eye.iris.radius]])).any()


def test_lids_and_glints_are_masked_and_the_rest_is_not():
    eye = synthetic_eye(6, openness=0.65, dilation=0.3)
    upper_lid, lower_lid, glint, left, below = eye.iris.centre + eye.iris.radius * np.array(
        [-0.75j, 0.87j, 0.6, -0.6, 0.5j]
    )
    cv2.circle(eye.image, (round(glint.real), round(glint.imag)), 6, 255, cv2.FILLED)

    seen = segment(eye.image).visibility.at(np.array([[upper_lid, lower_lid, glint, left, below]]))

    assert seen.tolist() == [[False, False, False, True, True]]


@pytest.mark.parametrize("given", [["pupil"], ["iris"], ["pupil", "iris"]])
def test_given_circles_are_kept_and_the_others_found(given):
    eye = synthetic_eye(7)

    found = segment(eye.image, **{name: getattr(eye, name) for name in given})

    assert_found(found, eye)
    assert all(getattr(found, name) == getattr(eye, name) for name in given)


@pytest.mark.parametrize(
    ("circles", "reason"),
    [
        ({"pupil": Circle(-5, 50, 10)}, "outside the image"),
        ({"pupil": Circle(float("nan"), 50, 10)}, "outside the image"),
        ({"iris": Circle(50, 50, 0)}, "radius"),
        ({"pupil": Circle(50, 50, 40), "iris": Circle(50, 50, 20)}, "inside the given iris"),
    ],
)
def test_impossible_circles_are_refused(circles, reason):
    with pytest.raises(InputError, match=reason):
        segment(np.zeros((100, 100), np.uint8), **circles)


@pytest.mark.parametrize(
    "image", [np.zeros((9, 9)), np.zeros((9, 9, 3), np.uint8), np.zeros((0, 9), np.uint8)]
)
def test_only_grey_bytes_are_accepted(image):
    with pytest.raises(InputError, match="uint8 array"):
        segment(image)


def test_a_tiny_iris_is_refused_and_shown():
    eye = synthetic_eye(8, width=320, height=240, iris_radius=24)

    with pytest.raises(NoIrisError, match="pixels across") as refusal:
        segment(eye.image)

    assert abs(refusal.value.segmentation.pupil.centre - eye.pupil.centre) < 2
