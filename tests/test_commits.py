"""Commits are atomic and durable, and searches go on beside them."""

import concurrent.futures
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch import files
from gpusearch.gallery import snapshot


@pytest.fixture
def gallery(make_gallery):
    gallery = make_gallery(random_templates(10), shard_rows=4)
    gallery.delete(["t0-5"])
    return gallery


def test_data_is_on_the_disk_before_the_manifest_names_it(gallery, monkeypatch):
    events, replace, unlink = [], Path.replace, Path.unlink

    def kind(path):
        return "folder" if path.is_dir() else "shard" if path.suffix == ".h5" else "manifest"

    def remove(path, **options):
        events.extend(["remove shard"] * (kind(path) == "shard"))
        unlink(path, **options)

    monkeypatch.setattr(files, "sync", lambda path: events.append(f"sync {kind(path)}"))
    monkeypatch.setattr(Path, "replace", lambda *paths: events.append("swap") or replace(*paths))
    monkeypatch.setattr(Path, "unlink", remove)

    gallery.compact()

    assert events[0] == "sync folder"  # For the transaction's marker.
    assert events[1:6] == ["sync shard", "sync folder", "sync manifest", "swap", "sync folder"]
    assert events[-3:] == ["remove shard", "sync folder", "sync folder"]  # Then the marker goes.


def test_a_killed_writer_leaves_the_gallery_and_its_lock_free(gallery):
    script = """
import os, sys, gpusearch as gs, helpers
def stream():
    yield helpers.random_templates(9, seed=1)
    os._exit(9)
gs.Gallery.open(sys.argv[1]).enroll(stream())
"""
    before, environment = contents(gallery), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.call([sys.executable, "-c", script, gallery.path], env=environment) == 9
    assert len(list(gallery.path.glob("*.h5"))) == 5

    assert contents(gallery) == before
    gallery.delete(["t0-0"])
    assert len(list(gallery.path.glob("*.h5"))) == 3


def test_a_reader_that_loses_the_race_with_compact_moves_on(gallery, monkeypatch):
    parse, expected = snapshot.parse_manifest, contents(gallery)

    def parse_then_compact(*arguments):
        monkeypatch.setattr(snapshot, "parse_manifest", parse)
        gallery.compact()
        return parse(*arguments)

    monkeypatch.setattr(snapshot, "parse_manifest", parse_then_compact)
    assert contents(gs.Gallery.open(gallery.path)) == expected


def test_searches_see_whole_commits_and_never_an_older_one(make_gallery):
    probe = random_templates(1)
    gallery, acknowledged = make_gallery(probe), set()

    def write(writer):
        own = gs.Gallery.open(gallery.path)
        for turn in range(20):
            pair = [f"{writer}{turn}-a", f"{writer}{turn}-b"]
            own.enroll(probe[[0, 0]].with_labels(ids=pair))
            if turn % 4:
                acknowledged.update(pair)
            else:
                own.delete(pair)
                own.compact()

    with ThreadPoolExecutor() as pool, gs.Searcher(gallery, device="cpu", score="raw") as searcher:
        writers, is_last = [pool.submit(write, name) for name in "xy"], False
        while not is_last:
            is_last, due = all(writer.done() for writer in writers), acknowledged.copy()
            seen = {c.id for c in searcher.identify(probe, k=None, threshold=0)[0]} - {"t0-0"}
            assert due <= seen
            assert seen == {name[:-1] + half for name in seen for half in "ab"}
    assert [writer.result() for writer in writers] == [None, None]
    assert seen == acknowledged


def test_threads_share_a_searcher(make_gallery):
    enrolled = gs.Population().templates(range(20_000))
    probes = list(enrolled[::500])
    with (
        gs.Searcher(make_gallery(enrolled), device="cpu") as searcher,
        ThreadPoolExecutor(4) as pool,
    ):
        assert list(pool.map(searcher.identify, probes)) == list(map(searcher.identify, probes))


def test_a_first_enrolment_that_fails_does_not_undo_another(tmp_path):
    good, rival = random_templates(3), []

    def failing():
        rival.append(pool.submit(gs.Gallery.create_with, tmp_path / "g", good, layout=good.layout))
        concurrent.futures.wait(rival, timeout=0.1)
        yield gs.Rejection("bad", "it is empty")

    with ThreadPoolExecutor() as pool, pytest.raises(gs.RejectedError):
        gs.Gallery.create_with(tmp_path / "g", failing(), layout=good.layout)

    assert rival[0].result().added == 3
    assert contents(gs.Gallery.open(tmp_path / "g")) == contents(good)


def test_a_search_that_needs_an_index_does_not_wait_for_a_writer(gallery):
    with gallery.transaction(), gs.Searcher(gallery.path, device="cpu") as searcher:
        assert searcher.identify(random_templates(1), k=1, index="sketch")[0][0].id == "t0-0"
    assert gallery.info().indexes == ()
