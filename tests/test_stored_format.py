"""What users have stored stays readable, and gives the answers that it gave."""

import json
import shutil

import h5py
import numpy as np
import pytest
import xxhash
from helpers import DATA, contents, rows_of

import gpusearch as gs
from gpusearch.indexes import KINDS
from gpusearch.templates import COLUMNS

GALLERIES = "gallery-v1", "indexed-v1", "calibrated-v1"


@pytest.fixture
def stored(tmp_path):
    return lambda name: gs.Gallery.open(shutil.copytree(DATA / name, tmp_path / name))


def identify(gallery, probes, **options):
    with gs.Searcher(gallery, device="cpu") as searcher:
        return searcher.identify(gs.read_templates(DATA / probes), **options)


def recorded(name):
    return rows_of((DATA / name).read_text(encoding="utf-8"))


def as_recorded(row):
    return row["id"], row["subject"], row["eye"], np.float32(row["score"]), int(row["shift"])


def as_found(c):
    return c.id, c.subject or "", c.eye or "", c.score, c.shift


def test_version_1_gives_its_recorded_answers(stored):
    gallery, expected = stored("gallery-v1"), list(map(as_recorded, recorded("answers-v1.csv")))
    for _ in "as stored", "compacted":
        found = identify(gallery, "probes-v1.h5", k=3)
        assert [as_found(c) for ranking in found for c in ranking] == expected
        gallery.check()
        gallery.compact()


def test_every_kind_of_index_and_dataset_is_in_a_stored_gallery():
    """A new one needs a new gallery under tests/data: it is a promise from then on."""
    manifests = [gs.Gallery.open(DATA / name).snapshot().manifest for name in GALLERIES]
    assert {kind for manifest in manifests for kind in manifest.indexes} == set(KINDS)
    assert {name for m in manifests for shard in m.shards for name in shard.datasets} > {*COLUMNS}


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_a_stored_index_gives_its_recorded_answers(stored, kind):
    gallery = stored("indexed-v1")
    before = gallery.snapshot().manifest
    rows = [row for row in recorded("indexed-v1-answers.csv") if row["index"] == (kind or "")]

    with gs.Searcher(gallery, device="cpu") as searcher:
        found = searcher.identify(gs.read_templates(DATA / "indexed-v1-probes.h5"), k=2, index=kind)
        assert not kind or searcher.open_index(kind).built.file, "it was built again"

    assert [(r.probe, *as_found(c), r.compared) for r in found for c in r] == [
        (row["probe"], *as_recorded(row), int(row["compared"])) for row in rows
    ]
    assert gallery.snapshot().manifest == before


def test_a_stored_calibration_gives_its_recorded_thresholds(stored, run):
    gallery, rows = stored("calibrated-v1"), recorded("calibrated-v1-answers.csv")
    thresholds = pytest.approx([float(row["threshold"]) for row in rows], abs=1e-5)

    found = identify(gallery, "calibrated-v1-probes.h5")

    assert [(r.probe, r[0].id, r[0].is_match) for r in found] == [
        (row["probe"], row["id"], row["match"] == "true") for row in rows
    ]
    assert [ranking.threshold for ranking in found] == thresholds
    gallery.drop_calibration()
    assert [r.threshold for r in identify(gallery, "calibrated-v1-probes.h5")] != thresholds


@pytest.mark.parametrize(
    ("name", "count", "line"),
    [("calibrated-v1", 600, "of 600 templates"), ("gallery-v1", None, "none")],
)
def test_info_mentions_a_calibration(run, name, count, line):
    assert f"calibration     {line}\n" in run("info", DATA / name).out
    assert json.loads(run("info", DATA / name, "--format", "json").out)["calibrated_on"] == count
    (row,) = rows_of(run("info", DATA / name, "--format", "csv").out)
    assert row["calibrated_on"] == str(count or "")


@pytest.mark.parametrize("name", GALLERIES)
def test_a_stored_gallery_can_be_written_to(stored, name):
    gallery = stored(name)
    before, first = contents(gallery), next(gallery.batches())[0]
    derived = gallery.info().indexes, gallery.info().calibrated_on

    gallery.enroll(new := first.with_labels(ids=["new"]))
    gallery.delete(first.ids)
    assert (gallery.info().indexes, gallery.info().calibrated_on) == derived
    gallery.compact()

    gallery.check()
    assert contents(gallery) == before[1:] + contents(new)


@pytest.mark.parametrize("age", ["as stored", "written today"])
@pytest.mark.parametrize("name", GALLERIES)
def test_h5py_alone_reads_a_gallery(stored, name, age):
    gallery = stored(name)
    if age == "written today":
        gallery.delete(next(gallery.batches())[1].ids)
        gallery.compact()
    manifest, parts = json.loads((gallery.path / "manifest.json").read_text()), {}
    checksum, shape = manifest.pop("checksum"), manifest["layout"]["shape"]
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert xxhash.xxh3_64_hexdigest(text.encode()) == checksum
    for entry in *manifest["shards"], *manifest["indexes"].values():
        with h5py.File(gallery.path / entry["name"]) as file:
            assert {name: xxhash.xxh3_64_hexdigest(file[name][:].tobytes()) for name in file} == {
                name: at["checksum"] for name, at in entry["datasets"].items()
            }
    for shard in manifest["shards"]:
        with h5py.File(gallery.path / shard["name"]) as file:
            assert file.attrs["shape"].tolist() == shape
            assert file["ids"][:][file["id_order"][:]].tolist() == sorted(file["ids"][:])
            for name, dataset in file.items():
                parts.setdefault(name, []).append(np.delete(dataset[:], shard["deleted"], axis=0))
    codes = np.unpackbits(np.concatenate(parts["codes"]), axis=1, count=np.prod(shape))

    templates = gs.Templates.concatenate(list(gallery.batches()))

    assert np.array_equal(codes.reshape(-1, *shape), templates.unpack()[0])
    assert [name.decode() for name in np.concatenate(parts["ids"])] == templates.ids
    hash_datasets = ["code_hashes"] if age == "written today" else []
    assert parts.keys() == {*templates.columns, "sequence", "id_order", *hash_datasets}
    for name, column in templates.columns.items():  # The first shard has them all.
        np.testing.assert_array_equal(parts[name][0], column[: len(parts[name][0])])
