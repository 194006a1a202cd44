"""Which impostor model `compare` and `verify` decide by."""

import json

import numpy as np
import pytest

import gpusearch as gs
from gpusearch.evaluation.accuracy.verification import count_decisions
from gpusearch.scoring import Matcher
from gpusearch.search.comparison import Verifier
from gpusearch.search.priors import get_prior

POPULATION = gs.Population("short", seed=12)


def create_anonymous_templates(eye_indices, sample=0):
    """Return templates of an unknown encoder, which has no measured prior."""
    templates = POPULATION.templates(eye_indices, sample=sample)
    return gs.Templates.from_arrays(
        *templates.unpack(), ids=templates.ids, subjects=templates.subjects
    )


@pytest.mark.parametrize("layout_name", ["short", "long"])
def test_measured_prior_holds_fmr_and_accepts_mates(layout_name):
    population = gs.Population(layout_name, seed=13)
    verifier, templates = Verifier(Matcher(population.layout)), population.templates(range(60))
    probes = population.templates(range(60), sample=1)
    is_match = np.array(
        [[c.is_match for c in verifier.compare_templates(p, templates, 0.01, None)] for p in probes]
    )
    false_match_count = is_match.sum() - is_match.trace()
    assert 1 <= false_match_count <= 0.01 * 60 * 59
    assert sum(gs.compare(*pair).is_match for pair in zip(probes, templates, strict=True)) >= 57


def test_prior_of_own_encoder_accepts_typical_poor_mate():
    matcher = Matcher(gs.Layout((16, 256, 2, 2), "gpusearch-gabor-1"))
    prior = get_prior(matcher)
    (threshold,) = prior.thresholds(1e-6, np.array([prior.spread]))
    # On the real data sets, 8% of MMU2's mates score above 0.37, and no impostor below 0.398.
    assert 0.38 < threshold < 0.398


def test_prior_is_generic_for_another_shape_and_follows_reference_bits():
    def get_spread(*arguments, **options):
        return get_prior(Matcher(gs.Layout(*arguments, **options))).spread

    assert get_spread((10, 240, 2), "masek") == get_spread((10, 240, 2))
    default_spread = get_spread((20, 240, 2), "masek")
    assert get_spread((20, 240, 2), "masek", reference_bits=1600) == 2 * default_spread


def test_gallery_model_replaces_generic_prior(make_gallery, run):
    templates = create_anonymous_templates(range(100))
    gallery, probes = make_gallery(templates), create_anonymous_templates(range(100), sample=1)
    with gs.Searcher(gallery, device="cpu") as searcher:
        pairs = list(zip(probes, templates, strict=True))
        by_gallery = [gs.compare(*pair, searcher=searcher) for pair in pairs]
        assert not any(gs.compare(p, templates[0], searcher=searcher).is_match for p in probes[1:])
    by_prior = [gs.compare(*pair) for pair in pairs]

    assert sum(c.is_match for c in by_gallery) > sum(c.is_match for c in by_prior)
    assert np.median([c.threshold for c in by_gallery]) > 0.28
    gs.write_templates("a.h5", probes[0])
    gs.write_templates("b.h5", templates[0])
    command = "verify", "a.h5", "b.h5", "--gallery", gallery.path
    record = json.loads(run(*command, "--format", "json").out)
    assert np.float32(record["threshold"]) == by_gallery[0].threshold
    assert "not both" in run(*command, "--score", "raw", "--threshold", 0.3, status=1).err


def test_verification_follows_stored_calibration(make_gallery):
    pair = POPULATION.templates([0], sample=1), POPULATION.templates([0])
    with gs.Searcher(make_gallery(POPULATION.templates(range(1200))), device="cpu") as searcher:
        initial_threshold = gs.compare(*pair, searcher=searcher).threshold
        searcher.calibrate()
        assert gs.compare(*pair, searcher=searcher).threshold > initial_threshold


def test_compare_rejects_conflicting_searcher(make_gallery):
    a, b = POPULATION.templates([0, 1])
    with gs.Searcher(make_gallery(a), device="cpu") as searcher:
        assert gs.compare(a, b, searcher=searcher) == gs.compare(a, b)  # Too few eyes to fit.
        with pytest.raises(gs.InputError, match="max_shift cannot be given with searcher"):
            gs.compare(a, b, searcher=searcher, max_shift=0)
        with pytest.raises(gs.InputError, match="layout"):
            gs.compare(*create_anonymous_templates([0, 1]), searcher=searcher)


@pytest.mark.parametrize("score", ["sqrt", "raw"])
def test_decision_counts_equal_those_of_compare(make_gallery, score):
    templates = create_anonymous_templates(range(80))
    probes = create_anonymous_templates(range(80), sample=1)
    with gs.Searcher(make_gallery(templates), device="cpu", score=score) as searcher:
        resident = searcher.refresh()
        table = resident.query(probes).table(resident.everything[0])
        table["probe"], table["row"] = np.indices(table.shape)
        is_mated = np.eye(80, dtype=bool)
        decisions = count_decisions(resident, probes, table[is_mated], table[~is_mated])
        expected_counts = [
            sum(
                not gs.compare(*pair, **options).is_match
                for pair in zip(probes, templates, strict=True)
            )
            for options in ({"score": score}, {"searcher": searcher})
        ]

    assert [counts.model for counts in decisions] == ["prior", "gallery"]
    assert [counts.false_non_matches for counts in decisions] == expected_counts
    assert expected_counts[0] > expected_counts[1]
    assert {(c.false_matches, c.non_mated_pairs) for c in decisions} == {(0, 80 * 79)}


def test_evaluate_reports_decisions_of_verify(make_gallery, tmp_path):
    templates = create_anonymous_templates(range(60))
    probes = create_anonymous_templates(range(60), sample=1)
    pairs = zip(probes, templates, strict=True)
    expected_count = sum(not gs.compare(*pair).is_match for pair in pairs)

    gs.evaluate(make_gallery(templates), probes, device="cpu", out=tmp_path / "report")

    summary = json.loads((tmp_path / "report/summary.json").read_text())
    by_prior, by_gallery = summary["accuracy"]["verification"]["decisions"]
    assert by_prior["false_non_matches"] == expected_count > by_gallery["false_non_matches"]
    assert (by_prior["mated_pairs"], by_prior["non_mated_pairs"]) == (60, 60 * 59)
    assert "verify decides by" in (tmp_path / "report/report.html").read_text()
