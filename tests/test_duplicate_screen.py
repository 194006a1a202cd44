"""`enroll --reject-duplicates`: one eye cannot get in under two names."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import brute_force, contents, random_templates, rows_of

import gpusearch as gs
from gpusearch import scoring
from gpusearch.duplicates import DuplicateScreen, pairs
from gpusearch.gallery.lock import writer_lock

EYES = gs.Population("short")
SCREEN = DuplicateScreen(device="cpu")


def sample(eye, number, subject):
    return EYES.templates([eye], sample=number).with_labels(subjects=[subject])


def refused(outcome):
    return [rejection.name for rejection in outcome.rejected]


@pytest.fixture
def gallery(make_gallery):
    return make_gallery(EYES.templates(range(60)), shard_rows=25)


def test_one_duplicate_stops_everything_and_every_fault_is_listed(gallery):
    before = contents(gallery), sorted(gallery.path.iterdir())
    inputs = [
        gs.Rejection("blurred.png", "no iris"),
        sample(4, 1, "alias"),
        sample(70, 0, "new"),
        sample(70, 1, "new again"),
    ]
    with pytest.raises(gs.RejectedError) as error:
        gallery.enroll(inputs, screen=SCREEN)
    unreadable, enrolled, earlier = map(str, error.value.rejections)
    assert unreadable == "blurred.png: no iris"
    assert "eye-4-1: a duplicate of eye-4-0 of subject eye-4, which is enrolled" in enrolled
    assert "eye-70-1: a duplicate of eye-70-0 of subject new, which comes earlier" in earlier
    assert before == (contents(gallery), sorted(gallery.path.iterdir()))


def test_skipping_takes_the_rest_leaves_no_trace_and_can_be_repeated(gallery):
    alias, further, new = sample(4, 1, "alias"), sample(4, 2, "eye-4"), sample(70, 0, "new")
    expected = contents(gallery) + contents(further) + contents(new)
    inputs = [alias, further, alias, new]  # The further sample matches the refused alias too.

    first = gallery.enroll(inputs, screen=SCREEN, skip_failed=True)
    info = gallery.info()
    again = gallery.enroll(inputs, screen=SCREEN, skip_failed=True)

    assert (first.added, first.unchanged, refused(first)) == (2, 0, ["eye-4-1"])
    assert (again.added, again.unchanged, refused(again)) == (0, 2, ["eye-4-1"])
    assert (contents(gallery), gallery.info(), info.deleted) == (expected, info, 0)
    stored = b"".join(path.read_bytes() for path in gallery.path.iterdir())
    assert new.codes.tobytes() in stored
    assert alias.codes.tobytes() not in stored


def test_a_deleted_template_keeps_nobody_out(gallery):
    gallery.delete(["eye-4-0"])
    assert gallery.enroll(sample(4, 1, "alias"), screen=SCREEN).added == 1


@pytest.mark.parametrize(("batch", "crowd"), [(256, 4096), (4, 4096), (4, 2)])
def test_newcomers_are_judged_in_turn(make_gallery, monkeypatch, batch, crowd):
    monkeypatch.setattr(scoring, "_BATCH_BYTES", batch * 2 * 64 * 5)
    monkeypatch.setattr(pairs, "CROWD", crowd)
    templates = random_templates(40, subjects=[f"s{n % 5}" if n % 3 else "" for n in range(40)])
    subject_of = dict(zip(templates.ids, templates.subjects, strict=True))
    originals, reasons = {name: name for name in templates.ids[:6]}, []
    for name, ranking in zip(templates.ids[6:], brute_force(templates, templates[6:]), strict=True):
        matches = [
            other
            for other, score, *_ in ranking
            if other in originals
            and score <= 0.42
            and not subject_of[originals[other]] == subject_of[name] != ""
        ]
        matches.sort(key=lambda other: originals[other] != other)
        originals[name] = originals[matches[0]] if matches else name
        reasons += [(name, originals[name], originals[name] != one) for one in matches[:1]]
    kept = [name for name, original in originals.items() if name == original]

    gallery = make_gallery(templates[:6], shard_rows=9)
    screen = DuplicateScreen(device="cpu", score="sqrt", threshold=0.42)
    outcome = gallery.enroll(templates[6:], screen=screen, skip_failed=True)

    assert 8 < len(kept) < 32
    assert [row[0] for row in contents(gallery)] == kept
    assert {is_indirect for *_, is_indirect in reasons} == {False, True}
    assert reasons == [
        (name, reason.split()[3].rstrip(","), "by way of" in reason)
        for name, reason in outcome.rejected
    ]


def test_a_poor_sample_is_known_by_a_better_one_that_was_refused(gallery):
    good = sample(4, 1, "alias")
    poor = good.with_labels(ids=["poor"])
    poor.columns["codes"] = good.codes ^ np.uint8(0b00100100)  # A quarter of the bits.
    both = gs.Templates.concatenate([good, poor])
    screen = DuplicateScreen(device="cpu", score="raw", threshold=0.26)

    _, reason = gallery.enroll(both, screen=screen, skip_failed=True).rejected[1]

    assert "eye-4-0 of subject eye-4, which is enrolled, by way of eye-4-1" in reason
    assert gallery.enroll(poor, screen=screen).added == 1


def test_a_flood_of_one_eye_does_not_tighten_the_threshold_against_itself(gallery):
    samples = gs.Templates.concatenate([sample(4, number, "") for number in range(1, 51)])
    flood = samples[np.r_[np.zeros(1500, int), 1:50]].with_labels(ids=range(1549))
    outcome = gallery.enroll(flood, screen=SCREEN, skip_failed=True)
    thresholds = [float(reason.split("threshold ")[1][:6]) for _, reason in outcome.rejected]
    assert (outcome.added <= 4, min(thresholds) > 0.2) == (True, True)


def test_of_many_copies_one_gets_in(gallery):
    copies = sample(70, 0, "")[np.zeros(600, int)].with_labels(ids=range(600))
    outcome = gallery.enroll(copies, screen=SCREEN, skip_failed=True)
    assert (outcome.added, refused(outcome)) == (1, copies.ids[1:])


def test_a_large_clean_enrolment_is_not_refused(gallery):
    assert gallery.enroll(EYES.templates(range(100, 2100)), screen=SCREEN).added == 2000


def test_the_command(run):
    inputs = gs.Templates.concatenate([EYES.templates(range(5)), sample(4, 1, "alias")])
    gs.write_templates("in.h5", inputs)
    command = "enroll", "people", "in.h5", "--reject-duplicates"

    assert "Error: eye-4-1: a duplicate of eye-4-0" in run(*command, status=1).err
    assert not Path("people").exists()
    assert "Enrolled 5 templates." in run(*command, "--skip-failed", "--rejects", "no.csv").out
    assert [row["input"] for row in rows_of(Path("no.csv").read_text())] == ["eye-4-1"]
    assert "found 5 already there" in run(*command, "--skip-failed").out
    assert "Enrolled 1 template " in run(*command, "--score", "raw", "--threshold", 0).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--false-alarm", 0.1], "add --reject-duplicates"),
        (["--reject-duplicates", "--threshold", 0.3], "name the rule"),
        (["--reject-duplicates", "--device", "gpu"], "no NVIDIA GPU"),
    ],
)
def test_wrong_options_are_refused_before_inputs_are_read(run, options, message):
    assert message in run("enroll", "people", "absent.h5", *options, status=1).err


def test_of_two_simultaneous_enrolments_of_one_eye_one_gets_in(gallery, tmp_path):
    def start(number):
        gs.write_templates(path := tmp_path / f"{number}.h5", sample(70, number, f"name {number}"))
        options = "--reject-duplicates", "--device", "reference"
        command = sys.executable, "-m", "gpusearch", "enroll", gallery.path, path, *options
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    # Both reach the lock while the gallery holds neither, so a check outside it would pass both.
    with writer_lock(gallery.path):
        writers = [start(0), start(1)]
        for writer in writers:
            assert "Waiting for another writer" in writer.stderr.readline()
    errors = "".join(writer.communicate()[1] for writer in writers)

    assert sorted(writer.returncode for writer in writers) == [0, 1]
    assert "a duplicate of eye-70-" in errors
    assert len(gallery) == 61
