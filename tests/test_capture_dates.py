"""Implausible capture dates must not move the aging slope."""

import numpy as np
import pytest

import gpusearch as gs
from gpusearch.evaluation.accuracy.capture_dates import find_implausible_dates

ENROLMENT_DATE = np.datetime64("2015-01-01")


def create_pair_dates(gap_days):
    return np.stack([np.full(len(gap_days), ENROLMENT_DATE), ENROLMENT_DATE + gap_days], axis=1)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("date", "count"),
    [("1970-01-01", 100), ("9999-12-31", 100), ("2000-01-01", 12), ("2010-05-05", 1), ("2051", 2)],
)
def test_placeholders_and_outliers_are_marked(side, date, count):
    dates = create_pair_dates(np.arange(300) % 4 * 365)
    dates[:count, side] = date

    is_implausible = find_implausible_dates(dates, np.arange(300))

    assert np.argwhere(is_implausible).tolist() == [[index, side] for index in range(count)]


@pytest.mark.parametrize(
    "gap_days",
    [np.arange(-150, 150) * 10, np.r_[np.zeros(288, int), 1500 + np.arange(12)], np.r_[1, 2, 3000]],
    ids=["probes before enrolment", "small later session", "few pairs"],
)
def test_plausible_study_designs_are_not_marked(gap_days):
    assert not find_implausible_dates(create_pair_dates(gap_days), np.arange(len(gap_days))).any()


def test_placeholder_date_gives_slope_of_blank_date_and_is_named(make_gallery, caplog):
    population = gs.Population("short")
    references = population.templates(range(40)).with_labels(captured=[ENROLMENT_DATE] * 40)
    gallery, probes = make_gallery(references), population.templates(range(40), sample=1)
    later_dates = ENROLMENT_DATE + np.arange(39) % 4 * 365

    def measure_aging(first_date):
        dated_probes = probes.with_labels(captured=[first_date, *later_dates])
        return gs.evaluate(gallery, dated_probes, impostor_scores=0).accuracy.aging

    expected, actual = measure_aging(""), measure_aging("1970-01-01")

    assert (actual.trend, actual.periods) == (expected.trend, expected.periods)
    assert actual.implausible_dates == {"eye-0-1": "1970-01-01"}
    assert "eye-0-1 on 1970-01-01" in caplog.text
