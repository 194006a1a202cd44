"""A first enrolment leaves a whole gallery or none, and spoils nothing for one who comes too."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest
from disks import names_in, stepping
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch.gallery import gallery as gallery_module

FIRST, OTHER = random_templates(5), random_templates(3, (2, 16), seed=1)


@pytest.fixture
def founder(tmp_path):
    """A process that has written two shards of `FIRST`, and goes on when its input ends."""
    script = """
import sys, gpusearch as gs, gpusearch.gallery.gallery, helpers
first = helpers.random_templates(5)
gpusearch.gallery.gallery.SHARD_BYTES = 4 * first.layout.row_bytes
def stream():
    yield first
    print(flush=True)
    sys.stdin.read()
gs.Gallery.create_with(sys.argv[1], stream(), layout=first.layout)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "g"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        assert len(list(tmp_path.glob("g/*.h5"))) == 2
        yield process


def test_a_killed_first_enrolment_leaves_no_gallery_and_no_layout(founder, tmp_path):
    founder.kill()
    founder.wait()
    with pytest.raises(gs.GalleryError, match="not a gallery"):
        gs.Gallery.open(tmp_path / "g")

    assert gs.Gallery.create(tmp_path / "g", layout=OTHER.layout).layout == OTHER.layout
    assert names_in(tmp_path / "g") == {"manifest.json", "writer.lock"}


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_second_process_waits_and_loses_nothing(founder, tmp_path, is_killed):
    folder, second = tmp_path / "g", OTHER if is_killed else random_templates(3, seed=1)
    with ThreadPoolExecutor() as pool:
        rival = pool.submit(gs.Gallery.create_with, folder, second, layout=second.layout)
        is_early = wait([rival], timeout=0.1).done
        (founder.kill if is_killed else founder.stdin.close)()

    assert not is_early
    assert rival.result().added == 3
    gallery = gs.Gallery.open(folder)
    assert contents(gallery) == ([] if is_killed else contents(FIRST)) + contents(second)
    assert len(names_in(folder)) == gallery.info().shards + 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_reader_never_takes_a_first_enrolment_for_damage(tmp_path, monkeypatch, fails):
    """Though the enrolment ends just after the reader has seen shards and no manifest."""
    folder, listdir = tmp_path / "g", os.listdir
    monkeypatch.setattr(gallery_module, "SHARD_BYTES", 4 * FIRST.layout.row_bytes)

    def list_then_enrol(path):
        monkeypatch.setattr(os, "listdir", listdir)
        seen = []

        def stream():
            yield FIRST
            seen.extend(listdir(path))
            yield from [gs.Rejection("bad", "it is empty")] * fails

        with suppress(gs.RejectedError):
            gs.Gallery.create_with(folder, stream(), layout=FIRST.layout)
        assert any(name.endswith(".h5") for name in seen)
        return seen

    monkeypatch.setattr(os, "listdir", list_then_enrol)
    assert gs.Gallery.exists(folder) != fails


def test_a_first_enrolment_that_gives_up_is_no_gallery_at_any_step(tmp_path, monkeypatch):
    def step(name, subject, call):
        call()
        answers.append(gs.Gallery.exists(tmp_path / "g"))

    answers, stream = [], [FIRST, gs.Rejection("bad", "it is empty")]
    monkeypatch.setattr(gallery_module, "SHARD_BYTES", 4 * FIRST.layout.row_bytes)
    with stepping(step), pytest.raises(gs.RejectedError):
        gs.Gallery.create_with(tmp_path / "g", stream, layout=FIRST.layout)
    assert (set(answers), names_in(tmp_path)) == ({False}, set())


def test_a_manifest_that_is_lost_after_a_first_enrolment_is_missed(tmp_path):
    gs.Gallery.create_with(tmp_path, FIRST, layout=FIRST.layout)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(gs.CorruptGalleryError, match="is missing"):
        gs.Gallery.create_with(tmp_path, OTHER, layout=OTHER.layout)
    assert len(list(tmp_path.glob("*.h5"))) == 1
