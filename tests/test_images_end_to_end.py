"""Synthetic eye images, through the commands that users run."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, rows_of
from PIL import Image

import gpusearch as gs
from gpusearch import imaging


@pytest.fixture
def eyes(run):
    run("synth", "d", "--images", "--count", 3)


def test_images_are_identified(run, eyes):
    result = run("identify", "d/gallery", "d/mates", "d/strangers", "--top", 1, "--format", "csv")
    rows = rows_of(result.out)
    assert [row["id"] for row in rows[:3]] == ["eye-0-0", "eye-1-0", "eye-2-0"]
    assert [row["match"] for row in rows] == ["true"] * 3 + ["false"] * 3


def test_encoding_first_gives_the_same_gallery(run, eyes):
    run("encode", "d/enrolled.csv", "--out", "eyes.h5")
    run("enroll", "again", "eyes.h5")

    (stored,) = gs.Gallery.open("again").batches()
    assert contents(stored) == contents(gs.Gallery.open("d/gallery"))
    assert stored.column("keypoints").any(axis=(1, 2)).all()
    assert stored.column("quality")[:, 0] == pytest.approx(stored.usable_bits() / 16384)


def test_a_failure_has_a_reason_and_a_preview(run, eyes):
    Image.new("L", (320, 240), 128).save("blank.png")
    Path("m.csv").write_text("path,id\nblank.png,../../x\nd/mates/eye-0-1.png,x")

    result = run("encode", "m.csv", "--out", "eyes.h5", "--preview", "p", status=1)

    assert result.err.startswith("Error: blank.png: no pupil")
    assert not Path("eyes.h5").exists()
    assert [imaging.read_image(path).shape[1] for path in Path("p").iterdir()] == [768, 768]


def test_circles_may_be_given(run):
    eye = imaging.synthetic_eye(1)
    Image.fromarray(eye.image).save("a.png")
    pupil, iris = ((c.x, c.y, c.radius) for c in (eye.pupil, eye.iris))
    header = "path,pupil_x,pupil_y,pupil_r,iris_x,iris_y,iris_r"
    Path("m.csv").write_text(f"{header}\na.png,{','.join(map(str, pupil + iris))}")

    given = gs.read_templates("m.csv")

    assert contents(given) == contents(
        gs.encode_image(eye.image, id="a.png", pupil=pupil, iris=iris)
    )
    assert not np.array_equal(given.codes, gs.encode_image(eye.image).codes)
    assert gs.compare(given, gs.encode_image(eye.image)).is_match


@pytest.mark.parametrize("matcher", ["code", "sift", "fsift"])
def test_verify_images(run, eyes, matcher):
    def matches(other):
        options = "--matcher", matcher, "--format", "json"
        return json.loads(run("verify", "d/enrolled/eye-0-0.png", other, *options).out)["match"]

    assert matches("d/mates/eye-0-1.png")
    assert not matches("d/mates/eye-1-1.png")
    assert "gone.png" in run("verify", "d/mates/eye-0-1.png", "gone.png", status=1).err
