"""OSIRIS, USIT and HDBIF files, written here as those tools write them."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
from helpers import random_bits
from PIL import Image

import gpusearch as gs

pytestmark = pytest.mark.usefixtures("run")


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels).save(path)


def strip(planes):
    """Random code planes of 64 x 512, and one mask for them."""
    codes, masks = random_bits(planes, (64, 512))
    return codes, masks[0]


@pytest.mark.parametrize(
    ("code_name", "mask_name"),
    [("d/a_code.bmp", "d/a_mano.bmp"), ("d/codes/a_iris_code.bmp", "d/masks/a_norm_mask.bmp")],
)
def test_osiris(code_name, mask_name):
    planes, mask = strip(6)
    save(code_name, planes.reshape(384, 512)), save(mask_name, mask)
    save("d/a_mask.bmp", np.zeros((480, 640), bool))  # The Cartesian one.

    templates = gs.read_templates("d")

    (code,), (usable,) = templates.unpack()
    assert (templates.layout.shape, templates.layout.max_shift) == ((8, 512, 6), 10)
    assert np.array_equal(code[1, :, 4], planes[4, 12])
    assert np.array_equal(usable[7, :, 2], mask[48])


def test_another_subjects_mask_is_not_borrowed(caplog):
    planes, mask = strip(6)
    for subject in "12":
        save(f"d/{subject}/a_code.bmp", planes.reshape(384, 512))
    save("d/1/a_mano.bmp", mask)

    assert (gs.read_templates("d").usable_bits() == 24576).tolist() == [False, True]
    assert "d/2/a_code.bmp has no mask" in caplog.text


def test_usit_needs_its_encoder_named():
    (code,), (mask,) = random_bits(1, (10, 2, 512))
    save("d/a_code.png", np.packbits(code)[None]), save("d/a_codemask.png", np.packbits(mask)[None])

    with pytest.raises(gs.RejectedError, match="--encoder usit-lg"):
        gs.read_templates("d")
    templates = gs.read_templates("d", encoder="usit-lg")
    assert np.array_equal(templates.unpack(), [[code.swapaxes(1, 2)], [mask.swapaxes(1, 2)]])


def test_usit_cg_has_no_mask():
    (code,), _ = random_bits(1, (4, 2, 256))
    save("a.png", np.packbits(code)[None])
    codes, masks = gs.read_templates("a.png", encoder="usit-cg").unpack()
    assert np.array_equal(codes[0], code.swapaxes(1, 2))
    assert masks.all()


@pytest.mark.parametrize("leading", [(5,), (1, 5)])
def test_hdbif_needs_its_mask(leading):
    planes, mask = strip(5)
    np.savez_compressed("a_tmpl.npz", planes[:, 8:56].reshape(*leading, 48, 512))
    with pytest.raises(gs.RejectedError, match=r"a_mask_polar\.png"):
        gs.read_templates("a_tmpl.npz")
    save("x/y/elsewhere.png", mask)
    Path("m.csv").write_text("path,mask\na_tmpl.npz,x/y/elsewhere.png")
    scipy.io.savemat("a_tmpl.mat", {"codePol": planes.transpose(1, 2, 0), "maskPol": 255 * mask})

    for templates in map(gs.read_templates, ("m.csv", "a_tmpl.mat")):
        (code,), (usable,) = templates.unpack()
        assert np.array_equal(code[..., 3], planes[3, 8:56])
        assert np.array_equal(usable[..., 3], mask[8:56])
        assert templates.layout.max_shift == 16
