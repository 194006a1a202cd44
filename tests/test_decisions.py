"""The default threshold, on synthetic eyes."""

import json
import pickle

import numpy as np
import pytest
from helpers import random_templates

import gpusearch as gs
from gpusearch.scoring import RULES
from gpusearch.search import fitting
from gpusearch.search.coarseness import correlation_areas
from gpusearch.search.cohort import cohort_rows
from gpusearch.search.impostors import ImpostorModel

EYES = gs.Population(seed=5)
STRANGERS = EYES.templates(range(50_000, 51_000))


def identify(gallery, probes, *, score=None, **options):
    with gs.Searcher(gallery, device="cpu", score=score) as searcher:
        return searcher.identify(probes, k=1, **options)


def accepted(found):
    return sum(bool(ranking.matches) for ranking in found)


def threshold(found):
    return np.median([ranking.threshold for ranking in found])


def unlabelled(templates):
    return templates.with_labels(subjects=[None] * len(templates))


def with_eyelids(templates, seed):
    """As when segmentation fails: a broad arch, much the same in every eye, left unmasked."""
    codes, masks = templates.unpack()
    widths = np.random.default_rng(seed).uniform(35, 55, (len(templates), 1, 1))
    height = abs(np.arange(128) - 64) / widths + np.arange(8)[:, None] / 40
    codes[height < 1] = (height > 0.5)[height < 1][:, None]
    return gs.Templates.from_arrays(codes, masks, ids=templates.ids, encoder=EYES.layout.encoder)


@pytest.mark.parametrize(("size", "expected"), [(1e3, 0.337), (1e6, 0.301), (1e9, 0.271)])
def test_the_binomial_gives_daugmans_thresholds(size, expected):
    # The expected values are from the incomplete beta function, which counts half a bit more.
    model = ImpostorModel(0.5, 0.5 / 249**0.5, area=1, shifts=7)
    (found,) = model.thresholds(1e-3 / size, np.array([model.spread]))
    assert found - 0.5 / 249 == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("size", [5, 60, 3000])
def test_strangers_are_accepted_no_more_often_than_asked(make_gallery, size):
    gallery = make_gallery(EYES.templates(range(size)))
    mates = EYES.templates(range(min(size, 200)), sample=1)
    for score in RULES:
        assert accepted(identify(gallery, STRANGERS, score=score, fpir=0.01)) <= 15
        assert accepted(identify(gallery, mates, score=score)) >= 0.8 * len(mates)


def test_raw_rejects_low_overlap_candidates_that_the_cohort_lacks(make_gallery):
    codes, masks = EYES.templates(range(4000)).unpack()
    plain = gs.Templates.from_arrays(codes, masks, encoder=EYES.layout.encoder)
    with gs.Searcher(make_gallery(plain), device="cpu") as searcher:
        cohort = {bytes(code) for code in searcher.refresh().calibration.cohort.codes}
    thin = [row for row in range(60) if bytes(plain.codes[row]) not in cohort]
    masks[thin] = np.arange(128)[:, None] < 16
    gallery = make_gallery(gs.Templates.from_arrays(codes, masks, encoder=EYES.layout.encoder))

    found = identify(gallery, STRANGERS, score="raw", fpir=0.01)

    assert np.median([ranking[0].bits for ranking in found]) <= 256, "they are the closest"
    assert accepted(found) <= 15
    gallery.delete(map(str, thin))
    clean_threshold = threshold(identify(gallery, STRANGERS, score="raw", fpir=0.01))
    assert threshold(found) == pytest.approx(clean_threshold, abs=0.005)


@pytest.mark.parametrize("score", RULES)
@pytest.mark.parametrize("size", [5, 200])
def test_a_threshold_is_where_the_chance_equals_the_rate(make_gallery, size, score):
    with gs.Searcher(make_gallery(EYES.templates(range(size))), device="cpu", score=score) as s:
        resident, probes = s.refresh(), STRANGERS[:8]
        query = resident.query(probes)
        risks = resident.calibration.risks(probes, resident.calibration.hits(query))
        rates = [0.3, 1e-3, 1e-7, 1e-12]
        thresholds = np.array([resident.calibration.thresholds(query, rate) for rate in rates]).T

    assert (np.diff(thresholds) < 0).all()
    if size > 5:  # A coarse member of a tiny gallery may cut a threshold short.
        for probe, scores in enumerate(thresholds):
            np.testing.assert_allclose(risks.chances(probe, scores), rates, rtol=0.1)


