"""Whatever stops a change, at whatever step, the gallery is the old one or the new one."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from disks import VolatileDisk, files_up_to, names_in, stepping
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch import files
from gpusearch.gallery import transaction
from gpusearch.gallery.manifest import read_manifest

ENROLLED, NEW = random_templates(40), random_templates(22, seed=1)
WITH_A_COPY = gs.Templates.concatenate([NEW[:2], ENROLLED[0].with_labels(ids=["copy"])])


def searching(folder, action):
    with gs.Searcher(folder, device="reference", threads=1) as searcher:
        action(searcher)


def enroll(folder, templates, **options):
    gs.Gallery.create_with(folder, templates, layout=templates.layout, **options)


CHANGES = {
    "first enroll": lambda folder: enroll(folder, NEW),
    "enroll": lambda folder: enroll(folder, NEW),
    "merging enroll": lambda folder: enroll(folder, NEW[0]),
    "screened enroll": lambda folder: enroll(
        folder, WITH_A_COPY, skip_failed=True, screen=gs.DuplicateScreen(device="reference")
    ),
    "delete": lambda folder: gs.Gallery.open(folder).delete(["t0-2", "t0-27"]),
    "compact": lambda folder: gs.Gallery.open(folder).compact(),
    "index": lambda folder: searching(folder, lambda s: s.build_index("patches")),
    "index again": lambda folder: searching(folder, lambda s: s.build_index("sketch:bits=64")),
    "drop index": lambda folder: gs.Gallery.open(folder).drop_index("sketch"),
    "calibrate": lambda folder: searching(folder, lambda s: s.calibrate()),
    "drop calibration": lambda folder: gs.Gallery.open(folder).drop_calibration(),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two shards, an index and a calibration, all of which have seen a deleted template."""
    gallery = gs.Gallery.create(tmp_path_factory.mktemp("g"), layout=NEW.layout, shard_rows=20)
    gallery.enroll(ENROLLED)
    searching(gallery, lambda searcher: (searcher.build_index("sketch"), searcher.calibrate()))
    gallery.delete(["t0-5"])
    return gallery.path


@pytest.fixture(params=CHANGES)
def trial(request, original, tmp_path, monkeypatch):
    """A change, a source of folders to make it in, and the states before and after."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # The tests model the disk.
    places = (tmp_path / str(number) / "gallery" for number in itertools.count())
    change, is_first = CHANGES[request.param], request.param == "first enroll"
    if request.param == "merging enroll":
        monkeypatch.setattr(transaction, "MERGE_WIDTH", 2)
        enroll(original := shutil.copytree(original, next(places)), NEW[1])

    def fresh():
        return next(places) if is_first else shutil.copytree(original, next(places))

    old = state(folder := fresh())
    change(folder)
    assert state(folder) != old
    return SimpleNamespace(change=change, fresh=fresh, places=places, old=old, new=state(folder))


def state(folder):
    """All that a sound gallery holds."""
    if not gs.Gallery.exists(folder):
        return None
    gallery = gs.Gallery.open(folder)
    gallery.check()
    manifest = gallery.snapshot().manifest
    indexes = {kind: (at.settings, at.datasets) for kind, at in manifest.indexes.items()}
    return contents(gallery), gallery.info(), indexes, manifest.calibration


def strays(folder):
    """Whatever is there beside a gallery's own files."""
    if not gs.Gallery.exists(folder):
        return list(folder.parent.parent.glob(folder.parent.name))
    named = {record.name for record in read_manifest(folder).files}
    return sorted(names_in(folder) - named - {"manifest.json", "writer.lock"})


def restore(image, folder):
    folder.mkdir(parents=True)
    for name, data in image:
        (folder / name).write_bytes(data)
    return folder


