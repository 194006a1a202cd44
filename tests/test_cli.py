import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, random_bits, random_templates, rows_of

import gpusearch as gs


@pytest.fixture
def people(run):
    """The gallery `people`, enrolled from `all.h5`; `one.h5` holds its first template."""
    templates = random_templates(5, (8, 64, 2), subjects=["a", "b", "c", "d", "e"], eyes=["L"] * 5)
    gs.write_templates("all.h5", templates)
    gs.write_templates("one.h5", templates[0])
    assert "Enrolled 5 templates" in run("enroll", "people", "all.h5").out
    return templates


def test_identify_as_csv(run, people):
    codes, masks = random_bits(1, people.layout.shape, usable=0)
    np.savez("blind.npz", codes=codes, masks=masks)

    result = run("identify", "people", "one.h5", "blind.npz", "--top", 2, "--format", "csv")

    header, first, second, blind = result.out.splitlines()
    assert header == "probe,rank,id,subject,eye,score,distance,bits,shift,match,compared"
    assert first.startswith("t0-0,1,t0-0,a,L,-0.0")
    assert first.endswith(f",0.0,{people.usable_bits()[0]},0,true,5")
    assert second.endswith(",false,5")
    assert blind == "blind.npz,,,,,,,,,false,5"
    assert "CuPy" not in result.err
    assert "1 of 2 probes matched" in result.err


def test_identify_as_json_and_as_a_table(run, people):
    command = "identify", "people", "all.h5", "--all-matches", "--score", "raw", "--threshold", 0.37

    document = json.loads(run(*command, "--format", "json").out)

    assert (document["device"], document["score"]) == ("cpu", "raw")
    assert [[c["id"] for c in r["candidates"]] for r in document["results"]] == [
        [name] for name in people.ids
    ]
    assert document["results"][0]["threshold"] == 0.37
    assert run(*command).out.splitlines()[1].split()[:6] == [
        "t0-0",
        "1",
        "t0-0",
        "a",
        "L",
        "0.0000",
    ]


def test_verify(run, people):
    gs.write_templates("other.h5", people[1])
    assert json.loads(run("verify", "one.h5", "one.h5", "--format", "json").out)["match"] is True
    assert (
        rows_of(run("verify", "one.h5", "other.h5", "--format", "csv").out)[0]["match"] == "false"
    )
    assert "Not comparable" in run("verify", "one.h5", "other.h5", "--min-bits", 1024).err


def test_looking_after_a_gallery(run, people):
    run("delete", "people", "t0-1", "t0-3")
    facts = json.loads(run("info", "people", "--format", "json").out)
    assert (facts["templates"], facts["deleted"], facts["shape"]) == (3, 2, [8, 64, 2])
    assert "Erased 2" in run("compact", "people").out
    assert "intact" in run("check", "people").out
    assert "8x64x2" in run("info", "people").out

    run("export", "people", "--out", "out.h5")

    assert contents(gs.read_templates("out.h5")) == contents(people[[0, 2, 4]])
    assert "--overwrite" in run("export", "people", "--out", "out.h5", status=1).err


def test_enroll_takes_all_or_none_and_lists_every_fault(run, people):
    Path("junk.mat").write_text("junk")
    inputs = "junk.mat", "all.h5", "absent.npz"

    errors = run("enroll", "new", *inputs, status=1).err.splitlines()

    assert [line.split(": ")[1] for line in errors] == ["junk.mat", "absent.npz"]
    assert not Path("new").exists()
    assert run("enroll", "new", *inputs, "--skip-failed").err.count("Skipped") == 2
    assert len(gs.Gallery.open("new")) == 5


@pytest.mark.parametrize("command", ["enroll", "identify"])
@pytest.mark.parametrize(("options", "status"), [([], 1), (["--skip-failed"], 0)])
def test_rejects_go_to_a_file(run, people, command, options, status):
    result = run(
        command, "people", "one.h5", "gone.mat", "--rejects", "r.csv", *options, status=status
    )

    assert [row["input"] for row in rows_of(Path("r.csv").read_text())] == ["gone.mat"]
    assert "gone.mat" not in result.err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("identify nowhere one.h5", 1, "not a gallery"),
        ("identify people one.h5 --threshold 0.3", 1, "--score"),
        ("identify people one.h5 --device gpu", 1, "no NVIDIA GPU"),
        ("identify people one.h5 --top 0", 2, "--top"),
        ("identify people one.h5 --top 3 --all-matches", 1, "not both"),
        ("identify people one.h5 --min-bits 9999", 1, "only 1,024"),
        ("identify people one.h5 --encoder other", 1, "its layout is"),
        ("identify people gone.h5 --skip-failed", 1, "gone.h5"),
        ("identify people one.h5 --rejects all.h5", 1, "another name"),
        ("verify one.h5 all.h5", 1, "not one each"),
        ("delete people nobody", 1, "nobody: no such id"),
        ("export people --out missing/out.h5", 1, "missing/out.h5"),
        ("export people --out out.txt", 1, ".npz"),
        ("enroll one.h5 all.h5", 1, "name a new folder"),
        ("synth people", 1, "inside the gallery"),
        ("synth .", 1, "not empty"),
        ("enrol", 2, "enroll"),
    ],
)
def test_a_mistake_is_one_line(run, people, line, status, message):
    result = run(*line.split(), status=status)
    assert result.out == ""
    assert result.err.count("\n") == 1
    assert message in result.err


def test_text_stays_text(run):
    ids = ["=cmd()", "[bold]x", "\x1b[2J", 'a,"b"\nc']
    gs.write_templates("odd.h5", random_templates(4, ids=ids))
    run("enroll", "odd", "odd.h5")
    table, text, document = (
        run("identify", "odd", "odd.h5", "--top", 1, "--format", kind).out
        for kind in ("table", "csv", "json")
    )

    assert "[bold]x" in table
    assert "\x1b" not in table + text
    assert [row["id"] for row in rows_of(text)][:2] == ["'=cmd()", "[bold]x"]
    assert [result["probe"] for result in json.loads(document)["results"]] == ids


def test_the_demo_and_the_commands_that_it_suggests(run):
    out = run("demo", "--count", 2000, "--keep", "my demo").out

    assert "Strangers:  0 of 200 accepted" in out
    suggested = [
        shlex.split(line)[1:] for line in out.splitlines() if line.startswith("  gpusearch")
    ]
    assert len(suggested) == 3
    assert all(run(*command).out for command in suggested)


def test_help_loads_no_heavy_library():
    script = "import sys, gpusearch.cli as c; c.main(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "identify" in loaded
    assert not {"numpy", "numba", "h5py", "cv2"} & set(loaded)


def test_a_stray_file_does_not_decide_a_new_gallerys_layout(run, people):
    gs.write_templates("0.h5", random_templates(1, seed=9))
    Path("mine").mkdir()
    assert "unlike t9-0" in run("enroll", "mine", "0.h5", "all.h5", "--skip-failed", status=1).err
    assert list(Path("mine").iterdir()) == []


def test_identifys_own_csv_serves_as_shortlists(run):
    gs.write_templates("t.h5", random_templates(5, ids=[f"+{n}" for n in range(5)]))
    run("enroll", "g", "t.h5")
    Path("s.csv").write_text(run("identify", "g", "t.h5", "--format", "csv").out)
    options = "--shortlists", "s.csv", "--top", 1, "--penetration", 0.2
    assert "5 of 5 probes matched" in run("identify", "g", "t.h5", *options).err