@pytest.mark.parametrize("norm", [None, "z", "t"])
@pytest.mark.parametrize("score", ["sqrt", "raw"])
def test_chances_agree_with_decisions(make_gallery, score, norm):
    probes = gs.Templates.concatenate([EYES.templates(range(30), sample=1), STRANGERS[:100]])
    with gs.Searcher(make_gallery(EYES.templates(range(80))), device="cpu", score=score) as s:
        usual = s.identify(probes, k=4, norm=norm)
        lax = s.identify(probes, k=4, norm=norm, fpir=0.7)
    chances = np.array([[c.false_match_chance for c in ranking] for ranking in usual])

    assert (np.diff(chances) >= 0).all()
    assert [[c.is_match for c in ranking] for ranking in usual] == (chances <= 1e-3).tolist()
    # The chances that one search gives foretell another's decisions.
    assert [[c.is_match for c in ranking] for ranking in lax] == (chances <= 0.7).tolist()
    assert 0 < accepted(usual) < accepted(lax) < len(probes)


def test_a_threshold_given_by_hand_changes_no_chance(make_gallery, run):
    gallery, probes = make_gallery(EYES.templates(range(50))), EYES.templates([3], sample=1)
    found = [identify(gallery, probes, score="raw", threshold=given) for given in (None, -1)]
    usual, strict = (each[0][0] for each in pickle.loads(pickle.dumps(found)))
    assert (usual.is_match, strict.is_match) == (True, False)
    assert usual.false_match_chance == strict.false_match_chance < 1e-3

    gs.write_templates("probe.h5", probes)
    command = "identify", gallery.path, "probe.h5", "--score", "raw"
    (result,) = json.loads(run(*command, "--format", "json").out)["results"]
    assert result["candidates"][0]["false_match_chance"] == usual.false_match_chance
    header, *_, last = run(*command).out.splitlines()
    assert header.endswith("by chance  match")
    assert last.endswith("1.00  no")


@pytest.mark.parametrize("score", RULES)
def test_the_predicted_false_match_rate_is_near_the_observed_and_above_it(make_gallery, score):
    with gs.Searcher(make_gallery(EYES.templates(range(200))), device="cpu", score=score) as s:
        calibration = s.refresh().calibration
        scores = calibration.table(STRANGERS, s.matcher)["score"]
        rates = np.array([0.1, 0.01, 0.001])
        ratios = (
            calibration.typical(calibration.model).rates(np.quantile(scores, rates)[None]) / rates
        )
    assert ((ratios > 0.7) & (ratios < 3)).all()


@pytest.mark.parametrize("shape", [(8, 128, 2), (20, 240, 2), (3, 7), (1, 40), (2, 5, 70)])
def test_areas_from_packed_words_are_those_of_the_bits(shape):
    random = np.random.default_rng(0)
    codes = (random.random((300, *shape)) < 0.2).cumsum(axis=2) % 2 > 0
    masks, expected = random.random(codes.shape) < 0.8, np.ones(len(codes))
    for axis in 1, 2:
        code, mask = codes.swapaxes(1, axis), masks.swapaxes(1, axis)
        steps = mask[:, 1:] & mask[:, :-1]
        changes = steps & (code[:, 1:] ^ code[:, :-1])
        changed, taken = (bits.reshape(300, -1).sum(axis=1) for bits in (changes, steps))
        likeness = (1 - 2 * (changed + 0.5) / (taken + 1)) ** 2
        expected *= np.minimum((1 + likeness) / (1 - likeness), code.shape[1])
    np.testing.assert_allclose(correlation_areas(gs.Templates.from_arrays(codes, masks)), expected)


def test_an_unmasked_eyelid_shared_with_a_few_templates_makes_no_match(make_gallery):
    def with_eyelid(templates):
        (codes, masks), random = templates.unpack(), np.random.default_rng(len(templates))
        for code, mask, rings in zip(codes, masks, random.integers(1, 5, len(codes)), strict=True):
            code[-rings:, 20:100], mask[-rings:, 20:100] = random.random(2) < 0.5, True
        return gs.Templates.from_arrays(codes, masks, encoder=templates.layout.encoder)

    gallery = make_gallery(EYES.templates(range(4000)))
    # Enrolment rejects the largest of these blank regions, but an existing gallery may hold them.
    gallery.enroll(with_eyelid(EYES.templates(range(4000, 4039))), min_bits=0)

    assert accepted(identify(gallery, with_eyelid(STRANGERS))) <= 3
    gs.Searcher(gallery, device="cpu").calibrate()
    assert accepted(identify(gallery, with_eyelid(STRANGERS))) <= 3


