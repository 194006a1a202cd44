import json

import numpy as np
import pytest
from scipy.stats import norm

import gpusearch as gs
from gpusearch import fusion
from gpusearch.fusion import machines, rvm, storage

NAN = np.nan


def distances(genuine=150, impostor=1200, *, seed=0):
    """Two sources, each of which fails on a tenth of the mates."""
    random = np.random.default_rng(seed)
    mates = random.normal(0.25, 0.04, (genuine, 2))
    mates[random.random(mates.shape) < 0.1] = 0.45
    return mates, random.normal(0.45, 0.015, (impostor, 2))


@pytest.fixture(scope="module", params=fusion.TRAINED)
def trained(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machines, "BATCH", 600)
        return fusion.train(request.param, *distances(), conditions={"score": "sqrt"})


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mean", 0.3), ("min", 0.2), ("max", 0.4), ("weighted:3,1", 0.25)],
)
def test_untrained_rules_fall_back_on_the_sources_that_are_there(name, expected):
    fused = fusion.rule(name).fuse([[0.2, 0.4], [NAN, 0.4], [0.2, NAN], [NAN, NAN]])
    np.testing.assert_allclose(fused, [expected, 0.4, 0.2, NAN])


def test_a_trained_rule_beats_either_source_on_new_scores(trained):
    mates, others = distances(1000, 5000, seed=1)
    alone = (mates >= others.min(axis=0)).mean(axis=0)
    assert (trained.fuse(mates) >= trained.fuse(others).min()).mean() < alone.min() / 2


def test_scores_beyond_those_of_training_keep_their_side(trained):
    perfect, far, one_eye, nothing = trained.fuse([[-0.1, 0], [0.9, 5], [NAN, 0.2], [NAN, NAN]])
    assert perfect < 0 < far
    assert one_eye < 0
    assert np.isnan(nothing)


@pytest.mark.parametrize("width", [0.002, 0.1])
def test_least_bounds_every_score_in_a_box(trained, width):
    random = np.random.default_rng(0)
    low = random.uniform(0.1, 0.5, (3000, 2))
    low[::5, 0] = low[1::5, 1] = NAN
    inside = trained.fuse(low + width * random.random((10, *low.shape)))
    assert (trained.least(low, low + width) <= inside + 1e-9).all()


def test_a_score_does_not_depend_on_its_batch(trained):
    scores = distances()[0][:20]
    assert trained.fuse(scores).tolist() == [trained.fuse(row).item() for row in scores]


def test_a_saved_rule_is_the_same_rule(trained, tmp_path):
    fusion.save(trained, path := tmp_path / "rule.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    loaded, scores = fusion.rule(str(path)), np.concatenate(distances())
    assert (loaded.name, loaded.conditions) == (trained.name, {"score": "sqrt"})
    assert loaded.fuse(scores).tolist() == trained.fuse(scores).tolist()
    with pytest.raises(gs.InputError, match="exists"):
        fusion.save(trained, path)


def stored(tmp_path, name, model, **changes):
    """A file of version 1, as docs/fusion.md specifies it."""
    document = {"format": "gpusearch-fusion", "version": 1, "name": name, "model": model}
    document |= {
        "similarities": False,
        "conditions": {},
        "closest": [0],
        "farthest": [2],
        **changes,
    }
    document["checksum"] = storage._checksum(document)
    (path := tmp_path / "rule.json").write_text(json.dumps(document))
    return path


MACHINES = {"machines": [{"vectors": [0], "weights": [4], "bias": -1, "width": 2}], "shares": [1]}
MIXTURES = {
    "genuine": {"shares": [1], "means": [[0]], "spreads": [[1]]},
    "impostor": {"shares": [0.25, 0.75], "means": [[2], [3]], "spreads": [[1], [2]]},
}


def test_files_of_version_1_keep_their_meaning(tmp_path):
    path = stored(tmp_path, "rvm", MACHINES)
    assert json.loads(path.read_text())["checksum"].startswith("0a1d034fa8d56f27")
    assert fusion.load(path).fuse([7]) == pytest.approx(1 - 4 * np.exp(-0.5))
    odds = (0.25 * norm.pdf(1, 2, 1) + 0.75 * norm.pdf(1, 3, 2)) / norm.pdf(1)
    assert fusion.load(stored(tmp_path, "llr", MIXTURES)).fuse([1]) == pytest.approx(np.log(odds))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bias": -1', '"bias": -2', "checksum"),
        ('"version": 1', '"version": 2', "upgrade"),
        ('"version": 1', '"version": "1"', "damaged"),
        ("gpusearch-fusion", "other", "no fusion model"),
        ('"}', "", "damaged"),
    ],
)
def test_a_changed_file_is_refused(tmp_path, old, new, message):
    path = stored(tmp_path, "rvm", MACHINES)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(gs.InputError, match=f"rule.json .*{message}"):
        fusion.load(path)


