"""A backup that is copied over a gallery destroys no newer shard, and does not kill the service."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import h5py
import pytest
from disks import stepping
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch.gallery import enrolment, transaction
from gpusearch.search import searcher

OLD, NEW, NEWEST = (random_templates(6, seed=seed) for seed in range(3))
POPULATION = gs.Population("short")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the SIGBUS handler")


def read_shards(gallery):
    return {path: path.read_bytes() for path in gallery.path.glob("shard-*")}


@pytest.fixture(name="restored", params=["enroll", "enroll and compact", "killed writer"])
def restore_backup_over_newer_gallery(request, make_gallery, tmp_path):
    """Return the gallery, the newer manifest, and the shards that only it lists."""
    gallery = make_gallery(OLD)
    old_paths = read_shards(gallery).keys()
    backup_directory = shutil.copytree(gallery.path, tmp_path / "backup")
    gallery.enroll(NEW)
    if request.param == "enroll and compact":
        gallery.compact()
    new_manifest = (gallery.path / "manifest.json").read_bytes()
    new_shards = {
        path: data for path, data in read_shards(gallery).items() if path not in old_paths
    }
    if request.param == "killed writer":
        transaction.Transaction(gallery.snapshot()).append(NEWEST)  # It is never swept.
    shutil.copytree(backup_directory, gallery.path, dirs_exist_ok=True)
    return gallery, new_manifest, new_shards


def test_check_reports_unlisted_shard(restored, run):
    gallery, _, (shard_path,) = restored
    assert f"{shard_path} is not listed in the manifest" in run("check", gallery.path, status=1).err


def test_writers_preserve_unlisted_shard_and_warn_once(restored, caplog):
    gallery, _, new_shards = restored
    with pytest.raises(gs.RejectedError):
        gallery.delete(["unknown"])
    for template in random_templates(20, seed=9):
        gallery.enroll(template)
    gallery.delete(OLD.ids)
    with pytest.raises(gs.GalleryError, match=r"not listed in the manifest.*may hold deleted"):
        gallery.compact()

    assert caplog.text.count(next(iter(new_shards)).name) == 1
    gs.Gallery.create(gallery.path, layout=gallery.layout, exist_ok=True)
    assert new_shards.items() <= read_shards(gallery).items()
    assert gallery.info().deleted == 0


def test_newer_manifest_recovers_the_gallery(restored):
    gallery, new_manifest, _ = restored
    (gallery.path / "manifest.json").write_bytes(new_manifest)
    assert contents(gallery) == contents(OLD) + contents(NEW)
    gallery.compact()
    assert gallery.check() == []


def test_unlisted_shard_can_be_enrolled_without_its_format_attribute(restored, tmp_path):
    gallery, _, (shard_path,) = restored
    moved_path = shard_path.rename(tmp_path / "recovered.h5")
    with h5py.File(moved_path, "r+") as file:
        del file.attrs["format"]
    gallery.enroll(gs.read_templates(moved_path))
    assert contents(gallery) == contents(OLD) + contents(NEW)


def test_older_manifest_without_its_shards_costs_no_shard(make_gallery):
    gallery = make_gallery(OLD)
    old_manifest = (gallery.path / "manifest.json").read_bytes()
    gallery.enroll(NEW)
    gallery.compact()
    expected_shards = read_shards(gallery)
    (gallery.path / "manifest.json").write_bytes(old_manifest)
    with pytest.raises(gs.CorruptGalleryError, match="is missing"):
        gs.Gallery.create_with(gallery.path, NEWEST, layout=NEWEST.layout)
    assert read_shards(gallery) == expected_shards


def test_check_reports_no_shard_at_any_step_of_a_concurrent_writer(make_gallery):
    def run_step(name, subject, call):
        call()
        results.append(gallery.check())

    gallery, results = make_gallery(OLD, shard_rows=8), []
    with stepping(run_step):
        with suppress(gs.RejectedError):
            gallery.enroll([NEW, NEWEST, gs.Rejection("bad", "it is empty")])
        gallery.enroll(NEW)
        gallery.delete(OLD.ids[:5])
        gallery.compact()
    assert len(results) > 20
    assert not any(results)


def truncate_during(monkeypatch, owner, function_name, gallery):
    """Truncate the shard during the next call of a function, as `cp` does, and then restore it."""
    function = getattr(owner, function_name)
    ((shard_path, data),) = read_shards(gallery).items()

    def call_with_truncated_shard(*arguments, **options):
        monkeypatch.setattr(owner, function_name, function)
        shard_path.write_bytes(b"")
        try:
            return function(*arguments, **options)
        finally:
            shard_path.write_bytes(data)

    monkeypatch.setattr(owner, function_name, call_with_truncated_shard)


@requires_linux
def test_search_of_truncated_shard_returns_503_and_recovers(start, monkeypatch):
    service, probe = start(), POPULATION.templates([3], sample=1)
    expected = service.post("/identify", probe)
    truncate_during(monkeypatch, searcher, "identify", service.gallery)
    assert "truncated" in service.post("/identify", probe, status=503)["error"]
    assert service.post("/identify", probe) == expected


@requires_linux
def test_write_that_read_truncated_shard_commits_nothing(start, monkeypatch):
    service = start()
    service.post("/enroll", POPULATION.templates([3]))  # This verifies the datasets that it reads.
    expected = contents(service.gallery)
    truncate_during(monkeypatch, enrolment, "enroll", service.gallery)
    assert "truncated" in service.post("/enroll", POPULATION.templates([3]), status=500)["error"]
    assert contents(service.gallery) == expected
    assert service.post("/enroll", POPULATION.templates([3]))["unchanged"] == 1


@requires_linux
def test_bus_error_outside_a_gallery_still_ends_the_process(tmp_path):
    script = """
import mmap, resource, sys
from gpusearch.gallery import bus_errors
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
bus_errors.install_handler()
with open(sys.argv[1], "w+b") as file:
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapping[0]
"""
    command = [sys.executable, "-c", script, os.fspath(tmp_path / "other")]
    assert subprocess.call(command, timeout=120) == -signal.SIGBUS
