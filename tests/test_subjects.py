import itertools

import numpy as np
import pytest
from helpers import brute_force, random_bits, random_templates

import gpusearch as gs
from gpusearch import fusion
from gpusearch.scoring import Matcher
from gpusearch.search.resident import Resident
from gpusearch.subjects import identify_subjects, loners, person, ranking, roster
from gpusearch.subjects.rule import conditions

SHAPE = 4, 16, 2


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(ranking, "FIRST_ROWS", 8)
    monkeypatch.setattr(ranking, "GROWTH", 2)


class Wave(fusion.Fusion):
    """A user's rule, which neither rises nor has a bound."""

    def fuse(self, scores):
        return np.sin(60 * fusion.Mean().fuse(scores))


def banded(name):
    """Trained on mates in two bands with strangers between, so that it is far from monotonic."""
    random = np.random.default_rng(0)
    mates = random.normal(random.choice([0.1, 0.38], (80, 2)), 0.01)
    others = random.normal(random.choice([0.3, 0.45, 0.45], (240, 2)), 0.02)
    rule = fusion.train(name, mates, others)
    assert rule.fuse([0.38, 0.38]) < rule.fuse([0.3, 0.3])
    return rule


def subjects_by_brute_force(enrolled, probes, pairs, rule):
    """For each person: (subject or id, fused score, id of each eye's closest), closest first."""

    def group(templates):
        groups = {}
        for name, subject, eye in zip(
            templates.ids, templates.subjects, templates.eyes, strict=True
        ):
            groups.setdefault(subject or name, []).append((name, eye))
        return groups

    rankings = {}
    for who, samples in group(probes).items():
        found = []
        for subject, templates in group(enrolled).items():
            best = {}
            for (name, eye), (probe, its_eye) in itertools.product(templates, samples):
                if (probe, name) in pairs and {eye, its_eye} != {"L", "R"}:
                    side, score = eye and its_eye, pairs[probe, name]
                    if score < best.get(side, [np.inf])[0]:
                        best[side] = score, name
            (left, right, alone), ids = zip(
                *(best.get(side, (np.nan, None)) for side in ("L", "R", "")), strict=True
            )
            both, *either = rule.fuse([[left, right], [alone, np.nan], [np.nan, alone]])
            if best:
                found.append((subject, float(np.float32(np.fmin(both, max(either)))), ids))
        rankings[who] = sorted(found, key=lambda entry: entry[1])
    return rankings


def plainly(found):
    def entry(c):
        ids = tuple(eye and eye.id for eye in (c.left, c.right, c.unlabelled))
        return c.subject or c.closest.id, c.score, ids

    return {ranking.probe: list(map(entry, ranking)) for ranking in found}


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """Every awkward case at once, over several shards. Returns what brute force needs too."""
    random = np.random.default_rng(1)
    codes, masks = random_bits(254, SHAPE)
    subjects = [f"s{n}" * (1 + n % 9) if n < 75 else "" for n in random.integers(80, size=240)]
    eyes = list(random.choice(["L", "R", ""], 240, p=[0.47, 0.47, 0.06]))
    masks[:240:9, 1:] = masks[241, :1] = False  # These are not comparable with each other.
    masks[243] = masks[253] = False
    for first, name in (230, "twin b"), (10, "twin a"), (122, "twin c"):  # They tie.
        codes[first : first + 2], masks[first : first + 2] = codes[244:246], True
        subjects[first : first + 2], eyes[first : first + 2] = [name] * 2, "LR"
    everyone = gs.Templates.from_arrays(
        codes,
        masks,
        subjects=[*subjects, *"aabbccddddde", "", "f"],
        eyes=[*eyes, *"LRLRLRLLRR", "", "R", "", "L"],
    )
    enrolled, probes = everyone[:240], everyone[240:]
    folder = tmp_path_factory.mktemp("crowd") / "gallery"
    gallery = gs.Gallery.create(folder, layout=enrolled.layout, shard_rows=70)
    gallery.enroll(enrolled)
    gallery.delete(enrolled.ids[3::13])
    live = enrolled[np.arange(240) % 13 != 3]
    pairs = {
        (probe, name): score
        for probe, row in zip(probes.ids, brute_force(live, probes), strict=True)
        for name, score, *_ in row
    }
    return gallery, live, probes, pairs


@pytest.mark.parametrize("name", ["mean", "min", "max", "weighted:4,1", "llr", "igrvm", "wave"])
def test_ranking_is_that_of_brute_force(crowd, name):
    gallery, live, probes, pairs = crowd
    rule = (
        Wave() if name == "wave" else banded(name) if name in fusion.TRAINED else fusion.rule(name)
    )
    expected = subjects_by_brute_force(live, probes, pairs, rule)
    searcher = gs.Searcher(gallery, device="cpu", score="sqrt")
    assert expected["f"] == []
    for k in 1, 2, 7, 1000:
        found = identify_subjects(searcher, probes, fusion=rule, k=k)
        assert list(plainly(found).items()) == [(who, all[:k]) for who, all in expected.items()]
    matches = identify_subjects(searcher, probes, fusion=rule, k=None, fpir=0.9)
    everyone = identify_subjects(searcher, probes, fusion=rule, k=1000, fpir=0.9)
    assert matches == [ranking.matches for ranking in everyone]
    cut = expected["a"][4][1]
    found = identify_subjects(searcher, probes, fusion=rule, k=None, threshold=cut)
    assert plainly(found) == {who: [e for e in all if e[1] <= cut] for who, all in expected.items()}


