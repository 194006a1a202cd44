"""Damage gives an error that names the file, never another answer, and `check` finds it all."""

import json
import pickle
import shlex
import shutil
from functools import reduce
from operator import getitem

import h5py
import numpy as np
import pytest
import xxhash
from helpers import DATA, contents, measures

import gpusearch as gs
from gpusearch.gallery.arrayfile import ArrayFile
from gpusearch.indexes import KINDS

PROBES = gs.read_templates(DATA / "indexed-v1-probes.h5")[:1]
SHARDS = sorted(path.name for path in DATA.glob("indexed-v1/shard-*"))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(DATA / "indexed-v1", tmp_path / "my gallery")


@pytest.fixture
def calibrated(tmp_path):
    return shutil.copytree(DATA / "calibrated-v1", tmp_path / "calibrated")


def identify(folder, index=None, probes=PROBES):
    with gs.Searcher(folder, device="cpu", threads=1) as searcher:
        return searcher.identify(probes, k=2, index=index)


def answer(folder, index=None):
    found = identify(folder, index)
    return measures(found), [(c.subject, c.eye, c.is_match) for c in found[0]], found[0].threshold


def flipped(data, position, bit):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def damages(path):
    """The file cut short, and with a bit flipped in each dataset, at its ends and at random."""
    (record,) = (
        r for r in gs.Gallery.open(path.parent).snapshot().manifest.files if r.name == path.name
    )
    data, random = path.read_bytes(), np.random.default_rng(0)
    positions = [0, len(data) - 1, *random.integers(len(data), size=4)]
    for dtype, shape, offset, _ in record.datasets.values():
        end = offset + np.prod(shape) * np.dtype(dtype).itemsize
        positions += offset - 1, offset, random.integers(offset, end), end - 1
    yield from (flipped(data, position, random.integers(8)) for position in positions)
    yield from (data[:size] for size in (0, len(data) // 2, len(data) - 1))
    yield data + b"\0"


def rewrite_manifest(folder, change):
    def text():
        return json.dumps(document, sort_keys=True, separators=(",", ":"))

    document = json.loads((folder / "manifest.json").read_text())
    del document["checksum"]
    change(document)
    document["checksum"] = xxhash.xxh3_64_hexdigest(text().encode())
    (folder / "manifest.json").write_text(text() + "\n")


def set_field(folder, keys, value):
    rewrite_manifest(folder, lambda top: reduce(getitem, keys[:-1], top).update({keys[-1]: value}))


@pytest.mark.parametrize("name", SHARDS)
def test_a_damaged_shard_is_named_or_does_not_matter(stored, name):
    path, expected = stored / name, answer(stored, "sketch")  # It reads all that a scan does.
    for data in list(damages(path)):
        path.write_bytes(data)
        with pytest.raises(gs.CorruptGalleryError, match=name):
            gs.Gallery.open(stored).check()
        try:
            outcome = answer(stored, "sketch")
        except gs.CorruptGalleryError as error:
            outcome = expected if name in str(error) else error
        assert outcome == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_index_is_named_and_the_advice_rebuilds_it(stored, kind, run):
    (path,) = stored.glob(f"index-{kind}-*")
    exact, (best, _) = answer(stored), identify(stored, kind)[0]
    settings = gs.Gallery.open(stored).snapshot().manifest.indexes[kind].settings
    for data in list(damages(path)):
        path.write_bytes(data)
        for action in gs.Gallery.open(stored).check, lambda: identify(stored, kind):
            with pytest.raises(gs.CorruptGalleryError, match=path.name):
                action()
    assert answer(stored) == exact

    advice = run("check", stored, status=1).err.partition("build it again: gpusearch ")[2]
    run(*shlex.split(advice))

    run("check", stored)
    assert identify(stored, kind)[0][0] == best
    assert gs.Gallery.open(stored).snapshot().manifest.indexes[kind].settings == settings


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_check_finds_any_flip_or_cut_of_a_manifest_with_a_calibration(calibrated, stride):
    gallery, path = gs.Gallery.open(calibrated), calibrated / "manifest.json"
    data, meaning = path.read_bytes(), gallery.snapshot().manifest
    flips = [flipped(data, *divmod(bit, 8)) for bit in range(0, 8 * len(data), stride)]
    for damaged in *flips, *(data[:size] for size in range(len(data) - 1, -1, -stride)):
        path.write_bytes(damaged)
        with pytest.raises(gs.GalleryError, match=r"manifest\.json"):
            gallery.check()
        try:
            outcome = gallery.snapshot().manifest
        except gs.GalleryError as error:
            outcome = meaning if path.name in str(error) else error
        assert outcome == meaning


def test_check_lists_every_damaged_file(stored, run):
    paths = sorted(stored.glob("*.h5"))
    for path in paths[1:]:
        path.write_bytes(flipped(path.read_bytes(), 100, 0))
    paths[0].unlink()
    lines = run("check", stored, status=1).err.splitlines()
    assert [sum(path.name in line for line in lines) for path in paths] == [1] * len(lines)


@pytest.mark.parametrize("dataset", ["codes", "captured", "keypoints", "sequence"])
def test_compact_gives_damage_no_fresh_checksum(stored, dataset):
    gallery, path = gs.Gallery.open(stored), stored / SHARDS[0]
    offset = gallery.snapshot().manifest.shards[0].datasets[dataset].offset
    path.write_bytes(flipped(path.read_bytes(), offset, 0))
    for action in gallery.compact, gallery.check:
        with pytest.raises(gs.CorruptGalleryError, match=path.name):
            action()


@pytest.mark.parametrize(("pattern", "index"), [(SHARDS[0], None), ("index-sketch-*", "sketch")])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
    ids=["missing", "empty", "cut", "zeroed"],
)
def test_damage_stops_even_a_searcher_that_is_open(stored, damage, pattern, index):
    (path,) = stored.glob(pattern)
    with gs.Searcher(stored, device="cpu") as searcher:
        searcher.identify(PROBES, index=index)
        damage(path)
        with pytest.raises(gs.CorruptGalleryError, match=path.name):
            searcher.identify(PROBES, index=index)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_lost_manifest_does_not_cost_the_shards(stored, damage):
    gallery, before = gs.Gallery.open(stored), sorted(stored.glob("*.h5"))
    damage(stored / "manifest.json")
    for write in (
        lambda: gs.Gallery.create(stored, layout=PROBES.layout, exist_ok=True),
        lambda: gs.Gallery.create_with(stored, PROBES, layout=PROBES.layout),
        gallery.compact,
    ):
        with pytest.raises(gs.CorruptGalleryError, match=r"manifest\.json"):
            write()
    assert sorted(stored.glob("*.h5")) == before


def test_a_newer_format_is_refused_by_name(stored):
    before = contents(gs.Gallery.open(stored))
    set_field(stored, ["version"], 1)
    assert contents(gs.Gallery.open(stored)) == before, "rewriting it does no harm in itself"

    rewrite_manifest(stored, lambda document: document.update(version=2, shards="otherwise"))
    with pytest.raises(gs.GalleryError, match=r"format version 2.*upgrade"):
        gs.Gallery.open(stored)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("shards", 0, "name"), f"../my gallery/{SHARDS[0]}"),
        (("shards", 0, "name"), str(DATA / "indexed-v1" / SHARDS[0])),
        (("shards", 0, "name"), f"..\\{SHARDS[0]}"),
        (("shards", 0, "name"), SHARDS[1]),
        (("indexes", "sketch", "name"), "../index-sketch-00.h5"),
        (("indexes", "sketch", "name"), SHARDS[0]),
        (("indexes", "sketch", "datasets", "codes", "dtype"), "|O"),
        (("indexes", "sketch", "settings"), None),
        (("indexes",), []),
        (("shards", 0, "rows"), 10**6),
        (("shards", 0, "deleted"), [3, 3]),
        (("shards", 0, "deleted"), [12]),
        (("shards", 0, "deleted"), [-1]),
        (("shards", 0, "deleted"), [0.5]),
        (("shards", 0, "datasets"), {}),
        (("shards", 0, "datasets", "ids", "dtype"), "|O8"),
        (("shards", 0, "datasets", "codes", "offset"), 10**9),
        (("shards", 0, "datasets", "codes", "shape"), [24, 128]),
        (("layout", "shape"), [16, 256, 2]),
        (("shard_rows",), 0),
        (("next_sequence",), "21"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused_whatever_its_checksum(stored, keys, value):
    set_field(stored, keys, value)
    with pytest.raises(gs.CorruptGalleryError, match=r"manifest\.json is not a valid"):
        gs.Gallery.open(stored)


def test_a_manifest_that_would_be_refused_is_not_committed(stored):
    gallery = gs.Gallery.open(stored)
    before, columns = contents(gallery), {**PROBES.columns, "codes": PROBES.codes[:, :64]}
    with pytest.raises(ValueError, match="does not fit"):
        gallery.enroll(gs.Templates(PROBES.layout, columns), min_bits=0)
    assert contents(gallery) == before


@pytest.mark.parametrize(("name", "value"), [("spread", 0), ("mean", "half"), ("other", 1)])
def test_a_calibration_that_does_not_fit_decides_nothing(calibrated, name, value):
    probes = gs.read_templates(DATA / "calibrated-v1-probes.h5")
    set_field(calibrated, ["calibration", "model", name], value)
    with pytest.raises(gs.CorruptGalleryError, match=r"manifest\.json.*calibrate --drop"):
        identify(calibrated, probes=probes)
    gs.Gallery.open(calibrated).drop_calibration()
    assert identify(calibrated, probes=probes)[0][0].id == "7"


@pytest.mark.parametrize("way", ["symbolic link", "HDF5 link", "external storage", "pickle"])
def test_a_shard_cannot_lead_out_of_its_folder(stored, tmp_path, way):
    outside = shutil.copy(path := stored / SHARDS[0], tmp_path / "outside.h5")
    if way == "symbolic link":
        path.unlink()
        path.symlink_to(outside)
    elif way == "pickle":
        path.write_bytes(pickle.dumps(np.zeros(3)).ljust(path.stat().st_size, b"\0"))
    else:
        with h5py.File(path, "r+") as file:
            codes = file.pop("codes")
            place = str(outside), codes.id.get_offset(), codes.nbytes
            if way == "HDF5 link":
                file["codes"] = h5py.ExternalLink(str(outside), "codes")
            else:
                file.create_dataset("codes", codes.shape, codes.dtype, external=[place])
    for action in gs.Gallery.open(stored).check, lambda: identify(stored):
        with pytest.raises(gs.CorruptGalleryError, match=path.name):
            action()


@pytest.mark.parametrize("kind", KINDS)
def test_an_index_with_the_wrong_arrays_is_refused(stored, kind):
    gallery = gs.Gallery.open(stored)
    record = gallery.snapshot().manifest.indexes[kind]
    arrays = ArrayFile(stored, record).read_all()
    for name in arrays.keys() - {"sequence"}:
        for wrong in {}, {name: arrays[name][:-1]}, {name: np.zeros(arrays[name].shape, "i2")}:
            others = {other: array for other, array in arrays.items() if other != name}
            with gallery.transaction() as change:
                change.add_index(kind, others | wrong, record.settings, 0)
            with pytest.raises(gs.CorruptGalleryError, match=f"index-{kind}.* not a valid index"):
                identify(stored, kind)
