"""Files as people, spreadsheets and other programs leave them."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from helpers import contents, random_bits, random_templates
from test_formats import reasons, save_masek
from test_peer_files import save, strip

import gpusearch as gs
from gpusearch.evaluation.accuracy.failures import read_rejects
from gpusearch.formats.dates import read_date
from gpusearch.indexes.listed import ListedIndex

pytestmark = pytest.mark.usefixtures("run")


@pytest.mark.parametrize(
    "text",
    [
        *("2020-03-14", "2020/3/14", "2020-03-14T23:30:00-05:00", "2020:03:14 10:00:00"),
        *("20200314", "2020年3月14日", "14.03.2020", "14. 3. 2020.", "14/3/2020 9:05 PM"),
        *("3-14-2020", "14-Mar-2020", "14MAR2020", "March 14th, 2020", "14 March 2020 10:00"),
        *("Saturday, March 14, 2020", "Sat Mar 14 10:00:00 2020", "2020-Mar-14"),
    ],
)
def test_usual_spellings_of_a_date(text):
    assert read_date(text) == "2020-03-14"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "is ambiguous") for text in ("1/2/2020", "14/3/20", "14-Mar-20", "1.2.20")),
        *((text, "not in the calendar") for text in ("3.14.2020", "2021-02-29", "31 Apr 2020")),
        *((text, "not of the form") for text in ("43904", "1601010100000", "March 2020")),
    ],
)
def test_a_date_is_never_guessed(text, message):
    with pytest.raises(gs.InputError, match=message) as refusal:
        read_date(text)
    assert text in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", '"Best" eyes, "2020\npath,id\na.mat,007\nb.mat,é\n'),
        ("m.csv", "\ufeffpath,id\na.mat,007\n\ufeffPath,ID\nb.mat,é\n"),
        ("m.csv", 'path,id,"A long\nnote"\ra.mat,007,x\rb.mat,é,"y\nz"\r'),
        ("M.CSV", "sep=;\n;path;id\n;a.mat;007\n;path;id\n;b.mat;é"),
        ("m.txt", "path\tid\r\na.mat\t007\r\nb.mat\té\r\n"),
    ],
    ids=["quotes in a title", "joined", "wrapped cells", "indented", "text from Excel"],
)
def test_awkward_manifests(name, text, caplog):
    save_masek("a.mat"), save_masek("b.mat")
    Path(name).write_bytes(text.encode())

    assert gs.read_templates(name).ids == ["007", "é"]
    unused_column_notices = ["m.csv: columns that are not read: 'a_long_note'."]
    assert caplog.messages == (unused_column_notices if "note" in text else [])


@pytest.mark.parametrize("read", [gs.read_templates, ListedIndex, read_rejects])
@pytest.mark.parametrize(
    ("rows", "encoding", "message"),
    [
        ("é", "cp1252", "save it again as CSV UTF-8"),
        ("é", "utf-16", "save it again as CSV UTF-8"),
        ('a,b,c,d,e\n"b\nc\nd', "utf-8", "line 3 is not valid CSV"),
    ],
)
def test_every_table_names_its_fault(read, rows, encoding, message):
    Path("t.csv").write_text(f"path,probe,id,input,reason\n{rows}\n", encoding=encoding)
    with pytest.raises(gs.InputError, match=rf"t\.csv: .*{message}"):
        read("t.csv")


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (ListedIndex, "probe,id,score\np,a,1\np,b,", "line 3: give all of a probe's rows a score"),
        (ListedIndex, 'probe,id,score\np,a,"1,200.5"', "line 2: the score '1,200.5' is not"),
        (read_rejects, "input,reason\na.png,dark\nTotal", "line 3 has no reason"),
    ],
)
def test_a_row_that_would_mislead_is_refused(read, text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(gs.InputError, match=message):
        read("t.csv")


@pytest.mark.parametrize(
    ("column", "first", "second", "message"),
    [
        ("Subject ID", "a", "b", "'subject_id' is ignored unless named 'subject'"),
        ("Capture date", "", "", "unless named 'captured'"),
        ("Auge", "L", "R", "columns that are not read: 'auge'"),
        ("subject,", "a,L", "b,R", "columns that are not read: ''"),
        ("subject", "007", "7", "'007' and '7' (of 'a.mat') count as two people"),
        ("subject", "Zo\xeb", "Zoe\u0308", "count as two people"),
        ("subject", "a", "#N/A", "'#N/A', such as 'a.mat', count as one person"),
        ("subject", "a", "1.23457E+11", "count as one person"),
    ],
)
def test_labels_that_may_be_lost_are_called_out(column, first, second, message, caplog):
    save_masek("a.mat")
    Path("m.csv").write_text(f"path,{column}\na.mat,{first}\na.mat,{second}", encoding="utf-8")

    assert len(gs.read_templates("m.csv")) == 2
    assert [message in line for line in caplog.messages] == [True]


def test_empty_unnamed_columns_get_no_notice(caplog):
    save_masek("a.mat")
    Path("m.csv").write_text("path,subject,,\na.mat,a,,")
    assert (gs.read_templates("m.csv").subjects, caplog.messages) == (["a"], [])


def test_json_without_templates_gets_no_notice_of_its_keys(caplog):
    Path("camera.json").write_text('{"model": 1}')
    with pytest.raises(gs.RejectedError, match="its keys are: 'model'"):
        gs.read_templates("camera.json")
    assert caplog.messages == []


def test_subjects_are_compared_across_files_of_any_kind(caplog):
    gs.write_templates("a.h5", random_templates(2, subjects=["Bo", "0"]))
    gs.write_templates("b.npz", random_templates(2, subjects=["", "bo "]))

    assert gs.read_templates(["a.h5", "b.npz"]).subjects == ["Bo", "0", "", "bo "]
    assert "'Bo' and 'bo ' (of 'b.npz')" in caplog.text


@pytest.mark.parametrize("names", [("A_CODE.BMP", "A_MANO.BMP"), ("a_code.BMP", "a_mano.BMP")])
def test_a_mask_is_found_under_an_upper_case_name(names):
    planes, mask = strip(6)
    save(f"d/{names[0]}", planes.reshape(384, 512)), save(f"d/{names[1]}", mask)
    save("d/@eaDir/thumbnail.png", mask), save("d/$RECYCLE.BIN/old.png", mask)

    assert np.array_equal(gs.read_templates("d").unpack()[1][0, ..., 0], mask[6:49:6])


@pytest.mark.parametrize("dtype", [bool, ">u2", "i1", "f2", complex, object])
def test_arrays_of_any_type_strided_and_read_only(dtype):
    arrays = [bits.repeat(2, axis=2).astype(dtype)[::-1, :, ::2] for bits in random_bits(3)]
    for array in arrays:
        array.flags.writeable = False
    assert np.array_equal(gs.Templates.from_arrays(*arrays)[::-1].unpack(), random_bits(3))


@pytest.mark.parametrize("value", [-1, 0.5, 1j, None, "1"])
def test_other_values_are_refused(value):
    with pytest.raises(gs.InputError, match="0 and 1"):
        gs.Templates.from_arrays(np.array([[[0, value]]], object), [[[1, 1]]])


@pytest.mark.parametrize("dtype", [bool, "u1", "i2", "u4", "i8", "f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
def test_matlab_files_of_any_type_among_other_variables(dtype, options):
    (code,), (noise,) = random_bits(1, (3, 10), usable=0.2)
    variables = {"template": code.astype(dtype), "note": "text", "mask": noise.astype(dtype)}
    scipy.io.savemat("t.mat", {"x": np.arange(5000.0), **variables}, **options)

    expected = np.reshape([code, ~noise], (2, 1, 3, 5, 2))
    assert np.array_equal(gs.read_templates("t.mat").unpack(), expected)


def test_a_data_frames_blank_is_no_label():
    class Missing:  # As pandas.NA behaves.
        def __ne__(self, other):
            return self

        def __bool__(self):
            raise TypeError

    assert random_templates(2, subjects=[Missing(), 0]).subjects == ["", "0"]


@pytest.mark.parametrize("chunks", [None, (1, 4, 32, 2)])
def test_rows_that_were_never_written_are_not_read_as_zeros(chunks):
    with h5py.File("t.h5", "w") as file:
        for name in "codes", "masks":
            file.create_dataset(name, (10**9, 4, 32, 2), "u1", chunks=chunks)
    assert "never written" in reasons("t.h5")["t.h5"]


def test_a_compressed_hdf5_file_is_whole():
    with h5py.File("t.h5", "w") as file:
        for name, bits in zip(("codes", "masks"), random_bits(5), strict=True):
            file.create_dataset(name, data=bits, chunks=(2, 3, 32, 2), compression="gzip")
        file["ids"] = list("abcdé")
    assert contents(gs.read_templates("t.h5")) == contents(random_templates(5, ids=list("abcdé")))


@pytest.mark.parametrize(
    ("count", "usable", "is_called_out"),
    [(1, 0.15, True), (1, 0.35, False), (20, 0.4, True), (3000, 0.49, False), (3000, 0.45, True)],
)
def test_masks_that_look_inverted_are_called_out_once(run, caplog, count, usable, is_called_out):
    codes, masks = random_bits(count, (8, 64, 2), usable=usable)
    np.savez("t.npz", codes=codes, masks=masks)
    gs.write_templates("good.h5", random_templates(50, (8, 64, 2)))

    gs.Templates.from_arrays(codes, masks, check_masks=False)
    gs.Templates.from_arrays(codes, masks)

    assert caplog.text.count("look inverted") == is_called_out
    notices = run("enroll", "g", "good.h5", "t.npz").err.splitlines()
    assert [n.startswith("t.npz: the masks look inverted") for n in notices] == [1] * is_called_out


def test_files_of_one_template_are_judged_together(caplog):
    Path("d").mkdir()
    for seed in range(9):
        codes, masks = random_bits(1, seed=seed, usable=0.35)
        np.savez(f"d/{seed}.npz", codes=codes, masks=masks)

    gs.read_templates("d")

    (notice,) = caplog.messages
    assert notice.startswith("d/0.npz and 8 more: the masks look inverted: only 3")