@pytest.mark.parametrize("name", ["llr", "igrvm"])
def test_scoring_those_who_may_lack_an_eye_first_changes_nothing(crowd, monkeypatch, name):
    gallery, live, probes, pairs = crowd
    monkeypatch.setattr(loners, "FEW", 1)
    scores = np.random.default_rng(0).normal([[[0.2]], [[0.45]]], 0.04, (2, 100, 2))
    for rule in banded(name), fusion.train(name, *scores):
        expected = subjects_by_brute_force(live, probes, pairs, rule)
        for k in 1, 7, 30:
            found = identify_subjects(gs.Searcher(gallery, device="cpu"), probes, fusion=rule, k=k)
            assert plainly(found) == {who: all[:k] for who, all in expected.items()}


def test_whoever_is_not_a_loner_has_both_eyes_and_no_other(make_gallery, monkeypatch):
    monkeypatch.setattr(loners, "FEW", 1)
    random, (codes, _) = np.random.default_rng(0), random_bits(620, (3, 16, 2))
    # Each ring is usable along one arc, so that overlaps come as near to nothing as they can.
    arcs = (np.arange(16) + random.integers(16, size=(620, 1, 1))) % 16
    masks = (arcs < random.integers(6, 17, (620, 3, 1)))[..., None].repeat(2, axis=3)
    eyes = ["" if row % 41 == 0 < row < 600 else "LR"[row % 2] for row in range(620)]
    everyone = gs.Templates.from_arrays(codes, masks, subjects=np.arange(620) // 2, eyes=eyes)
    resident = gs.Searcher(make_gallery(everyone[:600]), device="cpu", min_bits=20).refresh()
    spared = lacking = 0
    for row in range(600, 620, 2):
        one = person.Person(resident, everyone[row : row + 2], np.array([0, 1]))
        has_both = (np.isnan(one.scores(np.arange(300))) == [False, False, True]).all(axis=1)
        rest = np.setdiff1d(np.arange(300), loners.few_loners(one))
        assert has_both[rest].all()
        spared, lacking = spared + len(rest), lacking + (~has_both).sum()
    assert min(spared, lacking) > 150


@pytest.mark.parametrize("device", ["reference", "cpu-edges"], indirect=True)
def test_devices_agree_and_ties_go_to_the_first_enrolled(crowd, device):
    gallery, _, probes, _ = crowd
    (found,) = identify_subjects(gs.Searcher(gallery, device=device), probes[4:6], k=2, fpir=0.1)
    assert [candidate.subject for candidate in found] == ["twin a", "twin c"]
    assert found[0].score == found[1].score < found[0].threshold


def test_batches_and_chunks_change_nothing(crowd, monkeypatch):
    gallery, _, probes, _ = crowd
    expected = identify_subjects(gs.Searcher(gallery, device="cpu"), probes)
    searcher = gs.Searcher(gallery.snapshot().folder, device="cpu")
    searcher.matcher.batch_size = 3  # One person has more.
    monkeypatch.setattr(person, "CAPACITY", 8)
    monkeypatch.setattr(ranking, "CAPACITY", 16)
    monkeypatch.setattr(roster, "CHUNK", 7)
    hash = roster._hash  # With the first seed, labels collide.
    monkeypatch.setattr(roster, "_hash", lambda labels, seed: hash(labels, seed) % (8 << 50 * seed))
    assert identify_subjects(searcher, probes) == expected


def test_a_subject_outside_both_eyes_top_k_is_found(make_gallery):
    codes, _ = random_bits(2, SHAPE)
    flips = [(10, 60)] * 20 + [(60, 10)] * 20 + [(11, 11)]  # Bits of the left and the right eye.
    changed = codes ^ (np.arange(128).reshape(SHAPE) < np.reshape(flips, (-1, 2, 1, 1, 1)))
    changed = changed.reshape(-1, *SHAPE)
    labels = {"subjects": np.arange(82) // 2, "eyes": ["L", "R"] * 41}
    gallery = make_gallery(gs.Templates.from_arrays(changed, changed | True, **labels))
    probes = gs.Templates.from_arrays(codes, codes | True, subjects=["x"] * 2, eyes=["L", "R"])
    searcher = gs.Searcher(gallery, device="cpu")

    assert all(c.subject != "40" for found in searcher.identify(probes, k=20) for c in found)
    assert identify_subjects(searcher, probes, k=1)[0][0].subject == "40"


def people(numbers, sample=0):
    eyes = [2 * number + side for number in numbers for side in (0, 1)]
    templates = gs.Population().templates(eyes, sample=sample)
    return templates.with_labels(
        subjects=[eye // 2 for eye in eyes], eyes=["L", "R"] * len(numbers)
    )


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """Person 0 has three samples of each eye, and person 1 only a left one."""
    gallery = gs.Gallery.create(tmp_path_factory.mktemp("town"), layout=gs.Population().layout)
    gallery.enroll([people(range(2000)), people([0], 5), people([0], 6)])
    gallery.delete(["eye-3-0"])
    return gs.Searcher(gallery, device="cpu")


def rows_scored(searcher, monkeypatch, **options):
    gathered, gather = [], Resident.gather
    with monkeypatch.context() as patch:
        patch.setattr(Resident, "gather", lambda r, rows: gathered.extend(rows) or gather(r, rows))
        identify_subjects(searcher, people([5000]), **options)
    return len(gathered)


def test_most_subjects_are_never_scored(town, monkeypatch):
    assert rows_scored(town, monkeypatch, k=1) < 600


def test_a_few_subjects_with_one_eye_do_not_make_llr_score_the_others(town, monkeypatch):
    scores = np.random.default_rng(0).normal([[[0.1]], [[0.45]]], [[[0.04]], [[0.02]]], (2, 200, 2))
    options = {"fusion": fusion.train("llr", *scores), "k": 1}
    few = rows_scored(town, monkeypatch, **options)
    monkeypatch.setattr(loners, "FEW", 0)
    assert 3 * few < rows_scored(town, monkeypatch, **options)


def test_thresholds_allow_for_eyes_and_samples(town):
    def thresholds(probes, **options):
        (found,) = identify_subjects(town, probes, k=2000, **options)
        return {candidate.subject: candidate.threshold for candidate in found}

    probes = people([5000])
    twice = probes[[0, 0]].with_labels(eyes=["L", "R"])
    both, left = thresholds(probes), thresholds(probes[0])
    assert both["2"] > both["0"] > both["1"] == left["2"] > left["0"]
    assert thresholds(twice, fusion="min")["2"] < left["2"]
    assert thresholds(probes, fusion="max")["2"] > both["2"]
    assert thresholds(probes[[0, 0, 0, 0, 1, 1, 1, 1]])["2"] < both["2"]
    assert thresholds(probes, fpir=1e-6)["2"] < both["2"]
    unlabelled = thresholds(probes[0].with_labels(eyes=[""]))["2"]
    assert unlabelled == pytest.approx(town.identify(probes[0])[0].threshold, abs=0.003)


@pytest.mark.parametrize("name", ["mean", "min", "max"])
def test_strangers_are_accepted_within_the_rate_and_mates_are_found(town, name):
    strangers = identify_subjects(town, people(range(5000, 5200)), fusion=name, k=None, fpir=0.3)
    assert 0 < sum(map(bool, strangers)) <= 60
    mates = identify_subjects(town, people(range(40), 1), fusion=name, k=None)
    assert sum([c.subject for c in found] == [found.probe] for found in mates) >= 36


def test_a_gallery_of_none_one_and_two_is_followed(tmp_path):
    gallery = gs.Gallery.create(tmp_path, layout=gs.Population().layout)
    searcher, probes = gs.Searcher(gallery, device="cpu"), people([1, 2], 1)

    def matched():
        return [[c.subject for c in found.matches] for found in identify_subjects(searcher, probes)]

    assert matched() == [[], []]
    gallery.enroll(people([1]))
    assert matched() == [["1"], []]
    gallery.enroll(people([2]))
    gallery.delete(["eye-2-0", "eye-3-0"])
    assert matched() == [[], ["2"]]
    assert identify_subjects(searcher, probes[:0]) == []


def test_with_no_labels_it_is_the_plain_search(make_gallery):
    searcher = gs.Searcher(make_gallery(random_templates(60)), device="cpu")
    probes = random_templates(3, seed=1)
    found = identify_subjects(searcher, probes)
    assert [[(c.subject, c.closest.id, c.score) for c in one] for one in found] == [
        [(None, c.id, c.score) for c in one] for one in searcher.identify(probes)
    ]


def test_a_rule_for_other_scores_is_refused(town):
    def refused(rule, message):
        with pytest.raises(gs.InputError, match=message):
            identify_subjects(town, people([1]), fusion=rule)

    scores = np.random.default_rng(0).normal([[[0.2]], [[0.45]]], 0.02, (2, 20, 2))
    raw, other = Matcher(town.gallery.layout, score="raw"), Matcher(gs.Layout(SHAPE))
    assert conditions(other) == {"score": "sqrt", "layout": "4x16x2 (unknown), 85 reference bits"}
    refused(fusion.train("llr", *scores, conditions=conditions(raw)), "search with --score raw")
    refused(fusion.train("llr", *scores, conditions=conditions(other)), "layout 4x16x2")
    refused(fusion.train("llr", *-scores, similarities=True), "similarities")
    refused("weighted:1,2,3", "two eyes")
