import os
import stat

import numpy as np
import pytest
from helpers import contents, random_bits, random_templates

import gpusearch as gs


def files_of(gallery):
    return {path.name: path.read_bytes() for path in gallery.path.iterdir()}


def test_what_is_enrolled_comes_back_in_order(make_gallery):
    templates = random_templates(10, subjects=["é", None] * 5, eyes=["L"] * 10)
    gallery = make_gallery(templates, shard_rows=4)

    assert contents(gs.Gallery.open(gallery.path)) == contents(templates)
    assert (len(gallery), gallery.info().shards) == (10, 3)


def test_an_empty_gallery_finds_nobody(tmp_path):
    gallery = gs.Gallery.create(tmp_path / "g", layout=gs.Layout((4, 32, 2)))
    found = gs.Searcher(gallery, device="cpu").identify(random_templates(2))
    assert [(list(ranking), ranking.compared) for ranking in found] == [([], 0), ([], 0)]


@pytest.mark.parametrize("shard_rows", [2, 100])
def test_enrolling_again_does_nothing(make_gallery, shard_rows):
    templates = random_templates(5)
    gallery = make_gallery(templates[:3], shard_rows=shard_rows)

    assert gallery.enroll([templates, templates[4]]) == gs.Enrolment(added=2, unchanged=4)
    before = files_of(gallery)
    assert gallery.enroll(templates).added == 0
    assert files_of(gallery) == before


def test_every_fault_is_listed_and_the_gallery_stays_as_it_was(make_gallery):
    gallery = make_gallery(random_templates(3), shard_rows=2)
    before = files_of(gallery)
    stream = [
        random_templates(5, seed=1),
        random_templates(1, seed=2, ids=["t0-1"]),
        random_templates(2, seed=3, ids=["twin", "twin"]),
        random_templates(1, (4, 16, 2), ids=["foreign"]),
        gs.Templates.from_arrays(*random_bits(1, usable=0.02), ids=["hidden"]),
        gs.Rejection("unread.mat", "it is empty"),
    ]

    with pytest.raises(gs.RejectedError) as caught:
        gallery.enroll(stream)

    reasons = dict(caught.value.rejections)
    assert reasons.keys() == {"t0-1", "twin", "foreign", "hidden", "unread.mat"}
    assert "4x16x2" in reasons["foreign"]
    assert "bits are usable" in reasons["hidden"]
    assert files_of(gallery) == before


def test_skipping_takes_the_good_but_never_overlooks_a_clash(make_gallery):
    gallery = make_gallery(random_templates(1))
    foreign = random_templates(1, ids=["foreign"], encoder="other")

    outcome = gallery.enroll([foreign, random_templates(2, seed=1)], skip_failed=True)

    assert (outcome.added, [name for name, _ in outcome.rejected]) == (2, ["foreign"])
    with pytest.raises(gs.RejectedError, match="t0-0: this id is already taken"):
        gallery.enroll(random_templates(2, seed=2, ids=["new", "t0-0"]), skip_failed=True)
    assert len(gallery) == 3


def test_ids_are_told_apart_whatever_their_lengths(make_gallery):
    gallery = make_gallery(random_templates(3, ids=["ab", "b", "é"]))
    assert gallery.enroll(random_templates(4, seed=1, ids=["abc", "a", "b ", "éé"])).added == 4
    assert gallery.delete(["ab", "éé", "ab"]) == 2
    assert [row[0] for row in contents(gallery)] == ["b", "é", "abc", "a", "b "]


def test_deleting_an_unknown_id_deletes_nothing(make_gallery):
    gallery = make_gallery(random_templates(3))
    gallery.delete(["t0-0"])
    with pytest.raises(gs.RejectedError, match="t0-0: no such id"):
        gallery.delete(["t0-1", "t0-0"])
    assert len(gallery) == 2


def test_compact_erases_every_trace(make_gallery):
    templates = random_templates(9, subjects=[f"person-{row}" for row in range(9)])
    gallery, gone = make_gallery(templates, shard_rows=3), templates[2:6]
    traces = [*map(bytes, gone.codes), *(label.encode() for label in gone.ids + gone.subjects)]
    gallery.delete(gone.ids)
    (gallery.path / "shard-0-dead.h5").write_bytes(traces[0])  # From a writer that was killed.
    (gallery.path / "notes.txt").write_text("mine")

    assert gallery.compact() == 4

    stored = b"".join(files_of(gallery).values())
    assert not any(trace in stored for trace in traces)
    assert bytes(templates.codes[0]) in stored
    assert contents(gallery) == contents(templates[[0, 1, 6, 7, 8]])
    assert (gallery.path / "notes.txt").exists()


def test_small_shards_merge_by_themselves(make_gallery):
    templates = random_templates(200)
    gallery, most = make_gallery(templates[0]), 0
    for template in templates[1:]:
        gallery.enroll(template)
        most = max(most, len(list(gallery.path.glob("*.h5"))))

    assert most <= 12
    assert contents(gallery) == contents(templates)


@pytest.mark.parametrize("shard_rows", [5, 1000])
def test_any_history_leaves_what_a_list_would(make_gallery, shard_rows):
    random, pool = np.random.default_rng(0), random_templates(40)
    gallery, expected = make_gallery(pool[0], shard_rows=shard_rows), [0]
    for _ in range(150):
        rows = random.choice(40, random.integers(1, 4), replace=False).tolist()
        if (action := random.random()) < 0.55:
            gallery.enroll(pool[rows])
            expected += [row for row in rows if row not in expected]
        elif action < 0.97:
            gallery.delete([pool.ids[row] for row in rows if row in expected])
            expected = [row for row in expected if row not in rows]
        else:
            gallery.compact()
        assert contents(gallery) == contents(pool[expected])
    sequence = np.concatenate([shard.read("sequence") for shard in gallery.snapshot().shards])
    assert (sequence[1:] > sequence[:-1]).all()


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_files_are_private(make_gallery, tmp_path):
    previous = os.umask(0)
    try:
        gallery = make_gallery(random_templates(2))
        gs.write_templates(tmp_path / "out.h5", gallery.batches())
    finally:
        os.umask(previous)
    paths = gallery.path, *gallery.path.iterdir(), tmp_path / "out.h5"
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}


def test_create_touches_nothing_that_is_there(make_gallery, tmp_path):
    gallery = make_gallery(random_templates(1))
    with pytest.raises(gs.GalleryError, match="is a gallery already"):
        gs.Gallery.create(gallery.path, layout=gallery.layout)
    with pytest.raises(gs.GalleryError, match="in use"):
        gs.Gallery.create(tmp_path, layout=gallery.layout)
    with pytest.raises(gs.GalleryError, match="not a gallery"):
        gs.Gallery.open(tmp_path / "absent")
    assert list(tmp_path.iterdir()) == [gallery.path]
