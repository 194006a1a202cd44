"""`gpusearch manifest`."""

from pathlib import Path

import pytest
from helpers import random_templates, rows_of

import gpusearch as gs


def touch(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()


def labels(path="set/manifest.csv"):
    return {row["path"]: (row["subject"], row["eye"]) for row in rows_of(Path(path).read_text())}


@pytest.mark.parametrize(
    "expected",
    [
        {"001/L/S1001L01.jpg": ("001", "L"), "249/R/S1249R10.JPG": ("249", "R")},
        {"Interval/S1001L01.jpg": ("1001", "L"), "Lamp/S2001L01.jpg": ("2001", "L")},
        {"001/1/001_1_1.bmp": ("001", ""), "108_2_4.jpg.mat": ("108", "")},
        {"014/01_L.bmp": ("014", "L"), "014/06_R.bmp": ("014", "R"), "001/03.bmp": ("001", "")},
        {"1/left/aeval1.bmp": ("1", "L"), "46/right/zulaikahr5.bmp": ("46", "R")},
        {"01/010101.bmp": ("01", "L"), "100/1000205.bmp": ("100", "R")},
        {"04233d1715.tiff": ("04233", ""), "left/02463d873.tiff": ("02463", "L")},
    ],
    ids=["CASIA", "CASIA parts", "CASIA 1", "IITD", "MMU 1", "MMU 2", "Notre Dame"],
)
def test_known_sets(run, expected):
    touch(*expected, "Thumbs.db")
    result = run("manifest", "set")
    assert labels() == expected
    assert ("which eye" in result.err) == any(not eye for _, eye in expected.values())


@pytest.mark.parametrize("pattern", ["{subject}/{eye}-*", r"(?P<subject>\w+)/(?P<eye>\w+)-\d"])
def test_a_pattern(run, pattern):
    touch("ann/left-1.png", "bo_b/OD-2.png", "stray.png")

    assert "no known layout" in run("manifest", "set", status=1).err
    assert "stray.png" in run("manifest", "set", "--pattern", pattern, status=1).err
    run("manifest", "set", "--pattern", pattern, "--skip-failed")

    assert labels() == {"ann/left-1.png": ("ann", "L"), "bo_b/OD-2.png": ("bo_b", "R")}
    assert "--overwrite" in run("manifest", "set", "--pattern", "{subject}", status=1).err


def test_a_split_keeps_strangers_apart_and_is_ready_to_use(run):
    names = [f"S1{s:03}{eye}0{n}.h5" for s in range(8) for eye in "LR" for n in range(3)]
    Path("set").mkdir(), Path("lists").mkdir()
    for name, template in zip(names, random_templates(48), strict=True):
        gs.write_templates(Path("set", name), template)

    run("manifest", "set", "--split", "--out", "lists/all.csv")

    gallery, mates, strangers = (
        gs.read_templates(f"lists/{part}.csv") for part in ("gallery", "mates", "strangers")
    )
    assert sorted(gallery.ids + mates.ids + strangers.ids) == names
    assert (len(gallery), len(mates), len(strangers)) == (12, 24, 12)
    assert set(mates.subjects) == set(gallery.subjects)
    assert not set(strangers.subjects) & set(gallery.subjects)


def test_a_digit_of_the_subject_is_not_taken_for_the_eye(run):
    touch("001L1.png", "012R2.png")
    run("manifest", "set", "--pattern", "{subject}{eye}*")
    assert labels() == {"001L1.png": ("001", "L"), "012R2.png": ("012", "R")}
