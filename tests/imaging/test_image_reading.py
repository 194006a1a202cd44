import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from gpusearch.errors import InputError
from gpusearch.imaging import read_image, synthetic_eye

GREY = synthetic_eye(1, width=320, height=240).image
SUFFIXES = [".png", ".jpg", ".bmp", ".tif"]


def write(path, pixels):
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1].tobytes())
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_format_gives_the_same_grey(tmp_path, suffix, channels):
    image = read_image(write(tmp_path / f"œil 眼{suffix}", np.dstack([GREY] * channels)))

    assert image.dtype == np.uint8
    assert cv2.absdiff(image, GREY).mean() <= (2 if suffix == ".jpg" else 0)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_images_are_scaled_by_the_bits_in_use(tmp_path, suffix, channels, bits):
    deep = np.rint(GREY * ((2**bits - 1) / 255)).astype(np.uint16)
    planes = [*[deep] * min(channels, 3), np.full_like(deep, 65535)][:channels]
    path = write(tmp_path / f"eye{suffix}", np.dstack(planes))

    assert np.array_equal(read_image(path), GREY)


@pytest.mark.parametrize("mode", ["LA", "RGBA", "P"])
def test_alpha_and_palettes_are_read_as_grey(tmp_path, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "eye.png")

    assert np.array_equal(read_image(tmp_path / "eye.png"), GREY)


def test_a_photograph_is_turned_the_right_way_up(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "eye.png", exif=exif)

    assert np.array_equal(read_image(tmp_path / "eye.png"), GREY)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.95])
def test_a_truncated_file_is_refused_quietly(tmp_path, capfd, suffix, kept):
    path = write(tmp_path / f"eye{suffix}", GREY)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])

    with pytest.raises(InputError, match="damaged") as refusal:
        read_image(path)

    assert path.name not in str(refusal.value)
    assert capfd.readouterr().err == ""


def test_a_truncated_tiff_with_its_header_first_is_refused(tmp_path):
    path = tmp_path / "eye.tif"
    Image.fromarray(GREY).save(path)
    path.write_bytes(path.read_bytes()[:-100])

    with pytest.raises(InputError, match="ends before its pixels"):
        read_image(path)


def test_a_damaged_tag_that_is_not_needed_does_no_harm(tmp_path):
    tag = ExifTags.Base.Thresholding
    Image.fromarray(GREY).save(path := tmp_path / "eye.tif", tiffinfo={tag: 1})
    entry, past_the_end = struct.pack("<HHII", tag, 3, 1, 1), struct.pack("<HHII", tag, 3, 9, 10**6)
    assert entry in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(entry, past_the_end))

    assert np.array_equal(read_image(path), GREY)


@pytest.mark.parametrize("side", [6_000, 12_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    data = bytearray(cv2.imencode(".png", GREY)[1])
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)

    with pytest.raises(InputError, match="more than 25,000,000 pixels"):
        read_image(tmp_path / "huge.png")


def test_a_missing_file_is_refused_with_the_systems_reason(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_image(tmp_path / "absent.png")


def test_floating_point_pixels_are_refused(tmp_path):
    with pytest.raises(InputError, match="floating-point"):
        read_image(write(tmp_path / "eye.tif", GREY.astype(np.float32)))
