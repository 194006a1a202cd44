"""Whatever a file holds, a reader gives a result or an `InputError`, never a crash.

Each test first reads its undamaged input, so that a reader that rejects everything fails it.
"""

import contextlib
import functools
import io
import json
import zipfile
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import scipy.io
from helpers import contents, random_bits, random_templates
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from test_formats import record

import gpusearch as gs
from gpusearch import fusion, imaging
from gpusearch.evaluation.accuracy.failures import read_rejects
from gpusearch.formats.arrays import ARRAY_NAMES, SETTINGS
from gpusearch.formats.dates import read_date
from gpusearch.fusion import storage
from gpusearch.indexes.listed import ListedIndex

ROUNDS = 100
fuzz = settings(max_examples=ROUNDS)

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)
ARRAYS = arrays.arrays(
    st.sampled_from(["?", "u1", ">i8", "u8", "f2", "f8", "c8", "S3", "U3", "M8[s]", "u1,f4"]),
    st.sampled_from([(), (0,), (1,), (2,), (3,), (2, 0), (2, 4), (2, 1, 1), (2, 2, 16)]),
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused_or_read(read, *arguments):
    with contextlib.suppress(gs.InputError):
        return read(*arguments)
    return None


def streamed(name, **options):
    """The stream turns a file's faults into rejections. What it does yield must be usable."""
    batches = [i for i in gs.stream_templates(name, **options) if isinstance(i, gs.Templates)]
    for batch in batches:
        assert len(contents(batch)) == len(batch.unpack()[0])
        json.dumps(batch.layout.to_dict())
    return batches


def assert_file_has_bits(path, expected_codes, expected_masks, **options):
    actual_codes, actual_masks = gs.read_templates(path, **options).unpack()
    assert np.array_equal(actual_codes.ravel(), np.ravel(expected_codes))
    assert np.array_equal(actual_masks.ravel(), np.ravel(expected_masks))


def damaged(data):
    """Seeded copies, each with a few bytes changed, cut or repeated. Headers lie at the ends."""
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        copy = bytearray(data)
        for _ in range(random.integers(1, 4)):
            at = int(random.beta(0.3, 0.3) * (len(copy) - 1))
            if (kind := random.integers(8)) == 0:
                del copy[at + 1 : at + random.choice([2, 9, len(copy)])]
            elif kind == 1:
                copy[at:at] = copy[at : at + 9]
            else:
                copy[at] = random.choice([0, 255, copy[at] ^ 1 << random.integers(8), *b'",\n'])
        yield bytes(copy)


@fuzz
@given(st.text("0123456789-/.: TZ+Marth\uff12", max_size=20) | st.text(max_size=10))
def test_dates(text):
    assert read_date("14 Mar 2020") == "2020-03-14"
    assert (date := refused_or_read(read_date, text)) is None or read_date(date) == date


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (
            streamed,
            "path,id,subject,eye,captured,mask,pupil_x,pupil_y,pupil_r\n"
            + 'a.npz,"1",é,L,14.3.2020,,,,\na.npz,"1",é,L,14.3.2020,b.png,1,2,3\n' * 2,
        ),
        (ListedIndex, "probe;id;score;rank\n" + 'a;"é";0,5;1\nb;c;1e3;\n' * 3),
        (read_rejects, "input,reason\n" + 'a,"b, é"\n' * 3),
    ],
    ids=["manifest", "shortlists", "rejects"],
)
def test_tables(read, text):
    gs.write_templates("a.npz", random_templates(1))
    Path("t.csv").write_bytes(text.encode())
    assert read("t.csv")
    outcomes = set()
    for data in damaged(text.encode()):
        Path("t.csv").write_bytes(data)
        outcomes.add(bool(refused_or_read(read, "t.csv")))
    assert outcomes == {False, True}


FIELDS = *record(), "iris_template", "metadata", "iris_code_version", "id", "subject", "eye_side"