@pytest.mark.parametrize(
    ("name", "model", "changes"),
    [
        ("llr", MACHINES, {}),
        ("svm", MACHINES, {}),
        ("rvm", MACHINES | {"shares": [1, 1]}, {}),
        ("rvm", MACHINES, {"closest": [NAN]}),
        ("llr", MIXTURES, {"closest": [0, 0], "farthest": [1, 1]}),
        ("llr", MIXTURES | {"genuine": MIXTURES["genuine"] | {"spreads": [[0]]}}, {}),
    ],
)
def test_a_file_that_makes_no_sense_is_refused(tmp_path, name, model, changes):
    with pytest.raises(gs.InputError, match="damaged"):
        fusion.load(stored(tmp_path, name, model, **changes))


@pytest.mark.parametrize("name", ["llr", "igrvm"])
def test_whole_numbered_similarities_with_gaps_from_three_sources(name):
    random = np.random.default_rng(0)
    mates, others = random.poisson([40, 60, 400], (60, 3)), random.poisson([5, 5, 90], (300, 3))
    gappy = np.where(random.random(others.shape) < 0.3, NAN, others)
    rule = fusion.train(name, mates, gappy, similarities=True)
    assert rule.fuse(mates).min() > 0 > rule.fuse(others).max()


def test_models_recover_the_true_odds():
    random = np.random.default_rng(0)
    mates, others = random.normal(-1, 1, 2000), random.normal(1, 1, 2000)
    at = np.linspace(-1, 1, 5)
    machine, _ = rvm.fit(mates, others, 1.5)
    np.testing.assert_allclose(machine.log_odds(at), -2 * at, atol=0.3)
    assert len(machine.vectors) <= 6
    ratio = fusion.train("llr", mates[:, None], others[:, None])
    np.testing.assert_allclose(ratio.fuse(at[:, None]), 2 * at, atol=0.15)


@pytest.mark.parametrize("name", ["irvm", "grvm", "igrvm"])
def test_variants_see_every_score_but_never_all_at_once(name, monkeypatch):
    seen = []
    monkeypatch.setattr(machines, "BATCH", 500)
    monkeypatch.setattr(machines, "fit", lambda g, i, w: seen.append(i) or rvm.fit(g, i, w))
    mates, others = distances(30, 1500)
    fusion.train(name, mates[:, :1], others[:, :1])
    assert set(np.concatenate(seen)) == set(others[:, 0])
    assert max(map(len, seen)) < 550


def test_weights_favour_the_better_source():
    mates, others = distances()
    mates[:, 1] = others[:150, 1] - 0.01
    assert fusion.decidability_weights(mates, others)[0] > 0.7
    weighted = fusion.train("rvm", *distances(30, 100), weights=[9, 1])
    assert weighted.fuse([0.2, 0.45]) < 0 < weighted.fuse([0.45, 0.2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, i: fusion.train("svm", g, i), "can be trained are llr"),
        (lambda g, i: fusion.train("llr", i, g), "similarities=True"),
        (lambda g, i: fusion.train("llr", g[:9], i), "10 genuine scores"),
        (lambda g, i: fusion.train("llr", g, i[:, :1]), r"shape \(n, 2\)"),
        (lambda g, i: fusion.train("llr", g[:, 0], i[:, 0]), r"\(n, sources\)"),
        (lambda g, i: fusion.train("llr", g, np.ones_like(i)), "all the same"),
        (lambda g, i: fusion.train("llr", g, i, weights=[1, 2]), "no weights"),
        (lambda g, i: fusion.train("rvm", g, i, weights=[1]), "for each source"),
        (lambda g, i: fusion.Mean().fuse([[np.inf, 0]]), "NaN"),
        (lambda g, i: fusion.Mean().fuse([["a", 0]]), "numbers"),
        (lambda g, i: fusion.rule("weighted"), "weighted:0.6,0.4"),
        (lambda g, i: fusion.rule("weighted:1,-1"), "positive"),
        (lambda g, i: fusion.rule("igrvm"), "trained first"),
        (lambda g, i: fusion.rule("median"), "mean, min, max"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(gs.InputError, match=message):
        mistake(*distances())


def test_only_the_ratio_of_weights_matters():
    assert fusion.rule("weighted:1e308,1e308").fuse([0.25, 0.75]) == 0.5
