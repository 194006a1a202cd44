"""Hostile ids, subjects and file names, through every command and into every output."""

import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import contents, random_templates, rows_of
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_subjects import people

import gpusearch as gs
from gpusearch import cli, imaging
from gpusearch.scaling import worker
from gpusearch.text import as_written, printable, write_csv

HOSTILE = "[bold]<script>'\"><img onerror=x>{0}%s\x1b[2J\x9b\u202e\uffff\nFORGED\r,;=cmd() é"
LEADS = "=", "+", "-", "@", "../../", " =", "'="
ACTIVE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u202e\uffff]|^FORGED", re.MULTILINE)
FORMULA = re.compile(r"\s*([=+@]|-(?![\d.]))")


def hostile(labels):
    return [f"{LEADS[sum(label.encode()) % len(LEADS)]}{HOSTILE}{label}" for label in labels]


def disguised(templates, captured):
    layout = gs.Layout(templates.layout.shape, f"={HOSTILE}")
    labels = {"ids": hostile(templates.ids), "subjects": hostile(templates.subjects)}
    dates = [captured] * len(templates)
    return gs.Templates(layout, templates.columns).with_labels(**labels, captured=dates)


def check_csv(text):
    assert len({len(row) for row in csv.reader(io.StringIO(text))}) == 1
    for delimiter in ",;":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter)
        assert not [cell for row in rows for cell in row if FORMULA.match(cell)]


class Page(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "img")
        assert not [name for name, _ in attributes if name.startswith("on")]


def check_files(folder):
    """Return the text of all that the folder holds."""
    texts = {path: path.read_bytes().decode() for path in Path(folder).rglob("*.*")}
    for path, text in texts.items():
        assert re.fullmatch(r"[\w.-]+", path.name)
        assert not ACTIVE.search(text), path
        if path.suffix == ".csv":
            check_csv(text)
        elif path.suffix == ".txt":
            assert len({len(line.split(" ")) for line in text.splitlines()}) == 1
        elif path.suffix == ".json":
            json.loads(text)
        else:
            Page().feed(text)
        if path.suffix == ".svg":
            ElementTree.fromstring(text)
    return {path.name: text for path, text in texts.items()}


