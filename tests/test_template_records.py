"""Files of many templates: invalid records, label keys, axis order and open-iris's JSON."""

import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import contents, random_bits, random_templates
from test_formats import reasons, record, save_masek

import gpusearch as gs
from gpusearch.formats import arrays, lines

pytestmark = pytest.mark.usefixtures("run")

OPEN_IRIS_SHAPE = 16, 200, 2, 2


def read_stream(path):
    """Return the ids of the templates that are read, and the rejections by name."""
    items = list(gs.stream_templates(path))
    ids = [name for item in items if isinstance(item, gs.Templates) for name in item.ids]
    return ids, dict(item for item in items if isinstance(item, gs.Rejection))


def write_arrays(path, **arrays_by_name):
    if path.endswith(".npz"):
        np.savez(path, **arrays_by_name)
        return
    with h5py.File(path, "w") as file:
        file.update(arrays_by_name)


@pytest.mark.parametrize("invalid_index", [0, 30, 49])
@pytest.mark.parametrize(
    ("subject", "expected_reason"),
    [("José".encode("latin-1"), "not UTF-8"), (b"x" * 25_000, "past the limit")],
    ids=["latin-1", "long line"],
)
def test_unreadable_json_line_loses_no_other_record(
    invalid_index, subject, expected_reason, monkeypatch
):
    monkeypatch.setattr(lines, "MAX_LINE", 10_000)
    records = [json.dumps(record(id=str(index), subject="?")).encode() for index in range(50)]
    records[invalid_index] = records[invalid_index].replace(b"?", subject)
    Path("t.ndjson").write_bytes(b"\n".join(records))

    ids, rejections = read_stream("t.ndjson")

    assert ids == [str(index) for index in range(50) if index != invalid_index]
    assert list(rejections) == [f"t.ndjson#{invalid_index + 1}"]
    assert expected_reason in rejections[f"t.ndjson#{invalid_index + 1}"]


@pytest.mark.parametrize("path", ["t.npz", "t.h5"])
@pytest.mark.parametrize("invalid_index", [0, 13])
@pytest.mark.parametrize(
    ("column", "value"), [("eyes", b"X"), ("subjects", b"\xe9"), ("ids", b""), ("codes", 2)]
)
def test_invalid_array_row_loses_no_other_row(path, invalid_index, column, value, monkeypatch):
    monkeypatch.setattr(arrays, "_BATCH_BYTES", 3000)
    codes, masks = random_bits(20)
    columns = {"codes": codes.astype("u1"), "masks": masks, "ids": np.arange(20).astype("S2")}
    columns |= {"subjects": np.full(20, b"a"), "eyes": np.full(20, b"L")}
    columns[column][invalid_index] = value
    write_arrays(path, **columns)

    ids, rejections = read_stream(path)

    assert ids == [str(index) for index in range(20) if index != invalid_index]
    assert list(rejections) == [f"{path}#{invalid_index + 1}"]


def test_error_in_every_row_is_reported_once():
    codes, masks = random_bits(20)
    np.savez("t.npz", codes=codes, masks=255 * masks)
    assert list(reasons("t.npz")) == ["t.npz"]


def test_damaged_hdf5_chunk_is_counted_and_later_rows_are_read(monkeypatch):
    monkeypatch.setattr(arrays, "_BATCH_BYTES", 16 * 140)
    templates = random_templates(48, ids=[f"{index:012}" for index in range(48)])
    gs.write_templates("t.h5", templates.batches(16))
    content = bytearray(Path("t.h5").read_bytes())
    content[content.index(bytes(templates.codes[20]))] ^= 1
    Path("t.h5").write_bytes(content)

    ids, rejections = read_stream("t.h5")

    assert ids == templates.ids[:16] + templates.ids[32:]
    assert "16 of its 48 templates, rows 17 to 32" in rejections["t.h5"]


def test_json_list_of_numbers_gives_one_error_line(run):
    Path("t.json").write_text(json.dumps(list(range(1_000_000))))
    (error_line,) = run("enroll", "gallery", "t.json", status=1).err.splitlines()
    assert "none of its 1,000,000 values" in error_line


def test_long_run_of_invalid_records_is_summarised():
    Path("t.json").write_text(json.dumps([record(id="a"), *range(5000), record(id="b")]))

    ids, rejections = read_stream("t.json")

    assert (ids, len(rejections)) == (["a", "b"], 101)
    assert "4,900 more records are invalid, up to t.json#5001" in rejections["t.json"]


def create_list_record(seed, axes):
    codes, masks = random_bits(1, OPEN_IRIS_SHAPE, seed=seed)
    return {
        "iris_codes": codes[0].transpose(axes).tolist(),
        "mask_codes": masks[0].transpose(axes).astype(int).tolist(),
    }


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([create_list_record(seed, (0, 1, 2, 3)) for seed in range(3)]),
        json.dumps([create_list_record(seed, (2, 0, 1, 3)) for seed in range(3)]),
        json.dumps([json.dumps(record(seed)) for seed in range(3)]),
        json.dumps([[record(0), record(1)], [record(2)]], indent=1),
        f"{json.dumps([record(0), record(1)])}\n{json.dumps([record(2)])}\n",
    ],
    ids=["arrays", "arrays by wavelet", "strings", "nested lists", "a list per line"],
)
def test_open_iris_lists_are_read(text):
    Path("t.json").write_text(text)

    templates = gs.read_templates("t.json")

    expected_bits = [random_bits(1, OPEN_IRIS_SHAPE, seed=seed) for seed in range(3)]
    assert np.array_equal(templates.unpack(), np.concatenate(expected_bits, axis=1))
    assert len(set(templates.ids)) == 3


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("file_name", ["t.pkl", "t.pickle", "t.json", "t.npz"])
def test_pickle_is_rejected_with_conversion_step_and_never_loaded(file_name):
    Path("inputs").mkdir()
    Path("inputs", file_name).write_bytes(pickle.dumps(DirectoryCreator()))

    assert "template.serialize()" in reasons("inputs")[f"inputs/{file_name}"]
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("path", ["t.npz", "t.h5"])
@pytest.mark.parametrize(
    ("key", "column"),
    [("id", "ids"), ("subject", "subjects"), ("subject_ids", "subjects"), ("eye", "eyes")],
)
def test_array_label_alias_is_used(path, key, column, caplog):
    codes, masks = random_bits(2)
    write_arrays(path, codes=codes, masks=masks, **{key: np.array([b"L", b"R"])})

    assert getattr(gs.read_templates(path), column) == ["L", "R"]
    assert not caplog.messages


