"""`dedupe`: the pairs are exact, and an interrupted run resumes, but never from stale progress."""

import itertools
import json
import logging
import re
import tracemalloc

import numpy as np
import pytest
from helpers import brute_force, random_templates, rows_of

import gpusearch as gs
from gpusearch import scoring
from gpusearch.backends.reference import ReferenceBackend
from gpusearch.cli import terminal
from gpusearch.duplicates import checkpoint, find_duplicates, pairs
from gpusearch.fleet import Fleet
from gpusearch.fleet.budget import Budget
from gpusearch.fleet.holder import Holder
from gpusearch.search import searcher, thorough

EYES = gs.Population("short")
BY_HAND = {"score": "sqrt", "threshold": 0.3, "device": "cpu"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "gpusearch"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(scoring, "_BATCH_BYTES", 8 * 2 * 64 * 5)  # 8 of `random_templates`.


def aliases(eyes, sample=1):
    return EYES.templates(eyes, sample=sample).with_labels(subjects=[f"alias-{e}" for e in eyes])


def people(count=600, planted=(4, 300, 590)):
    return gs.Templates.concatenate([EYES.templates(range(count)), aliases(planted)])


def names(found):
    return {frozenset([pair.id_a, pair.id_b]) for pair in found}


def planted_names(eyes=(4, 300, 590)):
    return {frozenset([f"eye-{eye}-0", f"eye-{eye}-1"]) for eye in eyes}


def interrupt(gallery, after=1, **options):
    steps = itertools.count()

    def progress(share):
        if next(steps) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        find_duplicates(gallery, progress=progress, **options)


def with_shares(gallery, **options):
    shares = []
    return find_duplicates(gallery, progress=shares.append, **options), shares


def assert_all_pairs(make_gallery, device, shard_rows):
    subjects = [f"s{row % 9}" if row % 4 else "" for row in range(30)]
    templates = random_templates(30, subjects=subjects)
    gallery = make_gallery(templates, shard_rows=shard_rows)
    gallery.delete(["t0-0", "t0-11", "t0-29"])
    live = gs.Templates.concatenate(list(gallery.batches()))
    row_of, expected = {name: row for row, name in enumerate(live.ids)}, []
    for a, ranking in enumerate(brute_force(live, live)):
        for name, score, *rest in ranking:
            b = row_of[name]
            is_same = live.subjects[a] == live.subjects[b] != ""
            if a < b and score <= np.float32(0.45) and not is_same:
                expected.append((score, a, b, *rest))

    found = find_duplicates(gallery, device=device, score="sqrt", threshold=0.45)

    assert len(expected) > 50
    assert sorted(expected) == [
        (p.score, row_of[p.id_a], row_of[p.id_b], p.distance, p.bits, p.shift) for p in found
    ]


def test_every_device_lists_the_pairs_of_a_plain_search(make_gallery, device):
    assert_all_pairs(make_gallery, device, 13)


@pytest.mark.parametrize(("shard_rows", "crowd"), [(7, 4096), (64, 4096), (7, 3), (64, 5)])
def test_tiles_do_not_change_the_pairs(make_gallery, small_batches, monkeypatch, shard_rows, crowd):
    monkeypatch.setattr(pairs, "CROWD", crowd)
    assert_all_pairs(make_gallery, "cpu", shard_rows)


def test_the_default_finds_aliases_and_nothing_else_in_either_order(make_gallery):
    templates = gs.Templates.concatenate([people(), EYES.templates(range(5, 50), sample=2)])
    forwards, backwards = (
        find_duplicates(make_gallery(each), device="cpu") for each in (templates, templates[::-1])
    )
    assert names(forwards) == names(backwards) == planted_names()
    for one, other in zip(forwards, backwards, strict=True):
        assert (one.id_a, one.score, one.shift) == (other.id_b, other.score, -other.shift)
        assert one.threshold == pytest.approx(other.threshold, abs=0.015)


def test_the_threshold_allows_for_all_the_pairs(make_gallery):
    gallery = make_gallery(people())
    found = find_duplicates(gallery, device="cpu")
    lax = find_duplicates(gallery, device="cpu", false_alarm=0.5)
    with gs.Searcher(gallery, device="cpu") as opened:
        (one_search,) = opened.identify(aliases([4]), fpir=0.01)
    (pair,), (lax_pair,) = ([p for p in each if p.id_a == "eye-4-0"] for each in (found, lax))
    assert pair.threshold < lax_pair.threshold < one_search.threshold


def test_a_large_job_calibrates_for_itself_unless_the_gallery_has(make_gallery, monkeypatch):
    def thresholds():
        return [pair.threshold for pair in find_duplicates(gallery, device="cpu")]

    gallery = make_gallery(people(900))
    small = thresholds()
    with gs.Searcher(gallery, device="cpu") as opened:
        monkeypatch.setattr(pairs, "LARGE_JOB", 1)
        refit = thorough.refit
        monkeypatch.setattr(thorough, "refit", lambda at, _, step: refit(at, 10**6, step))
        large = thresholds()
        opened.calibrate()
    monkeypatch.delattr(thorough, "refit")
    assert small != large == thresholds()


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_a_clean_gallery_has_none(make_gallery, count):
    found = find_duplicates(make_gallery(EYES.templates(range(40))[:count]), device="cpu")
    assert (list(found), found.groups, found.templates) == ([], [], count)


def test_groups_join_subjects_through_either_eye(make_gallery):
    templates = random_templates(4)[[0, 1, 0, 1, 2, 2, 3]].with_labels(
        ids=["ann-l", "ann-r", "bo-l", "cy-r", "x", "y", "alone"],
        subjects=["ann", "ann", "bo", "cy", "", "", ""],
    )
    found = find_duplicates(make_gallery(templates), **BY_HAND)
    assert {(group.subjects, group.ids) for group in found.groups} == {
        (("ann", "bo", "cy"), ("ann-l", "ann-r", "bo-l", "cy-r")),
        ((), ("x", "y")),
    }
    assert found[0].group == 1
    assert all(pair.id_a in found.groups[pair.group - 1].ids for pair in found)


def test_thousands_of_copies_are_refused_in_bounded_memory(make_gallery, monkeypatch):
    monkeypatch.setattr(pairs, "CROWD", 256)
    copies = random_templates(1)[np.zeros(20_000, int)].with_labels(ids=range(20_000))
    gallery = make_gallery(copies)
    find_duplicates(make_gallery(copies[:2]), **BY_HAND)  # Loads the kernels.
    tracemalloc.start()
    with pytest.raises(gs.InputError, match=r"more than 100,000 pairs match, and \d+ alone is in"):
        find_duplicates(gallery, max_pairs=100_000, **BY_HAND)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # The first batch alone has 140 MB of pairs.


@pytest.mark.parametrize("index", [None, "sketch", "sketch:bits=512"])
def test_an_interrupted_run_resumes_without_writing_to_the_gallery(make_gallery, cache, index):
    gallery = make_gallery(people())
    whole, all_shares = with_shares(gallery, device="cpu", index=index)
    before = {path: path.stat().st_mtime_ns for path in [gallery.path, *gallery.path.iterdir()]}
    interrupt(gallery, device="cpu", index=index)
    (saved,) = cache.iterdir()
    assert (saved.stat().st_size, saved.stat().st_mode & 0o777) == (24 + 28, 0o600)  # One pair.

    resumed, shares = with_shares(gallery, device="cpu", index=index)

    assert (names(whole), list(resumed)) == (planted_names(), list(whole))
    assert (shares, all_shares[0], all_shares[-1]) == (all_shares[1:], 0, 1)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert not list(cache.iterdir())


def test_progress_is_saved_as_it_goes_in_case_of_a_kill(make_gallery, cache, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)
    seen = []
    find_duplicates(
        make_gallery(people()), progress=lambda _: seen.append(cache.exists()), **BY_HAND
    )
    assert seen == [False, True, True, True]


def replace_gallery(gallery, cache):
    gallery.path.rename(gallery.path.with_name("moved"))
    gs.Gallery.create(gallery.path, layout=EYES.layout).enroll(people(planted=(5, 6, 7)))


def damage(gallery, cache):
    (saved,) = cache.iterdir()
    saved.write_bytes(saved.read_bytes()[:-28])


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        (lambda gallery, _: gallery.enroll(aliases([7])), {}, (4, 7, 300, 590)),
        (lambda gallery, _: gallery.delete(["eye-4-1"]), {}, (300, 590)),
        (replace_gallery, {}, (5, 6, 7)),
        (damage, {}, (4, 300, 590)),
        (None, {"threshold": -1}, ()),
        (None, {"max_shift": 9}, (4, 300, 590)),
        (None, {"resume": False}, (4, 300, 590)),
    ],
)
def test_stale_progress_is_never_used(make_gallery, cache, change, options, expected):
    gallery = make_gallery(people())
    interrupt(gallery, **BY_HAND)
    if change:
        change(gallery, cache)
    found, shares = with_shares(gallery.path, **BY_HAND | options)
    assert (shares[0], names(found)) == (0, planted_names(expected))


