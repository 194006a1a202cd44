"""The figures of the full report, by hand and against a search that shares no code with it."""

import csv
import json
import re
import tracemalloc
from functools import partial
from itertools import repeat
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import brute_force, random_bits, random_templates, rows_of

import gpusearch as gs
from gpusearch.backends import cpu
from gpusearch.evaluation import accuracy as accuracy_study
from gpusearch.evaluation import metrics, report, score_files, sweep
from gpusearch.evaluation.accuracy import binomial, bootstrap, identification, impostors
from gpusearch.evaluation.accuracy.bootstrap import Bootstrap
from gpusearch.evaluation.accuracy.curves import GRID, Curve, choose_edges
from gpusearch.evaluation.accuracy.impostors import FINE_GRID
from gpusearch.evaluation.accuracy.pairs import Pairs
from gpusearch.evaluation.truth import Truth


@pytest.fixture(autouse=True)
def _time_few_probes(monkeypatch):
    monkeypatch.setattr(sweep, "TIMED_PROBES", 1)


def evaluate(*arguments, **options):
    return gs.evaluate(*arguments, **{"device": "cpu", "threads": 1} | options)


def noisy(templates, share, **labels):
    """Other samples, with a share of their bits flipped. Their ids are p0, p1, ..."""
    codes, masks = templates.unpack()
    codes ^= np.random.default_rng(5).random(codes.shape) < np.reshape(share, (-1, 1, 1, 1))
    ids = [f"p{number}" for number in range(len(codes))]
    labels = {"ids": ids, "subjects": templates.subjects, "eyes": templates.eyes} | labels
    return gs.Templates.from_arrays(codes, masks, **labels)


def curve(mated, others, targets=()):
    """Each score is another subject's."""
    mated, others = np.float32(mated), np.float32(others)
    draws = Bootstrap(np.arange(max(len(mated), len(others))), seed=0)
    edges = choose_edges(mated, others, targets)
    counts = draws.histogram(np.arange(len(others)), others, edges)
    return Curve(draws, edges, np.arange(len(mated)), mated, counts)


def plain_eer(genuine, impostor):
    """FVC2000's, from every distinct score."""
    scores = np.r_[-np.inf, np.union1d(genuine, impostor)]
    fmr = np.sort(impostor).searchsorted(scores, "right") / len(impostor)
    fnmr = (len(genuine) - np.sort(genuine).searchsorted(scores, "right")) / len(genuine)
    last = np.flatnonzero(fmr <= fnmr)[-1]
    return min((fmr + fnmr)[last : last + 1 + (fmr[last] != fnmr[last])]) / 2


@pytest.mark.parametrize(
    ("mated", "others", "eer"),
    [
        ([0.1, 0.2], [0.4, 0.5], 0),
        ([0.1, 0.2, 0.3, 0.45], [0.4, 0.5, 0.5, 0.5], 1 / 4),  # At 0.4, one error of each kind.
        ([0.1, 0.45], [0.4, 0.5, 0.5, 0.5, 0.5], (1 / 5 + 0) / 2),  # At 0.45 the rates cross.
        ([0.3, 0.3], [0.3, 0.3], 1 / 2),
        ([0.5], [0.1], 1),
    ],
)
def test_the_eer_by_hand(mated, others, eer):
    assert curve(mated, others).equal_error()[0].value == pytest.approx(eer)


def test_binning_does_not_change_the_eer():
    random = np.random.default_rng(0)
    mated, others = np.float32([random.normal(0.4, 0.03, 9000), random.normal(0.46, 0.01, 9000)])
    assert curve(mated, others).equal_error()[0].value == pytest.approx(plain_eer(mated, others))


def test_operating_points_by_hand():
    others = [0.30005, 0.31005, 0.32005, 0.33005] + [0.45] * 296
    mated = [0.1, 0.2, 0.305, 0.33004, 0.33005, np.inf]  # The last found no comparable mate.
    tradeoff = curve(mated, others, (0.01, 0.001))

    point = tradeoff.at(0.01, None)
    assert (point.false_matches, point.misses, point.extrapolated) == (3, 2, False)
    assert point.miss_rate.value == 2 / 6
    assert np.float32(0.33004) <= point.threshold < np.float32(0.33005)

    point = tradeoff.at(0.001, None)
    assert (point.false_matches, point.misses, point.extrapolated) == (0, 4, True)
    assert tradeoff.det().resolution == 3 / 300


