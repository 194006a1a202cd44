import json
import shutil

import numpy as np
import pytest
from helpers import rows_of
from test_subjects import people

import gpusearch as gs
from gpusearch import fusion
from gpusearch.subjects import identify_subjects
from gpusearch.subjects.evaluation import evaluate_subjects, pairs, report
from gpusearch.subjects.evaluation.study import is_missed


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """Thirty subjects visit twice, and two strangers once. Six left probes are of the wrong eye."""
    folder = tmp_path_factory.mktemp("evaluated")
    gallery = gs.Gallery.create(folder / "<b>", layout=gs.Population().layout)
    gallery.enroll(people(range(35)))
    spoilt = people(range(100, 106), 2)[::2].with_labels(subjects=range(6))
    second = people(range(30), 2)[[row for row in range(60) if row >= 12 or row % 2]]
    probes = [people([*range(30), 50, 51], 1), spoilt, second, people([34])[0]]
    evaluation = evaluate_subjects(
        gallery, gs.Templates.concatenate(probes), out=folder / "out", device="cpu"
    )
    return gallery, evaluation, folder / "out"


def test_rules_are_compared_on_pairs_within_halves(evaluated):
    _, evaluation, _ = evaluated
    assert (evaluation.subjects, evaluation.genuine_pairs) == (30, 60)
    assert evaluation.impostor_pairs == 60 * 14 + 2 * 15
    assert evaluation.fmrs == [0.1, 0.01]
    assert [rejection.name for rejection in evaluation.enrolled] == ["eye-68-0"]
    misses = {name: rule.misses[-1].errors for name, rule in evaluation.rules.items()}
    assert list(misses) == ["left", "right", "mean", "min", "max", "weighted", *fusion.TRAINED]
    assert misses["left"] == 6
    assert misses["mean"] == misses["min"] == misses["llr"] == 0 < misses["max"]


def test_the_folder_holds_the_figures_and_rules_that_work(evaluated):
    gallery, evaluation, out = evaluated
    summary = json.loads((out / "summary.json").read_text())
    assert summary["rules"]["left"]["misses"][-1]["rate"] == 0.1
    row = rows_of((out / "rules.csv").read_text())[1]
    assert [row[name] for name in ("rule", "fmr", "misses")] == ["left", "0.01", "6"]
    assert {row["rule"] for row in rows_of((out / "det.csv").read_text())} == set(evaluation.rules)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "Fusion rules: &lt;b&gt;" in page
    assert "Synthetic data" in page
    searcher = gs.Searcher(gallery, device="cpu")
    for name in fusion.TRAINED:
        path = out / summary["rules"][name]["fusion"]
        mate, stranger = identify_subjects(searcher, people([33, 70], 1), fusion=path, k=None)
        assert ([candidate.subject for candidate in mate], stranger) == (["33"], [])


def test_no_rule_is_tested_on_scores_that_trained_it(evaluated, monkeypatch):
    tested = []

    class Spy(fusion.Mean):
        def __init__(self, name, genuine, impostor, conditions):
            super().__init__()
            self.seen = set(map(tuple, np.concatenate([genuine, impostor])))

        def fuse(self, scores):
            assert self.seen.isdisjoint(map(tuple, scores))
            tested.extend(scores)
            return super().fuse(scores)

    monkeypatch.setattr(fusion, "train", Spy)
    evaluate_subjects(evaluated[0], people(range(30), 1), device="cpu")
    assert len(tested) == 30 * 15 * len(fusion.TRAINED)


def test_panels_bound_the_pairs_and_no_subject_crosses_halves(evaluated, monkeypatch):
    monkeypatch.setattr(pairs, "MOST_PAIRS", 200)
    resident = gs.Searcher(evaluated[0], device="cpu").refresh()
    scored = pairs.score_pairs(resident, people(range(30), 1), lambda share: None)
    assert (len(scored.scores), scored.is_genuine.sum()) == (30 * 5, 30)
    assert set(scored.subjects[scored.halves == 0]).isdisjoint(scored.subjects[scored.halves == 1])


def test_unlabelled_eyes_train_nothing_and_say_so(evaluated):
    probes = people(range(10), 1).with_labels(eyes=[""] * 20)
    evaluation = evaluate_subjects(evaluated[0], probes, device="cpu")
    assert list(evaluation.rules) == ["mean", "min", "max"]
    assert evaluation.rules["mean"].misses[0].errors == 0
    assert "nothing was fused" in report.page(evaluation)


def test_no_rule_is_lost_or_passed_off_as_a_later_reports(evaluated, tmp_path):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    gallery, few = evaluated[0], people(range(10), 1)
    before = contents(out := shutil.copytree(evaluated[2], tmp_path / "trained"))
    with pytest.raises(gs.InputError, match=r"fusion-llr\.json is from an earlier run"):
        evaluate_subjects(gallery, few, out=out, device="cpu")
    assert contents(out) == before
    assert evaluate_subjects(gallery, people(range(24), 1), out=out, device="cpu").models

    out = tmp_path / "few"
    assert not evaluate_subjects(gallery, few, out=out, device="cpu").models
    (out / "fusion-rvm.json").write_text("mine")
    with pytest.raises(gs.InputError, match="not from an evaluation"):
        evaluate_subjects(gallery, people(range(30), 1), out=out, device="cpu")


def test_ties_with_the_cut_and_pairs_with_no_score_are_missed():
    missed = is_missed(np.array([0, 1, 2, np.nan]), np.array([1, 2, 2, np.nan]), [0.1, 0.25, 0.75])
    assert missed.sum(axis=1).tolist() == [3, 2, 1]


def test_what_cannot_be_evaluated_is_refused(evaluated, tmp_path):
    def refused(probes, message, **options):
        with pytest.raises(gs.InputError, match=message):
            evaluate_subjects(evaluated[0], probes, device="cpu", **options)

    refused(people([60, 61], 1), "no probe has a like eye")
    refused(people([1, 2], 1), "more subjects")
    refused(people([1], 1).with_labels(subjects=["", ""]), "needs a subject")
    (tmp_path / "fusion-llr.json").write_text("mine")
    refused(people(range(30), 1), "not from an evaluation", out=tmp_path)
