"""GPUs that share a gallery, are too small for it, are filled by other programs, or fail."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import emulator
import numpy as np
import pytest
from fleets import ROW, fleet_of, shares, spans_of, with_ties
from helpers import brute_force, measures, random_templates

import gpusearch as gs
from gpusearch.backends import cuda
from gpusearch.fleet import Fleet, budget, open_fleet
from gpusearch.scoring import Matcher

SEARCH_OPTIONS = {"score": "sqrt", "max_shift": 1}


def test_gpu_memory_stays_within_the_limit(emulate):
    emulate(cupy := emulator.Cupy(80))
    planes = np.random.default_rng(0).integers(256, size=(2, 16_384, 256), dtype=np.uint8)
    rows = gs.Templates.from_packed(*planes, shape=(8, 128, 2), check_masks=False)
    limit, matcher = planes.nbytes // 4, Matcher(rows.layout, max_shift=0)
    gpu = open_fleet("gpu", threads=1, memory_limit=limit).members[0]
    fleet = Fleet("gpu", [gpu], [lambda: gpu], budget.on_host(limit), threads=1)

    spans = spans_of(fleet, rows)
    hits = fleet.query(matcher, rows[[5, -1]]).closest(spans, k=1)

    assert hits["row"].tolist() == [5, len(rows) - 1]
    assert (
        0
        < fleet.shares()[gpu]
        < cupy.device.memory_bytes - cupy.device.min_available_bytes
        <= limit
    )


def test_a_window_is_uploaded_while_another_is_scanned(emulate, monkeypatch):
    emulate(cupy := emulator.Cupy(80))
    rows, fleet = random_templates(200), fleet_of([cuda.CudaBackend()], rows=0, window=10, card=0)
    spans, query = spans_of(fleet, rows), fleet.query(Matcher(rows.layout), rows[7])
    query.closest(spans, k=1)
    is_scanning, is_overlapped, streams = threading.Event(), threading.Event(), set()
    upload, uploads = cuda.upload_templates, iter(range(99))

    def delay_upload(*arguments):
        streams.add(cupy.stream)
        if next(uploads) == 5:
            assert is_scanning.wait(30)
            is_overlapped.set()
        return upload(*arguments)

    monkeypatch.setattr(cuda, "upload_templates", delay_upload)
    cupy.on_scan = lambda gpu: (is_scanning.set(), is_overlapped.wait(30))

    assert query.closest(spans, k=1)["row"].tolist() == [7]
    assert is_overlapped.is_set()
    assert len(streams) == 1
    assert cupy.device.stream not in streams


def test_gallery_larger_than_gpu_memory_is_streamed(emulate, make_gallery, caplog):
    emulate(cupy := emulator.Cupy(80, memory_bytes=3 << 20))
    enrolled = random_templates(30, (64, 512, 2))[np.arange(240) % 30].with_labels(ids=range(240))
    gallery = make_gallery(enrolled, shard_rows=20)
    search = partial(gs.Searcher.identify, probes=enrolled[:2], k=9, threshold=0.3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpusearch.search.cohort.COHORT_SIZE", 4)  # The emulator is slow.
        with gs.Searcher(gallery, device="gpu", score="sqrt", max_shift=0) as searcher:
            results, (_, streamed) = search(searcher), shares(searcher)
        with gs.Searcher(gallery, device="cpu", score="sqrt", max_shift=0) as searcher:
            assert results == search(searcher)

    assert (results.device, cupy.device.available_bytes) == (
        "gpu (emulator)",
        cupy.device.memory_bytes,
    )
    assert 0.5 < streamed < 0.8
    assert "do not fit the gpu (emulator)" in caplog.text


@pytest.mark.parametrize("moment", ["loading", "searching"])
def test_rows_are_streamed_when_another_program_fills_the_gpu(emulate, caplog, moment):
    emulate(cupy := emulator.Cupy(80))
    fleet = fleet_of([cuda.CudaBackend()], window=128, card=0)
    rows = random_templates(12, (64, 512, 2))[np.arange(96) % 12]  # 1.5 MB.
    matcher = Matcher(rows.layout, max_shift=0)
    fleet.members[0].backend.prepare(matcher, rows[0])  # Its self-test.
    if moment == "loading":
        cupy.device.available_bytes = 1 << 20
    spans = spans_of(fleet, *rows.batches(8))
    if moment == "searching":
        cupy.device.available_bytes = 0

    hits = fleet.query(matcher, rows[5]).closest(spans, k=8)

    assert hits["row"].tolist() == list(range(5, 96, 12))
    assert 0 < fleet.shares()[fleet.members[0]] < fleet.shares().total()
    assert "Card 0 has run out of memory" in caplog.text


def test_search_falls_back_to_the_cpu_without_working_memory(emulate, make_gallery, caplog):
    emulate(emulator.Cupy(90, memory_bytes=1000))

    with gs.Searcher(make_gallery(enrolled := random_templates(40)), device="gpu") as searcher:
        results = searcher.identify(enrolled[3])

    assert (results.device, results[0][0].id) == ("cpu", "t0-3")
    assert "on the CPU: GPU 0 (emulator) is out of memory" in caplog.text


def test_all_gpus_hold_a_partition_and_scan_concurrently(emulate, make_gallery, small_pieces):
    emulate(cupy := emulator.Cupy(80, device_count=3))
    gallery = make_gallery(enrolled := with_ties(96))
    gallery.delete(["0", "50"])
    probes, live = enrolled[:3], enrolled[[n for n in range(96) if n not in (0, 50)]]

    with gs.Searcher(gallery, device="gpu", **SEARCH_OPTIONS) as searcher:
        results = searcher.identify(probes, k=12, threshold=0.3)
        assert shares(searcher)[0] == pytest.approx([1 / 3] * 3)

        waiting, barrier = set(cupy.devices), threading.Barrier(3, timeout=30)
        cupy.on_scan = lambda gpu: gpu in waiting and (waiting.remove(gpu), barrier.wait())
        resident = searcher.refresh()
        resident.query(probes).closest(resident.everything, k=1)
        assert not waiting

        shortlisted = searcher.identify(probes, k=3, threshold=0.3, index="sketch", penetration=0.5)
        del resident
    with gs.Searcher(gallery, device="cpu", **SEARCH_OPTIONS) as searcher:
        cpu_results = searcher.identify(probes, k=3, threshold=0.3, index="sketch", penetration=0.5)

    assert results.device == "gpu (3 x emulator)"
    assert measures(results) == [ranking[:12] for ranking in brute_force(live, probes, max_shift=1)]
    assert shortlisted == cpu_results
    assert all(
        (gpu.available_bytes, gpu.pooled_bytes) == (gpu.memory_bytes, 0) for gpu in cupy.devices
    )


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, "25MB"])
def test_real_gpus_partition_and_stream_a_gallery(make_gallery, limit):
    try:
        device_count = len(open_fleet("gpu", threads=1).members)
    except gs.DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    eyes = gs.Population()
    gallery = make_gallery(gs.Templates.concatenate(list(eyes.stream(200_000 * device_count))))
    probes = eyes.templates(range(0, 200_000, 5000), sample=1)

    with gs.Searcher(gallery, device="gpu", memory_limit=limit) as searcher:
        results, (held, streamed) = searcher.identify(probes), shares(searcher)
        assert searcher.identify(probes[0])[0] == results[0]

    assert results == gs.Searcher(gallery, device="cpu").identify(probes)
    assert (results.device[:3], min(held) > 0, streamed > 0.5) == ("gpu", True, bool(limit))


def test_nearly_full_gpu_is_skipped(emulate, make_gallery, caplog):
    emulate(cupy := emulator.Cupy(80, device_count=2))
    cupy.devices[0].available_bytes = 1 << 20

    with gs.Searcher(make_gallery(enrolled := random_templates(9)), device="gpu") as searcher:
        assert searcher.identify(enrolled[4])[0][0].id == "t0-4"

    assert [gpu.scan_count > 0 for gpu in cupy.devices] == [False, True]
    assert "without card 0: its memory is nearly full" in caplog.text


@pytest.mark.parametrize(("device_count", "expected"), [(1, "cpu"), (2, "gpu (emulator)")])
def test_first_gpu_without_memory_for_a_context_is_skipped(
    emulate, make_gallery, device_count, expected
):
    emulate(cupy := emulator.Cupy(80, device_count=device_count))
    cupy.context_bytes, cupy.devices[0].available_bytes = 1 << 20, 1000

    with gs.Searcher(make_gallery(enrolled := random_templates(9)), device="gpu") as searcher:
        results = searcher.identify(enrolled[4])

    assert (results.device, results[0][0].id) == (expected, "t0-4")


@pytest.mark.parametrize("device_index", [0, 1])
def test_search_restores_the_current_device(emulate, make_gallery, device_index):
    emulate(cupy := emulator.Cupy(80, device_count=2))
    cupy.devices[device_index].use()

    with gs.Searcher(make_gallery(enrolled := random_templates(9)), device="gpu") as searcher:
        searcher.identify(enrolled[4])

    assert cupy.device.id == device_index


def test_rows_are_evicted_to_load_a_kernel(emulate):
    emulate(cupy := emulator.Cupy(80))
    fleet = fleet_of([cuda.CudaBackend()], window=128, card=0)
    rows = random_templates(12, (64, 512, 2))[np.arange(192) % 12]  # 3 MB.
    spans = spans_of(fleet, *rows.batches(8))
    cupy.module_bytes, cupy.device.available_bytes = 200_000, 150_000

    hits = fleet.query(Matcher(rows.layout, max_shift=0), rows[5]).closest(spans, k=1)

    assert hits["row"].tolist() == [5]
    assert fleet.shares()[fleet.members[0]] > 0


def test_the_pool_does_not_keep_replaced_shards(emulate, monkeypatch):
    emulate(cupy := emulator.Cupy(80))
    monkeypatch.setattr(cuda.device, "_MAX_POOLED_BYTES", 100 * ROW)
    backend = cuda.CudaBackend()
    backend.load(random_templates(200))

    backend.load(random_templates(1))

    assert cupy.device.total_bytes() < 20 * ROW


def test_failed_gpus_release_their_memory_and_threads(emulate, make_gallery):
    emulate(cupy := emulator.Cupy(80, device_count=2))
    gallery = make_gallery(enrolled := random_templates(20), shard_rows=10)
    before = set(threading.enumerate())

    def inject_fault(gpu):
        if gpu.id == 1:
            raise RuntimeError("cudaErrorLaunchTimeout")

    with gs.Searcher(gallery) as searcher:
        searcher.identify(enrolled[15])
        cupy.on_scan = inject_fault
        assert searcher.identify(enrolled[15]).device == "cpu"
        assert [gpu.total_bytes() for gpu in cupy.devices] == [0, 0]

    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_threads_share_a_searcher_while_gpus_run_out_of_memory(emulate, make_gallery, small_pieces):
    emulate(cupy := emulator.Cupy(80, device_count=2))
    gallery, scan_indices = (
        make_gallery(enrolled := with_ties(48), shard_rows=16),
        itertools.count(),
    )
    search = partial(gs.Searcher.identify, k=6, threshold=0.3)

    def inject_fault(gpu):
        if next(scan_indices) % 5 == 4:
            raise emulator.OutOfMemoryError

    with (
        gs.Searcher(gallery, device="gpu", **SEARCH_OPTIONS) as searcher,
        ThreadPoolExecutor(4) as pool,
    ):
        search(searcher, enrolled[0])
        cupy.on_scan = inject_fault
        results = [one[0] for one in pool.map(partial(search, searcher), enrolled[:16])]

    assert results == list(
        search(gs.Searcher(gallery, device="cpu", **SEARCH_OPTIONS), enrolled[:16])
    )
    assert [gpu.total_bytes() for gpu in cupy.devices] == [0, 0]


def test_study_continues_when_the_gpu_runs_out_of_memory(emulate, make_gallery, caplog):
    emulate(cupy := emulator.Cupy(80))
    eyes = gs.Population()
    gallery, probes = make_gallery(eyes.templates(range(20))), eyes.templates(range(3), sample=1)
    study = partial(gs.evaluate, gallery, probes, **SEARCH_OPTIONS)

    def inject_fault(gpu):
        if "Comparing all pairs" in caplog.text:
            raise emulator.OutOfMemoryError

    cupy.on_scan = inject_fault
    with caplog.at_level(logging.INFO):
        assert repr(study(device="gpu").accuracy) == repr(study(device="cpu").accuracy)
    assert "Searching on the CPU" in caplog.text


def test_one_failing_gpu_never_gives_partial_results(emulate, make_gallery):
    emulate(cupy := emulator.Cupy(80, device_count=2))
    gallery = make_gallery(enrolled := random_templates(20), shard_rows=10)

    def inject_fault(gpu):
        if gpu.id == 1:
            raise RuntimeError("cudaErrorECCUncorrectable")

    cupy.on_scan = inject_fault
    with pytest.raises(gs.DeviceError, match="ECC"):
        gs.Searcher(gallery, device="gpu").identify(enrolled[15])
    results = gs.Searcher(gallery).identify(enrolled[15])
    assert (results.device, results[0][0].id) == ("cpu", "t0-15")


@pytest.mark.parametrize("memory_bytes", [20_000, 100_000], ids=["loading", "searching"])
def test_fallback_from_a_full_gpu_releases_its_memory(emulate, make_gallery, memory_bytes):
    emulate(cupy := emulator.Cupy(80, memory_bytes=memory_bytes))

    with gs.Searcher(make_gallery(random_templates(300), shard_rows=100)) as searcher:
        assert searcher.identify(random_templates(1)).device == "cpu"
        assert cupy.device.total_bytes() == 0
