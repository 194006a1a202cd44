"""Searches on a real Ray. `test_cluster.py` runs these, where the network has only loopback."""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import cluster_faults as faults
import emulator
import numpy as np
import pytest
from helpers import require
from test_indexes import Fixed
from test_trees import eyes as with_keypoints

import gpusearch as gs
from benchmarks import loopback
from benchmarks.loopback import ADDRESS
from benchmarks.serving import Client, samples, served
from gpusearch.backends.selection import Closest
from gpusearch.cluster import connection, link
from gpusearch.scaling import worker as trials
from gpusearch.scaling.subsets import Subset

EYES = gs.Population("short")
NODES = "127.0.1.2", "127.0.1.3"
MATES = EYES.templates([5, 699, 700, 1500, 2999, 1 << 30], sample=1)
slow = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def joined():
    loopback.start_head()
    assert tuple(map(loopback.start_worker, (2, 3))) == NODES
    # Otherwise each searcher would join afresh.
    with contextlib.closing(connection.Connection(ADDRESS)) as opened:
        yield opened


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Five shards, with deletions, keypoints on some, and a copy of one template in each."""
    enrolled = EYES.templates(range(3000))
    for row in range(300, 3000, 700):
        enrolled.codes[row], enrolled.masks[row] = enrolled.codes[5], enrolled.masks[5]
    enrolled.masks[1000:3000:97, 40:] = 0  # Thinner than any of the cohort, some of them.
    points = np.zeros((3000, 100, 20), np.uint8)
    points[::15] = with_keypoints([40] * 200).column("keypoints")
    path = tmp_path_factory.mktemp("shared") / "people"
    gallery = gs.Gallery.create(path, layout=EYES.layout, shard_rows=700)
    gallery.enroll(gs.Templates(EYES.layout, {**enrolled.columns, "keypoints": points}), min_bits=0)
    gallery.delete(enrolled[[0, 699, 1000, 1001]].ids)
    return gallery


@pytest.fixture(scope="class")
def pair(people):
    with (
        gs.Searcher(people.path, cluster=ADDRESS) as far,
        gs.Searcher(people.path, device="cpu") as near,
    ):
        yield far, near


def alike(pair, probes=MATES, **options):
    far, near = (searcher.identify(probes, **options) for searcher in pair)
    assert any(near)
    assert outcomes(far) == outcomes(near)


def outcomes(found):
    return [(r.probe, r.threshold, r.compared, [*map(dataclasses.astuple, r)]) for r in found]


def alone(gallery, **options):
    with gs.Searcher(gallery.path, device="cpu", **options) as searcher:
        return outcomes(searcher.identify(MATES))


def visit(searcher, call):
    return searcher.refresh().fleet.visit(call)


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_ended(pids):
    return not any(Path(f"/proc/{pid}").exists() for pid in pids)


def command(*arguments, **environment):
    line = [sys.executable, "-m", "gpusearch", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def probes_file(tmp_path):
    gs.write_templates(tmp_path / "mates.h5", MATES)
    return tmp_path / "mates.h5"


class TestOneSearcher:
    def test_each_worker_has_a_node_and_half_of_the_rows(self, pair):
        far, _ = pair
        assert far.identify(MATES).device == far.device == "cluster (2 x cpu)"
        assert tuple(visit(far, faults.node)) == NODES
        held = visit(far, faults.held_bytes)
        assert sum(held) == 3000 * 512
        assert min(held) > 0.4 * sum(held)

    def test_the_driver_reads_no_codes_or_masks(self, pair):
        far, _ = pair
        far.identify(MATES)
        for shard in far.refresh().snapshot.shards:
            assert not {"codes", "masks"} & shard._verified.keys()

    @pytest.mark.parametrize(
        "options",
        [
            {"k": 3},
            {"k": 2996},
            {"k": None},
            {"norm": "t"},
            {"norm": "z", "k": None},
            {"norm": "z"},
        ],
        ids=str,
    )
    def test_exact_searches_and_ties_across_workers(self, pair, options):
        alike(pair, **options)
        assert len({c.score for c in pair[0].identify(MATES[0], k=4)[0]}) == 1

    def test_more_probes_than_a_batch(self, pair):
        alike(pair, EYES.templates(range(0, 3000, 10), sample=1))

    @pytest.mark.parametrize(
        "index",
        [
            "sketch",
            "sketch:bits=256",
            "patches",
            "keypoints",
            "kdtree",
            "kdbtree",
            "rtree",
            Fixed(),
        ],
        ids=lambda index: getattr(index, "name", index),
    )
    def test_indexes(self, pair, index):
        mates = EYES.templates(range(0, 3000, 75), sample=1)
        points = with_keypoints([40] * 200, sample=1).column("keypoints")[::5].copy()
        points[3] = 0  # Left to the exact scan.
        probes = gs.Templates(EYES.layout, {**mates.columns, "keypoints": points})
        alike(pair, probes, index=index, penetration=0.02)
        for probe in probes[1:3]:
            np.testing.assert_equal(*(s.open_index(index).shortlist(probe, 150) for s in pair))

    @pytest.mark.parametrize("kind", ["sketch", "patches"])
    def test_workers_read_a_stored_index_themselves(self, pair, kind):
        far, _ = pair
        far.identify(MATES, index=kind)
        read = far.open_index(kind).built.file._verified
        assert not {"codes", "masks", "places", "signatures"} & read.keys()

    def test_each_worker_has_the_entries_of_its_own_templates(self, pair):
        parts = pair[0].open_index("patches").built.index._lists._parts(faults.positions)
        assert [(min(part), max(part)) for part in parts] == [(0, 1497), (1498, 2995)]

    def test_by_subject(self, pair):
        far, near = (gs.identify_subjects(searcher, MATES) for searcher in pair)
        assert [list(ranking) for ranking in far] == [list(ranking) for ranking in near]

    def test_calibration(self, pair):
        far, near = (searcher.calibrate(pairs=10**6, store=False) for searcher in pair)
        assert far == near

    def test_jobs_share_the_cpus_unless_they_reserve_them(self, pair, people, monkeypatch):
        with gs.Searcher(people, cluster=ADDRESS, threads=1) as second:
            alike((second, pair[1]))
            monkeypatch.setattr(link, "SEAT_SECONDS", 0)
            with pytest.raises(gs.ClusterError, match=r"the CPUs of node .* leave out --threads"):
                gs.Searcher(people, cluster=ADDRESS, threads=1)
        with pytest.raises(gs.DeviceError, match="no node with a GPU"):
            gs.Searcher(people, cluster=ADDRESS, device="gpu")
        alike(pair)

    def test_a_worker_that_is_killed_in_mid_search_and_again_in_mid_load(
        self, pair, tmp_path, caplog
    ):
        far, near = pair
        before, resident = visit(far, faults.pid), far.refresh()
        job = faults.Struck(
            10, deleted=resident.snapshot.deleted, fault=faults.Fault(tmp_path / "a")
        )
        hits = resident.query(MATES).run(job, resident.everything)
        assert (tmp_path / "a").exists()
        local = near.refresh()
        expected = local.query(MATES).run(Closest(10, deleted=job.deleted), local.everything)
        assert hits.tolist() == expected.tolist()
        assert len(set(before) & set(visit(far, faults.pid))) == 1
        assert "has died. Starting another." in caplog.text

        visit(far, functools.partial(faults.in_next_load, faults.Fault(tmp_path / "b")))
        near.gallery.enroll(EYES.templates([1 << 30]))
        alike(pair)
        assert (tmp_path / "b").exists()
        alike(pair, index="patches")

    def test_a_search_outlives_both_its_files_and_its_worker(self, pair):
        far, near = pair
        pinned = far.open_index("patches")
        resident, expected = pinned.resident, near.open_index("patches").shortlist(MATES[1], 50)
        hits = resident.query(MATES).closest(resident.everything, k=5)
        far.gallery.compact()
        assert not all(shard.path.exists() for shard in resident.snapshot.shards)
        for pid in resident.fleet.visit(faults.pid):
            os.kill(pid, signal.SIGKILL)
        assert resident.query(MATES).closest(resident.everything, k=5).tolist() == hits.tolist()
        np.testing.assert_equal(pinned.shortlist(MATES[1], 50), expected)

    def test_threads_search_between_commits_and_workers_let_go_of_old_shards(self, pair):
        far, near = pair

        def enrol_and_find(eye):
            template = EYES.templates([eye])
            near.gallery.enroll(template)
            found = far.identify(template, k=1)[0][0].id
            near.gallery.delete(template.ids)
            return found == template.ids[0] != far.identify(template, k=1)[0][0].id

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(enrol_and_find, range(5000, 5012)))
        near.gallery.compact()
        alike(pair)
        gc.collect()
        until(lambda: sum(visit(far, faults.held_bytes)) == len(near.gallery) * 512)
        until(lambda: not any(visit(far, faults.erased_files)))

    def test_a_bad_copy_on_one_node_fails_the_search(self, pair, tmp_path):
        far, near = pair
        visit(far, functools.partial(faults.mount, tmp_path))
        near.gallery.enroll(EYES.templates(range(6000, 6003)))
        shard = near.gallery.snapshot().shards[-1]
        fleet = far._fleet
        with pytest.raises(gs.ClusterError, match=r"node 127.0.1.\d cannot find .*same path"):
            far.identify(MATES)
        data = bytearray(shard.path.read_bytes())
        data[shard.extents["codes"].offset] ^= 1
        for other in near.gallery.path.glob("*.h5"):
            shutil.copy(other, tmp_path)
        (tmp_path / shard.path.name).write_bytes(data)
        with pytest.raises(
            gs.CorruptGalleryError, match=rf"on node .*{shard.path.name} is damaged"
        ):
            far.identify(MATES)
        fleet.visit(functools.partial(faults.mount, None))
        alike(pair)

    def test_closing_frees_the_workers(self, pair):
        pids = visit(pair[0], faults.pid)
        pair[0].close()
        until(lambda: have_ended(pids))


def test_dedupe_under_another_rule_and_a_memory_limit(people, caplog):
    caplog.set_level(logging.INFO, "gpusearch")
    far = gs.find_duplicates(people.path, score="raw", memory_limit="1MB", cluster=ADDRESS)
    near = gs.find_duplicates(people.path, score="raw", device="cpu")
    assert (far.device, len(far) >= 6, list(far)) == ("cluster (2 x cpu)", True, list(near))
    assert "On node 127.0.1.2: 100% of the templates do not fit the memory limit" in caplog.text


def test_a_subset_of_scattered_rows(people, tmp_path):
    subset = Subset(people.path, 900, np.array([5, 1500, 1502, 2990]), tmp_path)
    with gs.Searcher(subset, cluster=ADDRESS) as far, gs.Searcher(subset, device="cpu") as near:
        alike((far, near), k=900)
        alike((far, near), index="patches")  # Built in memory.


def test_the_command_prints_only_its_results(people, probes_file, run):
    line = "identify", people.path, probes_file, "--format", "csv"
    far, near = command(*line, "--cluster", ADDRESS), run(*line, "--device", "cpu")
    assert (far.returncode, far.stdout) == (0, near.out)
    assert far.stderr.endswith("on the cluster (2 x cpu).\n")
    assert far.stderr.count("\n") == 1

    refused = command(*line, "--cluster", ADDRESS, RAY_AUTH_TOKEN="another")
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
    assert "needs its token" in refused.stderr


def untimed(value):
    """A report's figures, without what depends on the machine."""
    if isinstance(value, dict):
        varying = "seconds", "device", "finished", "started", "speed", "threads", "cheapest"
        return {k: untimed(v) for k, v in value.items() if not any(word in k for word in varying)}
    return [*map(untimed, value)] if isinstance(value, list | tuple) else value


