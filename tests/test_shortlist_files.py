"""CSV files of shortlists: their numbers, their order and their probes."""

import os
from pathlib import Path

import numpy as np
import pytest

import gpusearch as gs
from gpusearch.indexes.listed import ListedIndex

pytestmark = pytest.mark.usefixtures("run")

POPULATION = gs.Population("short")
PROBES = POPULATION.templates(range(20), sample=1)


@pytest.fixture(name="gallery")
def create_gallery(make_gallery):
    return make_gallery(POPULATION.templates(range(40)))


def write_scores(scores, delimiter):
    rows = [("eye-0-1", f"eye-{index}-0", f'"{score}"') for index, score in enumerate(scores)]
    Path("s.csv").write_text("\n".join(map(delimiter.join, [("probe", "id", "score"), *rows])))


@pytest.mark.parametrize(
    ("scores", "delimiter"),
    [(["470", "1,250"], ","), (["470", "1.250"], ";"), (["470.5", "-12,500"], "\t")],
)
def test_score_with_possible_thousands_separator_is_rejected(scores, delimiter):
    write_scores(scores, delimiter)
    with pytest.raises(gs.InputError, match=r"line 3: .* is ambiguous"):
        ListedIndex("s.csv")


@pytest.mark.parametrize(
    ("scores", "delimiter", "expected_scores"),
    [
        (["2", "1,250", "0,5"], ";", [2, 1.25, 0.5]),
        (["1,250", "2,125"], ";", [2.125, 1.25]),
        (["470", "1.250"], ",", [470, 1.25]),
    ],
)
def test_unambiguous_decimals_are_read(gallery, scores, delimiter, expected_scores):
    write_scores(scores, delimiter)
    with gs.Searcher(gallery, device="cpu") as searcher:
        shortlist = searcher.open_index(ListedIndex("s.csv")).shortlist(PROBES[0], 10)
    assert shortlist.scores.tolist() == expected_scores


def test_scored_shortlists_are_read_from_pipe(gallery):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"probe;id;score\neye-0-1;eye-1-0;1\neye-0-1;eye-0-0;2,5\n")
    os.close(write_descriptor)
    index = ListedIndex(f"/dev/fd/{read_descriptor}")
    os.close(read_descriptor)
    with gs.Searcher(gallery, device="cpu") as searcher:
        assert searcher.open_index(index).shortlist(PROBES[0], 10).scores.tolist() == [2.5, 1]


def write_distances(column_name, *, is_descending=False):
    """Give each probe 10 templates, of which its mate has the lowest value."""
    offsets = range(10)[::-1] if is_descending else range(10)
    rows = [
        f"eye-{index}-1,eye-{index + offset}-0,{0.2 + offset / 50}"
        for index in range(20)
        for offset in offsets
    ]
    Path("s.csv").write_text("\n".join([f"probe,id,{column_name}", *rows]))


def measure_bin_miss(gallery, probes=PROBES):
    indexes = [ListedIndex("s.csv")]
    evaluation = gs.evaluate(gallery, probes, indexes, penetrations=[0.05], accuracy=False)
    (method,) = evaluation.indexes
    return method.settings[0].bin_miss.rate, method.warnings


@pytest.mark.parametrize("is_descending", [False, True])
def test_distance_column_orders_lowest_first(gallery, is_descending):
    write_distances("distance", is_descending=is_descending)
    assert measure_bin_miss(gallery) == (0, [])


def test_distances_in_score_column_get_warning_in_report(gallery, run):
    write_distances("score")
    gs.write_templates("probes.h5", PROBES)

    run("evaluate", gallery.path, "probes.h5", "--shortlists", "s.csv", "--no-accuracy")

    assert "the order looks reversed" in Path("evaluation/report.html").read_text()


def test_reversed_rows_get_warning_in_identify_without_labels(gallery, run):
    write_distances("dist", is_descending=True)
    gs.write_templates("probes.h5", PROBES.with_labels(subjects=np.full(20, "")))

    stderr = run("identify", gallery.path, "probes.h5", "--shortlists", "s.csv").err

    assert stderr.count("the order looks reversed") == 1
    assert "not the columns 'dist'" in stderr


def test_rows_of_unknown_probe_get_warning(gallery):
    write_distances("distance")
    _, (warning,) = measure_bin_miss(gallery, PROBES[:-1])
    assert "unknown probes are not used: 'eye-19-1'" in warning


def test_repeated_index_setting_is_rejected(gallery):
    with pytest.raises(gs.InputError, match="repeats a setting"):
        gs.evaluate(gallery, PROBES, ["sketch:bits=64,bits=128"])


def test_rows_of_unknown_probe_get_warning_in_identify(gallery, run):
    write_distances("distance")
    gs.write_templates("probes.h5", PROBES[:-1])
    stderr = run("identify", gallery.path, "probes.h5", "--shortlists", "s.csv").err
    assert "unknown probes are not used: 'eye-19-1'" in stderr
