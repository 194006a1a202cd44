"""Every backend gives exactly what a brute-force search gives."""

import os
import platform
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import brute_force, measures, random_bits, random_templates
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusearch as gs
from gpusearch.backends import cpu, jobs, open_backend, reference, selection
from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT, Span
from gpusearch.fleet import holder
from gpusearch.scoring import RULES, Matcher


def search(gallery, probes, device, *, k=10, threshold=0.3, score="sqrt", **options):
    with gs.Searcher(gallery, device=device, score=score, **options) as searcher:
        return searcher.identify(probes, k=k, threshold=threshold)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 70)).flatmap(
        lambda sides: st.sampled_from([sides, (*sides, 2), (*sides, 3, 2)])
    ),
    count=st.integers(1, 80),
    shard_rows=st.sampled_from([3, 17, 64, 1000]),
    k=st.sampled_from([1, 2, 7, 100, None]),
    score=st.sampled_from(list(RULES)),
    max_shift=st.sampled_from([None, 0, 1, 9, 40]),
    min_bits=st.sampled_from([None, 1]),
    seed=st.integers(0, 1 << 30),
)
def test_any_search_is_exact(
    device, make_gallery, shape, count, shard_rows, k, score, max_shift, min_bits, seed
):
    random = np.random.default_rng(seed)
    codes, masks = random_bits(count + 3, shape, seed=seed, usable=random.choice([0.35, 0.8, 1]))
    for row in range(count + 3):
        other, kind = random.integers(count), random.integers(8)
        if kind == 0:
            masks[row] = False
        elif kind == 1:  # Every shift ties.
            codes[row], masks[row] = True, True
        elif kind in (2, 3):  # Rows tie.
            turn = random.integers(-2, 3)
            codes[row], masks[row] = np.roll(codes[other], turn, 1), np.roll(masks[other], turn, 1)
    everything = gs.Templates.from_arrays(codes, masks)
    enrolled, probes, is_live = everything[:count], everything[count:], random.random(count) < 0.8
    gallery = make_gallery(enrolled, shard_rows=shard_rows, min_bits=0)
    gallery.delete(enrolled[~is_live].ids)
    options = {"score": score, "max_shift": max_shift, "min_bits": min_bits}
    expected = brute_force(enrolled[is_live], probes, **options)
    threshold = random.choice([entry[1] for ranking in expected for entry in ranking] or [0.3])

    found = search(gallery, probes, device, k=k, threshold=threshold, **options)

    if k is None:
        expected = [[entry for entry in ranking if entry[1] <= threshold] for ranking in expected]
    assert measures(found) == [ranking[:k] for ranking in expected]
    assert all(c.is_match == (c.score <= threshold) for ranking in found for c in ranking)


@pytest.mark.parametrize(
    ("shape", "max_shift"),
    [((8, 128, 2), 8), ((16, 256, 2, 2), 15), ((20, 240, 2), 8), ((48, 512, 5), 16)],
    ids=["short", "long", "masek", "counts-past-16-bits"],
)
def test_mates_in_the_first_and_last_row_are_found(device, make_gallery, shape, max_shift):
    if shape == (48, 512, 5) and os.environ.get("GPUSEARCH_CUDA_KERNEL") == "wgmma-batch":
        pytest.skip("these probes exceed the shared memory, so this kernel is never chosen")
    codes, masks = random_bits(18, shape, usable=0.95)
    noise = np.random.default_rng(1).random((2, *shape)) < 0.1
    probes = gs.Templates.from_arrays(
        [np.roll(codes[0], -max_shift, 1), np.roll(codes[-1], max_shift, 1)] ^ noise, masks[5:7]
    )
    enrolled = gs.Templates.from_arrays(codes, masks)

    found = search(make_gallery(enrolled), probes, device, k=None, max_shift=max_shift)

    assert [[(c.id, c.shift) for c in r] for r in found] == [
        [("0", max_shift)],
        [("17", -max_shift)],
    ]
    assert measures(found) == [r[:1] for r in brute_force(enrolled, probes, max_shift=max_shift)]


