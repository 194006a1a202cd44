import base64
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from helpers import DATA, contents, random_bits, random_templates

import gpusearch as gs
from gpusearch.formats import arrays


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_masek(path, seed=0, width=480):
    codes, masks = random_bits(1, (20, width), seed=seed)
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    with Path(path).open("wb") as file:
        scipy.io.savemat(file, {"template": codes[0] * 1.0, "mask": 1.0 - masks[0]})
    return codes, masks


def record(seed=0, **fields):
    code, mask = (np.packbits(bits) for bits in random_bits(1, (16, 200, 2, 2), seed=seed))
    encoded = (base64.b64encode(packed).decode() for packed in (code, mask))
    return dict(zip(("iris_codes", "mask_codes"), encoded, strict=True)) | fields


def reasons(inputs, **options):
    with pytest.raises(gs.RejectedError) as caught:
        gs.read_templates(inputs, **options)
    return dict(caught.value.rejections)


@pytest.mark.parametrize(("width", "shape"), [(480, (20, 240, 2)), (960, (20, 240, 2, 2))])
def test_masek_masks_are_inverted(width, shape):
    expected = save_masek("a.mat", width=width)

    templates = gs.read_templates("./a.mat")

    assert np.array_equal(templates.unpack(), np.reshape(expected, (2, 1, *shape)))
    assert (templates.ids, templates.layout) == (["./a.mat"], gs.Layout(shape, "masek"))


def test_open_iris_bit_order():
    batch = next(gs.stream_templates(DATA / "open-iris/templates.ndjson"))
    code = batch[batch.ids.index("one_bit")].unpack()[0][0]
    assert np.argwhere(code).tolist() == [[2, 5, 1, 0]]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (json.dumps(record()), ["t.json"]),
        (json.dumps(record(image_id="x"), indent=2), ["x"]),
        (json.dumps({"error": None, "iris_template": record()}), ["t.json"]),
        (json.dumps([record(), record(1)], indent=1), ["t.json#1", "t.json#2"]),
        (f"[\n{json.dumps(record())}\n]", ["t.json"]),
        (f"\ufeff{json.dumps(record())}\r\n\r\n{json.dumps(record(1))}", ["t.json#1", "t.json#3"]),
    ],
    ids=["object", "indented", "pipeline", "list", "list of one", "lines"],
)
def test_json_in_its_usual_shapes(text, ids):
    Path("t.json").write_bytes(text.encode())

    templates = gs.read_templates("t.json")

    assert templates.ids == ids
    assert np.array_equal(templates[0].unpack(), random_bits(1, (16, 200, 2, 2)))


def test_a_bad_record_costs_only_its_line():
    lines = ["{broken", record(), record(mask_codes="AAAA"), {"iris_template": None}, 7, record(1)]
    Path("t.ndjson").write_text("\n".join(x if x == "{broken" else json.dumps(x) for x in lines))

    items = list(gs.stream_templates("t.ndjson"))

    assert [item.name[-2:] for item in items] == ["#1", "#2", "#3", "#4", "#5", "#6"]
    assert [isinstance(item, gs.Templates) for item in items] == [0, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray])
def test_an_npz_streams_as_from_arrays_would_read_it(save, arrange, monkeypatch):
    monkeypatch.setattr(arrays, "_BATCH_BYTES", 2000)
    (codes, masks), labels = random_bits(10), {"ids": range(10), "subjects": ["é"] * 10}
    save("t.npz", codes=arrange(codes), masks=masks.astype("u1"), **labels)

    assert len(list(gs.stream_templates("t.npz"))) > 2
    expected = gs.Templates.from_arrays(codes, masks, **labels)
    assert contents(gs.read_templates("t.npz")) == contents(expected)


def test_a_packed_npz_gives_its_shape():
    codes, masks = (np.packbits(bits.reshape(2, -1), axis=1) for bits in random_bits(2))
    np.savez("t.npz", codes=codes, masks=masks, shape=(4, 32, 2))

    templates = gs.read_templates("t.npz", encoder="mine", id_prefix="x/")

    assert np.array_equal(templates.unpack(), random_bits(2))
    assert (templates.ids, templates.layout.encoder) == (["x/t.npz#1", "x/t.npz#2"], "mine")


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_an_export_reads_back_unchanged(suffix):
    gallery = gs.Gallery.open(DATA / "gallery-v1")
    # The batches differ in which columns they have.
    batches = [shard.templates() for shard in gallery.snapshot().shards[::-1]] * 2

    assert gs.write_templates(f"out{suffix}", batches) == sum(map(len, batches))

    templates = gs.read_templates(f"out{suffix}")
    assert contents(templates) == contents(gs.Templates.concatenate(batches))
    assert templates.layout == gallery.layout


