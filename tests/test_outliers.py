"""Up to 1% of a gallery, with any bits and masks, must not change the other decisions."""

import pickle
import tempfile
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from outliers import OUTLIER_KINDS, POPULATION, append_unchecked, create_outliers, create_templates

import gpusearch as gs
from gpusearch.backends import reference
from gpusearch.scoring import Matcher

ENROLLED = POPULATION.templates(range(400))
MATED_PROBES = POPULATION.templates(range(150), sample=1)
NON_MATED_PROBES = POPULATION.templates(range(50_000, 50_300))
FPIR = 0.01
MAX_FALSE_POSITIVE_COUNT = 6  # The 95th percentile of the binomial, for 300 probes at `FPIR`.


def count_decisions(gallery, *, score=None, norm=None, calibrate=False):
    """Return the counts of true and of false positives."""
    with gs.Searcher(gallery, device="cpu", score=score) as searcher:
        if calibrate:
            searcher.calibrate()
        mated = searcher.identify(MATED_PROBES, k=None, norm=norm)
        non_mated = searcher.identify(NON_MATED_PROBES, k=None, fpir=FPIR, norm=norm)
    true_positive_count = sum(
        subject in {match.subject for match in ranking}
        for ranking, subject in zip(mated, MATED_PROBES.subjects, strict=True)
    )
    return true_positive_count, sum(map(bool, non_mated))


def get_thresholds(gallery):
    with gs.Searcher(gallery, device="cpu") as searcher:
        return [ranking.threshold for ranking in searcher.identify(MATED_PROBES[:5], k=1)]


def assert_decisions_unchanged(actual_counts, baseline_counts):
    assert baseline_counts[0] >= 140
    assert actual_counts[0] >= baseline_counts[0] - 3
    assert actual_counts[1] <= min(baseline_counts[1] + 2, MAX_FALSE_POSITIVE_COUNT)


@pytest.fixture(name="baseline_counts", scope="module")
def count_baseline_decisions(tmp_path_factory):
    gallery = gs.Gallery.create(tmp_path_factory.mktemp("baseline"), layout=POPULATION.layout)
    gallery.enroll(ENROLLED)
    return {score: count_decisions(gallery, score=score) for score in ("sqrt", "raw")}


@st.composite
def draw_outlier_bits(draw):
    """Draw a code and a mask: a tiled pattern over a block of an ordinary or enrolled code."""

    def draw_tiled_bits():
        tile_shape = draw(st.tuples(st.integers(1, 8), st.integers(1, 16), st.integers(1, 2)))
        return np.tile(draw(arrays(bool, tile_shape)), (8, 128, 2))[:8, :128, :2]

    eye_index = draw(st.sampled_from([399, 700_000, 700_001]))
    (code,), (mask,) = POPULATION.templates([eye_index]).unpack()
    row_count = draw(st.sampled_from([8, 5, 3]))
    column_count = draw(st.sampled_from([128, 96, 32]))
    code[:row_count, :column_count] = draw_tiled_bits()[:row_count, :column_count]
    masks = [np.ones_like(mask), mask, draw_tiled_bits()]
    return code, masks[draw(st.integers(0, 2))]


@settings(max_examples=20)
@given(
    outlier_bits=st.lists(draw_outlier_bits(), min_size=1, max_size=4),
    score=st.sampled_from(["sqrt", "raw"]),
)
def test_arbitrary_outliers_keep_mates_and_fpir(baseline_counts, outlier_bits, score):
    outliers = create_templates(*map(np.stack, zip(*outlier_bits, strict=True)), "outlier")
    with tempfile.TemporaryDirectory() as gallery_directory:
        gallery = gs.Gallery.create(gallery_directory, layout=POPULATION.layout)
        append_unchecked(gallery, gs.Templates.concatenate([ENROLLED, outliers]))
        assert_decisions_unchanged(count_decisions(gallery, score=score), baseline_counts[score])


@pytest.mark.parametrize("score", ["sqrt", "raw"])
@pytest.mark.parametrize("kind", OUTLIER_KINDS)
def test_outliers_keep_mates_and_fpir(make_gallery, baseline_counts, kind, score):
    gallery = append_unchecked(make_gallery(ENROLLED), create_outliers(kind, 4))
    assert_decisions_unchanged(count_decisions(gallery, score=score), baseline_counts[score])


@pytest.mark.parametrize("norm", ["z", "t"])
@pytest.mark.parametrize("kind", ["constant", "sinusoid"])
def test_outliers_keep_decisions_under_norms(make_gallery, kind, norm):
    baseline_counts = count_decisions(gallery := make_gallery(ENROLLED), norm=norm)
    append_unchecked(gallery, create_outliers(kind, 4))
    assert_decisions_unchanged(count_decisions(gallery, norm=norm), baseline_counts)


@pytest.mark.parametrize("kind", ["constant", "sinusoid", "shared_rows", "partial_copy"])
def test_outliers_keep_decisions_after_calibrate(make_gallery, kind):
    gallery = make_gallery(POPULATION.templates(range(1500)))
    baseline_counts = count_decisions(gallery, calibrate=True)
    append_unchecked(gallery, create_outliers(kind, 15))
    assert_decisions_unchanged(count_decisions(gallery, calibrate=True), baseline_counts)


