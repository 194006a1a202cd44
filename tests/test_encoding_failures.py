"""An encoded file stores its failures, and the studies count them."""

import json
from pathlib import Path

import pytest
from helpers import rows_of

import gpusearch as gs

POPULATION = gs.Population("short")


def write_manifest(name, eye_indices, failed_eye_indices, sample):
    """List one template file for each of `eye_indices`, and an empty image for each failure."""
    lines = ["path,subject"]
    for index in eye_indices:
        gs.write_templates(f"{name}-{index}.npz", POPULATION.templates([index], sample=sample))
        lines.append(f"{name}-{index}.npz,eye-{index}")
    for index in failed_eye_indices:
        Path(f"{name}-{index}.png").touch()
        lines.append(f"{name}-{index}.png,eye-{index}")
    Path(f"{name}.csv").write_text("\n".join(lines))


@pytest.fixture(name="probe_file", params=["probes.h5", "probes.npz"])
def create_encoded_files(run, request):
    """Enrol 8 of 10 eyes. Encode 6 mated and 2 non-mated probes, and fail on 2 and 3 more."""
    write_manifest("references", range(8), [8, 9], sample=0)
    write_manifest("probes", [*range(6), 20, 21], [6, 7, 22, 23, 24], sample=1)
    run("encode", "references.csv", "--out", "references.h5", "--skip-failed")
    run("encode", "probes.csv", "--out", request.param, "--skip-failed", "--rejects", "rejects.csv")
    run("enroll", "gallery", "references.h5")
    return request.param


def read_failure_summary():
    return json.loads(Path("evaluation/summary.json").read_text())["accuracy"]["failures"]


def test_stored_failures_count_as_fta_and_fte(run, probe_file):
    run("evaluate", "gallery", probe_file, "--enroll-rejects", "references.h5")

    failures = read_failure_summary()
    assert (failures["fta"], failures["mated_fta"], failures["fte"]) == (5 / 13, 2 / 8, 2 / 10)
    left_out_rows = rows_of(Path("evaluation/left_out.csv").read_text())
    assert [(row["cause"], row["subject"]) for row in left_out_rows] == [
        *(("failed", f"eye-{index}") for index in (6, 7, 22, 23, 24)),
        *(("failed to enrol", f"eye-{index}") for index in (8, 9)),
    ]


def test_probe_rejects_given_as_enrolment_rejects_do_not_count_as_fte(run, probe_file):
    stderr = run("evaluate", "gallery", probe_file, "--enroll-rejects", "rejects.csv").err

    failures = read_failure_summary()
    assert (failures["fta"], failures["fte"]) == (5 / 13, None)
    assert "count as failures to acquire" in stderr


def test_encoded_file_and_its_manifest_give_equal_failure_rates(run, probe_file):
    run("evaluate", "gallery", "probes.csv", "--skip-failed")
    expected_failures = read_failure_summary()
    run("encode", probe_file, "--out", "copy.h5")

    run("evaluate", "gallery", "copy.h5")

    assert read_failure_summary() == expected_failures
    assert expected_failures["probes"] == 5


def test_python_studies_count_only_mated_failures_as_misses(probe_file):
    probes = gs.read_templates(probe_file)

    failures = gs.evaluate("gallery", probes).accuracy.failures

    assert (failures.probes, failures.added_to(0)) == (5, 2 / 8)
    assert len(gs.evaluate_subjects("gallery", probes).failed) == 5


def test_stored_failures_do_not_stop_identify(run, probe_file):
    stderr = run("identify", "gallery", probe_file).err
    assert "records inputs that failed to encode: 5" in stderr
    assert "6 of 8 probes matched" in stderr


def test_enrolment_failures_without_accuracy_study_are_an_error(probe_file):
    with pytest.raises(gs.InputError, match="only in the accuracy study"):
        gs.evaluate("gallery", gs.read_templates(probe_file), failed_enrolments=[], accuracy=False)


@pytest.mark.parametrize(
    "options",
    ["--no-accuracy --enroll-rejects r.csv", "--no-accuracy --seed 1", "--max-bin-miss 0"],
)
def test_evaluate_option_with_no_effect_is_an_error(run, make_gallery, options):
    gallery = make_gallery(POPULATION.templates(range(2)))
    stderr = run("evaluate", gallery.path, "probes.h5", *options.split(), status=1).err
    assert f"{options.split()[-2]} has no effect" in stderr


def test_enroll_lists_stored_failures_as_rejects(run, probe_file):
    run("enroll", "other", "references.h5", "--rejects", "enrolment.csv")
    run("evaluate", "other", probe_file, "--enroll-rejects", "enrolment.csv")
    assert read_failure_summary()["fte"] == 2 / 10