@pytest.mark.parametrize("score", RULES)
def test_all_pairs_are_counted_in_their_bins(device, score):
    codes, masks = random_bits(150, (3, 40, 2), usable=0.6)
    masks[7] = False
    rows = gs.Templates.from_arrays(codes, masks)
    probes, expected = rows[5:14], np.zeros((9, 3, 6), int)
    pairs = brute_force(rows[3:], probes, score=score)
    edges = np.sort([pairs[0][place][1] for place in (0, 1, 30, 31, 100)])  # Some lie on an edge.
    for probe, ranking in enumerate(pairs):
        for _, value, _, bits, _ in ranking:
            expected[probe, min(bits // 43, 2), np.sum(edges < value)] += 1
    backend = open_backend(device, threads=2)
    block = backend.load(rows)

    ready = jobs.Ready(backend, Matcher(rows.layout, score=score), probes)
    ready.most_rows = 16
    counts = jobs.Tally(Bins(edges, 43, 3)).run(ready, [[Span(block, 3, 90), Span(block, 90, 150)]])

    assert np.array_equal(counts, expected)
    assert counts[:, 1:].sum(axis=(0, 2)).all()


def test_many_probes_keep_their_order(device, make_gallery):
    enrolled = random_templates(20, (2, 32))
    rows = np.arange(300) % 20

    found = search(make_gallery(enrolled), enrolled[rows], device, k=1, max_shift=1)

    assert [ranking[0].id for ranking in found] == enrolled[rows].ids


def test_late_duplicates_do_not_overflow(device, make_gallery, monkeypatch):
    def cramped(backend, matcher, probes, capacity):
        return jobs.Ready(backend, matcher, probes, 40 if len(probes) == 1 else capacity)

    monkeypatch.setattr(holder, "Ready", cramped)
    distinct = random_templates(300)
    enrolled = distinct[[*range(300), *[299] * 400]].with_labels(ids=range(700))
    gallery, probe = make_gallery(enrolled), enrolled[-1]

    assert [c.id for c in search(gallery, probe, device, k=3)[0]] == ["299", "300", "301"]
    assert [c.id for c in search(gallery, probe, device, k=None)[0]] == enrolled.ids[299:]


def test_deleted_rows_do_not_crowd_out_candidates(device, make_gallery):
    enrolled = random_templates(10)[[0] * 600 + list(range(10))].with_labels(ids=range(610))
    gallery = make_gallery(enrolled, shard_rows=256)
    gallery.delete(enrolled.ids[:600])

    found = search(gallery, enrolled[0], device, k=4)

    assert measures(found) == [brute_force(enrolled[600:], enrolled[0])[0][:4]]


def test_a_threshold_is_inclusive(device, make_gallery):
    codes, masks = np.zeros((3, 1, 100), bool), np.ones((3, 1, 100), bool)
    codes[1, 0, :37] = codes[2, 0, :38] = True
    templates = gs.Templates.from_arrays(codes, masks)
    gallery = make_gallery(templates, min_bits=0)

    found = search(gallery, templates[0], device, k=None, score="raw", threshold=0.37)

    assert [(c.id, c.score, c.is_match) for c in found[0]] == [
        ("0", 0, True),
        ("1", np.float32(0.37), True),
    ]


def test_a_limit_just_below_zero_keeps_perfect_scores_out(device):
    rows, backend = random_templates(3), open_backend(device, threads=1)
    scan = backend.prepare(Matcher(rows.layout, score="raw"), rows[:2])
    limits = np.array([np.nextafter(np.float32(0), -1), 0], np.float32)

    assert scan.hits([Span(backend.load(rows), 0, 3)], limits, 9)["row"].tolist() == [1]


@pytest.mark.parametrize("k", [sys.maxsize, 10**30])
def test_any_k_beyond_the_gallery_gives_all_of_it(make_gallery, k):
    enrolled = random_templates(40)
    assert len(search(make_gallery(enrolled), enrolled[0], "cpu", k=k)[0]) == 40


def test_selection_does_not_keep_the_room_that_its_scans_had():
    rows, backend = random_templates(20_000), cpu.CpuBackend(1)
    ready = jobs.Ready(backend, Matcher(rows.layout), rows[:64])
    ready.most_rows = 500
    search = partial(
        selection.Closest(None, 0.1).run, ready, [[Span(backend.load(rows), 0, len(rows))]]
    )
    search()
    tracemalloc.start()
    try:
        assert search()["row"].tolist() == list(range(64))
        assert tracemalloc.get_traced_memory()[1] < 64 * len(rows) * HIT.itemsize / 4
    finally:
        tracemalloc.stop()


def test_default_decisions_are_the_same_on_every_device(device, make_gallery):
    population = gs.Population()
    gallery = make_gallery(population.templates(range(32)))
    probes = population.templates(range(30, 34), sample=1)

    def decisions(device):
        with gs.Searcher(gallery, device=device, max_shift=3) as searcher:
            return [(ranking.threshold, list(ranking)) for ranking in searcher.identify(probes)]

    assert decisions(device) == decisions("reference")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets")
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx2,+avx,+fma,+popcnt"), ("x86-64", "+sse2")]
)
def test_narrower_vector_units_agree(name, features, tmp_path):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    chosen = "cpu and (any_search or first_and_last) or borderline and sqrt or bounds and not 1024"
    files = __file__, Path(__file__).with_name("test_cpu_bounds.py")
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen]
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_a_mate_past_4_gib_of_one_array_is_found(device):
    backend = open_backend(device, threads=2)
    if backend.name == "gpu (emulator)":
        pytest.skip("the emulator would need hours to convert the rows")
    planted = random_templates(1, (16, 256, 2, 2))
    count = (1 << 32) // 2048 + 100
    codes, masks = np.zeros((2, count, 2048), np.uint8)
    rows = [0, count - 50, count - 1]
    codes[rows], masks[rows] = planted.codes, planted.masks
    block = backend.load(gs.Templates(planted.layout, {"codes": codes, "masks": masks}))
    is_fast = backend.name != "reference"  # That one would need hours for every row.
    spans = (
        [Span(block, 0, count)] if is_fast else [Span(block, 0, 9), Span(block, count - 150, count)]
    )

    hits = backend.prepare(Matcher(planted.layout), planted).hits(spans, np.float32([0.1]), 10)

    assert sorted(hits["row"]) == rows
    backend.close()