def test_a_kill_or_a_power_cut_at_any_step(trial):
    folder = trial.fresh()
    with closing(VolatileDisk(folder)) as disk:
        with stepping(disk.step):
            trial.change(folder)
        acknowledged = disk.now()

    outcomes = set()
    for image in disk.images:
        found = state(folder := restore(image, next(trial.places)))
        assert found == trial.new or (found == trial.old and image not in acknowledged)
        outcomes.add(found == trial.new)
        if found == trial.old:
            trial.change(folder)
        else:
            gs.Gallery.open(folder).delete([])
        assert (state(folder), strays(folder)) == (trial.new, [])
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "failure", ["a full disk", "Ctrl-C", pytest.param("a failing disk", marks=pytest.mark.slow)]
)
def test_an_error_at_any_step(trial, failure):
    def step(name, subject, call):
        steps.append(name)
        if failure == "a full disk" and len(steps) == failing:
            raise OSError(errno.ENOSPC, "full", None if name == "fsync" else str(subject))
        if failure == "a failing disk" and len(steps) >= failing and name != "unlink":
            raise OSError(errno.EIO, "failing", None if name == "fsync" else str(subject))
        call()
        if failure == "Ctrl-C" and len(steps) == failing:
            raise KeyboardInterrupt

    for failing in itertools.count(1):
        folder, steps, error = trial.fresh(), [], None
        try:
            with stepping(step):
                trial.change(folder)
        except (OSError, KeyboardInterrupt, gs.GalleryError) as caught:
            error = caught
        found = state(folder)
        assert found in ([trial.old, trial.new] if error else [trial.new])
        if isinstance(error, OSError):
            assert error.filename
        if failure == "Ctrl-C" or (failure == "a full disk" and found == trial.old):
            assert not strays(folder)
        elif found == trial.old:  # Nothing can be swept while no sync works.
            trial.change(folder)
            assert (state(folder), strays(folder)) == (trial.new, [])
        if len(steps) < failing:
            break
    assert failing > 4


def test_a_write_that_the_system_cuts_short(trial):
    for size in 0, *(400 << power for power in range(20)):
        folder, named = trial.fresh(), None
        try:
            with files_up_to(size):
                trial.change(folder)
            break
        except OSError as error:
            named = Path(error.filename)
        assert named.is_relative_to(folder)
        assert (state(folder), strays(folder)) == (trial.old, [])
    assert size
    assert state(folder) == trial.new


def test_a_full_disk_is_one_line(original, tmp_path):
    """In a process of its own: after a failed write, HDF5 can bring one down as it exits."""
    folder = shutil.copytree(original, tmp_path / "gallery")
    script = """
import sys, disks, gpusearch.cli, gpusearch.gallery, h5py
with disks.files_up_to(1000):
    sys.exit(gpusearch.cli.main(["compact", sys.argv[1]]))
"""
    done = python("-c", script, folder)
    assert (done.returncode, done.stderr) == (1, f"Error: {folder}: {os.strerror(errno.EFBIG)}\n")


def test_repeating_a_killed_enrolment_makes_it_last(original, tmp_path):
    def until_the_swap(name, subject, call):
        if "replace" in steps:
            raise SystemExit
        steps.append(name)
        disk.step(name, subject, call)

    folder, steps = shutil.copytree(original, tmp_path / "gallery"), []
    with closing(VolatileDisk(folder)) as disk:
        with stepping(until_the_swap), suppress(SystemExit):
            enroll(folder, NEW)
        assert len(disk.now()) == 2

        with stepping(disk.step):
            assert gs.Gallery.open(folder).enroll(NEW).unchanged == len(NEW)
        assert len(disk.now()) == 1


def test_the_folders_above_a_new_gallery_last(tmp_path, monkeypatch):
    (tmp_path / "left by a killed attempt").mkdir()
    folder, synced = tmp_path / "left by a killed attempt" / "new" / "gallery", []
    monkeypatch.setattr(files, "sync", synced.append)
    gs.Gallery.create(folder, layout=NEW.layout)
    assert {folder, *folder.parents[:3]} <= set(synced)


def test_a_killed_writer_s_files_make_way_before_new_ones_are_written(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "gallery")
    (orphan := folder / "shard-000000000040-abc.h5").write_bytes(b"half a shard")
    with gs.Gallery.open(folder).transaction():
        assert not orphan.exists()


def test_an_interrupted_compact_says_how_to_get_its_index_back(original, run, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    shutil.copytree(original, "my people")
    monkeypatch.setattr(gs.Searcher, "build_index", interrupt)
    said = run("compact", "my people", status=130).err
    assert "gpusearch index 'my people' --kind sketch:bits=1024" in said
    assert "calibrate again" in said


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_random_kills_beside_a_reader_and_a_second_writer(tmp_path, kills):
    done = python("-m", "kills", tmp_path / "gallery", kills)
    print(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"{kills} kills")


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
