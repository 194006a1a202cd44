"""`scale` states what its figures rest on, and projects only figures that can be true."""

from dataclasses import replace

import numpy as np
import pytest
from test_scaling import launched  # noqa: F401

import gpusearch as gs
from gpusearch.scaling import analysis, measuring, wording, worker
from gpusearch.scaling.plan import Method
from gpusearch.scaling.results import Configuration, Timing

pytestmark = pytest.mark.usefixtures("launched")

POPULATION = gs.Population("short")
PROBES = POPULATION.templates([*range(30), *range(5000, 5030)], sample=1)


@pytest.fixture(name="run_scale")
def create_scale_runner(tmp_path):
    def run_scale(gallery, probes=PROBES, **options):
        options = {"sizes": [len(gallery)], "batches": [2], "devices": ["cpu"]} | options
        return gs.scale(tmp_path / "out", gallery=gallery, probes=probes, seconds=1e-6, **options)

    return run_scale


def test_full_size_uses_stored_calibration(make_gallery, run_scale):
    gallery = make_gallery(POPULATION.templates(range(1200)))
    with gs.Searcher(gallery, device="cpu") as searcher:
        uncalibrated_thresholds = [ranking.threshold for ranking in searcher.identify(PROBES)]
        searcher.calibrate()
        expected_thresholds = [ranking.threshold for ranking in searcher.identify(PROBES)]
        result = run_scale(gallery, sizes=[1000, 1200])
        # A larger gallery needs the threshold that this one needs for a lower FPIR.
        rankings = searcher.identify(PROBES, fpir=analysis.grown(1e-3, 1200 / 10**8))
        expected_projection = np.median([ranking.threshold for ranking in rankings])

    assert np.median(expected_thresholds) != np.median(uncalibrated_thresholds)
    assert result.errors[-1].threshold == np.median(expected_thresholds)
    assert result.projections[0].threshold == pytest.approx(expected_projection)
    assert any("stored calibration" in caveat for caveat in wording.caveats(result))


def test_run_is_not_resumed_after_calibration(make_gallery, run_scale):
    gallery = make_gallery(POPULATION.templates(range(200)))
    run_scale(gallery)
    with gs.Searcher(gallery, device="cpu") as searcher:
        searcher.calibrate()
    with pytest.raises(gs.InputError, match="differs in its calibration"):
        run_scale(gallery)


def test_padding_is_stated_and_no_error_rate_is_projected(make_gallery, run_scale, tmp_path):
    templates = POPULATION.templates(range(300))
    gallery = make_gallery(templates.with_labels(subjects=templates.subjects[:30] + [""] * 270))

    result = run_scale(gallery, indexes=["sketch"])

    assert "270 have no subject and count as padding" in (tmp_path / "out/report.html").read_text()
    assert [(row.fnir, row.threshold) for row in result.projections] == [(None, None)] * 2
    exact_errors, index_errors = result.errors
    assert exact_errors.predicted_fixed_fpir > 0
    assert index_errors.predicted_fixed_fpir is None


def test_duplicate_identity_gets_warning_and_no_projection(make_gallery, run_scale):
    duplicate = POPULATION.templates([40], sample=1).with_labels(ids=["copy"], subjects=["alias"])
    gallery = make_gallery(POPULATION.templates(range(200)))

    result = run_scale(gallery, gs.Templates.concatenate([PROBES, duplicate]))

    assert result.projections == []
    assert "such as copy, so the set has duplicate identities" in result.fpir_warning
    assert result.fpir_warning in wording.caveats(result)


@pytest.mark.parametrize("field", ["host_bytes", "card_bytes"])
def test_projected_memory_holds_the_gallery(field):
    configuration = Configuration("cpu", "exact", None, 8)
    timing = Timing(configuration, 0, 1, 3, 1.0, None, 1.0, None, None, None)
    # The slope is 3,800 bytes per template, and a template has 4,096.
    timings = [replace(timing, size=size, **{field: 10**8 + 3800 * size}) for size in (10, 10**5)]
    method = Method("sqrt", 1, 1e-3, 1, 1.0)

    projection = analysis.project(timings, 10**9, None, 2048, method)
    limited = analysis.project(timings, 10**9, None, 2048, replace(method, memory_limit=10**9))

    assert getattr(projection, field) >= projection.gallery_bytes == 4096 * 10**9
    assert getattr(limited, field) is None


def test_cluster_run_prints_verdict(run, monkeypatch):
    open_searcher, measure = measuring.open_searcher, worker.measure

    def open_local_searcher(gallery, trial, method):
        return open_searcher(gallery, trial, replace(method, cluster=None))

    def measure_as_cluster(*arguments, **options):
        return measure(*arguments, **options) | {"device": "cluster (2 x cpu)"}

    monkeypatch.setattr(measuring, "open_searcher", open_local_searcher)
    monkeypatch.setattr("gpusearch.scaling.conclusion.open_searcher", open_local_searcher)
    monkeypatch.setattr(worker, "measure", measure_as_cluster)
    options = "--size", 50, "--mates", 10, "--seconds", 1e-6, "--batch", 2

    stdout = run("scale", "--cluster", "local", *options).out

    assert "Among 50 templates, the exact search on the cluster (2 x cpu) takes" in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [("--encoder masek", "for reading probes"), ("--rejects scale/errors.csv", "inside --out")],
)
def test_option_that_cannot_apply_is_rejected(run, arguments, expected_error):
    assert expected_error in run("scale", *arguments.split(), status=1).err


@pytest.mark.parametrize("size", ["1,250", "2,500,500", "20,050"])
def test_size_with_thousands_separator_is_rejected(run, size):
    assert "write 10,000 as" in run("scale", "--size", size, status=2).err