def test_json_labels_are_used_and_written_back(caplog):
    fields = {"image_id": None, "id": "a", "subject_id": 7, "captured": "14 Mar 2020"}
    Path("t.json").write_text(json.dumps(record(metadata={"eye_side": "left", "x": 1}, **fields)))

    templates = gs.read_templates("t.json")
    gs.write_templates("copy.json", templates)

    assert contents(templates)[0][:4] == ("a", "7", "L", "2020-03-14")
    assert contents(gs.read_templates("copy.json")) == contents(templates)
    assert not caplog.messages


def test_unused_keys_of_all_files_are_named_once(caplog):
    codes, masks = random_bits(1, OPEN_IRIS_SHAPE)
    np.savez("a.npz", codes=codes, masks=masks, person=["ann"], subject="not one per row")
    write_arrays("b.h5", codes=codes, masks=masks, labels=[1])
    Path("c.json").write_text(json.dumps(record(user="bob", image_id="x", id="y")))

    assert len(gs.read_templates(["a.npz", "b.h5", "c.json"], encoder="open-iris")) == 3

    (message,) = caplog.messages
    assert "'id', 'labels', 'person', 'subject', 'user'" in message


@pytest.mark.parametrize("file_name", ["t.npz", "t.h5", "t.json", "t.mat"])
@pytest.mark.parametrize(
    ("header", "cells", "expected_reason"),
    [("mask", "m.png", "its own mask"), ("iris_x,iris_y,iris_r", "9,9,5", "only to eye images")],
)
def test_manifest_column_that_cannot_apply_is_rejected(file_name, header, cells, expected_reason):
    if file_name == "t.mat":
        save_masek(file_name)
    else:
        gs.write_templates(file_name, random_templates(1, OPEN_IRIS_SHAPE, encoder="open-iris"))
    Path("m.csv").write_text(f"path,{header}\n{file_name},{cells}")
    assert expected_reason in reasons("m.csv")[file_name]


@pytest.mark.parametrize("is_packed", [False, True])
def test_native_open_iris_axes_are_transposed(is_packed, caplog):
    expected_bits = random_bits(3, OPEN_IRIS_SHAPE)
    codes, masks = (bits.transpose(0, 3, 1, 2, 4) for bits in expected_bits)
    settings = {"shape": codes.shape[1:]} if is_packed else {}
    if is_packed:
        codes, masks = (np.packbits(bits.reshape(3, -1), axis=1) for bits in (codes, masks))
    np.savez("t.npz", codes=codes, masks=masks, **settings)

    templates = gs.read_templates("t.npz", encoder="open-iris")

    assert templates.layout == gs.Layout(OPEN_IRIS_SHAPE, "open-iris")
    assert np.array_equal(templates.unpack(), expected_bits)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("encoder", "shape"),
    [
        ("open-iris", (16, 2, 256, 2)),
        ("open-iris", (16, 256, 2)),
        ("hdbif", (5, 48, 512)),
        ("usit-lg", (10, 2, 512)),
        ("masek", (20, 480)),
    ],
)
def test_wrong_axes_of_known_encoder_are_rejected(encoder, shape):
    codes, masks = random_bits(2, shape)
    np.savez("t.npz", codes=codes, masks=masks)
    assert "axes" in reasons("t.npz", encoder=encoder)["t.npz"]


@pytest.mark.parametrize("shape", [(2, 16, 256, 2), (256, 16, 2), (16, 256, 2)])
def test_suspicious_axes_of_unknown_encoder_get_warning(shape, caplog):
    codes, masks = random_bits(2, shape)
    np.savez("t.npz", codes=codes, masks=masks)

    assert gs.read_templates("t.npz").layout.shape == shape
    assert ["axes" in message for message in caplog.messages] == [True]


def test_from_arrays_checks_axes(caplog):
    native_bits = random_bits(2, (2, 16, 256, 2))
    with pytest.raises(gs.InputError, match="longest axis at index 2"):
        gs.Templates.from_arrays(*native_bits, encoder="open-iris")
    gs.Templates.from_arrays(*native_bits)
    assert ["axes" in message for message in caplog.messages] == [True]


def test_repeated_key_rejects_only_its_record():
    templates = random_templates(3, OPEN_IRIS_SHAPE, encoder="open-iris")
    gs.write_templates("records.ndjson", templates)
    records = Path("records.ndjson").read_text().splitlines()
    records[1] = records[1].replace("{", '{"subject": "a", "subject": "b", ', 1)
    Path("records.ndjson").write_text("\n".join(records))

    ids, rejections = read_stream("records.ndjson")

    assert ids == ["t0-0", "t0-2"]
    assert "'subject' takes one value" in rejections["records.ndjson#2"]