def test_evaluate(people, tmp_path):
    probes = EYES.templates([*range(10, 3000, 300), 1 << 31], sample=1)
    options = {"indexes": "sketch", "penetrations": [0.01], "impostor_scores": 1000}
    gs.evaluate(people.path, probes, out=tmp_path / "far", cluster=ADDRESS, **options)
    gs.evaluate(people.path, probes, out=tmp_path / "near", device="cpu", **options)
    far, near = (json.loads((tmp_path / n / "summary.json").read_text()) for n in ("far", "near"))
    assert untimed(far) == untimed(near)


@slow
def test_scale(tmp_path):
    options = {"sizes": [1000, 2500], "mates": 20, "seconds": 1e-6, "batches": [2]}
    options |= {"indexes": ["sketch"], "devices": ["cpu"]}
    far = gs.scale(tmp_path / "far", cluster=ADDRESS, **options)
    near = gs.scale(tmp_path / "near", **options)
    assert (far.errors, far.conditions.devices) == (near.errors, ["cluster (2 x cpu)"])
    assert far.timings[0].host_bytes > 2 * near.timings[0].host_bytes
    assert "the driver and all workers" in (tmp_path / "far/report.html").read_text()


@slow
def test_scale_resumes_on_whatever_devices_the_nodes_have(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gpusearch")
    monkeypatch.setattr(trials, "_launch", lambda job: json.loads(json.dumps(trials._work(job))))
    options = {"sizes": [300], "mates": 20, "seconds": 1e-6, "batches": [2], "cluster": ADDRESS}
    assert gs.scale(tmp_path, **options).timings == gs.scale(tmp_path, **options).timings
    assert "Resuming: 1 of 1" in caplog.text


@slow
def test_the_service(people):
    new = EYES.templates([1 << 20])
    with served(people.path, "--cluster", ADDRESS) as server:
        with contextlib.closing(Client(server)) as client:
            client.post("/enroll", templates=samples(new))
            answer = client.post("/identify", templates=samples(new), top=1)
        server.process.terminate()
        server.process.wait(20)
    assert (answer["device"], answer["results"][0]["candidates"][0]["id"]) == (
        "cluster (2 x cpu)",
        new.ids[0],
    )


@slow
def test_dedupe_through_an_index(people):
    options = {"index": "patches", "penetration": 0.003}
    far = gs.find_duplicates(people.path, cluster=ADDRESS, **options)
    assert list(far) == list(gs.find_duplicates(people.path, device="cpu", **options)) != []


@slow
def test_a_frozen_worker_is_replaced(people, tmp_path, monkeypatch, caplog):
    with gs.Searcher(people.path, cluster=ADDRESS) as far:
        far.identify(MATES)
        monkeypatch.setattr(link, "SILENCE_SECONDS", 3)
        os.kill(frozen := visit(far, faults.pid)[0], signal.SIGSTOP)
        assert outcomes(far.identify(MATES)) == alone(people)
        assert "has not answered for 3 s. Starting another." in caplog.text
        until(lambda: have_ended([frozen]))


@slow
def test_a_job_that_kills_every_worker_fails(people):
    with gs.Searcher(people.path, cluster=ADDRESS) as far:
        resident = far.refresh()
        with pytest.raises(gs.ClusterError, match="lost 3 times in one search"):
            resident.query(MATES).run(faults.Struck(1, fault=faults.Fault()), resident.everything)
        assert outcomes(far.identify(MATES)) == alone(people)


@slow
def test_an_abandoned_job_stops_and_a_forgotten_searcher_frees_its_workers(people, tmp_path):
    far, stop = gs.Searcher(people.path, cluster=ADDRESS), threading.Event()
    resident, pids = far.refresh(), visit(far, faults.pid)
    with ThreadPoolExecutor() as pool:
        job = faults.Endless(tmp_path / "running")
        running = pool.submit(resident.query(MATES).run, job, resident.everything[:1], stop)
        until(job.sign.exists)
        stop.set()
    until(lambda: not job.sign.exists())
    del far, resident, running
    gc.collect()
    until(lambda: have_ended(pids))


@contextlib.contextmanager
def driver(script, *arguments):
    line = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@slow
@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, []),
        (signal.SIGINT, ["--index", "sketch"]),
        (signal.SIGTERM, []),
        (signal.SIGKILL, []),
    ],
)
def test_a_driver_that_is_stopped_frees_the_workers(people, tmp_path, number, options):
    script = """if True:
        import pathlib, sys, cluster_faults as faults, gpusearch.cli, gpusearch.fleet.query as query
        query.Closest = lambda *_: faults.Endless(pathlib.Path(sys.argv[1]))
        sys.exit(gpusearch.cli.main(sys.argv[2:]))"""
    sign, probes = tmp_path / "running", tmp_path / "probes.h5"
    gs.write_templates(probes, EYES.templates(range(40), sample=1))  # Two convoys.
    with gs.Searcher(people.path, device="cpu") as near:
        near.build_index("sketch")
    line = "identify", people.path, probes, "--cluster", ADDRESS, *options
    with driver(script, sign, *line) as process:
        until(lambda: sign.exists() and sign.read_text(), 60)
        pid = sign.read_text()
        process.send_signal(number)
        assert process.communicate(timeout=5) == ("", "")
        assert process.returncode in (128 + number, -signal.SIGKILL)
    until(lambda: have_ended([pid]))


