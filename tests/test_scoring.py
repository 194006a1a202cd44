import numpy as np
import pytest
from helpers import DATA, random_templates, rows_of
from hypothesis import given
from hypothesis import strategies as st

import gpusearch as gs
from gpusearch.scoring import GATE_SCALE, RULES, Matcher

OPEN_IRIS_SETTINGS = {
    "simple": {"score": "raw"},
    "simple_shift0": {"score": "raw", "max_shift": 0},
    "simple_shift40": {"score": "raw", "max_shift": 40},
    "norm_whole": {"score": "linear"},
}


@pytest.fixture(scope="module")
def golden():
    batches = gs.stream_templates(DATA / "open-iris/templates.ndjson")
    return {template.ids[0]: template for batch in batches for template in batch}


@pytest.mark.parametrize("setting", OPEN_IRIS_SETTINGS)
def test_scores_agree_with_open_iris(golden, setting):
    cases = rows_of((DATA / "open-iris/expected.csv").read_text())
    cases = [case for case in cases if case["setting"] == setting]
    assert len(cases) > 20
    for case in cases:
        a, b = golden[case["probe"]], golden[case["gallery"]]
        result = gs.compare(a, b, min_bits=1, **OPEN_IRIS_SETTINGS[setting])
        if result.comparable:
            assert result.score == pytest.approx(float(case["distance"]), abs=1e-6), case
            assert result.shift == int(case["shift"]), case
        else:  # open-iris reports no overlap as the greatest distance.
            assert float(case["distance"]) == 1, case
            assert not (a.masks & b.masks).any(), case


def test_three_usable_bits_match_nobody(golden):
    sparse = golden["b_three_bits"]
    others = [template for template in golden.values() if template.layout == sparse.layout]
    assert {gs.compare(sparse, other) for other in others} == {gs.Comparison()}


def test_the_rules_by_hand():
    layout = gs.Layout((8, 128, 2), "daugman")
    disagreeing, bits = np.array([100, 0, 1]), np.array([400, 2048, 204])

    def scores(rule):
        return pytest.approx(Matcher(layout, score=rule).scores(disagreeing, bits), nan_ok=True)

    assert scores("raw") == [0.25, 0, np.nan]
    assert scores("sqrt") == [0.3343429, -0.2496798, np.nan]
    assert scores("linear") == [0.346, 0.17892, np.nan]


def test_equal_fractions_tie():
    matcher, multiples = Matcher(gs.Layout((16, 256)), score="raw", min_bits=1), np.arange(1, 500)
    assert len(set(matcher.scores(3 * multiples, 7 * multiples))) == 1


@given(
    rule=st.sampled_from(list(RULES)),
    length=st.sampled_from([1, 10, 2048, 16384, 1 << 20]),
    reference_bits=st.sampled_from([None, 1, 911, 10**7]),
    min_bits=st.sampled_from([None, 1]),
    seed=st.integers(0, 1000),
)
def test_the_gate_passes_whatever_just_meets_its_limit(
    rule, length, reference_bits, min_bits, seed
):
    layout = gs.Layout((1, length), reference_bits=reference_bits)
    matcher, random = Matcher(layout, score=rule, min_bits=min_bits), np.random.default_rng(seed)
    bits = random.integers(matcher.min_bits, length + 1, 2000, dtype=np.int32)
    bits[:200] = np.repeat([matcher.min_bits, length], 100)
    disagreeing = random.integers(0, bits + 1, dtype=np.int32)

    slope, cut = matcher.gates(matcher.scores(disagreeing, bits)).T

    assert (slope * bits - GATE_SCALE * disagreeing >= cut).all()


@pytest.mark.parametrize("rule", RULES)
def test_the_gate_stops_an_ordinary_stranger(rule):
    ((slope, cut),) = Matcher(gs.Layout((16, 256, 2, 2)), score=rule).gates(np.float32([0.38]))
    assert slope * 10_000 - GATE_SCALE * 4300 < cut


def test_compare_takes_one_template_a_side_of_one_layout():
    with pytest.raises(gs.InputError, match="one template a side"):
        gs.compare(random_templates(2), random_templates(1))
    with pytest.raises(gs.InputError, match="--encoder masek"):
        gs.compare(random_templates(1), random_templates(1, encoder="masek"))
