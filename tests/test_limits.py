"""Past a limit, a file is refused with little of it read."""

import json
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.lib import format as npy
from PIL import Image
from test_formats import reasons, record

import gpusearch as gs
from gpusearch import labels, layout
from gpusearch.evaluation.accuracy.failures import read_rejects
from gpusearch.formats import lines, open_iris, tables
from gpusearch.fusion import storage
from gpusearch.imaging import reading
from gpusearch.indexes.listed import ListedIndex

pytestmark = pytest.mark.usefixtures("run")

MEGABYTE = 1 << 20


def refusal(read, *arguments, most=MEGABYTE):
    """The message, provided that no more than `most` bytes were ever allocated."""
    tracemalloc.start()
    try:
        with pytest.raises(gs.InputError) as caught:
            read(*arguments)
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()
    return str(caught.value)


def test_the_manual_states_the_limits():
    page = (Path(__file__).parent.parent / "docs/inputs.md").read_text(encoding="utf-8")
    limits = (
        *(layout.MAX_BITS, labels.MAX_LABEL_BYTES, reading.MOST_PIXELS, lines.MAX_LINE),
        *(
            open_iris.MAX_DOCUMENT,
            tables.MAX_PREAMBLE,
            storage._LARGEST,
            tables.csv.field_size_limit(),
        ),
    )
    assert [limit for limit in limits if f"| {limit:,} " not in page.split("## Limits")[1]] == []


@pytest.mark.parametrize(
    ("read", "name", "start", "message"),
    [
        (gs.read_templates, "t.csv", "path\n", "line 2 is past the limit"),
        (ListedIndex, "t.csv", "probe,id\n", "line 2 is past the limit"),
        (read_rejects, "t.csv", "title\n" * 20_000, "no header"),
        (gs.read_templates, "t.json", '{"a": 1}\n{"a": 1}\n', "line 3 is past the limit"),
        (gs.read_templates, "t.json", "[\n{\n", "write a record a line"),
        (storage.load, "t.json", "{", "size limit of 16,777,216 bytes"),
    ],
    ids=["manifest", "shortlists", "rejects", "lines", "document", "fusion"],
)
def test_a_huge_text_file_is_not_loaded(read, name, start, message):
    with Path(name).open("w") as file:
        file.write(start)
        file.truncate(300 * MEGABYTE)  # Sparse, so it takes no room.
    assert message in refusal(read, name, most=100 * MEGABYTE)


@pytest.mark.parametrize(
    ("name", "member", "shape", "by_column", "message"),
    [
        ("t.npz", "codes", (1, 2048, 4096), False, "8,388,608 bits is past the limit"),
        ("t.npz", "codes", (1, 2048, 4096), True, "8,388,608 bits is past the limit"),
        ("t.npz", "codes", (10**12, 4, 8), True, "too short for its shape"),
        ("t.npz", "encoder", (1 << 23,), False, "one setting"),
        ("t_tmpl.npz", "arr_0", (300, 48, 512), False, "past the limit"),
    ],
)
def test_an_npz_is_refused_by_its_headers(name, member, shape, by_column, message, monkeypatch):
    np.savez(name, masks=np.ones((1, 4, 8)))
    with zipfile.ZipFile(name, "a") as archive, archive.open(f"{member}.npy", "w") as file:
        npy.write_array_header_1_0(
            file, {"descr": "|b1", "fortran_order": by_column, "shape": shape}
        )
        file.write(bytes(8 * MEGABYTE))
    monkeypatch.delattr(zipfile.ZipFile, "testzip")
    assert message in refusal(gs.read_templates, name)


def test_a_huge_template_is_refused_before_it_is_unpacked():
    huge = np.broadcast_to(np.uint8(0), (1, 4096, 4096))
    scipy.io.savemat("t.mat", {"template": huge[0], "mask": [[0]]})
    with h5py.File("t.h5", "w") as file:
        file["codes"], file["masks"] = huge, huge
    Image.new("L", (200_000, 1)).save("t.png")

    assert "past the limit" in refusal(gs.Templates.from_arrays, huge, huge)
    assert "past the limit" in refusal(gs.read_templates, "t.mat")
    assert "past the limit" in refusal(gs.read_templates, "t.h5")
    assert "past the limit" in reasons("t.png", encoder="usit-lg")["t.png"]


@pytest.mark.parametrize(
    "fields",
    [
        {"iris_codes": "A" * 174_784, "mask_codes": "A" * 174_784},
        {"image_id": "x" * 1025},
        {"iris_code_version": "x" * 1025},
        {"eye": "x" * 100_000},
        {"subject": ["a"]},
    ],
    ids=["bits", "id", "encoder", "eye", "list"],
)
def test_a_record_past_a_limit_costs_only_itself_and_a_short_line(fields):
    Path("t.ndjson").write_text(f"{json.dumps(record(**fields))}\n{json.dumps(record())}")

    refused, taken = gs.stream_templates("t.ndjson")

    assert (refused.name, taken.ids) == ("t.ndjson#1", ["t.ndjson#2"])
    assert len(refused.reason) < 150


def test_a_long_label_is_refused_before_its_file_is_read():
    Path("m.csv").write_text(f"path,subject\nabsent.png,{'x' * 1025}")
    assert "1024 bytes at most" in reasons("m.csv")["m.csv, line 2"]


@pytest.mark.parametrize("encoder", ["x" * 1025, "a\0", "\udc80"], ids=["long", "NUL", "not UTF-8"])
def test_an_encoders_name_must_be_storable(encoder):
    with pytest.raises(gs.InputError, match="an encoder's name"):
        gs.Layout((4, 8), encoder)