@slow
def test_the_programs_own_connection_stays_open_and_none_is_made_after_it(people):
    script = """if True:
        import os, sys, time, ray, gpusearch as gs
        ray.init(sys.argv[1], logging_level="ERROR")
        probe = gs.Population("short").templates([5])
        with gs.Searcher(sys.argv[2], cluster="auto") as searcher:
            print(searcher.identify(probe)[0][0].id, end=" ")
        searcher = gs.Searcher(sys.argv[2], cluster=sys.argv[1])
        print(ray.is_initialized(), end=" ")
        ray.shutdown()
        time.sleep(1.5)
        try:
            searcher.identify(probe)
        except gs.ClusterError as error:
            print(error, ray.is_initialized())"""
    with driver(script, ADDRESS, people.path) as process:
        said = "eye-5-0 True the connection to Ray has been shut down; open a new searcher False\n"
        assert process.communicate(timeout=90)[0] == said


@slow
def test_a_program_may_use_ray_after_a_searcher_and_beside_one(people):
    script = """if True:
        import sys, time, ray, gpusearch as gs
        gs.Searcher(sys.argv[2], cluster=sys.argv[1]).close()
        ray.init(sys.argv[1], logging_level="ERROR")
        with gs.Searcher(sys.argv[2], cluster="auto"):
            ray.get(ray.remote(lambda: print("from a task")).remote(), timeout=30)
            time.sleep(2)"""
    with driver(script, ADDRESS, people.path) as process:
        assert "from a task" in process.communicate(timeout=90)[0]
        assert process.returncode == 0


