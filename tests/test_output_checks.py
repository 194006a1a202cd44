"""No output replaces an input, another output, a gallery's file, a link or a device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch import cli, files

TEMPLATES = random_templates(3)


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(name="assert_rejected")
def create_workspace(run):
    """Create inputs, and return a function that asserts that a command fails and writes nothing."""
    Path("inputs").mkdir()
    gs.write_templates("inputs/a.h5", TEMPLATES)
    Path("list.csv").write_text("path\ninputs/a.h5\n")
    Path("empty.csv").touch()
    Path("alias").symlink_to("inputs")
    Path("gallery-alias").symlink_to("gallery")
    run("enroll", "gallery", "inputs")

    def assert_rejected(command_line, expected_message):
        initial_tree = read_tree()
        stderr = run(*command_line.split(), status=1).err
        assert expected_message in stderr
        assert stderr.count("\n") == 1
        assert read_tree() == initial_tree

    return assert_rejected


@pytest.mark.parametrize("flag", ["", "--overwrite"])
@pytest.mark.parametrize("input_path", ["inputs/a.h5", "alias/a.h5", "inputs", "list.csv"])
def test_encode_rejects_output_that_is_an_input(assert_rejected, input_path, flag):
    assert_rejected(f"encode {input_path} --out inputs/a.h5 {flag}", "would replace the input")


@pytest.mark.parametrize(
    "command_line",
    [
        "enroll gallery empty.csv",
        "identify gallery inputs --shortlists empty.csv",
        "evaluate gallery inputs --enroll-rejects empty.csv",
    ],
)
def test_rejects_file_cannot_be_an_input(assert_rejected, command_line):
    assert_rejected(f"{command_line} --rejects empty.csv", "would replace the input")


@pytest.mark.parametrize(
    "command_line",
    [
        "export gallery --out {shard} --overwrite",
        "export gallery --out {shard}",
        "export gallery --out gallery/manifest.json --overwrite",
        "export gallery --out gallery-alias/new.h5",
        "export gallery --out gallery/subdirectory/new.h5",
        "encode inputs --out {shard} --overwrite",
        "encode inputs --preview gallery",
        "identify gallery inputs --rejects gallery/writer.lock",
        "evaluate gallery inputs --out gallery",
        "scale --out gallery/report",
        "enroll new inputs --rejects new",
    ],
)
def test_commands_reject_output_inside_gallery(assert_rejected, command_line):
    (shard_path,) = Path("gallery").glob("shard-*")
    assert_rejected(command_line.format(shard=shard_path), "inside the gallery")


@pytest.mark.parametrize("is_manifest_lost", [False, True])
def test_write_templates_rejects_path_inside_gallery(make_gallery, is_manifest_lost):
    gallery = make_gallery(TEMPLATES)
    if is_manifest_lost:
        (gallery.path / "manifest.json").unlink()
    with pytest.raises(gs.InputError, match="inside the gallery"):
        gs.write_templates(next(gallery.path.glob("shard-*")), TEMPLATES, overwrite=True)


def test_manifest_of_another_program_does_not_make_a_gallery(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "web application"}')
    assert gs.write_templates(tmp_path / "a.h5", TEMPLATES) == 3


@pytest.mark.parametrize(
    "command_line",
    [
        "encode inputs --out x.h5 --rejects x.h5",
        "encode inputs --out inputs/x.h5 --rejects alias/x.h5",
        "encode inputs --out x.h5 --preview x.h5/previews",
        "evaluate gallery inputs --out report --rejects report",
        "manifest inputs --rejects inputs/manifest.csv --overwrite",
        "manifest inputs --split --rejects inputs/mates.csv --overwrite",
    ],
)
def test_commands_reject_outputs_with_the_same_path(assert_rejected, command_line):
    assert_rejected(command_line, "conflict")


@pytest.mark.parametrize("option", ["--rejects special.h5 --out x.h5", "--out special.h5"])
@pytest.mark.parametrize(
    ("create_file", "type_name"),
    [
        (lambda path: path.symlink_to("empty.csv"), "symbolic link"),
        (lambda path: path.symlink_to("missing.csv"), "symbolic link"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: os.mkfifo(path), "named pipe"),
    ],
)
def test_output_must_be_a_regular_file(assert_rejected, option, create_file, type_name):
    create_file(Path("special.h5"))
    assert_rejected(f"encode inputs {option} --overwrite", type_name)


def test_device_is_not_replaceable():
    with pytest.raises(gs.InputError, match="is a device"):
        files.check_replaceable(Path(os.devnull), overwrite=True)


@pytest.mark.usefixtures("assert_rejected")
def test_rejects_file_cannot_be_redirected_stdout():
    arguments = "identify", "gallery", "inputs", "--rejects", "results.csv"
    with Path("results.csv").open("w") as stdout:
        command = [sys.executable, "-m", "gpusearch", *arguments]
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert "standard output are the same file" in process.stderr


@pytest.mark.usefixtures("assert_rejected")
def test_overwrite_replaces_an_earlier_output(run):
    for _ in range(2):
        run("encode", "list.csv", "--out", "x.h5", "--rejects", "x.csv", "--overwrite")
    assert contents(gs.read_templates("x.h5")) == contents(TEMPLATES)


def test_file_created_during_write_is_not_replaced_without_overwrite(tmp_path):
    def stream_templates():
        yield TEMPLATES
        (tmp_path / "a.h5").write_text("another job")

    with pytest.raises(gs.InputError, match="exists"):
        gs.write_templates(tmp_path / "a.h5", stream_templates())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another job"]


def test_write_removes_temporary_files_of_killed_writers(tmp_path):
    script = """