@pytest.mark.parametrize("score", RULES)
@pytest.mark.parametrize(
    ("shape", "max_shift"),
    [((8, 128, 2), 8), ((16, 256, 2, 2), 15), ((7, 333, 3), 2), ((5, 9), 40)],
)
def test_the_edge_scan_loses_no_borderline_hit(shape, max_shift, score, monkeypatch):
    monkeypatch.setattr(cpu.blocks, "FEWEST_TILES", 1)
    random = np.random.default_rng(0)
    turns = np.cumsum(
        random.random((1300, *shape)) < random.random((1300, 1, *[1] * (len(shape) - 1))), axis=2
    )
    masks = np.repeat(
        random.random((1300, *shape)) < random.uniform(0.5, 1.3, (1300, *[1] * len(shape))),
        7,
        axis=2,
    )
    templates = gs.Templates.from_arrays(turns % 2, masks[:, :, : shape[1]])
    matcher, probes = Matcher(templates.layout, score=score, max_shift=max_shift), templates[:35]

    block = cpu.CpuBackend(1).load(templates)

    def hits(edge_scan, limits):
        backend = cpu.CpuBackend(2, edge_scan=edge_scan)
        spans = [Span(block, 3, 1300, 7)]  # By the third scan its tiles are kept.
        return np.sort(
            backend.prepare(matcher, probes).hits(spans, limits, 1 << 20), order=["probe", "score"]
        )

    everything = hits(False, np.full(35, np.inf, np.float32))
    for place in 0, 1, 20, 900:
        limits = everything["score"][everything["probe"].searchsorted(np.arange(35)) + place]
        assert np.array_equal(hits(True, limits), hits(False, limits))


def test_the_kernel_is_chosen_by_the_work(make_gallery, monkeypatch):
    eyes, calls, scan = gs.Population("long"), [], cpu.edges.scan
    monkeypatch.setattr(cpu.edges, "scan", lambda *arguments: calls.append(1) or scan(*arguments))
    gallery = make_gallery(eyes.templates(range(5000)))
    noise = random_templates(32, gallery.layout.shape).columns

    def uses_edges(probes):
        calls.clear()
        search(gallery, probes, "cpu")
        return bool(calls)

    assert uses_edges(eyes.templates(range(32), sample=1))
    assert not cpu.lanes.COUNTS_WORDS or not uses_edges(gs.Templates(gallery.layout, noise))


@pytest.mark.parametrize("spare", [0, 1 << 40])
def test_tiles_replace_rows_that_are_searched_again_if_memory_allows(spare, monkeypatch):
    monkeypatch.setattr(cpu.blocks, "spare_bytes", lambda: spare)
    monkeypatch.setattr(cpu.blocks, "_STEP_BYTES", 1 << 20)
    eyes, released, backend = gs.Population("long"), [], cpu.CpuBackend(2)
    rows, probe = eyes.templates(range(2600)), eyes.templates([2599], sample=1)
    block, matcher = backend.load(rows, lambda: released.append(1)), Matcher(rows.layout)

    def hits():
        scan = backend.prepare(matcher, probe)
        return sorted(scan.hits([Span(block, 0, 2600)], np.float32([np.inf]), 2600).tolist())

    first = hits()
    assert not block.tiles.size, "a single search does not repay them"
    assert hits() == first == sorted(reference.match(matcher, probe, rows).tolist())
    assert bool(released) == bool(block.tiles.size) == bool(spare)
    assert block.tiles.nbytes < 1.02 * 2 * rows.codes.nbytes
