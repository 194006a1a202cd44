"""However a gallery is spread or streamed, its answers are those of one device."""

import signal
import threading
import time
from collections import Counter

import numpy as np
import pytest
from fleets import ROW, fleet_of, shares, spans_of, with_ties
from helpers import brute_force, random_templates
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusearch as gs
from gpusearch.backends import open_backend
from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import Scan, Span
from gpusearch.backends.reference import ReferenceBackend
from gpusearch.fleet import budget
from gpusearch.fleet.budget import Budget
from gpusearch.scoring import Matcher


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=4),
    members=st.integers(1, 3),
    room=st.sampled_from([0, 9, 40, np.inf]),
    window=st.sampled_from([1, 7, 1000]),
    k=st.sampled_from([None, 1, 5, 500]),
    seed=st.integers(0, 99),
)
def test_every_job_has_one_answer(small_pieces, sizes, members, room, window, k, seed):
    rows, random = with_ties(sum(sizes)), np.random.default_rng(seed)
    batches = [rows[part] for part in np.split(np.arange(len(rows)), np.cumsum(sizes)[:-1])]
    deleted = np.flatnonzero(random.random(len(rows)) < 0.2)
    picks = [np.flatnonzero(random.random(size) < 0.5) for size in sizes]
    start = int(random.integers(sizes[0]))

    def answers(fleet):
        spans, query = spans_of(fleet, *batches), fleet.query(Matcher(rows.layout), rows[:3])
        picked = fleet.gather([(s.block, chosen) for s, chosen in zip(spans, picks, strict=True)])
        spans[0] = spans[0]._replace(start=start)
        return [
            query.closest(spans, k=k, limits=0.48, deleted=deleted).tolist(),
            query.tally(spans, Bins(np.array([0.1, 0.45]))).tolist(),
            query.table(spans[0]).tolist(),
            query.table(Span(picked, 0, sum(map(len, picks)))).tolist(),
        ]

    spread = fleet_of([ReferenceBackend() for _ in range(members)], rows=room, window=window)
    assert answers(spread) == answers(fleet_of([ReferenceBackend()]))


def test_every_kernel_streams(device, small_pieces):
    rows, probes = with_ties(150), random_templates(5)
    card = 0 if device == "gpu" else None
    fleet = fleet_of([open_backend(device, threads=2)], rows=40, window=16, card=card)
    spans = spans_of(fleet, rows)

    hits = fleet.query(Matcher(rows.layout), probes).closest(spans, k=9)

    assert 30 * ROW <= fleet.shares()[fleet.members[0]] <= 40 * ROW
    expected = [(int(id_), score) for r in brute_force(rows, probes) for id_, score, *_ in r[:9]]
    assert hits[["row", "score"]].tolist() == expected


@pytest.mark.parametrize("slow", [0, 1], ids=["card", "cpu"])
def test_the_faster_device_takes_the_overflow(slow):
    rows, scanned, others_done = random_templates(400), Counter(), threading.Event()

    class Counting(ReferenceBackend):
        def load(self, templates, release=None):
            if self is backends[slow]:
                assert others_done.wait(30)
            scanned[self] += len(templates)
            if scanned[self] >= 300:
                others_done.set()
            return templates

    backends = [Counting(), Counting()]
    fleet = fleet_of(backends, rows=0, window=10)

    hits = fleet.query(Matcher(rows.layout), rows[[3, 399]]).closest(spans_of(fleet, rows), k=1)

    assert hits["row"].tolist() == [3, 399]
    assert scanned.total() == 400, "each row once"
    assert scanned[backends[1 - slow]] >= 300


def test_no_upload_outlasts_a_failed_search():
    rows, uploading, has_begun = random_templates(100), [], threading.Event()

    class Failing(ReferenceBackend, Scan):
        bit_comparisons_per_scan = ReferenceBackend.pace

        def load(self, templates, release=None):
            if not np.array_equal(templates.codes, rows.codes[:10]):
                uploading.append(self)
                has_begun.set()
                time.sleep(0.05)
                uploading.pop()
            return templates

        def prepare(self, matcher, probes):
            return self

        def hits(self, *_):
            assert has_begun.wait(30)
            raise gs.DeviceError("it failed")

    fleet = fleet_of([Failing()], rows=0, window=10)
    with pytest.raises(gs.DeviceError):
        fleet.query(Matcher(rows.layout), rows[0]).closest(spans_of(fleet, rows), k=1)

    assert not uploading


def test_ctrl_c_stops_every_member():
    rows, scans = random_templates(4000), Counter()

    class Slow(ReferenceBackend, Scan):
        bit_comparisons_per_scan = 1  # A scan for each row.

        def prepare(self, matcher, probes):
            return self

        def hits(self, spans, limits, capacity):
            scans[self] += 1
            if self is backends[1] and scans[self] == 3:
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.001)
            return ReferenceBackend().prepare(Matcher(rows.layout), rows[0]).hits([], limits, 1)

    fleet = fleet_of(backends := [Slow(), Slow()])
    with pytest.raises(KeyboardInterrupt):
        fleet.query(Matcher(rows.layout), rows[0]).closest(spans_of(fleet, rows), k=1)
    stopped = scans.copy()
    time.sleep(0.02)

    assert scans == stopped
    assert max(scans.values()) < 1000


def test_room_that_comes_free_is_used_again(make_gallery, monkeypatch):
    monkeypatch.setattr(budget, "on_host", lambda limit: Budget(20 * ROW, is_limited=True))
    gallery = make_gallery(enrolled := random_templates(40), shard_rows=10)

    with gs.Searcher(gallery, device="cpu") as searcher:
        assert shares(searcher)[1] == 0.5
        gallery.delete(enrolled.ids[:20])
        gallery.compact()

        assert shares(searcher)[1] == 0
        assert searcher.identify(enrolled[39])[0][0].id == "t0-39"