def test_the_threshold_follows_size_shifts_and_rate(make_gallery):
    small, large = (make_gallery(EYES.templates(range(size))) for size in (500, 20_000))
    probes = EYES.templates(range(20), sample=1)
    usual = threshold(identify(small, probes))

    assert threshold(identify(large, probes)) < usual - 0.02
    assert threshold(identify(small, probes, fpir=1e-5)) < usual - 0.02
    assert threshold(gs.Searcher(small, device="cpu", max_shift=0).identify(probes)) > usual + 0.01


def test_the_threshold_follows_the_encoder(make_gallery):
    long = gs.Population("long").templates(range(100))
    short = EYES.templates(range(100))
    thresholds = (threshold(identify(make_gallery(t), t[:9])) for t in (long, short))
    assert np.subtract(*thresholds) > 0.05


@pytest.mark.parametrize(("eyes", "samples"), [(150, 3), (40, 12), (40, 40)])
def test_duplicates_are_not_taken_for_a_tail(make_gallery, eyes, samples):
    repeated = [EYES.templates(range(eyes), sample=sample) for sample in range(samples)]
    crowded = make_gallery(unlabelled(gs.Templates.concatenate(repeated)))
    labelled = make_gallery(gs.Templates.concatenate(repeated))
    probes = EYES.templates(range(eyes), sample=99)

    assert threshold(identify(crowded, probes)) > threshold(identify(labelled, probes)) - 0.003
    assert accepted(identify(crowded, probes)) >= 0.95 * eyes


def test_a_gallery_of_one_eye_still_knows_it(make_gallery):
    copies = unlabelled(EYES.templates([0] * 300)).with_labels(ids=range(300))
    found = identify(make_gallery(copies), EYES.templates([0, 1], sample=1))
    assert [bool(ranking.matches) for ranking in found] == [True, False]


@pytest.mark.parametrize("bad", [10, 100, 400])
def test_badly_segmented_strangers_do_not_match_each_other(make_gallery, bad):
    enrolled = [with_eyelids(EYES.templates(range(bad)), 0), EYES.templates(range(bad, 500))]
    gallery = make_gallery(gs.Templates.concatenate(enrolled))
    strangers = with_eyelids(EYES.templates(range(500, 700)), 1)

    found = identify(gallery, strangers)

    assert np.median([ranking[0].score for ranking in found]) < 0.25, "they do resemble each other"
    assert accepted(found) <= 1


def test_a_decision_depends_on_neither_k_nor_the_other_probes(make_gallery):
    probes = EYES.templates(range(10), sample=1)
    with gs.Searcher(make_gallery(EYES.templates(range(100))), device="cpu") as searcher:
        together = searcher.identify(probes, k=50)
        alone = [searcher.identify(probe, k=None)[0] for probe in probes]
    assert [(r.threshold, r.matches) for r in together] == [(r.threshold, tuple(r)) for r in alone]


@pytest.mark.parametrize("score", RULES)
def test_verification_accepts_mates_and_no_strangers(score):
    first, later = EYES.templates(range(61)), EYES.templates(range(60), sample=1)
    mates, strangers = (
        sum(gs.compare(a, b, score=score).is_match for a, b in zip(later, others, strict=True))
        for others in (first[:-1], first[1:])
    )
    assert mates >= 54
    assert not strangers


