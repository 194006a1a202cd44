import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import brute_force, random_templates, rows_of

import gpusearch as gs
from gpusearch.evaluation import metrics, real_cut, sweep, wording
from gpusearch.indexes.listed import ListedIndex
from gpusearch.reports.words import SYNTHETIC

FILES = {"summary.json", "report.html", "settings.csv", "indexes.csv", "cmc.csv", "left_out.csv"}
FILES |= {"accuracy.csv", "det_open_set.csv", "det_verification.csv", "histograms.csv"}
FILES |= {"fmr_by_bits.csv", "worst_misses.csv", "worst_false_matches.csv"}
FILES |= {f"pyeer_{name}.txt" for name in ("genuine", "impostor", "candidates", "mates")}
FILES |= {"bob_measure.txt", "bob_bio.csv"}


class Scripted(gs.Index):
    """For each probe's id: positions, `{position: score}`, or None to fall back."""

    def __init__(self, script):
        self.script, self.sizes = script, []

    def build(self, corpus):
        self.table = np.zeros((len(corpus), 3), np.uint8)

    def shortlist(self, probe, size):
        self.sizes.append(size)
        if not isinstance(entry := self.script[probe.ids[0]], dict):
            return entry
        positions = sorted(entry, key=entry.get, reverse=True)[:size]
        return gs.Shortlist(np.array(positions, int), np.array([entry[p] for p in positions]))


def samples(templates, **labels):
    """Other samples of these eyes, which differ in one bit. Their ids are p0, p1, ..."""
    codes, masks = templates.unpack()
    codes[:, 0, 0, 0] ^= True
    labels = {"subjects": templates.subjects, "eyes": templates.eyes} | labels
    return gs.Templates.from_arrays(
        codes, masks, ids=[f"p{number}" for number in range(len(codes))], **labels
    )


def evaluate(*arguments, **options):
    return gs.evaluate(*arguments, device="cpu", threads=1, **options)


@pytest.fixture(autouse=True)
def _time_few_probes(monkeypatch):
    monkeypatch.setattr(sweep, "TIMED_PROBES", 2)


@pytest.fixture
def ten():
    return random_templates(10, subjects=list("abcdefghij"), eyes=["L"] * 10)


def test_a_sweep_worked_by_hand(make_gallery, ten):
    probes = samples(ten[:5], subjects=[*"abcd", "stranger"])
    index = Scripted({"p0": [0, 9, 8], "p1": [9, 1], "p2": [9, 8, 7, 2], "p3": None, "p4": []})

    evaluation = evaluate(make_gallery(ten), probes, [index], penetrations=[0.3, 0.1, 0.01])

    assert (evaluation.probes.mated, evaluation.probes.strangers) == (4, 1)
    (method,) = evaluation.indexes
    one, three = method.settings
    assert (one.shortlist, three.shortlist) == (1, 3)
    assert one.penetration == pytest.approx((1 + 1 + 1 + 10 + 0) / 50)
    assert three.penetration == pytest.approx((3 + 2 + 3 + 10 + 0) / 50)
    assert (one.bin_miss.rate, three.bin_miss.rate) == (2 / 4, 1 / 4)
    assert three.gamma == pytest.approx((0.64 * 0.75) ** 0.5)
    assert one.fallback == three.fallback == 1 / 5
    assert (one.cmc, three.cmc) == ([0.5], [0.75] * 3)
    assert (method.bytes_per_template, method.real_cut) == (3, None)
    (exact,) = evaluation.exact.settings
    assert (exact.penetration, exact.bin_miss.high, exact.rank_1) == (1, 0, 1)


def test_a_mate_that_is_compared_but_outranked_is_no_bin_miss(make_gallery, ten):
    probe = samples(ten[0], subjects=["b"])  # It looks like a.
    arguments = make_gallery(ten), probe, Scripted({"p0": [0, 1]})

    (setting,) = evaluate(*arguments, penetrations=[0.2]).indexes[0].settings
    assert (setting.bin_miss.rate, setting.cmc) == (0, [0, 1])
    (setting,) = evaluate(*arguments, penetrations=[0.2], ranks=1).indexes[0].settings
    assert (setting.bin_miss.rate, setting.cmc) == (0, [0])


