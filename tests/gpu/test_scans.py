"""What is particular to scans on a GPU: bit order, stages, transfers and their number."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import emulator
import numpy as np
import pytest
from helpers import brute_force, measures, random_templates

import gpusearch as gs
from gpusearch.backends import cuda, open_backend
from gpusearch.backends.contract import NearestRequest, Span
from gpusearch.backends.cuda.geometry import choose_geometry
from gpusearch.backends.cuda.program import Program
from gpusearch.backends.jobs import Ready
from gpusearch.backends.reference import ReferenceBackend
from gpusearch.backends.selection import Closest
from gpusearch.scoring import Matcher

NO_ROWS = np.empty(0, np.int64)


@pytest.mark.parametrize(
    ("shape", "expected_segment_units"),
    [((16, 256, 2, 2), 128), ((8, 128, 2), 16), ((16, 200, 2, 2), 100), ((20, 240, 2), 4)],
)
def test_geometry_places_every_bit_once_without_padding(shape, expected_segment_units):
    layout = gs.Layout(shape)

    geometry = choose_geometry(layout)

    first_bits, first_columns = geometry.build_tracks().T
    columns = first_columns[:, None] + np.arange(geometry.segment_units)
    bits = (first_bits[:, None] + columns * geometry.cell_bits)[first_bits >= 0]
    assert geometry.segment_units == expected_segment_units
    assert sorted(bits.ravel()) == list(range(layout.bits))
    assert columns.size == 8 * layout.row_bytes


@pytest.mark.parametrize("capability", [60, 75, 80, 86, 90, 100, 120])
@pytest.mark.parametrize("probe_count", [1, 9])
def test_each_generation_finds_the_reference_hits(emulate, capability, probe_count):
    emulate(cupy := emulator.Cupy(capability, is_reversed=probe_count == 1))
    cupy.cuda.nvrtc.getVersion = lambda: (12, 9, "emulated")
    enrolled = random_templates(70, (20, 240, 2))
    probes = random_templates(probe_count, (20, 240, 2), seed=1)

    actual_hits = find_all_hits(cuda.CudaBackend(), enrolled, probes, [0, 70])

    assert actual_hits == find_all_hits(ReferenceBackend(), enrolled, probes, [0, 70])


def find_all_hits(backend, enrolled, probes, boundaries):
    """Scan the spans between `boundaries`, and then some rows that were gathered twice."""
    block = backend.load(enrolled)
    spans = [Span(block, start, stop, 7) for start, stop in pairwise(boundaries)]
    gathered = backend.gather([(block, np.array([1, 4, 5])), (backend.load(probes), np.array([0]))])
    spans.append(Span(backend.gather([(gathered, np.array([0, 2, 3]))]), 1, 3, 1000))
    scan = backend.prepare(Matcher(enrolled.layout, max_shift=8), probes)
    return sorted(scan.hits(spans, np.full(len(probes), np.inf, np.float32), 1 << 16).tolist())


def test_every_pair_of_many_ragged_spans_is_found_once(device, monkeypatch):
    monkeypatch.setattr(cuda.memory, "SLICE_BYTES", 1000)
    enrolled, probes = random_templates(330), random_templates(16, seed=1)
    boundaries = [0, 0, *range(1, 60, 3), 58, 330]  # Some spans are empty.

    actual_hits = find_all_hits(open_backend(device, threads=1), enrolled, probes, boundaries)

    assert len(actual_hits) > cuda.scan.PREFETCHED_HIT_COUNT
    assert actual_hits == find_all_hits(ReferenceBackend(), enrolled, probes, boundaries)


def test_probes_too_large_for_shared_memory_are_read_from_global_memory(emulate):
    emulate(emulator.Cupy(75))
    enrolled, probes = (random_templates(3, (48, 512, 8), seed=seed) for seed in (0, 1))
    enrolled = enrolled[[0, 1, 2] * 2]

    for batch in probes[0], probes:
        actual_hits = find_all_hits(cuda.CudaBackend(), enrolled, batch, [0, 6])
        assert actual_hits == find_all_hits(ReferenceBackend(), enrolled, batch, [0, 6])


@pytest.mark.parametrize(("k", "capacity"), [(1, 200), (10, 700), (300, 1 << 20)])
def test_staged_selection_matches_the_host_with_ties_and_deletions(device, k, capacity):
    random = np.random.default_rng(k)
    enrolled = random_templates(900)[random.integers(900, size=2000)]
    matcher, probes = Matcher(enrolled.layout), enrolled[[3, 1000, 1999]]
    job = Closest(k, np.float32([np.inf, 0.42, np.inf]), np.unique(random.integers(2000, size=99)))

    def find_nearest(backend):
        block = backend.load(enrolled)
        windows = [[Span(block, 0, 1400), Span(block, 1400, 1501)], [Span(block, 1501, 2000)]]
        return job.run(Ready(backend, matcher, probes, capacity), windows).tolist()

    assert find_nearest(open_backend(device, threads=1)) == find_nearest(ReferenceBackend())


def test_selection_overflows_when_rows_get_ever_nearer_and_the_host_takes_over(emulate):
    emulate(emulator.Cupy(80))
    rows, probe, backend = random_templates(600), random_templates(1, seed=1), cuda.CudaBackend()
    matcher = Matcher(rows.layout)
    reference = Ready(ReferenceBackend(), matcher, probe)
    rows = rows[Closest(None).run(reference, [[Span(rows, 0, 600)]])["row"][::-1]]
    ready, spans = Ready(backend, matcher, probe, 100), [Span(backend.load(rows), 0, 600)]
    request = NearestRequest(3, np.float32([np.inf]), NO_ROWS, 0, ready.capacity)

    assert ready.scan.submit_nearest(spans, request)() is None
    expected_hits = Closest(3).run(reference, [[Span(rows, 0, 600)]])
    assert np.array_equal(Closest(3).run(ready, [spans]), expected_hits)


def test_threads_may_share_a_searcher(device, make_gallery):
    enrolled = random_templates(24)
    searcher = gs.Searcher(make_gallery(enrolled), device=device, score="raw")

    with searcher, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(searcher.identify, k=1, threshold=0), enrolled))

    assert [rankings[0][0].id for rankings in results] == enrolled.ids


def test_search_enqueues_all_its_work_before_it_waits(emulate, make_gallery):
    emulate(cupy := emulator.Cupy(80))
    enrolled, wait_counts = random_templates(60), []
    gallery = make_gallery(enrolled, shard_rows=20)
    gallery.delete(["t0-7"])

    with gs.Searcher(gallery, device="gpu") as searcher:
        searcher.identify(enrolled[0])
        cupy.calls.clear()
        cupy.on_scan = lambda _: wait_counts.append(cupy.calls["wait"])
        rankings = searcher.identify(enrolled[7], k=3)

    assert wait_counts == [0, 0], "the cohort's scan, and one scan of all shards"
    assert cupy.calls["select_nearest"] == 1
    live_rows = [row for row in range(60) if row != 7]
    assert measures(rankings) == [brute_force(enrolled[live_rows], enrolled[7])[0][:3]]


def test_rows_past_4_gib_of_one_span_are_addressed(emulate, monkeypatch):
    emulate(cupy := emulator.Cupy(80))
    backend, rows = cuda.CudaBackend(), random_templates(3, (8, 128, 2))
    block = backend.load(rows)
    row_count = (1 << 32) // block.template_bytes + 100
    # Untouched pages take no memory, and the scan covers only the last tiles.
    memory = cupy.empty(row_count * block.template_bytes, np.uint8)
    memory.memory[-block.allocations[0].size :] = block.allocations[0].memory
    launch_scan = Program.launch_scan
    monkeypatch.setattr(
        Program, "launch_scan", lambda *arguments: launch_scan(*arguments[:-1], arguments[-1][-9:])
    )
    span = Span(block._replace(address=memory.data.ptr), 0, row_count)

    hits = backend.prepare(Matcher(rows.layout), rows[2]).hits([span], np.float32([0.1]), 9)

    assert hits["row"].tolist() == [row_count - 1]


def test_shortlist_is_scored_in_place(emulate):
    emulate(cupy := emulator.Cupy(80))
    backend, rows = cuda.CudaBackend(), random_templates(100, (8, 128, 2))
    block = backend.load(rows)
    available_bytes = cupy.device.available_bytes

    gathered_block = backend.gather([(block, np.arange(50, 100))])

    assert available_bytes - cupy.device.available_bytes == 50 * 8
    del block
    scan = backend.prepare(Matcher(rows.layout), rows[70])
    assert scan.hits([Span(gathered_block, 0, 50)], np.float32([0.1]), 9)["row"].tolist() == [20]


def test_only_new_shards_are_uploaded_and_closing_frees_the_device(
    emulate, make_gallery, monkeypatch
):
    emulate(cupy := emulator.Cupy(80))
    gallery, row_counts, upload = make_gallery(random_templates(40)), [], cuda.upload_templates

    def record_upload(device, templates):
        row_counts.append(len(templates))
        return upload(device, templates)

    with gs.Searcher(gallery, device="gpu", score="raw") as searcher:
        searcher.identify(random_templates(1), threshold=0.3)
        monkeypatch.setattr(cuda, "upload_templates", record_upload)
        gallery.enroll(new_templates := random_templates(3, seed=1))

        assert searcher.identify(new_templates[2], threshold=0.3)[0][0].id == "t1-2"
    assert row_counts == [3, 43]  # The shard, and a new cohort for the thresholds.
    assert cupy.device.total_bytes() == 0


@pytest.mark.usefixtures("emulate")
def test_benchmark_records_a_failed_step_and_continues(tmp_path):
    script, output_path = Path(__file__).parents[2] / "benchmarks/gpu.py", tmp_path / "out.json"
    options = "--emulate --layout short --count 12 --copies 2 --probes 8 --seconds 0"
    expected_statuses = {"int8": "failed", "batch": "passed", "host": "passed"}  # It has no cuBLAS.
    command = [sys.executable, script, *options.split(), "--out", output_path]

    process = subprocess.run([*command, "--steps", *expected_statuses], capture_output=True)

    results = json.loads(output_path.read_text())
    assert {step: results[step]["status"] for step in expected_statuses} == expected_statuses
    assert process.returncode == 1
    assert b"| batch | pairs_a_second |" in process.stdout
