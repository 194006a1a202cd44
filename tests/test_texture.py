"""Enrolment rejects codes with no iris texture, and `check` lists those that a gallery holds."""

import numpy as np
import pytest
from helpers import random_templates

import gpusearch as gs
from gpusearch.texture import find_textureless_rows

POPULATION = gs.Population("short")
SHAPES = (8, 128, 2), (16, 256, 2, 2), (20, 240, 2), (7, 101, 3), (32, 64)


def create_degenerate_codes(shape):
    random = np.random.default_rng(0)
    indices, positions = np.indices(shape), np.arange(np.prod(shape)).reshape(shape)
    rows, columns = indices[:2]
    noise = random.random(shape)
    codes = {
        "zeros": noise < 0,
        "ones": noise >= 0,
        "nearly constant": noise < 0.05,
        "three quarters blank": (noise < 0.5) & (columns >= 0.75 * shape[1]),
        "constant rows": rows % 2,
        "constant planes": indices[-1] % 2,
        "checkerboard": (rows + columns) % 2,
        "two sectors": columns < shape[1] // 2,
        "stripes": columns // 11 % 2,
        "one row repeated": np.broadcast_to(noise[:1] < 0.5, shape),
        "fill byte": np.resize([1, 1, 0, 0, 1, 1, 0, 1], shape),
        "period of 7 bits": positions % 7 < 3,
    }
    return {name: code.astype(bool) for name, code in codes.items()}


@pytest.mark.parametrize("usable_fraction", [1, 0.7])
@pytest.mark.parametrize("shape", SHAPES)
def test_degenerate_codes_are_textureless_whatever_their_masked_bits(shape, usable_fraction):
    codes = create_degenerate_codes(shape)
    random = np.random.default_rng(1)
    masks = random.random((len(codes), *shape)) < usable_fraction
    bits = np.where(masks, list(codes.values()), random.random(masks.shape) < 0.5)
    templates = gs.Templates.from_arrays(bits, masks, ids=list(codes))

    rejections = find_textureless_rows(templates)

    assert [rejection.name for rejection in rejections.values()] == list(codes)


@pytest.mark.parametrize("fill_value", [False, True])
@pytest.mark.parametrize("region", [np.s_[:, 5:], np.s_[:, 2:4], np.s_[:, :, 20:84]])
def test_partly_blank_codes_are_textureless(region, fill_value):
    codes, masks = POPULATION.templates(range(50)).unpack()
    codes[region], masks[region] = fill_value, True
    assert len(find_textureless_rows(gs.Templates.from_arrays(codes, masks))) == 50


@pytest.mark.parametrize("shape", [*SHAPES, (1, 8), (2, 16), (4, 32, 2), (1, 2048), (2048, 1)])
def test_random_codes_have_texture(shape):
    assert find_textureless_rows(random_templates(300, shape)) == {}


@pytest.mark.parametrize("usable_column_count", [16, 32, 80, 128])
def test_synthetic_irises_have_texture_under_any_occlusion(usable_column_count):
    codes, masks = POPULATION.templates(range(3000)).unpack()
    masks[:, :, usable_column_count:] = False
    assert find_textureless_rows(gs.Templates.from_arrays(codes & masks, masks)) == {}


@pytest.fixture(name="batch")
def create_batch_with_blank_template():
    """The blank code is in the second internal batch of the texture test."""
    templates = POPULATION.templates(range(1100))
    templates.codes[1050] = 0
    return templates


def test_enroll_rejects_textureless_code_and_names_the_cause(make_gallery, batch):
    gallery = make_gallery(batch[0])
    with pytest.raises(gs.RejectedError, match=r"eye-1050-0: .*no iris texture.*same value"):
        gallery.enroll(batch)
    assert len(gallery) == 1

    outcome = gallery.enroll(batch, skip_failed=True)

    assert (outcome.added, [name for name, _ in outcome.rejected]) == (1098, ["eye-1050-0"])


def test_check_lists_live_textureless_templates(run, batch):
    gs.write_templates("batch.h5", batch)
    assert "no iris texture" in run("enroll", "gallery", "batch.h5", status=1).err
    run("enroll", "gallery", "batch.h5", "--min-bits", 0)

    assert [name for name, _ in gs.Gallery.open("gallery").check()] == ["eye-1050-0"]
    assert "eye-1050-0: its code has no iris texture" in run("check", "gallery").err
    run("delete", "gallery", "eye-1050-0")
    assert run("check", "gallery").err == ""


def test_service_rejects_textureless_code(start, batch):
    service = start()
    for skip_failed in False, True:
        response = service.post("/enroll", batch[1050], skip_failed=skip_failed, status=422)
        assert "no iris texture" in response["error"]
    service.post("/enroll", batch[1049:1051], status=422)
    response = service.post("/enroll", batch[1049:1051], skip_failed=True)
    assert (response["added"], response["rejected"][0]["input"]) == (1, "eye-1050-0")
