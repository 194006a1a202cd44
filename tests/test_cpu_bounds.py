"""The CPU's kernels check no bounds. Here their arrays border on pages that may not be touched."""

import ctypes
import mmap
import os

import numpy as np
import pytest

import gpusearch as gs
from gpusearch.backends import cpu
from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import Span
from gpusearch.backends.cpu import edge_plan, lanes
from gpusearch.backends.cpu.tiles import TILE
from gpusearch.backends.reference import ReferenceBackend
from gpusearch.scoring import RULES, Matcher

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


def fenced(array, side):
    """A copy that begins (side 0) or ends (side 1) where a step further crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for page in memory, memory[-mmap.PAGESIZE :]:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + side * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def awkward_templates(random, count, shape):
    """Runs of every length, among them the codes and masks that make the longest lists."""
    sides = (count, *[1] * len(shape))
    flips = random.random((2, count, *shape), np.float32) < random.random((2, *sides)) ** 3
    codes, masks = np.logical_xor.accumulate(flips, axis=3)
    stripes = np.indices(shape)[1] % 2 == 0
    patterns = [stripes, ~stripes, True, False]
    for row in range(min(count, 16)):
        codes[row], masks[row] = patterns[row % 4], patterns[row // 4]
    masks[16::3] = True
    return gs.Templates.from_arrays(codes, masks)


def check_scans(monkeypatch, random, shape, max_shift, count, probes):
    side, plan = random.integers(2), edge_plan.plan

    def fenced_plan(*arguments):
        made = plan(*arguments)
        return made._replace(lines=fenced(made.lines, side), ends=fenced(made.ends, side))

    monkeypatch.setattr(edge_plan, "plan", fenced_plan)
    monkeypatch.setattr(lanes, "aligned", lambda n: fenced(np.full(n, 0xA5A5A5A5, "u4"), side))
    rows = awkward_templates(random, count, shape)
    probes = rows[random.permutation(min(count, 20))[np.arange(probes) % min(count, 20)]]
    score, min_bits = random.choice(list(RULES)), random.choice([1, None])
    matcher = Matcher(rows.layout, score=score, max_shift=max_shift, min_bits=min_bits)
    matcher.gains = fenced(matcher.gains, side)
    rows = gs.Templates(rows.layout, {n: fenced(rows.column(n), side) for n in ("codes", "masks")})
    limits = random.choice(np.float32([np.inf, 0.5, 0.4, 0.1, 0]), len(probes))
    bins = Bins(fenced(np.float32([0, 0.3, 0.45]), side), rows.layout.bits // 3 + 1, 2)
    cuts = [0, *np.sort(random.integers(count + 1, size=2)).tolist(), count]

    def outcome(backend, block):
        spans = [Span(block, cuts[at], cuts[at + 1], 5) for at in range(3)]
        scan, counts = backend.prepare(matcher, probes), fenced(bins.empty(len(probes)), side)
        hits = scan.hits(spans, limits, count * len(probes))
        assert not len(hits) or scan.hits(spans, limits, len(hits) - 1) is None
        scan.tally(spans, bins, counts)
        return np.sort(hits, order=["probe", "row"]).tobytes(), counts.tolist()

    expected = outcome(ReferenceBackend(), rows)
    monkeypatch.setattr(cpu.scan, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(cpu.blocks, "spare_bytes", lambda: 1 << 40)
    for edge_scan, fewest_tiles in (False, 1), (True, 1 << 30), (True, 1):
        monkeypatch.setattr(cpu.blocks, "FEWEST_TILES", fewest_tiles)
        backend = cpu.CpuBackend(3, edge_scan=edge_scan)
        assert outcome(backend, backend.load(rows)) == expected, (edge_scan, fewest_tiles)
        backend.close()


@pytest.mark.parametrize(
    ("shape", "max_shift", "count", "probes"),
    [
        ((1, 1), 0, 1, 1),
        ((700, 1), 3, 20, 16),
        ((3, 2, 5), 1, TILE + 1, 33),
        ((5, 3), 1, TILE, 16),
        ((16, 128, 2), 0, 2 * TILE + 3, 17),  # One shift, and two slabs.
        ((9, 85, 3), 50, TILE + 20, 9),  # A full turn, and slabs that share words.
        ((1, 2051), 5, TILE + 1, 16),
        ((2, 10_920), 2, 20, 20),  # Lists of edges that all but fill the counters.
        ((1, 65_520), 1, 20, 20),
        ((64, 1024, 16), 1, 17, 3),  # The longest template.
    ],
    ids=str,
)
def test_scans_stay_within_their_arrays(monkeypatch, shape, max_shift, count, probes):
    check_scans(monkeypatch, np.random.default_rng(count), shape, max_shift, count, probes)