@pytest.mark.parametrize("eye_count", [5, 30, 60])
def test_constant_code_keeps_thresholds_of_small_gallery(make_gallery, eye_count):
    expected_thresholds = get_thresholds(gallery := make_gallery(ENROLLED[:eye_count]))
    append_unchecked(gallery, create_outliers("constant", 1))
    assert get_thresholds(gallery) == pytest.approx(expected_thresholds, abs=0.005)


def test_many_constant_codes_keep_thresholds(make_gallery):
    expected_thresholds = get_thresholds(gallery := make_gallery(ENROLLED))
    append_unchecked(gallery, create_outliers("mostly_constant", 80))
    assert get_thresholds(gallery) == pytest.approx(expected_thresholds, abs=0.005)


@pytest.fixture(name="attracting_gallery")
def create_attracting_gallery(make_gallery):
    """Return a gallery with outliers that non-mated probes score well on."""
    return append_unchecked(make_gallery(ENROLLED), create_outliers("sinusoid", 4))


@pytest.fixture(name="attracted_probes", scope="module")
def create_attracted_probes():
    """Return non-mated probes whose score on an outlier would be a match on any other template."""
    outlier = create_outliers("sinusoid", 4)[0]
    codes, masks = POPULATION.templates(range(60_000, 60_150)).unpack()
    is_copied = np.random.default_rng(0).random(codes.shape) < 0.41
    probes = create_templates(np.where(is_copied, outlier.unpack()[0], codes), masks, "attracted")
    scores = reference.match(Matcher(POPULATION.layout), outlier, probes)["score"]
    attracted_probes = probes[(scores > 0.272) & (scores < 0.288)]
    assert len(attracted_probes) >= 10
    return attracted_probes


def test_outlier_within_probe_threshold_is_no_match(attracting_gallery, attracted_probes):
    with gs.Searcher(attracting_gallery, device="cpu") as searcher:
        rankings = searcher.identify(attracted_probes, k=2)
    rankings = [ranking for ranking in rankings if ranking[0].score <= ranking.threshold]

    assert len(rankings) >= 10
    assert {ranking.decision for ranking in rankings} == {"no match"}
    assert min(ranking[0].false_match_chance for ranking in rankings) > 0.001
    pickled_bytes = pickle.dumps(rankings)
    assert pickle.loads(pickled_bytes) == rankings
    assert ENROLLED.codes[0].tobytes() not in pickled_bytes


def test_service_omits_outliers_from_all_matches(attracting_gallery, attracted_probes, start):
    probes = gs.Templates.concatenate([MATED_PROBES[:1], attracted_probes])
    results = start(attracting_gallery).post("/identify", probes, all_matches=True)["results"]
    assert [len(result["candidates"]) for result in results] == [1] + [0] * len(attracted_probes)


def test_outliers_match_no_subject(attracting_gallery, attracted_probes):
    with gs.Searcher(attracting_gallery, device="cpu") as searcher:
        non_mated = gs.identify_subjects(searcher, attracted_probes, k=None)
        mated = gs.identify_subjects(searcher, MATED_PROBES[:50], k=None)
    assert not any(non_mated)
    assert sum(map(bool, mated)) >= 47


def test_outliers_are_no_duplicates(attracting_gallery, attracted_probes):
    screen = gs.DuplicateScreen(device="cpu")
    assert attracting_gallery.enroll(attracted_probes, screen=screen).added == len(attracted_probes)
    assert not gs.find_duplicates(attracting_gallery, device="cpu", resume=False)


def test_outliers_verify_no_impostor(attracting_gallery, attracted_probes):
    pairs = list(product(attracted_probes, create_outliers("sinusoid", 4)))
    with gs.Searcher(attracting_gallery, device="cpu") as searcher:
        for options in {}, {"searcher": searcher}:
            assert not any(gs.compare(*pair, **options).is_match for pair in pairs)


@pytest.mark.parametrize(
    ("eye_count", "spread_factor"), [(300, 1.02), (300, 9), (700, 1.1), (700, 9)]
)
def test_search_ignores_spoiled_calibration_of_earlier_release(
    make_gallery, caplog, eye_count, spread_factor
):
    gallery = make_gallery(POPULATION.templates(range(eye_count)))
    expected_thresholds = get_thresholds(gallery)
    with gs.Searcher(gallery, device="cpu") as searcher:
        searcher.calibrate()
    with gallery.transaction() as change:
        record = change.draft.manifest.calibration
        model = record.model | {"spread": spread_factor * record.model["spread"]}
        earlier_settings = {name: record.settings[name] for name in ("max_shift", "min_bits")}
        change.set_calibration(replace(record, model=model, settings=earlier_settings))

    assert get_thresholds(gallery) == expected_thresholds
    assert ("Calibrate it again" in caplog.text) == (eye_count > 512)