def test_mates_agree_in_subject_and_eye_and_any_of_them_is_a_hit(make_gallery):
    enrolled = random_templates(5, subjects=["a", "a", "a", "", "b"], eyes=["L", "L", "R", "", "L"])
    gallery = make_gallery(enrolled, shard_rows=2)
    gallery.delete([enrolled.ids[4]])
    probes = samples(enrolled[[0, 0, 0, 4]], eyes=["L", "L", "", "L"])
    index = Scripted({"p0": [1], "p1": [2], "p2": [0], "p3": [3]})

    evaluation = evaluate(gallery, probes, [index], penetrations=[0.25])

    assert (evaluation.probes.mated, evaluation.probes.strangers) == (2, 2)
    assert evaluation.indexes[0].settings[0].bin_miss.rate == 0.5


def test_templates_that_an_index_lacks_are_compared(make_gallery, ten):
    gallery = make_gallery(ten[:8])
    with gs.Searcher(gallery, device="cpu") as searcher:
        searcher.build_index("sketch")
    gallery.enroll(ten[8:])

    evaluation = evaluate(gallery, samples(ten[7:]), ["sketch"], penetrations=[0.1, 1])

    (method,) = evaluation.indexes
    assert [(s.penetration, s.bin_miss.rate) for s in method.settings] == [(0.3, 0), (1, 0)]
    assert (method.unindexed, method.real_cut.impostor_pairs) == (2, 7)
    assert any("lacks 2" in caveat for caveat in wording.caveats(evaluation))


def test_the_real_cut_worked_by_hand(make_gallery):
    subjects = [f"s{number}" for number in range(501)] + [""] * 3
    enrolled = random_templates(504, subjects=subjects)
    script = {
        "p0": {0: 6, 10: 9, 501: 99, 502: 99, 503: 99},  # Distractors do not raise the cut.
        "p1": {1: 5, 11: 7, 12: 5},  # A tie with the cut.
        "p2": {13: 1},  # Its mate has no score.
        "p3": {3: 8},
        "p4": None,
    }

    evaluation = evaluate(make_gallery(enrolled), samples(enrolled[:5]), [Scripted(script)])

    cut = evaluation.indexes[0].real_cut
    assert (cut.impostor_pairs, cut.impostors_passed, cut.cut) == (2000, 2, 5)
    assert (cut.bin_miss.errors, cut.bin_miss.probes, cut.fallback) == (2, 4, 1 / 5)


def test_too_few_scored_impostors_let_every_scored_mate_pass(make_gallery, ten):
    index = Scripted({"p0": {0: -5}, "p1": {}})
    cut = evaluate(make_gallery(ten), samples(ten[:2]), [index]).indexes[0].real_cut
    assert (cut.cut, cut.bin_miss.rate) == (None, 0.5)