def test_a_run_that_found_too_many_resumes_with_a_higher_limit(make_gallery):
    gallery = make_gallery(people())
    with pytest.raises(gs.InputError, match="--max-pairs"):
        find_duplicates(gallery, max_pairs=1, **BY_HAND)
    found, shares = with_shares(gallery, max_pairs=3, **BY_HAND)
    assert (shares[0] > 0, len(found)) == (True, 3)


def test_a_cache_that_cannot_be_written_is_only_a_warning(make_gallery, cache, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)
    cache.parent.write_text("a file")
    assert names(find_duplicates(make_gallery(people()), **BY_HAND)) == planted_names()
    assert caplog.text.count("Progress cannot be saved") == 1


def test_a_card_that_fails_hands_over_to_the_cpu(make_gallery, monkeypatch, caplog):
    class Failing(ReferenceBackend):
        batches = itertools.count()

        def prepare(self, matcher, probes):
            if next(self.batches):
                raise gs.DeviceError("the card failed")
            return super().prepare(matcher, probes)

    card, usual = Holder(Failing(), Budget()), searcher.open_fleet
    failing = Fleet("gpu (failing)", [card], [lambda: card], Budget(), threads=1)
    monkeypatch.setattr(
        searcher, "open_fleet", lambda name, **o: failing if name == "gpu" else usual(name, **o)
    )
    caplog.set_level(logging.INFO, "gpusearch")
    found = find_duplicates(make_gallery(people()), **BY_HAND | {"device": "auto"})
    assert (found.device, names(found)) == ("cpu", planted_names())
    assert "Resuming" in caplog.text