@pytest.mark.skipif(Path("a\\b").name == "b", reason="Windows allows no such file names")
def test_text_stays_text_everywhere(run, monkeypatch):
    monkeypatch.setattr(worker, "_launch", lambda job: json.loads(json.dumps(worker._work(job))))
    commands, name = set(), f"={HOSTILE}"

    def safely(*arguments, status=0):
        commands.add(arguments[0])
        result = run(*arguments, status=status)
        assert not ACTIVE.search(result.out + result.err), arguments
        return result

    def in_all_formats(*arguments):
        table, text, document = (
            safely(*arguments, "--format", kind).out for kind in ("table", "csv", "json")
        )
        check_csv(text)
        return table, rows_of(text), json.loads(document)

    twin = people([0], 3)[0].with_labels(subjects=["twin"])
    enrolled = disguised(gs.Templates.concatenate([people(range(30)), twin]), "2020-01-01")
    probes = disguised(people([*range(30), 50, 51], 1), "2021-01-01")
    gallery, mates, one, junk = f"{name}g", f"{name}.h5", f"{name}1.npz", f"{name}.mat"
    gs.write_templates(f"{name}.npz", enrolled)
    gs.write_templates(mates, probes), gs.write_templates(one, probes[0])
    Path(junk).write_text("junk")
    Path("lists").mkdir()

    # Building a gallery, and looking after it.
    assert safely("enroll", gallery, junk, status=1).err.count("\n") == 1
    safely("enroll", gallery, f"{name}.npz", junk, "--skip-failed", "--rejects", "lists/r.csv")
    assert "[bold]" in safely("enroll", gallery, one, "--min-bits", 9999, status=1).err
    gs.write_templates("again.h5", probes[2].with_labels(subjects=["other"]))
    assert "[bold]" in safely("enroll", gallery, "again.h5", "--reject-duplicates", status=1).err
    assert in_all_formats("info", gallery)[2]["encoder"] == name
    for suffix in ".h5", ".npz":
        safely("export", gallery, "--out", f"{name}out{suffix}")
        assert contents(gs.read_templates(f"{name}out{suffix}")) == contents(enrolled)
    assert "[bold]" in safely("serve", gallery, "--tls-cert", junk, status=1).err
    safely("index", gallery, "--kind", "sketch"), safely("check", gallery)
    in_all_formats("calibrate", gallery)

    # Searching.
    table, rows, found = in_all_formats("identify", gallery, mates, "--top", 1)
    assert printable(probes.ids[2]) in table
    assert [as_written(row["probe"]) for row in rows] == list(map(printable, probes.ids))
    assert [result["probe"] for result in found["results"]] == probes.ids
    best = found["results"][2]["candidates"][0]
    assert (best["id"], best["subject"]) == (enrolled.ids[2], enrolled.subjects[2])
    _, _, found = in_all_formats("identify", gallery, mates, "--by", "subject")
    assert found["results"][1]["candidates"][0]["subject"] == enrolled.subjects[2]
    table, _, found = in_all_formats("dedupe", gallery)
    assert "[bold]" in table
    assert found["groups"][0]["ids"] == [enrolled.ids[0], enrolled.ids[-1]]
    assert in_all_formats("verify", one, one)[2]["a"] == one

    # Reports.
    shortlists = safely("identify", gallery, mates, "--format", "csv").out
    Path(f"{name}.csv").write_text(shortlists, encoding="utf-8")
    listed = "--shortlists", f"{name}.csv", "--no-accuracy", "--out", "listed"
    assert "[bold]" in safely("evaluate", gallery, mates, *listed).out
    inputs = gallery, mates, junk, "--skip-failed"
    safely("evaluate", *inputs, "--enroll-rejects", "lists/r.csv", "--out", "accuracy")
    safely("evaluate", *inputs, "--by", "subject", "--out", "fused")
    safely("scale", *inputs, "--size", 61, "--seconds", 1e-6, "--batch", 1, "--out", "scaled")
    for folder in "listed", "accuracy", "fused", "scaled":
        assert "[bold]&lt;script&gt;" in check_files(folder)["report.html"]
    assert json.dumps(HOSTILE)[1:-1] in check_files("accuracy")["summary.json"]
    Path("fused/fusion-llr.json").rename(f"{name}.json")
    in_all_formats("identify", gallery, one, "--by", "subject", "--fusion", f"{name}.json")

    assert "[bold]" in safely("delete", gallery, name, status=1).err
    safely("delete", gallery, "--", *enrolled.ids[:9]), safely("compact", gallery)
    assert len(gs.Gallery.open(gallery)) == len(enrolled) - 9

    # Images, whose ids and subjects come from their paths.
    folder, tame = Path(f"{name}d"), "=[bold]<script>;@x"
    for subject in tame, name:
        (folder / subject).mkdir(parents=True)
        Image.fromarray(imaging.synthetic_eye(1).image).save(folder / subject / "L.png")
    labelling = "--pattern", "{subject}/{eye}", "--skip-failed", "--out", folder / "m.csv"
    assert "rename it" in safely("manifest", folder, *labelling).err
    check_csv((folder / "m.csv").read_text(encoding="utf-8"))
    assert gs.read_templates(folder / "m.csv").subjects == [tame]
    safely("encode", folder, "--id-prefix", "../", "--preview", "previews")
    assert [bool(re.fullmatch(r"\w+-\w+\.png", p.name)) for p in Path("previews").iterdir()] == [
        1,
        1,
    ]
    assert "[bold]" in safely("synth", f"{name}s", "--count", 5, "--probes", 1).out
    assert "[bold]" in safely("demo", "--count", 50, "--keep", f"{name}k").out

    assert "[bold]" in check_files("lists")["r.csv"]
    registered = {
        command.name or command.callback.__name__ for command in cli.app.registered_commands
    }
    assert commands == registered - {"devices"}, "only that command takes no text"


def test_open_iris_json_returns_labels_unchanged(tmp_path):
    labels = hostile("abcdefg")
    templates = random_templates(7, (16, 2, 2, 2), ids=labels, subjects=labels, encoder="open-iris")
    for path in tmp_path / "t.json", tmp_path / "t.ndjson":
        gs.write_templates(path, templates)
        assert contents(gs.read_templates(path)) == contents(templates)


@given(st.text("=+-@';\", a\t\n\uff1d", max_size=6))
def test_a_cell_is_no_formula_and_reads_back(text):
    write_csv(file := io.StringIO(), ["a", "b"], [["x", text]])

    check_csv(file.getvalue())
    assert as_written(rows_of(file.getvalue())[0]["b"]) == printable(text)