@fuzz
@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2))
def test_an_open_iris_record_never_spoils_its_neighbour(fields):
    Path("t.ndjson").write_text(f"{json.dumps(record(**fields))}\n{json.dumps(record(id='good'))}")
    assert streamed("t.ndjson")[-1].ids[-1] == "good"


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@fuzz
@given(
    changes=st.dictionaries(
        st.sampled_from([*ARRAY_NAMES, *SETTINGS, "version"]), ARRAYS, max_size=2
    ),
    is_packed=st.booleans(),
)
def test_arrays_of_any_type_and_shape(suffix, changes, is_packed):
    named = dict(zip(("codes", "masks"), random_bits(2, (2, 16)), strict=True))
    if is_packed:
        named = {name: np.packbits(bits).reshape(2, 4) for name, bits in named.items()}
        named["shape"] = 2, 16
    write_arrays(f"t{suffix}", named)
    assert_file_has_bits(f"t{suffix}", *random_bits(2, (2, 16)))

    named |= changes | {"format": "gpusearch-templates"} if "version" in changes else changes
    write_arrays(f"t{suffix}", named)
    assert streamed(f"t{suffix}") or changes


def write_arrays(path, arrays_by_name):
    if path.endswith(".npz"):
        np.savez(path, **arrays_by_name)
        return
    with h5py.File(path, "w") as file:
        for name, array in arrays_by_name.items():
            with contextlib.suppress(TypeError):  # HDF5 lacks some of NumPy's types.
                (file if name in ARRAY_NAMES else file.attrs)[name] = array


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".json", ".ndjson"])
def test_damaged_template_files(suffix):
    templates = random_templates(3, (16, 2, 2, 2), encoder="open-iris", subjects=list("abc"))
    gs.write_templates(path := Path(f"t{suffix}"), templates)
    assert contents(gs.read_templates(path)) == contents(templates)
    for data in damaged(path.read_bytes()):
        path.write_bytes(data)
        for batch in streamed(path):
            assert "json" in suffix or np.array_equal(batch.unpack(), templates.unpack())


@pytest.mark.parametrize(("name", "member"), [("t.npz", "codes"), ("t_tmpl.npz", "arr_0")])
def test_damaged_array_headers_in_a_sound_archive(name, member):
    np.save(file := io.BytesIO(), np.ones((1, 48, 512), bool))
    header, bits = file.getvalue()[:70], file.getvalue()[70:]
    Image.new("L", (512, 64), 255).save("t_mask_polar.png")

    def write_archive(code_header):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(f"{member}.npy", code_header + bits)
            archive.writestr("masks.npy", header + bits)

    write_archive(header)
    assert_file_has_bits(name, np.ones(48 * 512), np.ones(48 * 512))
    for data in damaged(header):
        write_archive(data)
        streamed(name)


@fuzz
@given(st.sampled_from(["template", "mask", "codePol", "maskPol"]), ARRAYS | st.just({"a": 1}))
def test_matlab_variables_of_any_kind(name, value):
    masek = {"template": np.ones((2, 4)), "mask": np.zeros((2, 4))}
    hdbif = {"codePol": np.ones((64, 512, 1), bool), "maskPol": np.ones((64, 512), bool)}
    variables, bit_count = (masek, 8) if name in masek else (hdbif, 48 * 512)
    scipy.io.savemat("t.mat", variables)
    assert_file_has_bits("t.mat", np.ones(bit_count), np.ones(bit_count))

    scipy.io.savemat("t.mat", variables | {name: value})
    streamed("t.mat")