def test_an_index_gives_exact_measures_and_newcomers_an_exact_search(make_gallery):
    class Earliest(gs.Index):
        def build(self, corpus):
            pass

        def shortlist(self, probe, size):
            return None if probe.name == "eye-300-1" else np.arange(size)

    gallery = make_gallery(people())
    exact = find_duplicates(gallery, **BY_HAND)
    found = find_duplicates(gallery, index=Earliest(), **BY_HAND)
    measures = [{(p.id_a, p.id_b, p.score, p.shift) for p in each} for each in (found, exact)]
    assert (names(found), found.exact, exact.exact) == (planted_names([4, 300]), False, True)
    assert measures[0] < measures[1]

    with gs.Searcher(gallery, device="cpu") as opened:
        opened.build_index("sketch")
    gallery.enroll(aliases([7]))
    gallery.delete(["eye-4-0"])
    assert list(find_duplicates(gallery, index="sketch", **BY_HAND)) == list(
        find_duplicates(gallery, **BY_HAND)
    )


def test_the_command_in_each_format(run, make_gallery):
    templates = people(40, [4])
    gallery = make_gallery(templates.with_labels(ids=[*templates.ids[:-1], "=a\x1b[0m"]))
    as_csv, table = run("dedupe", gallery.path, "--format", "csv"), run("dedupe", gallery.path)
    document = json.loads(run("dedupe", gallery.path, "--format", "json").out)

    assert as_csv.out.startswith("id_a,id_b,score,")
    ((row,), (pair,)) = rows_of(as_csv.out), document["pairs"]
    assert (row["id_b"], pair["id_b"]) == ("'=a\\x1b[0m", "=a\x1b[0m")
    assert np.float32(row["score"]) == gs.compare(templates[4], templates[-1]).score
    assert document["groups"] == [
        {"number": 1, "subjects": ["eye-4", "alias-4"], "ids": ["eye-4-0", "=a\x1b[0m"]}
    ]
    assert re.search(r"1 +eye-4-0 +eye-4 +=a\\x1b\[0m +alias-4 ", table.out)
    assert "eye-4, alias-4" in table.out
    assert "1 duplicate pair in 1 group among 41 templates" in table.err


def test_the_command_on_a_clean_gallery(run, make_gallery):
    path = make_gallery(EYES.templates(range(40))).path
    table = run("dedupe", path)
    assert (table.out, "No duplicates among 40" in table.err) == ("", True)
    assert len(run("dedupe", path, "--format", "csv").out.splitlines()) == 1
    assert json.loads(run("dedupe", path, "--format", "json").out)["pairs"] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--threshold", 0.3], "name the rule"),
        (["--false-alarm", 2], "--false-alarm must be a probability"),
        (["--penetration", 0.1], "name an index"),
        (["--index", "nonesuch"], "index must be"),
    ],
)
def test_wrong_options_get_one_line(run, make_gallery, options, message):
    path = make_gallery(EYES.templates(range(3))).path
    assert message in run("dedupe", path, *options, status=1).err.splitlines()[-1]


def test_a_log_is_told_the_time_left_at_the_pace_since_resuming(capsys, monkeypatch):
    clock = iter([0, 5, 10, 65, 70])
    monkeypatch.setattr(terminal, "monotonic", lambda: next(clock))
    with terminal.long_progress("Comparing") as progress:
        for share in 0.5, 0.51, 0.6, 0.61:
            progress(share)
    assert capsys.readouterr().err == "Comparing: 60.0% done, about 0:04:00 left.\n"
