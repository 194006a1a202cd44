"""What a service needs of one `Gallery`: cheap commits, many shards, threads, and no leaks."""

import gc
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xxhash
from disks import names_in
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch.gallery import manifest, spelling
from gpusearch.gallery.shard import Shard

ENROLLED = random_templates(100)


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_a_commit_parses_and_spells_only_the_shards_that_it_changes(make_gallery, monkeypatch):
    def counted(function):
        return lambda entry, *more: touched.add(entry["name"]) or function(entry, *more)

    gallery, touched = make_gallery(ENROLLED, shard_rows=5), set()
    follower = gs.Gallery.open(gallery.path)
    first = follower.snapshot().manifest.shards[0].name
    for name in "validate_shard", "canonical":
        monkeypatch.setattr(manifest, name, counted(getattr(manifest, name)))

    gallery.delete(["t0-0"])
    gallery.enroll(random_templates(1, seed=1))

    assert touched == {first, follower.snapshot().manifest.shards[-1].name}
    assert contents(follower) == contents(ENROLLED[1:]) + contents(random_templates(1, seed=1))


@pytest.mark.parametrize("count", [0, 1, 12])
def test_a_manifest_made_of_parts_is_spelt_as_the_format_says(make_gallery, count):
    encoder = '],"shards":[],{"datasets":é'
    gallery = make_gallery(random_templates(12, encoder=encoder)[:count], shard_rows=5)
    document = json.loads(data := (gallery.path / "manifest.json").read_bytes())

    assert data == spelling.canonical(document) + b"\n"
    assert document.pop("checksum") == xxhash.xxh3_64_hexdigest(spelling.canonical(document))
    assert len(spelling.take_apart(data)[1]) == len(document["shards"]) == -(-count // 5)


def test_a_manifest_with_a_list_after_its_shards_opens(make_gallery):
    path = make_gallery(ENROLLED, shard_rows=50).path / "manifest.json"
    document = json.loads(path.read_bytes()) | {"tags": ["a"]}
    del document["checksum"]
    document["checksum"] = xxhash.xxh3_64_hexdigest(spelling.canonical(document))
    path.write_bytes(spelling.canonical(document) + b"\n")
    assert contents(gs.Gallery.open(path.parent)) == contents(ENROLLED)


def test_compacting_keeps_the_shards_that_it_does_not_rewrite(make_gallery):
    """Or a searcher would verify and load them all again."""
    gallery = make_gallery(ENROLLED, shard_rows=50)
    gallery.delete(["t0-99"])
    kept = gallery.snapshot().shards[0]
    gallery.compact()
    assert gallery.snapshot().shards[0] is kept


def test_a_gallery_can_be_sent_to_another_process(make_gallery):
    assert len(pickle.loads(pickle.dumps(make_gallery(ENROLLED)))) == len(ENROLLED)


def with_few_files(folder, hard_limit, action):
    pytest.importorskip("resource")
    script = f"""
import os, resource, sys, gpusearch as gs, helpers
os.fsync = lambda descriptor: None
resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard_limit}))
gallery = gs.Gallery.open(sys.argv[1])
try:
    print({action})
except gs.GalleryError as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", script, folder], env=environment).decode()


def test_more_shards_than_the_limit_of_open_files(make_gallery):
    gallery = make_gallery(ENROLLED[0], shard_rows=1)
    before, enroll = names_in(gallery.path), "gallery.enroll(helpers.random_templates(200)[1:])"

    assert "ulimit -n" in with_few_files(gallery.path, 64, enroll)
    assert names_in(gallery.path) == before
    assert "added=199" in with_few_files(gallery.path, 256, enroll)
    assert with_few_files(gallery.path, 256, "len(gallery)") == "200\n"
    assert "ulimit -n" in with_few_files(gallery.path, 64, "len(gallery)")


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_threads_share_a_gallery_and_leave_nothing_behind(make_gallery):
    def search(probe):
        return [c.id for c in searcher.identify(probe, k=None, threshold=0)[0]]

    def work(seed):
        own = random_templates(12, seed=seed)
        for turn, template in enumerate(own):
            assert gallery.enroll(template).added == 1
            assert search(template) == template.ids
            if turn % 2:
                assert gallery.delete(template.ids) == 1
                assert search(template) == []
            if turn % 5 == 0:
                gallery.compact()
        return contents(own[::2])

    def held():
        """Descriptors, mapped shards and records. Without a collection: a cycle is a leak too."""
        kinds = [type(each) for each in gc.get_objects()]
        descriptors = len(names_in(Path("/proc/self/fd")))
        return descriptors, kinds.count(Shard), kinds.count(manifest.ShardRecord)

    gallery = make_gallery(ENROLLED, shard_rows=200)
    with gs.Searcher(gallery, device="reference", score="raw") as searcher:
        search(ENROLLED[0])
        gc.collect()
        before = held()
        with ThreadPoolExecutor(4) as pool:
            kept = [row for rows in pool.map(work, range(1, 5)) for row in rows]
        gallery.compact()
        search(ENROLLED[0])
        assert held() == before
    gallery.check()
    assert sorted(contents(gallery)) == sorted(contents(ENROLLED) + kept)


def test_a_gallery_takes_no_more_rows_than_a_search_can_number(make_gallery, monkeypatch):
    monkeypatch.setattr("gpusearch.gallery.transaction.MOST_ROWS", 10)
    gallery = make_gallery(random_templates(10))
    gallery.delete(["t0-0"])

    with pytest.raises(gs.GalleryError, match="can hold 10 templates"):
        gallery.enroll(random_templates(1, seed=1))
    gallery.compact()
    assert gallery.enroll(random_templates(1, seed=1)).added == 1
