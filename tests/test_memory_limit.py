"""Under a memory limit the answers are the same, and the process keeps to it."""

import logging
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusearch as gs
from gpusearch.fleet import budget
from gpusearch.memory import parse_size

EYES = gs.Population()
COUNT = 6000
QUARTER = COUNT * 512 // 4


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    path = tmp_path_factory.mktemp("limited") / "gallery"
    gallery = gs.Gallery.create(path, layout=EYES.layout, shard_rows=2500)
    gallery.enroll(EYES.stream(COUNT))
    gallery.enroll(EYES.templates([7, 4000], sample=2).with_labels(subjects=["x", "y"]))
    gallery.delete(["eye-1-0", "eye-2600-0"])
    return gallery


@pytest.fixture(scope="module")
def probes():
    return EYES.templates([1, 7, 2600, 2601, 5999, COUNT], sample=1)


@pytest.mark.parametrize(
    "request_",
    [{}, {"k": None}, {"k": 4000}, {"norm": "t"}, {"norm": "z"}, {"index": "sketch"}],
    ids=str,
)
def test_searches_are_the_same(gallery, probes, request_, caplog):
    def search(limit):
        with gs.Searcher(gallery, device="cpu", score="raw", memory_limit=limit) as searcher:
            found = searcher.identify(probes, **request_)
        return [(ranking.threshold, ranking.compared, list(ranking)) for ranking in found]

    with caplog.at_level(logging.INFO):
        assert search(QUARTER) == search(None)
    assert caplog.text.count("100% of the templates do not fit the memory limit") == 1


def test_whole_studies_are_the_same(gallery):
    probes = EYES.templates([1, 7, *range(2590, 2630), COUNT], sample=1)  # More than one batch.

    def study(limit):
        with gs.Searcher(gallery, device="cpu", memory_limit=limit) as searcher:
            people = [list(ranking) for ranking in gs.identify_subjects(searcher, probes)]
            model = searcher.calibrate(pairs=10**6, store=False)
        pairs = list(gs.find_duplicates(gallery, device="cpu", memory_limit=limit))
        accuracy = gs.evaluate(gallery, probes, device="cpu", memory_limit=limit).accuracy
        return people, model.best_mean, model.threshold(COUNT, 0.001), pairs, repr(accuracy)

    assert (limited := study(4 * QUARTER)) == study(None)
    assert len(limited[3]) == 2


@pytest.mark.parametrize("kind", ["sketch", "patches"])
def test_an_index_is_built_on_the_disk(make_gallery, probes, kind):
    def built(limit):
        gallery = make_gallery(EYES.templates(range(300)))
        with gs.Searcher(gallery, device="cpu", memory_limit=limit) as searcher:
            searcher.build_index(kind)
        gallery.check()
        return {name: a.checksum for name, a in gallery.snapshot().indexes[kind].extents.items()}

    assert built("10MB") == built(None)


def test_a_batch_of_long_probes_is_cut_to_the_limit(make_gallery):
    eyes = gs.Population("long")
    gallery, probes = make_gallery(eyes.templates(range(8))), eyes.templates([3] * 256, sample=1)
    with gs.Searcher(gallery, device="cpu", memory_limit="64MB") as searcher:
        expected = list(searcher.identify(probes[0])[0])
        tracemalloc.start()
        found, peak = searcher.identify(probes), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

    assert [list(ranking) for ranking in found] == [expected] * 256
    assert peak < 32e6


def test_threads_may_share_a_limited_searcher(gallery, probes):
    with gs.Searcher(gallery, device="cpu", memory_limit=QUARTER) as searcher:
        expected = searcher.identify(probes)
        with ThreadPoolExecutor(6) as pool:
            assert [found[0] for found in pool.map(searcher.identify, probes)] == expected


def test_damage_is_noticed_in_what_is_streamed(make_gallery, probes):
    gallery = make_gallery(EYES.templates(range(2000)), shard_rows=1000)
    shard = gallery.snapshot().shards[-1]
    with shard.path.open("r+b") as file:
        file.seek(shard.extents["masks"].offset + 999 * 256)
        file.write(b"\x12\x34")

    with pytest.raises(gs.CorruptGalleryError, match=shard.path.name):
        gs.Searcher(gallery.path, device="cpu", memory_limit="1MB").refresh()


def test_a_gallery_larger_than_the_machine_needs_no_option(gallery, probes, monkeypatch, caplog):
    expected = gs.Searcher(gallery, device="cpu").identify(probes)
    monkeypatch.setattr(budget, "total_bytes", lambda: 2 * QUARTER)

    assert gs.Searcher(gallery, device="cpu").identify(probes) == expected
    assert "of the templates do not fit the memory" in caplog.text


_WATCHED = """
import re, sys, threading, time, gpusearch as gs
def own():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
def watch():
    while not time.sleep(0.001):
        peaks.append(own())
peaks = []
threading.Thread(target=watch, daemon=True).start()
probes = gs.Population().templates(range(40), sample=1)
with gs.Searcher(sys.argv[1], device="cpu", memory_limit=int(sys.argv[2])) as searcher:
    for count in 1, 1, 1, 40:
        assert searcher.identify(probes[:count])[0][0].id == "0"
print(max(peaks))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_stays_under_a_quarter_of_the_gallery(tmp_path, gallery, probes):
    gs.Searcher(gallery, device="cpu").identify(probes)  # Compiling would take memory of its own.
    some, large = EYES.templates(range(10_000)), gs.Gallery.create(tmp_path, layout=EYES.layout)
    large.enroll(some.with_labels(ids=np.arange(n, n + 10_000)) for n in range(0, 10**6, 10_000))
    limit = 512 * len(large) // 4

    peak = subprocess.check_output([sys.executable, "-c", _WATCHED, tmp_path, str(limit)])

    assert int(peak) < limit


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8GB", 8 * 10**9),
        (" 1.5 gib", 3 << 29),
        ("500m", 5 * 10**8),
        ("2TB", 2 * 10**12),
        ("64KiB", 1 << 16),
        ("100B", 100),
        ("128000000", 128 * 10**6),
        (np.int64(5), 5),
        (8e9, 8 * 10**9),
    ],
)
def test_sizes_are_read_as_people_write_them(size, expected):
    assert parse_size("limit", size) == expected


@pytest.mark.parametrize("size", ["8", "4096", "", "0GB", "-1GB", "1,5GB", "8XB", "GB", 0, True])
def test_an_unclear_size_is_refused(size):
    with pytest.raises(gs.InputError, match="limit must be a size with its unit"):
        parse_size("limit", size)


def test_the_option_changes_no_output(run, gallery, probes):
    gs.write_templates("probes.h5", probes)
    command = "identify", gallery.path, "probes.h5", "--format", "csv"

    limited = run(*command, "--memory-limit", "750kB")

    assert limited.out == run(*command).out
    assert "streamed" in limited.err
    assert "--memory-limit must be" in run(*command, "--memory-limit", "8", status=1).err
