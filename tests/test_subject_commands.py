import json
import re
from pathlib import Path

import pytest
from helpers import rows_of
from test_subjects import people

import gpusearch as gs

BY_SUBJECT = "identify", "town", "probes.h5", "--by", "subject"


@pytest.fixture
def town(run):
    """The probes are person 3 with both eyes, 4 with the left, a stranger, and a closed eye."""
    gs.Gallery.create("town", layout=gs.Population().layout).enroll(people(range(30)))
    probes = gs.Templates.concatenate([people([3, 4], 1)[:3], people([70, 71], 1)[:3]])
    probes.masks[-1] = 0
    gs.write_templates("probes.h5", probes.with_labels(subjects=["=a", "=a", "b", "c", "c", "d"]))


def test_identify_as_csv(run, town):
    result = run(*BY_SUBJECT, "--top", 1, "--format", "csv")

    assert result.out.startswith(
        "probe,rank,id,subject,eye,score,distance,bits,shift,match,compared,"
        "threshold,left,right,unlabelled\n"
    )
    both, left, stranger, closed = rows_of(result.out)
    assert [both[name] for name in ("probe", "subject", "match")] == ["'=a", "3", "true"]
    assert float(both["score"]) == pytest.approx((float(both["left"]) + float(both["right"])) / 2)
    assert (left["id"], left["left"], left["right"]) == ("eye-8-0", left["score"], "")
    assert float(left["threshold"]) < float(both["threshold"])
    assert (stranger["match"], closed["match"], closed["id"]) == ("false", "false", "")
    assert "2 of 4 persons matched among 30 subjects" in result.err


def test_identify_as_json_and_as_a_table(run, town):
    found = json.loads(run(*BY_SUBJECT, "--all-matches", "--fusion", "max", "--format", "json").out)
    assert (found["fusion"], found["subjects"]) == ("max", 30)
    assert [len(result["candidates"]) for result in found["results"]] == [1, 1, 0, 0]
    (best,) = found["results"][0]["candidates"]
    assert best["score"] == max(best["left"]["score"], best["right"]["score"])

    table = run(*BY_SUBJECT, "--top", 2, "--threshold", 0.49, "--score", "raw").out
    assert re.match(r"probe +rank +subject +score +left +right +threshold +match +id\n=a ", table)
    assert table.count("0.4900  yes") == 6
    assert "(no candidate)" in table


def test_evaluate_saves_rules_that_identify_takes(run, town):
    gs.write_templates("visits.h5", people(range(30), 2))
    result = run("evaluate", "town", "visits.h5", "--by", "subject")
    assert re.search(r"igrvm +0.00% .* fusion-igrvm.json", result.out)

    trained = *BY_SUBJECT, "--fusion", "evaluation/fusion-igrvm.json"
    assert "2 of 4 persons matched" in run(*trained).err
    assert "search with --score sqrt" in run(*trained, "--score", "raw", status=1).err
    assert "not from an evaluation" in run("evaluate", "town", "visits.h5", status=1).err
    Path(trained[-1]).write_text("{")
    assert "is damaged" in run(*trained, status=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("identify --by subject --index sketch", "--index does not go with --by subject"),
        ("identify --by subject --norm t", "--norm does not go"),
        ("identify --by subject --fusion llr", "trained first"),
        ("identify --by subject --threshold 0.3", "--score"),
        ("identify --fusion min", "give --by subject too"),
        ("evaluate --by subject --top 10", "--top does not go"),
        ("evaluate --by subject --no-accuracy", "--no-accuracy does not go"),
    ],
)
def test_options_that_do_not_apply_are_refused(run, town, line, message):
    (error,) = run(*line.split(), "town", "probes.h5", status=1).err.splitlines()
    assert message in error
