"""The command `calibrate`, and the model that it stores."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from helpers import rows_of

import gpusearch as gs

EYES = gs.Population(seed=7)
ENROLLED = EYES.templates(range(1000))


def calibrate(gallery, **options):
    with gs.Searcher(gallery, device="cpu") as searcher:
        return searcher.calibrate(**options)


def pairs_behind(gallery, **settings):
    with gs.Searcher(gallery, device="cpu", **settings) as searcher:
        return searcher.refresh().calibration.model.pairs


def manifest(gallery):
    return json.loads((gallery.path / "manifest.json").read_text())


@pytest.fixture
def calibrated(make_gallery):
    gallery = make_gallery(ENROLLED)
    assert calibrate(gallery).pairs == 499_500
    return gallery


def test_unmasked_short_codes_have_daugmans_statistics(run):
    run("synth", "trial", "--count", 600, "--no-masks")
    command = "calibrate", "trial/gallery", "--score", "raw", "--max-shift", 3
    found = json.loads(run(*command, "--format", "json").out)

    assert found["degrees_of_freedom"] == pytest.approx(249, rel=0.05)
    assert found["best_mean"] == pytest.approx(0.458, abs=0.003)
    assert 5 < found["effective_shifts"] < found["shifts"] == 7
    rows = [row for row in found["thresholds"] if row["fpir"] == 0.001]
    assert [row["templates"] for row in rows[:3]] == [600, 1000, 10_000]
    assert (np.diff([row["threshold"] for row in rows]) < 0).all()
    assert f"{rows[0]['threshold']:.4f}*" in run(*command).out
    listed = rows_of(run(*command, "--fpir", 0.001, "--format", "csv").out)
    assert [float(row["threshold"]) for row in listed] == [row["threshold"] for row in rows]


def test_evidence_replaces_the_margin_and_strangers_stay_in_bounds(make_gallery):
    gallery, strangers = (
        make_gallery(EYES.templates(range(5000))),
        EYES.templates(range(5000, 7000)),
    )
    with gs.Searcher(gallery, device="cpu") as searcher:
        before = searcher.identify(strangers[:1], k=1, fpir=0.02)
        report = searcher.calibrate()
        after = searcher.identify(strangers, k=1, fpir=0.02)

    assert after[0].threshold > before[0].threshold + 0.005
    assert 3 <= sum(bool(ranking.matches) for ranking in after) <= 50
    assert max(r.threshold for r in after) == pytest.approx(report.threshold(5000, 0.02))


def test_a_tail_too_rare_for_the_cohort_is_found(make_gallery):
    codes, masks = EYES.templates(range(3000)).unpack()
    plain = calibrate(make_gallery(gs.Templates.from_arrays(codes, masks)))
    # Forty pairs of strangers share three rings.
    codes[:40, :3], masks[:80] = codes[40:80, :3], True
    alike = calibrate(make_gallery(gs.Templates.from_arrays(codes, masks)))
    assert alike.threshold(3000, 1e-3) < plain.threshold(3000, 1e-3) - 0.005


def test_repeats_are_set_aside_with_labels_or_without(make_gallery):
    both = gs.Templates.concatenate([ENROLLED, EYES.templates(range(500), sample=1)])
    labelled = calibrate(make_gallery(both))
    bare = calibrate(make_gallery(both.with_labels(subjects=[None] * len(both))))

    assert (labelled.repeats, labelled.pairs) == (500, 499_500)
    assert bare.threshold(1500, 1e-3) == pytest.approx(labelled.threshold(1500, 1e-3), abs=0.01)


def test_a_tail_that_unlabelled_repeats_may_have_made_is_warned_of(make_gallery, caplog):
    codes, masks = ENROLLED.unpack()
    codes[:40, :3], masks[:80] = codes[40:80, :3], True
    calibrate(make_gallery(gs.Templates.from_arrays(codes[80:], masks[80:])))
    assert "enrolled again" not in caplog.text

    rows = [*range(1000), 500]
    calibrate(make_gallery(gs.Templates.from_arrays(codes[rows], masks[rows])))
    assert "enrolled again" in caplog.text


def test_a_stored_model_serves_every_rule_but_only_its_own_settings(calibrated):
    assert pairs_behind(calibrated) == pairs_behind(calibrated, score="raw") == 499_500
    assert pairs_behind(calibrated, max_shift=2) == pairs_behind(calibrated, min_bits=9) == 130_816
    assert manifest(calibrated)["version"] == 1


def test_a_stored_model_outlasts_a_few_changes_only(calibrated, caplog):
    caplog.set_level(logging.INFO, "gpusearch")
    calibrated.enroll(EYES.templates(range(1000, 1006)))
    calibrated.delete(ENROLLED.ids[:4])
    assert pairs_behind(calibrated) == 499_500

    calibrated.enroll(EYES.templates([1006]))
    assert pairs_behind(calibrated) == 130_816
    assert "calibrate it again" in caplog.text


def test_compact_erases_a_model_only_if_it_saw_a_deleted_template(calibrated):
    calibrated.enroll(EYES.templates([1000]))
    calibrated.delete(["eye-1000-0"])
    calibrated.compact()
    assert pairs_behind(calibrated) == 499_500

    calibrated.delete(["eye-5-0"])
    calibrated.compact()
    assert "calibration" not in manifest(calibrated)


def test_nothing_is_stored_of_a_template_erased_during_the_fit(make_gallery):
    gallery = make_gallery(ENROLLED)

    def erase(share):
        if share == 1:
            gallery.delete(["eye-5-0"])
            gallery.compact()

    with pytest.raises(gs.InputError, match="deleted"):
        calibrate(gallery, progress=erase)
    assert "calibration" not in manifest(gallery)


def test_a_model_of_a_later_release_is_ignored(calibrated):
    with calibrated.transaction() as change:
        change.set_calibration(
            replace(change.draft.manifest.calibration, version=2, model={"x": 1})
        )
    assert pairs_behind(calibrated) == 130_816


def test_a_damaged_model_decides_nothing(calibrated):
    document = manifest(calibrated)
    document["calibration"]["model"]["spread"] /= 2
    (calibrated.path / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(gs.CorruptGalleryError, match="checksum"):
        pairs_behind(calibrated)


def test_showing_stores_nothing_and_dropping_removes_it(calibrated, run):
    run("calibrate", calibrated.path, "--drop")
    before = manifest(calibrated)
    assert "degrees of freedom" in run("calibrate", calibrated.path, "--no-store").out
    assert manifest(calibrated) == before
    assert "no stored calibration" in run("calibrate", calibrated.path, "--drop", status=1).err


@pytest.mark.parametrize("size", [0, 29])
def test_too_small_a_gallery_is_refused(tmp_path, run, size):
    gs.Gallery.create(tmp_path / "few", layout=EYES.layout).enroll(ENROLLED[:size])
    assert "fewer than 30 different eyes" in run("calibrate", "few", status=1).err


def test_a_report_refuses_sizes_and_rates_that_mean_nothing(make_gallery):
    report = calibrate(make_gallery(ENROLLED[:40]), store=False)
    assert report.threshold(1e6, 0.01) == report.threshold(10**6, 0.01)
    for question in report.threshold, report.is_extrapolated:
        for size, fpir in (0, 0.01), (-5, 0.01), (0.01, 1000), (1000, 0), (1000, 2):
            with pytest.raises(gs.InputError, match=r"size|fpir"):
                question(size, fpir)