@pytest.mark.parametrize("suffix", [".json", ".ndjson"])
def test_only_open_iris_codes_go_to_its_json(suffix):
    original = next(gs.stream_templates(DATA / "open-iris/templates.ndjson"))[:3]
    original = original.with_labels(subjects=["a", "", "c"], eyes=["L", "R", ""])
    gs.write_templates(f"out{suffix}", original)

    assert contents(gs.read_templates(f"out{suffix}")) == contents(original)
    with pytest.raises(gs.InputError, match="only open-iris's own"):
        gs.write_templates(f"out{suffix}", random_templates(1, (16, 256, 2, 2)), overwrite=True)
    assert [path.name for path in Path().iterdir()] == [f"out{suffix}"]
    assert contents(gs.read_templates(f"out{suffix}")) == contents(original)


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_a_damaged_file_yields_no_wrong_template(suffix):
    templates = random_templates(3)
    gs.write_templates(path := Path(f"t{suffix}"), templates)
    original, random = path.read_bytes(), np.random.default_rng(0)
    bits = bytes(templates.codes[0] if suffix == ".h5" else templates.unpack()[0][0])
    damaged = bytearray(original)
    damaged[original.index(bits) + random.integers(32)] ^= 1
    path.write_bytes(damaged)

    assert [type(item) for item in gs.stream_templates(path)] == [gs.Rejection]


def test_files_that_lead_elsewhere_are_refused():
    codes, masks = random_bits(1)
    np.savez("pickle.npz", codes=codes, masks=masks, ids=np.array(["a"], object))
    gs.write_templates("real.h5", random_templates(1))
    with h5py.File("link.h5", "w") as file:
        file["codes"], file["masks"] = h5py.ExternalLink("real.h5", "codes"), masks
    with h5py.File("external.h5", "w") as file:
        file.create_dataset("codes", codes.shape, "u1", external=[("real.h5", 0, codes.size)])
        file["masks"] = masks

    found = reasons(["pickle.npz", "link.h5", "external.h5"])

    assert "pickled" in found["pickle.npz"]
    assert found["link.h5"] == found["external.h5"]
    assert "stored elsewhere" in found["link.h5"]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe{\0", b"nonsense " * 40])
def test_junk_of_every_kind_is_named(content):
    names = [f"junk{suffix}" for suffix in (".h5", ".npz", ".json", ".mat", ".csv", ".xyz")]
    for name in names:
        Path(name).write_bytes(content)
    assert list(reasons([*names, "absent.mat"])) == [*names, "absent.mat"]


def test_a_folder_is_read_in_order_without_its_clutter():
    for name in "d/b.mat", "d/a.MAT", "d/sub/c.mat":
        save_masek(name)
    for name in "d/Thumbs.db", "d/.DS_Store", "d/._a.mat", "d/notes.txt":
        Path(name).write_text("clutter")
    assert gs.read_templates(["d/"]).ids == ["d/a.MAT", "d/b.mat", "d/sub/c.mat"]


def test_an_encoder_that_the_file_contradicts_is_refused():
    save_masek("a.mat")
    assert "its encoder is masek" in reasons("a.mat", encoder="other")["a.mat"]


@pytest.mark.parametrize(
    "text",
    [
        "path,id,subject,eye,captured\nx/a.mat,007,Zoë,L,2020-03-14\nx/b.mat,,,,\n",
        "\ufeffPath; ID ;Subject;EYE;Captured\r\nx\\a.mat;007;Zoë;left;14.3.2020\r\n;;\r\nx\\b.mat",
        "My eyes\n\npath\tnote\tid\tsubject\teye\tcaptured\n"
        "x/a.mat\t\t007\tZoë\tOS\t3/14/2020\nx/b.mat",
        'path, id, subject, eye, captured\n"x/a.mat", "007", Zoë , l, "Mar 14, 2020"\nx/b.mat,,,,,',
    ],
)
def test_manifests_as_people_save_them(text):
    save_masek("d/x/a.mat"), save_masek("d/x/b.mat")
    Path("d/m.csv").write_bytes(text.encode())
    assert [row[:4] for row in contents(gs.read_templates("d/m.csv"))] == [
        ("007", "Zoë", "L", "2020-03-14"),
        ("x/b.mat", "", "", ""),
    ]


def test_a_manifest_names_each_line_at_fault():
    save_masek("a.mat")
    rows = "a.mat,L,01/02/2020", "a.mat,1,", ",L,", "a.mat,L,,stray", "gone.mat,,", "a.mat,R,"
    Path("m.csv").write_text("\n".join(["path,eye,captured", *rows]))

    found = reasons("m.csv")

    assert list(found) == [*(f"m.csv, line {line}" for line in (2, 3, 4, 5)), "gone.mat"]
    assert "ambiguous" in found["m.csv, line 2"]


def test_one_template_is_not_read_as_a_template_for_each_row():
    codes, masks = random_bits(1, (16, 256, 2, 2))
    np.savez("t.npz", codes=codes[0], masks=masks[0])
    assert "codes[None]" in reasons("t.npz")["t.npz"]


def test_a_users_own_hdf5_attributes_are_not_ours():
    with h5py.File("t.h5", "w") as file:
        file["codes"], file["masks"] = random_bits(2)
        file.attrs.update(version=2, format=[1, 2])
    assert np.array_equal(gs.read_templates("t.h5").unpack(), random_bits(2))


def test_a_file_has_the_same_id_in_its_folder():
    save_masek("d/a.mat")
    assert gs.read_templates("./d/").ids == gs.read_templates("./d/a.mat").ids