import os, pathlib, sys
from gpusearch import files
path = pathlib.Path(sys.argv[1])
with files.replacing(path) as first, files.replacing(path) as second:
    first.write_text("first"), second.write_text("second")
    os._exit(9)
"""
    (tmp_path / ".a.h5.partial").write_text("another program")
    assert subprocess.call([sys.executable, "-c", script, tmp_path / "a.h5"]) == 9
    assert len(list(tmp_path.glob("*.partial"))) == 3

    gs.write_templates(tmp_path / "a.h5", TEMPLATES)

    assert {path.name for path in tmp_path.iterdir()} == {"a.h5", ".a.h5.partial"}


def test_write_preserves_temporary_file_of_live_writer(tmp_path):
    with files.replacing(tmp_path / "a.h5") as temporary_path:
        temporary_path.write_text("slow writer")
        gs.write_templates(tmp_path / "a.h5", TEMPLATES)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow writer"]


def test_every_single_value_option_rejects_repetition(run):
    option_count = 0
    for command_name, command in typer.main.get_command(cli.app).commands.items():
        for option in command.params:
            if option.param_type_name != "option" or option.multiple or option.is_flag:
                continue
            name = option.opts[0]
            stderr = run(command_name, name, "1", f"{name}=2", status=2).err
            assert f"{name} takes one value, but was given 2 times" in stderr
            option_count += 1
    assert option_count > 100


def test_contradictory_flags_are_rejected(run):
    stderr = run("calibrate", "gallery", "--store", "--no-store", status=2).err
    assert "--store/--no-store" in stderr


def test_long_list_of_rejections_is_truncated_except_in_rejects_file(run):
    Path("list.csv").write_text("path,eye\n" + "a.npz,middle\n" * 1500)
    stderr_lines = run("enroll", "gallery", "list.csv", status=1).err.splitlines()
    assert len(stderr_lines) == 11
    assert "1,490 more inputs; --rejects" in stderr_lines[-1]
    run("enroll", "gallery", "list.csv", "--rejects", "rejects.csv", status=1)
    assert Path("rejects.csv").read_text().count("\n") == 1501
