"""Commands ignore no option, and write to no gallery but their own."""

import pytest
from helpers import random_templates

import gpusearch as gs


@pytest.mark.parametrize("option", [("--pairs", 9), ("--fpir", 0.1), ("--format", "json")])
def test_calibrate_drop_rejects_fitting_options(make_gallery, run, option):
    gallery = make_gallery(random_templates(40))
    run("calibrate", gallery.path)
    result = run("calibrate", gallery.path, "--drop", *option, status=1)
    assert f"{option[0]} does not go with --drop" in result.err
    assert gallery.info().calibrated_on == 40


def test_synth_and_demo_reject_directory_inside_gallery(make_gallery, run):
    output_directory = make_gallery(random_templates(2)).path / "trial"
    for command in ("synth", output_directory), ("demo", "--keep", output_directory):
        assert "inside the gallery" in run(*command, "--count", 5, status=1).err
        assert not output_directory.exists()


def test_enroll_does_not_create_gallery_inside_gallery(make_gallery, run):
    inner_directory = make_gallery(random_templates(2)).path / "inner"
    gs.write_templates("t.h5", random_templates(2))
    assert "inside the gallery" in run("enroll", inner_directory, "t.h5", status=1).err
    assert not inner_directory.exists()


def test_failed_synth_keeps_dangling_link(run, tmp_path):
    (tmp_path / "link").symlink_to("absent")
    run("synth", "link", "--count", 5, status=1)
    assert (tmp_path / "link").is_symlink()


def test_synth_reports_more_probes_than_eyes(run):
    assert "only 5 mated probes" in run("synth", "trial", "--count", 5, "--probes", 9).err


@pytest.mark.parametrize("option", [("--seed", 1), ("--strangers", 0.5)])
def test_manifest_rejects_split_options_without_split(run, option):
    stderr = run("manifest", ".", *option, status=1).err
    assert f"{option[0]} has no effect without --split" in stderr
