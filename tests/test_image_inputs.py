"""Image files as inputs: formats, pixel encodings, masks, previews and codes stored as images."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import random_bits
from PIL import Image
from test_formats import reasons
from test_peer_files import save

import gpusearch as gs
from gpusearch import imaging

pytestmark = pytest.mark.usefixtures("run")

PIXELS = imaging.synthetic_eye(1, width=320, height=240).image


def test_directory_of_lossless_formats_gives_equal_bits():
    suffixes = ["gif", "j2k", "jp2", "pgm", "png", "webp"]
    Path("scans").mkdir()
    for suffix in suffixes:
        Image.fromarray(PIXELS).save(f"scans/eye.{suffix}", lossless=True)

    templates = gs.read_templates("scans")

    assert templates.ids == [f"scans/eye.{suffix}" for suffix in suffixes]
    assert (templates.codes == gs.encode_image(PIXELS).codes).all()


def test_directory_rejects_unreadable_samples_and_counts_other_files(run):
    save("scans/eye.png", PIXELS)
    Path("scans/eye.001").write_bytes(Path("scans/eye.png").read_bytes())
    for file_name in "a.heic", "b.npy", "notes.txt":
        Path("scans", file_name).write_text("P1 is a participant")

    stderr = run("encode", "scans", "--out", "t.h5", "--skip-failed").err

    skipped_lines = [line for line in stderr.splitlines() if line.startswith("Skipped")]
    assert [line.split()[1] for line in skipped_lines] == [
        *("scans/a.heic:", "scans/b.npy:", "scans/eye.001:")
    ]
    assert "1 .txt" in stderr


@pytest.mark.parametrize("path", ["d/with_mask.png", "d/masks/a.png", "d/site_code.bmp"])
def test_eye_image_named_like_mask_or_code_is_read(path):
    save(path, PIXELS)
    assert np.array_equal(gs.read_templates("d").codes, gs.encode_image(PIXELS).codes)


def encode_tiff(samples, *, photometric, sample_format=1):
    """Serialise `samples` unchanged. An image library could invert them on write."""
    order = ">" if samples.dtype.byteorder == ">" else "<"
    height, width = samples.shape
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {278: height, 279: samples.nbytes, 339: sample_format}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = (b"MM\0*" if order == ">" else b"II*\0") + struct.pack(f"{order}I", 8 + samples.nbytes)
    return header + samples.tobytes() + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(("used_bits", "white_value"), [(16, 65535), (12, 4095), (12, 65535)])
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_white_is_zero_tiff_gives_same_pixels(dtype, used_bits, white_value):
    samples = white_value - np.rint(PIXELS * ((2**used_bits - 1) / 255))
    content = encode_tiff(samples.astype(dtype), photometric=0)
    assert np.array_equal(imaging.read_image(content), PIXELS)


@pytest.mark.parametrize("dtype", ["i1", "<i2"])
def test_negative_pixels_are_rejected(dtype):
    samples = (PIXELS.astype(int) - 128).astype(dtype)
    with pytest.raises(gs.InputError, match="negative"):
        imaging.read_image(encode_tiff(samples, photometric=1, sample_format=2))


@pytest.mark.parametrize("image_format", ["tiff", "png", "gif"])
def test_file_with_several_frames_is_rejected(image_format):
    file = io.BytesIO()
    later_frames = [Image.fromarray(PIXELS[::-1])]
    Image.fromarray(PIXELS).save(file, image_format, save_all=True, append_images=later_frames)
    with pytest.raises(gs.InputError, match="several pages"):
        imaging.read_image(file.getvalue())


def test_tiff_thumbnail_is_not_second_page():
    thumbnail = Image.fromarray(PIXELS[::4, ::4])
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(PIXELS).save("t.tif", save_all=True, append_images=[thumbnail])
    assert np.array_equal(imaging.read_image("t.tif"), PIXELS)


def test_previews_are_skipped_in_directory_and_rejected_by_name(run):
    save("scans/eye.png", PIXELS)
    save("blank.png", np.zeros_like(PIXELS))
    run("encode", "scans", "blank.png", "--preview", "scans/previews", "--skip-failed")
    preview_paths = [
        path.rename(f"scans/{index}.png")
        for index, path in enumerate(list(Path("scans/previews").iterdir()))
    ]

    assert gs.read_templates("scans").ids == ["scans/eye.png"]
    assert ["preview" in reason for reason in reasons(preview_paths).values()] == [True, True]


@pytest.mark.parametrize(
    ("file_name", "mode", "scale"),
    [("a.jpg", "RGB", 1), ("a.jpg", "RGB", 1.3), ("a.png", "L", 0.5), ("a.gif", "P", 1)],
)
def test_converted_preview_is_rejected(file_name, mode, scale):
    preview = Image.fromarray(imaging.draw_preview(PIXELS, imaging.encode_eye(PIXELS))[..., ::-1])
    preview.resize([round(side * scale) for side in preview.size]).convert(mode).save(file_name)
    assert "it is a preview" in reasons([file_name])[file_name]


def test_encode_reports_that_template_files_have_no_preview(run):
    gs.write_templates("t.h5", gs.encode_image(PIXELS))
    result = run("encode", "t.h5", "--preview", "previews")
    assert (result.out, "No preview was drawn" in result.err) == ("", True)


@pytest.mark.parametrize("border_value", [0, 255])
def test_padded_colour_image_of_preview_width_is_read(border_value):
    pixels = np.pad(PIXELS, ((0, 300), (0, 448)), constant_values=border_value)
    save("scans/eye-20200314.png", np.dstack([pixels] * 3))
    assert len(gs.read_templates("scans")) == 1


def create_left_half_mask():
    mask = np.zeros(PIXELS.shape, bool)
    mask[:, : round(imaging.segment(PIXELS).pupil.x)] = True
    return mask


@pytest.mark.parametrize("set_value", [1, 255])
def test_image_mask_excludes_its_zero_pixels(set_value):
    mask = create_left_half_mask()
    save("eye.png", PIXELS)
    save("other.png", mask * np.uint8(set_value))
    Path("m.csv").write_text("path,mask\neye.png,other.png")

    masked_templates = gs.read_templates("m.csv")

    assert np.array_equal(masked_templates.masks, gs.encode_image(PIXELS, mask=mask).masks)
    (masked,), (unmasked,) = masked_templates.unpack()[1], gs.encode_image(PIXELS).unpack()[1]
    # Columns start at three o'clock, so the image's left half is columns 64 to 191.
    right_columns, left_columns = np.r_[:56, 200:256], np.r_[84:172]
    assert unmasked[:, right_columns].mean() > 0.5
    assert not masked[:, right_columns].any()
    assert np.array_equal(masked[:, left_columns], unmasked[:, left_columns])


@pytest.mark.parametrize(
    ("mask", "expected_reason"),
    [
        (None, "No such file"),
        (np.ones((64, 512), bool), "image's shape"),
        (PIXELS, "must be binary"),
        (np.zeros_like(PIXELS), "nonzero where"),
    ],
    ids=["missing", "shape", "photograph", "empty"],
)
def test_row_with_unusable_image_mask_is_rejected(mask, expected_reason):
    save("eye.png", PIXELS)
    if mask is not None:
        save("other.png", mask)
    Path("m.csv").write_text("path,mask\neye.png,other.png")
    assert expected_reason in reasons("m.csv")["eye.png"]


@pytest.mark.parametrize("text", ['"1,250"', "1.250"])
def test_circle_with_possible_thousands_separator_is_rejected(text):
    Path("m.csv").write_text(f"path,iris_x,iris_y,iris_r\neye.png,{text},900,300")
    assert "ambiguous" in reasons("m.csv")["m.csv, line 2"]


def save_usit_pair(code_path, mask_path):
    """Return the bits that the two files should give."""
    (code,), (mask,) = random_bits(1, (10, 2, 512))
    save(code_path, np.packbits(code)[None])
    save(mask_path, np.packbits(mask)[None])
    return [[code.swapaxes(1, 2)], [mask.swapaxes(1, 2)]]


@pytest.mark.parametrize(
    ("code_name", "mask_name"),
    [
        ("a.tiff", "a_mask.tiff"),
        ("a.pgm", "a-mask.png"),
        ("a.png", "mask_a.png"),
        ("a_code.png", "a_mskcode.png"),
        ("a_code.png", "a_mask.png"),
        ("a_code.bmp", "a_code_mask.bmp"),
        ("codes/a.png", "masks/a.png"),
    ],
)
def test_usit_mask_is_paired_with_its_code(code_name, mask_name):
    expected_bits = save_usit_pair(f"d/{code_name}", f"d/{mask_name}")
    assert np.array_equal(gs.read_templates("d", encoder="usit-lg").unpack(), expected_bits)


@pytest.mark.parametrize("mask_name", ["a_mask.png", "a_m.png"])
def test_usit_mask_given_as_input_is_rejected(mask_name):
    save_usit_pair("a.png", mask_name)

    rejections = reasons(["a.png", mask_name], encoder="usit-lg")

    assert list(rejections) == [mask_name]
    assert "is a mask" in rejections[mask_name]


def test_keypoint_verification_rejects_preview(run):
    save("eye.png", PIXELS)
    run("encode", "eye.png", "--preview", "previews")
    (preview_path,) = Path("previews").iterdir()
    stderr = run("verify", "eye.png", preview_path, "--matcher", "sift", status=1).err
    assert "it is a preview" in stderr