@pytest.mark.parametrize("is_compressed", [False, True])
def test_damaged_matlab_files(is_compressed):
    codes, masks = random_bits(1, (2, 8))
    variables = {"template": codes[0], "mask": masks[0]}
    scipy.io.savemat(file := io.BytesIO(), variables, do_compression=is_compressed)
    text, rest = file.getvalue()[:116], file.getvalue()[116:]  # The text has the time of day.
    Path("t.mat").write_bytes(text + rest)
    assert_file_has_bits("t.mat", codes, ~masks)
    for data in damaged(rest):
        Path("t.mat").write_bytes(text + data)
        streamed("t.mat")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("png", "jpeg", "bmp", "tiff", "jpeg2000", "ppm", "gif")),
        ("webp", {"lossless": True}),
        *(("tiff", {"compression": way}) for way in ("tiff_lzw", "tiff_adobe_deflate", "jpeg")),
    ],
)
def test_damaged_images(kind, options, capfd):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "A camera"
    pixels = np.random.default_rng(0).integers(256, size=(12, 16), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, exif=exif, **options)
    has_exif = kind in ("png", "jpeg", "tiff", "webp")
    expected_pixels = np.rot90(pixels, -1) if has_exif else pixels
    max_mean_error = 15 if "jpeg" in (kind, options.get("compression")) else 0
    actual_pixels = imaging.read_image(file.getvalue())
    assert cv2.absdiff(actual_pixels, expected_pixels).mean() <= max_mean_error
    for data in damaged(file.getvalue()):
        Path("t").write_bytes(data)
        image = refused_or_read(imaging.read_image, "t")
        assert image is None or (image.dtype, image.ndim) == (np.uint8, 2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_damaged_images_of_16_bit_colour(suffix):
    pixels = np.random.default_rng(0).integers(65536, size=(4, 6, 3), dtype=np.uint16)
    content = cv2.imencode(suffix, pixels)[1].tobytes()
    expected_luma = pixels @ [0.114, 0.587, 0.299] / 257
    assert np.allclose(imaging.read_image(content), expected_luma, atol=1)
    for data in damaged(content):
        Path("t").write_bytes(data)
        image = refused_or_read(imaging.read_image, "t")
        assert image is None or (image.dtype, image.ndim) == (np.uint8, 2)


@functools.cache
def create_valid_pixels(file_name, encoder):
    """Return pixels that are a valid input under `file_name`, and their encoder."""
    if encoder:
        return np.packbits(random_bits(1, (1024,))[0], axis=1), encoder
    if file_name.endswith("_code.bmp"):
        return random_bits(1, (64, 512))[0][0], "osiris"
    return imaging.synthetic_eye(0, width=320, height=240).image, imaging.ENCODER


@settings(max_examples=ROUNDS // 2)
@given(
    st.sampled_from(
        [("t.png", None), ("t_code.bmp", None), *(("t.png", f"usit-{n}") for n in ("lg", "cg"))]
    ),
    st.sampled_from([1, 2, 7, 64, 65]),
    st.sampled_from([1, 2, 7, 128, 512, 3000]),
)
def test_images_of_any_size(kind, height, width):
    name, encoder = kind
    valid_pixels, expected_encoder = create_valid_pixels(name, encoder)
    Image.fromarray(valid_pixels).save(name)
    assert gs.read_templates(name, encoder=encoder).layout.encoder == expected_encoder

    Image.fromarray(random_bits(1, (height, width))[0][0]).save(name)
    assert not streamed(name, encoder=encoder) or encoder or name == "t_code.bmp"


@pytest.fixture(scope="module", params=["llr", "rvm"])
def model(request):
    random = np.random.default_rng(0)
    scores = random.normal(0.2, 0.05, (12, 2)), random.normal(0.45, 0.02, (12, 2))
    return storage.as_json(fusion.train(request.param, *scores))


def assert_model_loads(model):
    Path("t.json").write_text(model)
    assert storage.as_json(storage.load("t.json")) == model


def test_a_damaged_fusion_model_is_refused_or_unchanged(model):
    assert_model_loads(model)
    for data in damaged(model.encode()):
        Path("t.json").write_bytes(data)
        rule = refused_or_read(storage.load, "t.json")
        assert rule is None or storage.as_json(rule) == model


@fuzz
@given(value=VALUES, steps=st.lists(st.integers(0, 9), min_size=1, max_size=5))
def test_a_fusion_model_with_any_value_and_a_true_checksum(model, value, steps):
    assert_model_loads(model)
    document = inner = json.loads(model)
    del document["checksum"]
    for step in steps:
        if isinstance(inner, dict | list) and inner:
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            outer, key = inner, keys[-1 - step % len(keys)]
            inner = outer[key]
    outer[key] = value
    Path("t.json").write_text(json.dumps(document | {"checksum": storage._checksum(document)}))

    if rule := refused_or_read(storage.load, "t.json"):
        with np.errstate(all="ignore"):
            assert rule.fuse([[0.2, 0.3]]).shape == (1,)