def test_the_real_cut_is_that_of_all_pairs_without_listing_them_all(make_gallery):
    enrolled = random_templates(1000, subjects=[f"s{n}" if n % 4 else "" for n in range(1000)])
    mates = np.flatnonzero(np.arange(1000) % 4)[:60]
    scores = np.random.default_rng(1).normal(0, 50, (60, 1000)).round()  # With ties.
    scores[range(60), mates] += 150
    scores[7] += 200  # One probe owns the whole tail.
    index = Scripted({f"p{n}": dict(enumerate(row)) for n, row in enumerate(scores)})

    evaluation = evaluate(
        make_gallery(enrolled), samples(enrolled[mates]), [index], penetrations=[0.001]
    )

    is_impostor = (np.arange(1000) % 4 > 0) & (np.arange(1000) != mates[:, None])
    expected = np.sort(scores[is_impostor])[::-1][is_impostor.sum() // 1000]
    cut = evaluation.indexes[0].real_cut
    assert cut.cut == expected
    assert cut.bin_miss.errors == np.count_nonzero(scores[range(60), mates] <= expected)
    assert sum(size > 64 for size in index.sizes) < 10


@pytest.mark.parametrize("most_gathered", [0, 100])
def test_the_exact_cut_and_ranks_agree_with_brute_force(make_gallery, monkeypatch, most_gathered):
    monkeypatch.setattr(real_cut, "_MOST_GATHERED", most_gathered)
    enrolled = random_templates(60, subjects=[f"s{n}" if n >= 10 else "" for n in range(60)])
    probes = random_templates(45, seed=1, subjects=enrolled.subjects[15:])
    genuine, impostors, ranks = [], [], []
    for mate, ranking in zip(enrolled.ids[15:], brute_force(enrolled, probes), strict=True):
        scores = {name: score for name, score, *_ in ranking}
        ranks.append(list(scores).index(mate) + 1)
        genuine.append(scores.pop(mate))
        impostors += (score for name, score in scores.items() if name in enrolled.ids[10:])

    exact = evaluate(make_gallery(enrolled, shard_rows=16), probes).exact

    assert exact.real_cut.cut == -sorted(impostors)[2]
    assert exact.real_cut.bin_miss.errors == sum(s >= sorted(impostors)[2] for s in genuine)
    assert exact.settings[0].cmc == [np.mean(np.array(ranks) <= rank) for rank in range(1, 11)]


def test_the_interval_widens_when_misses_share_a_subject():
    is_error = np.arange(1000) < 5
    apart = metrics.error_rate(is_error, np.arange(1000))
    together = metrics.error_rate(is_error, np.arange(1000) // 5)
    assert (apart.low, apart.high) == pytest.approx((0.00163, 0.01163), abs=1e-5)
    # Hardly more is known than from 1 subject in 200.
    assert (together.low, together.high) == pytest.approx((0.00013, 0.0276), abs=1e-4)

    none = metrics.error_rate(np.zeros(100, bool), np.arange(100) // 2)
    assert (none.low, none.high) == (0, pytest.approx(1 - 0.025 ** (1 / 100)))
    assert metrics.error_rate(np.ones(9, bool), np.zeros(9)).high == 1


@pytest.mark.parametrize(
    ("templates", "sizes"),
    [(1, [1]), (395, [1, 2, 4, 12, 40]), (10**6, [100, 300, 1000, 3000, 10_000])],
)
def test_the_default_ladder_follows_the_gallery(templates, sizes):
    ladder = sweep.distinct_penetrations(sweep.default_penetrations(templates), templates)
    assert [sweep.shortlist_size(share, templates, 1) for share in ladder] == sizes


def test_the_cheapest_is_the_fastest_within_the_limit(make_gallery, ten):
    index = Scripted({"p0": [0], "p1": [9, 1]})
    measured = evaluate(make_gallery(ten), samples(ten[:2]), [index], penetrations=[0.1, 0.2])

    def cheapest(max_bin_miss, *seconds):
        exact, *others = (
            replace(s, seconds=t) for s, t in zip(measured.settings, seconds, strict=True)
        )
        return replace(
            measured,
            exact=replace(measured.exact, settings=[exact]),
            indexes=[replace(measured.indexes[0], settings=others)],
            max_bin_miss=max_bin_miss,
        )

    assert cheapest(0.5, 9, 1, 2).cheapest.shortlist == 1
    assert cheapest(0.49, 9, 1, 2).cheapest.shortlist == 2
    assert "at penetration 0.2," in wording.verdict(cheapest(0, 9, 1, 2))
    assert "the exact search, 1,500 ms" in wording.verdict(cheapest(0, 1.5, 1, 2))


def test_probes_that_are_enrolled_are_left_out_with_a_notice(make_gallery, ten, caplog):
    same_id = samples(ten[1]).with_labels(ids=ten.ids[1:2])
    codes, masks = ten[3].unpack()
    other_mask = gs.Templates.from_arrays(codes, masks | True, subjects=["d"], eyes=["L"])
    probes = [samples(ten[0]), same_id, ten[2].with_labels(ids=["copy"]), other_mask]

    with caplog.at_level(logging.WARNING, "gpusearch"):
        evaluation = evaluate(make_gallery(ten), gs.Templates.concatenate(probes))

    assert evaluation.probes.mated == 2
    assert evaluation.probes.enrolled == [
        ("t0-1", "its id is enrolled"),
        ("copy", "its bits are enrolled as t0-2"),
    ]
    assert "Left out 2 of 4 probes" in caplog.text


@pytest.mark.parametrize(
    ("probes", "options", "message"),
    [
        (lambda ten: samples(ten[:2], subjects=["a", ""]), {}, "p1: a probe needs a subject"),
        (lambda ten: samples(ten[:2], eyes=["R", "R"]), {}, "no probe has a mate"),
        (lambda ten: ten, {}, "every probe is itself enrolled"),
        (lambda ten: ten[:0], {}, "one or more Templates"),
        (lambda ten: random_templates(1, (2, 32, 2), subjects=["a"]), {}, "t0-0: "),
        (samples, {"penetrations": [0.1]}, "name an index too"),
        (samples, {"indexes": ["sketch"], "penetrations": [0]}, "share of the gallery"),
        (samples, {"indexes": ["sketchy"]}, "index must be"),
        (samples, {"max_bin_miss": float("nan")}, "share of the probes"),
        (samples, {"impostor_scores": -1}, "impostor_scores must be a whole number"),
        (samples, {"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_what_cannot_be_judged_is_refused(make_gallery, ten, probes, options, message):
    with pytest.raises(gs.InputError, match=message):
        evaluate(make_gallery(ten), probes(ten), **options)


@pytest.mark.parametrize("stage", [0, 0.3, 0.5, 0.7, 0.9])
def test_a_gallery_that_changes_meanwhile_is_refused(make_gallery, ten, stage):
    gallery = make_gallery(ten[:9])

    def interfere(share):
        if share >= stage:
            gallery.enroll(ten[9])

    index = Scripted({"p0": {1: 1}})
    with pytest.raises(gs.GalleryError, match="changed meanwhile"):
        evaluate(gallery, samples(ten[0]), [index], penetrations=[0.1], progress=interfere)


def test_listed_shortlists_are_measured_whole_but_not_timed(make_gallery, ten, tmp_path):
    (path := tmp_path / "lists.csv").write_text("probe,id\np0,t0-5\np0,t0-0\np1,\n")

    evaluation = evaluate(make_gallery(ten), samples(ten[:2]), [ListedIndex(path)], max_bin_miss=1)

    settings = evaluation.indexes[0].settings
    assert [(s.bin_miss.rate, s.seconds) for s in settings] == [(1, None), (0.5, None)]
    assert evaluation.cheapest.index == "exact"


def test_the_page_stands_alone_and_shows_names_as_text(make_gallery, ten, tmp_path):
    class Hostile(Scripted):
        name = '=<script>"&\x1b'

    indexes, shares = [Hostile({"p0": [0]}), Hostile({"p0": [1]})], []
    out = tmp_path / "new" / "out"
    evaluate(make_gallery(ten), samples(ten[0]), indexes, out=out, progress=shares.append)

    page = (out / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|src=|href=|url\(|\x1b|\bnan\b|Synthetic", page)
    assert "=&lt;script&gt;&quot;&amp;\\x1b (2)" in page
    plots = re.findall(r"<svg viewBox.*?</svg>", page)
    assert len(list(map(ElementTree.fromstring, plots))) == 10
    assert rows_of((out / "indexes.csv").read_text())[1]["index"].startswith("'=")
    assert shares == sorted(shares)
    assert shares[-1] == 1


@pytest.fixture
def trial(run):
    run("synth", "trial", "--count", 200, "--probes", 12)
    return "evaluate", "trial/gallery", "trial/mates.h5"


def test_the_command_writes_a_report(run, trial):
    Path("broken.h5").write_text("no")
    indexes = "--index", "sketch", "--index", "sketch:bits=256", "--penetration", 0.05
    inputs = *trial, "trial/strangers.h5", "broken.h5"
    assert "broken.h5" in run(*inputs, status=1).err

    result = run(*inputs, *indexes, "--skip-failed", "--out", "out")

    assert re.search(r"^sketch:bits=256 +10 +5% ", result.out, re.MULTILINE)
    assert "12 mated, 12 not mated, 0 left out as already enrolled, 1 failed (4.00%)" in result.out
    assert "Cheapest within 1% bin-miss" in result.out
    written = {path.name: path.read_text(encoding="utf-8") for path in Path("out").iterdir()}
    assert written.keys() == FILES
    assert SYNTHETIC in written["report.html"]
    summary = json.loads(written["summary.json"], parse_constant=pytest.fail)
    assert [index["parameters"]["bits"] for index in summary["indexes"]] == [1024, 256]
    assert [failure["name"] for failure in summary["probes"]["failed"]] == ["broken.h5"]
    assert [row["penetration"] for row in rows_of(written["settings.csv"])] == [
        "1.0",
        "0.05",
        "0.05",
    ]
    assert len(rows_of(written["cmc.csv"])) == 30
    assert rows_of(written["left_out.csv"])[0]["cause"] == "failed"


def test_a_report_replaces_only_an_earlier_one(run, trial):
    Path("evaluation").mkdir()
    Path("evaluation/notes.txt").write_text("mine")
    for _ in range(2):
        assert "The exact search ranks a mate first" in run(*trial).out
    assert {path.name for path in Path("evaluation").iterdir()} == FILES | {"notes.txt"}

    Path("cmc.csv").write_text("mine")
    for out in ".", "cmc.csv", "cmc.csv/below":
        (line,) = run(*trial, "--out", out, status=1).err.splitlines()
        assert line.endswith("name another folder for --out")
    assert Path("cmc.csv").read_text() == "mine"
