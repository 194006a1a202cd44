"""A few long labels do not widen the labels of a whole shard."""

import pytest
from helpers import contents, random_templates

import gpusearch as gs
from gpusearch.gallery import partitioning, transaction

TEMPLATES = random_templates(4000, (8, 128, 2))


def lengthen_labels(rows, templates=TEMPLATES):
    labels = [
        name.ljust(1000, "x") if row in rows else name for row, name in enumerate(templates.ids)
    ]
    return templates.with_labels(ids=labels, subjects=labels)


@pytest.fixture(name="max_bytes")
def measure_max_bytes(make_gallery):
    return 1.2 * make_gallery(lengthen_labels([])).info().bytes


@pytest.mark.parametrize("rows", [[0], [3999], [1234], [5, 6, 2000], range(100, 4000, 400)])
def test_long_labels_cost_little_in_one_enrolment(make_gallery, max_bytes, rows):
    templates = lengthen_labels(rows)
    gallery = make_gallery(templates)
    assert gallery.info().bytes <= max_bytes
    assert contents(gallery) == contents(templates)

    expected_manifest = gallery.snapshot().manifest
    gallery.compact()
    assert gallery.snapshot().manifest == expected_manifest

    gallery.delete(templates[list(rows)].ids)
    gallery.compact()
    assert gallery.info().bytes <= max_bytes
    assert gallery.info().shards == 1


def test_long_label_costs_little_after_automatic_merges(make_gallery, max_bytes):
    templates = lengthen_labels([1000])
    gallery = make_gallery(templates[:100])
    for batch in templates[100:].batches(100):
        gallery.enroll(batch)
    assert gallery.info().bytes <= max_bytes
    assert contents(gallery) == contents(templates)


@pytest.mark.parametrize("long_rows", [[], [1000]])
def test_compact_narrows_a_shard_that_was_stored_wide(
    make_gallery, max_bytes, monkeypatch, long_rows
):
    templates = lengthen_labels(long_rows)
    wide_columns = {**templates.columns, "ids": templates.column("ids").astype("S1000")}
    with monkeypatch.context() as patch:
        patch.setattr(partitioning, "_MAX_RUN_COUNT", 0)
        patch.setattr("gpusearch.gallery.shard.narrow_labels", lambda templates: templates)
        gallery = make_gallery(gs.Templates(templates.layout, wide_columns))
    assert gallery.info().bytes > 2 * max_bytes

    gallery.compact()

    assert gallery.info().bytes <= max_bytes
    assert contents(gallery) == contents(templates)


def test_shard_count_is_bounded_with_many_long_labels(make_gallery, monkeypatch):
    templates = lengthen_labels(range(0, 4000, 50))
    assert make_gallery(templates).info().shards <= 49
    monkeypatch.setattr(transaction, "_MAX_SHARD_FACTOR", 16)
    gallery = make_gallery(templates[:100])
    for batch in templates[100:].batches(100):
        gallery.enroll(batch)
        assert gallery.info().shards <= 24
    assert contents(gallery) == contents(templates)


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_long_label_does_not_inflate_template_file(tmp_path, suffix):
    short_path, long_path = tmp_path / f"short{suffix}", tmp_path / f"long{suffix}"
    templates = lengthen_labels([1000])
    gs.write_templates(short_path, lengthen_labels([]))
    gs.write_templates(long_path, templates)

    assert long_path.stat().st_size < 1.2 * short_path.stat().st_size
    assert contents(gs.read_templates(long_path)) == contents(templates)
