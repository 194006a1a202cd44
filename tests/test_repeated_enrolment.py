"""Inputs that are enrolled twice: with other labels, under another path, or under another id."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, contents, random_bits, random_templates

import gpusearch as gs
from gpusearch.gallery import copies, shard

ANN = random_templates(1, ids=["scan"], subjects=["ann"], eyes=["L"], captured=["2020-01-01"])


@pytest.mark.parametrize(
    ("labels", "expected_reason"),
    [
        ({"subjects": ["bob"]}, "different subject: 'ann', not 'bob'"),
        ({"eyes": ["R"]}, "different eye: 'L', not 'R'"),
        ({"captured": ["2021-01-01"]}, "different capture date"),
    ],
)
def test_same_id_and_bits_with_another_label_is_rejected(make_gallery, labels, expected_reason):
    relabelled, gallery = ANN.with_labels(**labels), make_gallery(ANN)
    with pytest.raises(gs.RejectedError, match=expected_reason):
        gallery.enroll(relabelled)
    with pytest.raises(gs.RejectedError, match=expected_reason):
        make_gallery(gs.Templates.concatenate([ANN, relabelled]))

    outcome = gallery.enroll([relabelled, ANN], skip_failed=True)

    assert (outcome.added, outcome.unchanged, len(outcome.rejected)) == (0, 1, 1)
    assert contents(gallery) == contents(ANN)


def test_omitted_label_is_no_conflict_but_added_label_is(make_gallery):
    unlabelled = random_templates(1, ids=["scan"])
    assert make_gallery(ANN).enroll(unlabelled) == gs.Enrolment(unchanged=1)
    with pytest.raises(gs.RejectedError, match="different subject: none, not 'ann'"):
        make_gallery(unlabelled).enroll(ANN)


@pytest.mark.parametrize("is_screened", [False, True])
def test_service_rejects_same_id_with_another_subject(start, is_screened):
    service, template = start(screened=is_screened), gs.Population().templates([99])
    service.post("/enroll", template)
    response = service.post("/enroll", template.with_labels(subjects=["bob"]), status=409)
    assert "different subject: 'eye-99', not 'bob'" in response["error"]


def test_service_reports_identical_bits_without_logging_ids(start, caplog):
    template = gs.Population().templates([3]).with_labels(ids=["copy"], subjects=["bob"])
    (notice,) = start().post("/enroll", template)["notices"]
    assert "copy (subject bob) is identical to eye-3-0 (subject eye-3)" in notice
    assert "bob" not in caplog.text


@pytest.fixture(name="scans")
def write_scans(run):
    (directory := Path("scans")).mkdir()
    for count in 1, 2:  # The ids of the second file end in #1 and #2.
        codes, masks = random_bits(count, seed=count)
        np.savez(directory / f"{count}.npz", codes=codes, masks=masks)
    Path("link").symlink_to("scans")
    return directory


@pytest.mark.parametrize("other_path", ["./scans", "{cwd}/scans", "link", "scans/../scans/"])
def test_another_path_to_the_same_file_is_not_enrolled_again(run, scans, other_path):
    other_path = other_path.format(cwd=Path.cwd())
    run("enroll", "first", scans)
    for result in run("enroll", "first", other_path), run("enroll", "second", scans, other_path):
        assert "found 3 already there" in result.out
        assert "holds 3." in result.out
        assert "is identical to scans/1.npz" in result.err


def test_another_path_with_another_subject_is_rejected(run, scans):
    Path("list.csv").write_text("path,subject\nscans/1.npz,ann\n./scans/1.npz,bob\n")
    assert "'ann', not 'bob'" in run("enroll", "gallery", "list.csv", status=1).err


def test_copy_of_a_file_is_enrolled_with_a_notice(run, scans):
    assert run("enroll", "gallery", scans).err == ""
    result = run("enroll", "gallery", shutil.copytree(scans, "copy"))
    assert "holds 6." in result.out
    assert "identical bits: 3. For example, copy/1.npz" in result.err


@pytest.mark.parametrize("hash_base", [shard._HASH_BASE, 0], ids=["distinct", "colliding"])
def test_only_live_templates_with_equal_code_and_mask_count(make_gallery, monkeypatch, hash_base):
    monkeypatch.setattr(shard, "_HASH_BASE", hash_base)
    monkeypatch.setattr(copies, "_MAX_GROUP_ROWS", 2)
    old, new = random_templates(6), random_templates(6, seed=1)
    gallery = make_gallery(old, shard_rows=2)
    gallery.delete(["t0-0"])
    new.codes[:3], new.masks[:2] = old.codes[:3], old.masks[:2]
    new.codes[5], new.masks[5] = new.codes[3], new.masks[3]

    (notice,) = gallery.enroll(new).notices

    assert notice.endswith("2. For example, t1-1 is identical to t0-1; t1-5 is identical to t1-3.")


@pytest.mark.parametrize(("max_bytes", "expected_notice_count"), [(1 << 30, 1), (0, 0)])
def test_shards_without_hashes_are_read_up_to_a_limit(
    tmp_path, monkeypatch, max_bytes, expected_notice_count
):
    monkeypatch.setattr(copies, "_MAX_UNHASHED_BYTES", max_bytes)
    gallery = gs.Gallery.open(shutil.copytree(DATA / "gallery-v1", tmp_path / "gallery"))
    outcome = gallery.enroll(next(gallery.batches())[0].with_labels(ids=["copy"]))
    assert (outcome.added, len(outcome.notices)) == (1, expected_notice_count)


def test_code_hash_is_the_documented_polynomial():
    code = random_templates(1, (8, 128, 2)).codes
    words = code[0].view("<u8").tolist()
    expected = sum(word * 0x9E3779B97F4A7C15**power for power, word in enumerate(words, 1))
    assert shard.hash_codes(code).tolist() == [expected % 2**64]


def test_stream_may_reuse_its_arrays(make_gallery, tmp_path):
    expected = random_templates(6, (8, 128, 2))

    def stream_templates():
        codes, masks = np.empty_like(expected.codes[:2]), np.empty_like(expected.masks[:2])
        for batch in expected.batches(2):
            codes[:], masks[:] = batch.codes, batch.masks
            yield gs.Templates.from_packed(codes, masks, shape=(8, 128, 2), ids=batch.ids)

    gs.Gallery.create_with(tmp_path / "gallery", stream_templates(), layout=expected.layout)
    assert contents(gs.Gallery.open(tmp_path / "gallery")) == contents(expected)
    for path in tmp_path / "a.npz", tmp_path / "a.h5":
        gs.write_templates(path, stream_templates())
        assert contents(gs.read_templates(path)) == contents(expected)