@slow
def test_a_program_may_end_without_closing_its_searcher(people):
    script = """if True:
        import sys, gpusearch as gs
        searcher = gs.Searcher(sys.argv[2], cluster=sys.argv[1])
        searcher.identify(gs.Population("short").templates([5]))"""
    with driver(script, ADDRESS, people.path) as process:
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)


@slow
def test_a_port_that_is_not_rays(people, probes_file):
    with socket.create_server(("127.0.1.1", 0)) as server:
        address = "{}:{}".format(*server.getsockname())
        ran = command("identify", people.path, probes_file, "--cluster", address)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (1, "", 1)
    assert "check that this is the head's port" in ran.stderr
    closed = command("identify", people.path, probes_file, "--cluster", address)
    assert f"cannot reach {address} (Connection refused)" in closed.stderr


@contextlib.contextmanager
def another_node(number, *options, **environment):
    """It is gone for good once this ends."""
    node = loopback.start_worker(number, *options, environment=environment)
    try:
        yield node
    finally:
        faults.end_node(node)
        ray = sys.modules["ray"]
        until(lambda: all(n["NodeManagerAddress"] != node for n in ray.nodes() if n["Alive"]), 60)


@slow
@pytest.mark.parametrize(
    ("number", "planted", "said"),
    [
        (4, "sys.modules['gpusearch'] = None", "has no gpusearch; install gpusearch 0"),
        (5, "import gpusearch; gpusearch.__version__ = '0.1.0'", "has gpusearch 0.1.0; install"),
        (6, "sys.modules['xxhash'] = None", r"fails on node 127.0.1.6 \(ModuleNotFoundError"),
    ],
)
def test_a_node_with_the_wrong_software(people, tmp_path, number, planted, said):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; {planted}")
    with (
        another_node(number, PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}"),
        pytest.raises(gs.ClusterError, match=said),
    ):
        gs.Searcher(people, cluster=ADDRESS)


