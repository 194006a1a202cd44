"""A probe whose mate could not have matched is undecided, in every output."""

import json

import pytest
from helpers import rows_of
from outliers import POPULATION, create_outliers, retain_columns

import gpusearch as gs
from gpusearch.service import schemas

ENROLLED = POPULATION.templates(range(100))
PROBES = gs.Templates.concatenate(
    [
        POPULATION.templates([3], sample=1),
        POPULATION.templates([5000]),
        create_outliers("mostly_constant", 1),
        retain_columns(POPULATION.templates([5001]), 24, "sparse"),
        retain_columns(POPULATION.templates([5002]), 4, "incomparable"),
    ]
)
EXPECTED_DECISIONS = ["match", "no match", "undecided", "undecided", "undecided"]


@pytest.fixture(name="gallery")
def create_gallery(make_gallery, tmp_path):
    gs.write_templates(tmp_path / "probes.h5", PROBES)
    return make_gallery(ENROLLED)


def assert_expected_records(records):
    assert [record["decision"] for record in records] == EXPECTED_DECISIONS
    reasons = [record["reason"] for record in records]
    assert reasons[:2] == [None, None]
    assert "iris texture" in reasons[2]
    assert all("usable" in reason for reason in reasons[3:])


@pytest.mark.parametrize("options", [{}, {"k": None}, {"norm": "t"}, {"norm": "z"}])
@pytest.mark.parametrize("score", ["sqrt", "raw"])
def test_ranking_is_undecided_if_mate_could_not_match(gallery, score, options):
    with gs.Searcher(gallery, device="cpu", score=score) as searcher:
        rankings = searcher.identify(PROBES, **options)
    assert [ranking.decision for ranking in rankings] == EXPECTED_DECISIONS


def test_ordinary_probes_are_decided_unless_fpir_is_unreachable(gallery):
    probes = POPULATION.templates(range(1000, 1200))
    with gs.Searcher(gallery, device="cpu") as searcher:
        assert {ranking.decision for ranking in searcher.identify(probes, k=1)} == {"no match"}
        rankings = searcher.identify(probes, k=1, fpir=1e-60)
    assert {ranking.decision for ranking in rankings} == {"undecided"}
    assert any("too strict" in ranking.undecided_reason for ranking in rankings)


@pytest.mark.parametrize("by", ["template", "subject"])
def test_identify_prints_undecided_in_every_format(gallery, run, by):
    command = "identify", gallery.path, "probes.h5", "--top", 1, "--by", by
    assert_expected_records(json.loads(run(*command, "--format", "json").out)["results"])

    table_lines = run(*command).out.splitlines()
    assert ["undecided" in line for line in table_lines[1:6]] == [False, False, True, True, True]
    assert table_lines[6].startswith("mostly_constant-0 is undecided: ")

    result = run(*command, "--format", "csv")
    assert [row["match"] for row in rows_of(result.out)] == ["true"] + ["false"] * 4
    assert result.err.count("is undecided: ") == 3


def test_verify_prints_undecided(run):
    gs.write_templates("enrolled.h5", ENROLLED[3])
    records = []
    for probe_index, probe in enumerate(PROBES):
        gs.write_templates(path := f"{probe_index}.h5", probe)
        records.append(json.loads(run("verify", path, "enrolled.h5", "--format", "json").out))
    assert_expected_records(records)
    assert "The pair is undecided: " in run("verify", "2.h5", "enrolled.h5").out
    assert "undecided" not in run("verify", "1.h5", "enrolled.h5").out


def test_service_returns_undecided(gallery, start):
    service = start(gallery)
    response = service.post("/identify", PROBES)
    schemas.Identified.model_validate(response)
    assert_expected_records(response["results"])
    assert_expected_records([service.post("/verify", p, against_id="eye-3-0") for p in PROBES])