def test_an_extrapolated_threshold_is_where_the_rate_really_is():
    model = binomial.Binomial(0.5, 249, 7, 7)
    scores = np.linspace(0.2, 0.6, 4001)
    others = np.interp((np.arange(1000) + 1) / 1000, model.share_below(scores, 7), scores)
    point = curve([0.1], others, [1e-6]).at(1e-6, model)
    assert point.extrapolated
    assert 0.7e-6 < model.share_below(point.threshold, 7) < 1.1e-6


def test_ranks_and_the_cmc_by_hand():
    owners, is_mate = np.array([0, 0, 0, 2, 2, 3]), np.array([0, 1, 1, 1, 0, 0], bool)
    ranks = metrics.mate_ranks(owners, is_mate, 4)
    assert ranks.tolist() == [2, 0, 1, 0]
    assert metrics.cmc(ranks, 3) == [0.25, 0.5, 0.5]


@pytest.mark.parametrize("most_groups", [50, 1000])
def test_intervals_are_over_subjects(monkeypatch, most_groups):
    monkeypatch.setattr(bootstrap, "MOST_GROUPS", most_groups)
    probes = np.arange(2000)
    is_error = probes < 400

    def width(subjects):
        low, high = Bootstrap(subjects, seed=0).rate(probes, is_error).interval
        return high - low

    assert width(probes) == pytest.approx(3.92 * (0.16 / 2000) ** 0.5, rel=0.25)
    assert width(probes // 20) == pytest.approx(3.92 * (0.16 / 100) ** 0.5, rel=0.25)


def test_no_error_is_no_certainty():
    probes, none = np.arange(100), np.zeros(100, bool)
    interval = Bootstrap(probes, seed=0).rate(probes, none).interval
    assert interval == (0, pytest.approx(1 - 0.025 ** (1 / 100)))
    assert Bootstrap(none, seed=0).rate(probes, none).interval is None


def test_the_fit_recovers_a_binomial_and_its_shifts():
    scores = np.random.default_rng(0).binomial(249, 0.5, (50_000, 7)) / 249
    once = np.bincount(FINE_GRID.searchsorted(scores[:, 0]), minlength=len(FINE_GRID) + 1)
    model = binomial.fit(FINE_GRID, once, scores.min(axis=1).mean(), shifts=21)
    assert model.degrees_of_freedom == pytest.approx(249, rel=0.02)
    assert model.effective_shifts == pytest.approx(7, rel=0.05)


def test_unmasked_short_codes_have_daugmans_statistics(make_gallery):
    population = gs.Population("short", masked=False)
    gallery = make_gallery(population.templates(range(300)))
    probes = population.templates(range(100), sample=1)
    pairs = evaluate(gallery, probes, score="raw", max_shift=3).accuracy.verification
    assert pairs.model.degrees_of_freedom == pytest.approx(249, rel=0.05)
    assert pairs.impostor.mean == pytest.approx(0.458, abs=0.003)


@pytest.fixture
def crowd(make_gallery):
    """Eyes enrolled twice, distractors, deleted rows, strangers, and a probe with no bits."""
    subjects = [f"s{number % 30}" for number in range(40)] + [""] * 5
    enrolled = random_templates(45, subjects=subjects)
    gallery = make_gallery(enrolled, shard_rows=16)
    gallery.delete([enrolled.ids[row] for row in (2, 17, 44)])
    probes = noisy(enrolled[:30], np.linspace(0.1, 0.5, 30))
    probes.masks[4] = 0
    strangers = random_templates(6, seed=1, subjects=list("uvwxyz"))
    live = enrolled[np.setdiff1d(range(45), (2, 17, 44))]
    return gallery, live, gs.Templates.concatenate([probes, strangers])


def split(live, probes, **options):
    """For each probe, its candidates among its mates, and among the others."""
    subject_of = dict(zip(live.ids, live.subjects, strict=True))
    rankings = list(zip(probes.subjects, brute_force(live, probes, **options), strict=True))
    return (
        [[c for c in found if (subject_of[c[0]] == subject) == kind] for subject, found in rankings]
        for kind in (True, False)
    )


def scores_of(rankings):
    return np.float32([candidate[1] for ranking in rankings for candidate in ranking])


def histogram(rankings):
    return np.bincount(GRID.searchsorted(scores_of(rankings)), minlength=len(GRID) + 1).tolist()


@pytest.mark.parametrize(("device", "rule"), [("cpu", "sqrt"), ("reference", "linear")])
def test_pairs_agree_with_brute_force(crowd, monkeypatch, device, rule):
    monkeypatch.setattr("gpusearch.scoring._BATCH_BYTES", 10_000)  # Several batches of probes.
    gallery, live, probes = crowd
    mates, others = split(live, probes, score=rule)
    genuine, impostor = scores_of(mates), scores_of(others)

    accuracy = evaluate(gallery, probes, device=device, score=rule).accuracy

    pairs = accuracy.verification
    assert (pairs.genuine.counts, pairs.impostor.counts) == (histogram(mates), histogram(others))
    assert pairs.unshifted.counts == histogram([*split(live, probes, score=rule, max_shift=0)][1])
    assert pairs.eer.value == pytest.approx(plain_eer(genuine, impostor))
    spread = np.sqrt((genuine.var() + impostor.var()) / 2)
    assert pairs.d_prime.value == pytest.approx((impostor.mean() - genuine.mean()) / spread, 1e-3)
    assert pairs.points[0].misses == np.sum(genuine >= np.sort(impostor)[len(impostor) // 100])
    assert [point.extrapolated for point in pairs.points] == [False, True, True, True, True]
    assert (accuracy.failures.genuine_pairs, accuracy.failures.impostor_pairs) == (2, 40)
    for table in pairs.by_overlap:
        found = [c for ranking in [*split(live, probes, score=table.score)][1] for c in ranking]
        bits, scores = np.array([c[3] for c in found]), np.float32([c[1] for c in found])
        within = np.array([(bits >= least) & (bits <= most) for least, most in table.bits], int)
        assert table.pairs == within.sum(axis=1).tolist()
        assert (
            table.false_matches == ((scores <= np.float32([table.criteria]).T) @ within.T).tolist()
        )


@pytest.mark.parametrize("fewest_strangers", [7, 8])
def test_searches_agree_with_brute_force(crowd, monkeypatch, fewest_strangers):
    monkeypatch.setattr(identification, "FEWEST_STRANGERS", fewest_strangers)
    monkeypatch.setattr(identification, "FPIRS", (0.5,))
    gallery, live, probes = crowd
    own, other = (
        np.array([r[0][1] if r else np.inf for r in kind]) for kind in split(live, probes)
    )
    is_mated = np.isin(probes.subjects, live.subjects)
    is_non_mated = ~is_mated | (fewest_strangers == 8)  # The deleted mate makes a seventh stranger.

    evaluation = evaluate(gallery, probes, ranks=5)

    accuracy, count = evaluation.accuracy, is_non_mated.sum()
    assert accuracy.open_set.non_mated_searches == count == {7: 7, 8: 36}[fewest_strangers]
    (point,), (decision,) = accuracy.open_set.points, accuracy.open_set.decisions
    fnir = np.mean(own[is_mated] >= np.sort(other[is_non_mated])[count // 2])
    assert (point.miss_rate.value, point.false_matches) == (fnir, count // 2)
    with gs.Searcher(gallery, device="cpu") as searcher:
        limits = [ranking.threshold for ranking in searcher.identify(probes, fpir=0.5)]
    assert decision.misses == np.sum((own > limits)[is_mated])
    assert decision.false_matches == np.sum((other <= limits)[is_non_mated])
    cmc = [hit.value for hit in accuracy.closed_set.cmc]
    assert cmc == pytest.approx(evaluation.exact.settings[0].cmc)
    assert accuracy.closed_set.rank_1.value == np.mean((own < other)[is_mated])
    assert [case.mate_score for case in accuracy.worst_misses[:3]] == [
        None,
        *np.sort(own[is_mated])[:-4:-1][1:],
    ]
    assert accuracy.worst_misses[0].note == "too few bits to compare"
    assert [case.other_score for case in accuracy.worst_false_matches] == sorted(other)[:-1]


def test_label_errors_head_the_worst_cases(make_gallery):
    enrolled = random_templates(
        20, subjects=[f"s{n // 2}" for n in range(20)], eyes=["L", "R"] * 10
    )
    subjects, eyes = list(enrolled.subjects), list(enrolled.eyes)
    subjects[4], eyes[9] = "s7", "L"

    probes = noisy(enrolled, 0.1, subjects=subjects, eyes=eyes)
    accuracy = evaluate(make_gallery(enrolled), probes).accuracy

    for cases in accuracy.worst_misses, accuracy.worst_false_matches:
        assert {(case.probe, case.mate, case.other, case.note) for case in cases[:2]} == {
            ("p4", "t0-14", "t0-4", "one eye under two labels?"),
            ("p9", "t0-8", "t0-9", "left and right swapped?"),
        }
        assert not any(case.note for case in cases[2:])


def test_memory_does_not_grow_with_the_pairs(make_gallery, monkeypatch):
    enrolled = random_templates(4000, subjects=[f"s{number}" for number in range(4000)])
    probes, peaks = noisy(enrolled[:200], 0.1), []
    monkeypatch.setattr(cpu, "CpuBackend", partial(cpu.CpuBackend, edge_scan=False))  # No tiles.
    draws = Bootstrap(probes.column("subjects"), seed=0)
    for size in 200, 4000:
        with gs.Searcher(make_gallery(enrolled[:size]), device="cpu", threads=1) as searcher:
            pairs = Pairs(searcher.refresh(), Truth(searcher.gallery.snapshot(), probes))
            sample = pairs.sample(1000, 0, lambda share: None)
            tracemalloc.start()
            counted = impostors.count(pairs, draws, GRID, sample, repeat(lambda share: None))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert (len(sample) <= 1000, counted.best.sum()) == (True, 200 * (size - 1))
    assert peaks[1] - peaks[0] < 200 * 4000  # Not a byte for each pair.


def test_score_files_hold_the_scores_as_similarities(crowd, tmp_path):
    gallery, live, probes = crowd
    ids = ['=a b,"c"\n', "-é", *probes.ids[2:]]
    accuracy = evaluate(gallery, probes.with_labels(ids=ids), out=tmp_path).accuracy

    def words(name):  # As pyeer splits them.
        return [line.split(" ") for line in (tmp_path / name).read_text("ascii").splitlines()]

    two_columns = np.loadtxt(tmp_path / "bob_measure.txt")
    labelled = list(csv.DictReader((tmp_path / "bob_bio.csv").read_text("ascii").splitlines()))
    for rankings, name, sign in zip(
        split(live, probes), ("genuine", "impostor"), (1, -1), strict=True
    ):
        expected = pytest.approx(np.sort(1 - scores_of(rankings).astype(float)), abs=1e-9)
        assert sorted(float(line[-1]) for line in words(f"pyeer_{name}.txt")) == expected
        assert sorted(two_columns[two_columns[:, 0] == sign, 1]) == expected
        rows = (
            r for r in labelled if (r["probe_subject_id"] == r["bio_ref_subject_id"]) == (sign > 0)
        )
        assert sorted(float(row["score"]) for row in rows) == expected
    assert {unquote(row["probe_template_id"]) for row in labelled} == set(ids) - {"p4"}
    assert all(row["probe_template_id"][0] not in "=+-@" for row in labelled)

    mates, candidates = dict(words("pyeer_mates.txt")), words("pyeer_candidates.txt")
    found = sum(mates[probe] == name for probe, name, _ in candidates)
    assert found / len(mates) == accuracy.closed_set.cmc[-1].value


def test_the_sample_of_impostors_is_bounded_and_seeded(crowd, monkeypatch):
    monkeypatch.setattr(accuracy_study, "SAMPLED_PAIRS", 400)
    gallery, _, probes = crowd
    first, again, other = (
        evaluate(gallery, probes, impostor_scores=100, seed=seed).accuracy for seed in (0, 0, 1)
    )
    assert len(first.scores.impostor) == 100
    assert first == again
    assert np.array_equal(first.scores.impostor, again.scores.impostor)
    assert not np.array_equal(first.scores.impostor, other.scores.impostor)
    assert first.verification.impostor.counts == other.verification.impostor.counts


def degenerate_cases():
    one, few = random_templates(1, subjects=["a"]), random_templates(3, subjects=list("abc"))
    codes, masks = random_bits(12)
    alike = gs.Templates.from_arrays(codes[[0] * 12], masks | True, subjects=list("abcdefghijkl"))
    blind = noisy(few, 0.1)
    blind.masks[:] = 0
    yield pytest.param(one, noisy(one, 0.1), id="one eye")
    yield pytest.param(few, noisy(few[:1], 0.1), id="one probe")
    yield pytest.param(few, blind, id="no comparable pair")
    yield pytest.param(alike, noisy(alike[:1], 0.1)[[0] * 12], id="one score")
    yield pytest.param(few, noisy(few, 1), id="inverted mates")


@pytest.mark.parametrize(("enrolled", "probes"), list(degenerate_cases()))
def test_little_data_still_gives_a_sound_report(make_gallery, tmp_path, enrolled, probes):
    enrolled = enrolled.with_labels(captured=["2020-01-01"] * len(enrolled))
    probes = probes.with_labels(captured=[f"{2020 + n}-01-01" for n in range(len(probes))])
    evaluate(make_gallery(enrolled), probes, out=tmp_path, max_shift=0)

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"\b(nan|inf|None)\b", page)
    assert all(len(ElementTree.fromstring(svg)) for svg in re.findall("<svg.*?</svg>", page))
    json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)


def test_failures_are_counted_and_listed(run):
    run("synth", "trial", "--count", 30, "--probes", 9)
    Path("broken.h5").write_text("no")
    skipping = "broken.h5", "--skip-failed"
    run("enroll", "trial/gallery", "trial/strangers.h5", *skipping, "--rejects", "rejects.csv")
    command = "evaluate", "trial/gallery", "trial/mates.h5", *skipping, "--enroll-rejects"

    assert "Failures to enrol: 1." in run(*command, "rejects.csv").out

    figures = {row["figure"]: row for row in rows_of(Path("evaluation/accuracy.csv").read_text())}
    assert (float(figures["fte"]["value"]), float(figures["fta"]["value"])) == (1 / 40, 1 / 10)
    assert float(figures["cmc"]["value"]) == 1
    assert float(figures["cmc"]["with_failures"]) == pytest.approx(39 / 40 * 9 / 10)
    left_out = rows_of(Path("evaluation/left_out.csv").read_text())
    assert [row["cause"] for row in left_out] == ["failed", "failed to enrol"]
    for wrong in "broken.h5", "trial/mates.h5", "absent.csv":
        (line,) = run(*command, wrong, status=1).err.splitlines()
        assert wrong in line


def test_a_report_is_replaced_whole_or_not_at_all(crowd, tmp_path, monkeypatch):
    gallery, _, probes = crowd
    out = tmp_path / "out"

    def contents():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    def interrupt(*_):
        raise KeyboardInterrupt

    evaluate(gallery, probes, out=out)
    before = contents()
    for module, name in (report, "page"), (score_files, "_lines"):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, interrupt)
            with pytest.raises(KeyboardInterrupt):
                evaluate(gallery, probes[:9], out=out)
        assert contents() == before

    assert evaluate(gallery, probes, out=out, accuracy=False).accuracy is None
    assert len(contents()) == 6
    (out / "accuracy.csv").write_text("mine")  # That report did not write one.
    with pytest.raises(gs.InputError, match="is not from an evaluation"):
        evaluate(gallery, probes, out=out)