@slow
def test_the_rows_of_a_lost_node_go_to_the_others(people, caplog):
    with gs.Searcher(people.path, device="cpu") as near, another_node(7) as node:
        with gs.Searcher(people.path, cluster=ADDRESS) as far:
            alike((far, near), index="patches")
            assert far.device == "cluster (3 x cpu)"
            workers = visit(far, faults.pid)
            faults.end_node(node)
            until(lambda: any(have_ended([pid]) for pid in workers))  # A moment later.
            alike((far, near), index="patches")
            alike((far, near))
            assert far.device == "cluster (2 x cpu)"
            assert sum(visit(far, faults.held_bytes)) == far.refresh().snapshot.offsets[-1] * 512
        assert "Other nodes take over its rows" in caplog.text


@slow
def test_each_card_has_a_worker_and_one_that_fails_gives_way_to_the_cpu(people, tmp_path, caplog):
    require(emulator.COMPILER, "the CUDA emulator needs a C++ compiler")
    (tmp_path / "cupy.py").write_text(
        "import emulator, pytest\n"
        "emulator.install_cupy(pytest.MonkeyPatch(), emulator.Cupy(80))\n"
        "emulator.skip_trials(pytest.MonkeyPatch())"
    )
    with another_node(8, "--num-gpus=2", PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}"):
        with gs.Searcher(people.path, cluster=ADDRESS, device="gpu") as far:
            assert far.device == "cluster (2 x gpu (emulator))"
            assert sorted(visit(far, faults.visible_cards)) == ["0", "1"]
            with (
                mock.patch.object(link, "SEAT_SECONDS", 0),
                pytest.raises(gs.ClusterError, match=r"the GPUs of node .* use --device cpu"),
            ):
                gs.Searcher(people.path, cluster=ADDRESS)
            assert outcomes(far.identify(MATES)) == alone(people)
            visit(far, faults.break_card)
            with pytest.raises(gs.DeviceError, match=r"on node 127.0.1.8, the gpu .* failed"):
                far.identify(MATES)
        with gs.Searcher(people.path, cluster=ADDRESS) as far:
            assert far.device == "cluster (2 x cpu, 2 x gpu (emulator))"
            visit(far, faults.break_card)
            assert outcomes(far.identify(MATES)) == alone(people)
            assert far.device == "cluster (4 x cpu)"
    assert "Searching on a CPU" in caplog.text


@slow
def test_a_lost_head_ends_in_an_error(people, joined):
    """The last, since it takes the cluster with it."""
    joined.close()
    script = """if True:
        import sys, time, gpusearch as gs
        searcher = gs.Searcher(sys.argv[2], cluster=sys.argv[1])
        probe = gs.Population("short").templates([5])
        print(searcher.identify(probe)[0][0].id, flush=True)
        while True:
            assert searcher.identify(probe)[0][0].id == "eye-5-0"
            time.sleep(0.1)"""
    with driver(script, ADDRESS, people.path) as process:
        assert process.stdout.readline() == "eye-5-0\n"
        faults.end_processes("gcs_server")
        out, err = process.communicate(timeout=150)
        assert "does not answer; start the cluster again" in err
        assert (out, process.returncode) == ("", 1)