@pytest.mark.parametrize(("columns", "weight"), [(32, 1), (64, 0.5), (128, 0)])
def test_hybrid_goes_from_sqrt_to_raw_and_so_does_its_threshold(columns, weight):
    codes, masks = gs.Population(masked=False).templates([0, 1]).unpack()
    masks[1, :, columns:] = False
    a, b = gs.Templates.from_arrays(codes, masks)
    sqrt, raw, hybrid = (gs.compare(a, b, score=s, max_shift=0) for s in ("sqrt", "raw", "hybrid"))

    for name in "score", "threshold":
        mixed = weight * getattr(sqrt, name) + (1 - weight) * getattr(raw, name)
        assert getattr(hybrid, name) == pytest.approx(mixed, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.37}, "name the rule"),
        ({"threshold": 0.37, "fpir": 0.01, "score": "raw"}, "not both"),
        ({"threshold": np.nan, "score": "raw"}, "finite"),
        ({"fpir": 0}, "between 0 and 1"),
        ({"score": "hamming"}, "one of sqrt, raw, linear"),
    ],
)
def test_an_unclear_decision_is_refused(make_gallery, options, message):
    with pytest.raises(gs.InputError, match=message):
        identify(make_gallery(random_templates(2)), random_templates(1), **options)


def test_a_coarse_member_of_a_small_gallery_neither_attracts_strangers_nor_bars_mates(make_gallery):
    codes, masks = EYES.templates(range(5)).unpack()
    codes[0] = True
    junk = gs.Templates.from_arrays(codes, masks, encoder=EYES.layout.encoder)
    # Fine-grained, so that it is not coarse itself, but three quarters of its bits are set.
    lopsided = np.random.default_rng(0).random(codes[:1].shape) < 0.78
    stranger = gs.Templates.from_arrays(lopsided, masks[:1], encoder=EYES.layout.encoder)

    found = identify(make_gallery(junk, min_bits=0), gs.Templates.concatenate([stranger, junk[3]]))

    assert found[0][0].score < 0.25
    assert [bool(ranking.matches) for ranking in found] == [False, True]
    assert found[0][0].false_match_chance > 0.002 > found[1][0].false_match_chance


def test_one_template_at_one_shift(make_gallery):
    searcher = gs.Searcher(make_gallery(EYES.templates([0])), device="cpu", max_shift=0)
    assert accepted(searcher.identify(EYES.templates([0, 1]))) == 1


def test_a_small_gallery_is_wary_of_a_probe_that_is_coarser_than_its_own(make_gallery):
    # Codes so fine that the prior, by itself, would find neither probe coarse.
    enrolled = random_templates(10, (16, 256, 4))
    codes, masks = random_templates(2, (16, 256, 4), seed=1).unpack()
    codes[1] = codes[1, :, ::4].repeat(4, axis=1)
    fine, coarse = identify(make_gallery(enrolled), gs.Templates.from_arrays(codes, masks))
    assert coarse.threshold < fine.threshold - 0.05


def test_small_commits_to_a_large_gallery_keep_its_cohort(make_gallery, monkeypatch):
    enrolled, probes = random_templates(12_345), random_templates(4, seed=1)
    gallery, fits, fit = make_gallery(enrolled, shard_rows=5000), [], fitting.fit
    monkeypatch.setattr(fitting, "fit", lambda *given: fits.append(1) or fit(*given))
    searcher = gs.Searcher(gallery, device="cpu")

    def members():
        """Checks that a searcher which has followed the commits decides as a new one does."""
        own = [ranking.threshold for ranking in searcher.identify(probes)]
        before = len(fits)
        assert own == [r.threshold for r in gs.Searcher(gallery, device="cpu").identify(probes)]
        del fits[before:]
        snapshot = gallery.snapshot()
        return set(snapshot.take(cohort_rows(snapshot), ["ids"]).ids)

    first = members()
    gallery.enroll(random_templates(3, seed=2))
    gallery.delete(sorted(set(enrolled.ids) - first)[:9])
    assert members() == first
    gallery.compact()
    assert (members(), len(fits)) == (first, 1)

    gallery.delete([gone := min(first)])
    second = members()
    assert (first - second, len(second), len(fits)) == ({gone}, 512, 2)


def test_the_newest_templates_have_their_share_of_the_cohort(make_gallery):
    gallery = make_gallery(random_templates(10_099, (1, 64)))

    assert 2 <= np.sum(cohort_rows(gallery.snapshot()) >= 10_000) <= 10  # Five are expected.


def test_the_cohort_is_spread_evenly_over_what_is_left(make_gallery):
    gallery = make_gallery(enrolled := random_templates(40_000, (1, 64)), shard_rows=7000)
    gallery.delete(enrolled.ids[5000:33_000])

    rows = cohort_rows(snapshot := gallery.snapshot())

    assert len(set(rows[snapshot.is_live(rows)])) == 512
    assert np.mean(rows < 5000) == pytest.approx(5 / 12, abs=0.07)
