"""Planted trends, and what the aging study makes of them."""

import cv2
import numpy as np
import pytest
from helpers import random_bits, rows_of

import gpusearch as gs
from gpusearch import imaging
from gpusearch.evaluation import sweep

SUBJECTS, VISITS = 60, 4
OWNERS, YEARS = np.tile(np.arange(SUBJECTS), VISITS), np.arange(VISITS).repeat(SUBJECTS)


@pytest.fixture
def study(make_gallery, monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "TIMED_PROBES", 1)

    def study(enrolled, probes):
        out = tmp_path / "report"
        aging = gs.evaluate(make_gallery(enrolled), probes, device="cpu", out=out).accuracy.aging
        return aging, (out / "report.html").read_text(encoding="utf-8")

    return study


def dated(codes, masks, owners, years, name, quality=None):
    templates = gs.Templates.from_arrays(
        codes,
        masks,
        ids=[f"{name}{number}" for number in range(len(codes))],
        subjects=owners,
        captured=[f"{2010 + year}-06-{1 + n % 28:02}" for n, year in enumerate(years)],
    )
    columns = {} if quality is None else {"quality": np.float32(quality)}
    return gs.Templates(templates.layout, {**templates.columns, **columns})


def planted(*, blur=0.0, wear=0.0, has_quality=True):
    """Blur flips bits and lowers the focus. Wear only flips bits."""
    random = np.random.default_rng(0)
    codes, masks = random_bits(SUBJECTS)
    flips = random.random((len(OWNERS), *codes.shape[1:])) < np.reshape(
        0.1 + blur + wear, (-1, 1, 1, 1)
    )
    before, after = (
        random.normal([0.8, 0.9, 0.4, 0.04], 0.01, (n, 4)) for n in (SUBJECTS, len(OWNERS))
    )
    after[:, 1] -= blur
    if not has_quality:
        before = after = None
    enrolled = dated(codes, masks, range(SUBJECTS), [0] * SUBJECTS, "e", before)
    return enrolled, dated(codes[OWNERS] ^ flips, masks[OWNERS], OWNERS, YEARS, "p", after)


def test_blur_and_aging_are_told_apart(study, tmp_path):
    harm = YEARS * np.random.default_rng(1).uniform(0.02, 0.13, len(YEARS))
    (blurred, blur_page), (aged, age_page) = study(*planted(blur=harm)), study(*planted(wear=harm))

    # The errors are the same, and only their cause differs.
    assert [period.fnmr for period in blurred.periods] == [period.fnmr for period in aged.periods]
    assert aged.periods[0].fnmr.value == 0 < aged.periods[-1].fnmr.interval[0]
    assert (blurred.trend.cause, blurred.trend.drifts) == ("quality", {"focus": "falls"})
    assert (aged.trend.cause, aged.trend.drifts) == ("time", {})
    assert aged.trend.at_equal_quality.value == pytest.approx(0.075, rel=0.2)
    focus = [
        next(gap for gap in one.quality_gaps if gap.measure == "focus") for one in (blurred, aged)
    ]
    assert focus[0].excess.interval[0] > 0.1
    assert abs(focus[1].excess.value) < 0.01
    assert "changes of quality account for" in blur_page
    assert "consistent with aging" in age_page
    rows = rows_of((tmp_path / "report" / "aging.csv").read_text())
    assert [row["group"] for row in rows] == ["all"] * VISITS + ["common"] * VISITS


def test_blurred_images_are_not_taken_for_aging(study):
    """The hard case: everyone's blur is the same at a visit, so the gap measures it best."""
    owners, years = np.tile(np.arange(12), 4), np.arange(4).repeat(12)
    eyes = []
    for owner, year in zip(owners.tolist(), years.tolist(), strict=True):
        image = imaging.synthetic_eye(owner, year, width=280, height=240).image
        eyes.append(imaging.encode_eye(cv2.GaussianBlur(image, (0, 0), year) if year else image))
    codes, masks, quality = (
        np.array([getattr(e, n) for e in eyes]) for n in ("code", "mask", "quality")
    )
    samples = dated(codes, masks, owners, years, "s", quality)

    trend = study(samples[:12], samples[12:])[0].trend

    assert trend.overall.interval[0] > 0
    assert trend.cause in ("quality", "confounded")
    assert trend.drifts["focus"] == "falls"


def test_no_trend_is_found_where_none_is_planted(study):
    assert study(*planted())[0].trend.cause == "none"


def test_a_trend_in_who_returns_is_not_aging(study):
    is_poor = OWNERS % 2 == 0
    enrolled, probes = planted(wear=0.2 * is_poor)
    aging, _ = study(enrolled, probes[is_poor | (YEARS < 2)])
    assert [period.subjects for period in aging.periods] == [60, 60, 30, 30]
    assert [period.subjects for period in aging.common_periods] == [30] * 4
    assert aging.trend.cause == "subjects"


def test_codes_without_quality_cannot_rule_out_blur(study):
    aging, page = study(*planted(wear=0.05 * YEARS, has_quality=False))
    assert (aging.trend.cause, list(aging.periods[0].quality_change)) == ("time", ["usable"])
    assert "Blur is not ruled out" in page


def test_periods_by_hand(study):
    enrolled, probes = planted(wear=0.4 * (np.arange(len(YEARS)) == 1))
    enrolled = enrolled.with_labels(captured=["2012-01-01"] * SUBJECTS)
    dates = ["2012-01-03", "2012-12-30", "2011-01-01", "", "2016-01-01"]

    aging, _ = study(enrolled, probes[[0, 1, 2, 3, SUBJECTS + 1]].with_labels(captured=dates))

    periods = [(p.least_days, p.most_days, p.pairs, p.fnmr.value) for p in aging.periods]
    assert periods == [(2, 2, 1, 0), (364, 365, 2, 0.5), (1461, 1461, 1, 0)]
    assert (aging.undated_pairs, aging.rejected_pairs, aging.accepted_later) == (1, 1, 1)
    assert (aging.common_periods, aging.trend.cause) == ([], "too few")


def test_there_is_no_study_without_dates_on_both_sides(study):
    enrolled, probes = planted()
    assert study(enrolled.with_labels(captured=[""] * SUBJECTS), probes[:5])[0] is None
