"""Indexes shortlist, follow their gallery, and change neither scores nor thresholds."""

import functools
from pathlib import Path

import numpy as np
import pytest
from helpers import measures, random_templates, rows_of

import gpusearch as gs
from gpusearch import imaging
from gpusearch.gallery.arrayfile import ArrayFile
from gpusearch.indexes import inverted, patches

KINDS = "keypoints", "patches", "sketch"


@functools.cache
def photographs(sample):
    """Templates with keypoints, of twelve synthetic eye images."""
    images = (imaging.synthetic_eye(eye, sample, width=320, height=240).image for eye in range(12))
    return gs.Templates.concatenate(
        [gs.encode_image(image, id=f"eye-{n}") for n, image in enumerate(images)]
    )


class Fixed(gs.Index):
    """The same positions for every probe."""

    def __init__(self, positions=(2, 1)):
        self.positions = positions

    def build(self, corpus):
        pass

    def shortlist(self, probe, size):
        return self.positions


def identify(gallery, probes, index, **options):
    with gs.Searcher(gallery, device="cpu") as searcher:
        return searcher.identify(probes, index=index, **{"k": 2} | options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shortlist_finds_mates_with_their_exact_scores(make_gallery, kind):
    gallery = make_gallery(photographs(0), shard_rows=5)

    found, exact = (identify(gallery, photographs(1), index) for index in (kind, None))

    assert [(r[0], r.threshold) for r in found] == [(r[0], r.threshold) for r in exact]
    assert {ranking.compared for ranking in found} <= {1, 2}
    assert identify(gallery, photographs(1), kind, penetration=1) == exact


@pytest.mark.parametrize("kind", ["patches", "sketch"])
@pytest.mark.parametrize("layout", ["short", "long"])
def test_codes_alone_are_enough(make_gallery, layout, kind):
    eyes = gs.Population(layout)
    probes = eyes.templates(range(0, 3000, 30), sample=1)

    found = identify(make_gallery(eyes.templates(range(3000))), probes, kind, penetration=0.005)

    assert sum(r[0].subject == s for r, s in zip(found, probes.subjects, strict=True) if r) >= 93
    assert max(ranking.compared for ranking in found) == 15


@pytest.mark.parametrize("kind", ["patches", "sketch"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 100, 9), (20, 240, 2), (48, 512, 5)])
def test_any_layout_can_be_indexed(make_gallery, shape, kind):
    templates = random_templates(30, shape)
    gallery = make_gallery(templates, min_bits=0)
    (found,), (exact,) = (identify(gallery, templates[7], index, k=1) for index in (kind, None))
    assert list(found) == list(exact)


def test_shortlists_are_scored_on_every_device(device, make_gallery):
    eyes = gs.Population()
    gallery, probes = make_gallery(eyes.templates(range(25))), eyes.templates([3, 24], sample=1)
    with gs.Searcher(gallery, device=device, score="sqrt") as searcher:
        found = searcher.identify(probes, k=2, threshold=0.3, index="sketch")
    assert measures(found) == measures(identify(gallery, probes, "sketch"))


@pytest.mark.parametrize("kind", KINDS)
def test_an_index_follows_its_gallery(make_gallery, kind):
    enrolled, probes = photographs(0), photographs(1)
    gallery = make_gallery(enrolled[:4])
    with gs.Searcher(gallery, device="cpu") as searcher:
        searcher.build_index(kind)
        (built,) = gallery.path.glob("index-*")
        gallery.delete(["eye-1"])
        for template in enrolled[4:]:  # Shards merge, and rows move.
            gallery.enroll(template)

        found = searcher.identify(probes, k=1, index=kind)

    assert [ranking[0].id == ranking.probe for ranking in found] == [n != 1 for n in range(12)]
    assert found[0].compared == 1 + 8
    assert list(gallery.path.glob("index-*")) == [built]


def test_deleted_templates_take_no_place_in_a_shortlist(make_gallery):
    gallery = make_gallery(random_templates(9))
    with gs.Searcher(gallery, device="cpu") as searcher:
        searcher.open_index(index := Fixed([5, 5, 3, 8, 0]))
        gallery.delete(["t0-3"])
        (ranking,) = searcher.identify(random_templates(1), k=2, index=index)
    assert ({c.id for c in ranking}, ranking.compared) == ({"t0-5", "t0-8"}, 2)


def test_compact_erases_from_indexes(run):
    gs.Gallery.create("g", layout=photographs(0).layout).enroll(photographs(0))
    run("index", "g", "--kind", "keypoints:radius=21")
    gallery = gs.Gallery.open("g")
    signatures = gallery.snapshot().indexes["keypoints"].read("signatures").copy()
    gallery.compact()
    assert gallery.info().indexes == ("keypoints",), "nothing was deleted"
    gallery.delete(["eye-3"])

    run("compact", "g")

    record = gallery.snapshot().manifest.indexes["keypoints"]
    arrays = ArrayFile(gallery.path, record).read_all()
    assert (3 not in arrays["sequence"], record.settings["radius"]) == (True, 21)
    assert len(arrays["signatures"]) < len(signatures)
    assert len(list(gallery.path.glob("index-*"))) == 1


def test_what_has_no_keypoints_is_compared_exactly(make_gallery):
    def bare(templates):
        return gs.Templates(
            templates.layout, {n: templates.columns[n] for n in ("codes", "masks", "ids")}
        )

    enrolled, probes = photographs(0), photographs(1)
    gallery = make_gallery(
        gs.Templates.concatenate([enrolled[:5], bare(enrolled[5]), enrolled[6:]])
    )

    found = identify(gallery, gs.Templates.concatenate([probes[5], bare(probes[0])]), "auto", k=1)

    assert gallery.info().indexes == ("keypoints",)
    assert [(r[0].id, r.compared > 2) for r in found] == [("eye-5", False), ("eye-0", True)]
    with pytest.raises(gs.InputError, match="no keypoints"):
        identify(make_gallery(bare(enrolled)), probes, "keypoints")


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))]
)
def test_a_damaged_index_stops_only_its_own_searches_and_can_be_rebuilt(make_gallery, damage):
    gallery, probe = make_gallery(photographs(0)), photographs(1)[0]
    expected = identify(gallery, probe, "sketch")
    damage(*gallery.path.glob("index-*"))

    for action in gallery.check, lambda: identify(gallery, probe, "sketch"):
        with pytest.raises(gs.CorruptGalleryError, match=r"index-sketch.*--kind sketch"):
            action()
    assert identify(gallery, probe, None)[0][0] == expected[0][0]
    gs.Searcher(gallery, device="cpu").build_index("sketch")
    assert identify(gallery, probe, "sketch") == expected
    gallery.drop_index("sketch")
    assert not list(gallery.path.glob("index-*"))


def test_an_interrupted_build_leaves_nothing(make_gallery):
    def interrupt(share):
        raise KeyboardInterrupt

    gallery = make_gallery(photographs(0))
    before = sorted(gallery.path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        gs.Searcher(gallery, device="cpu").build_index("patches", progress=interrupt)
    assert sorted(gallery.path.iterdir()) == before


@pytest.mark.parametrize("max_shift", [0, 15, 200])
def test_lists_give_every_close_entry_within_the_rotation(make_gallery, max_shift):
    gallery, random = make_gallery(random_templates(50, (2, 256))), np.random.default_rng(0)

    def features(count):
        signatures = random.integers(1 << 32, size=count, dtype=np.uint32)
        return inverted.Features(
            random.integers(3, size=count), random.integers(256, size=count), signatures
        )

    class Lists(Fixed):
        def build(self, corpus):
            arrays = inverted.build_lists(corpus, lambda _: (np.full(50, 40), filed), 3, np.uint32)
            self.lists = inverted.InvertedLists(arrays, 3, np.uint32, corpus, slack=1)

    filed, wanted = features(2000), features(30)
    gs.Searcher(gallery, device="cpu", max_shift=max_shift).open_index(index := Lists())

    turns = (filed.angles - wanted.angles[:, None] + 128) % 256
    distances = np.bitwise_count(filed.signatures ^ wanted.signatures[:, None])
    close = (
        (filed.words == wanted.words[:, None])
        & (abs(turns - 128) <= max_shift + 1)
        & (distances <= 13)
    )
    expected = [(e // 40, w, turns[w, e], distances[w, e]) for w, e in np.argwhere(close)]
    assert sorted(index.lists.matches([wanted], 13)[0].tolist()) == sorted(expected)

    matches = np.array(
        [(0, 0, 120, 0), (0, 0, 128, 0), (0, 0, 136, 0), (1, 0, 9, 0), (1, 0, 10, 0)],
        inverted.MATCH,
    )
    positions, scores = index.lists.vote(matches, np.ones(5), 9)
    assert (positions.tolist(), scores.tolist()) == ([1, 0], [1.5, 1]), "votes must agree on a turn"


def test_the_vocabulary_grows_with_the_gallery(make_gallery):
    def words(count):
        gallery = make_gallery(gs.Population().templates(range(count)))
        gs.Searcher(gallery, device="cpu").build_index(patches.PatchIndex.kind)
        return gallery.snapshot().indexes["patches"].read("starts").size

    assert words(8000) > 3 * words(100)


def test_your_own_index_or_shortlists_from_the_command_line(run):
    gs.write_templates("t.h5", random_templates(5))
    gs.write_templates("p.h5", random_templates(2))
    run("enroll", "g", "t.h5")
    Path("lists.csv").write_text("Probe;ID;score\nt0-0;t0-4;0,1\nt0-0;t0-0;0,9\nt0-1;;\n")

    def found(*options):
        rows = rows_of(run("identify", "g", "p.h5", "--format", "csv", *options).out)
        return sorted((row["probe"], row["id"], row["compared"]) for row in rows)

    assert found("--index", "test_indexes:Fixed")[:2] == [
        ("t0-0", "t0-1", "2"),
        ("t0-0", "t0-2", "2"),
    ]
    assert found("--shortlists", "lists.csv", "--top", 1, "--penetration", 0.2) == [
        ("t0-0", "t0-0", "1"),
        ("t0-1", "", "0"),
    ]
    assert (
        "no row for the probe 't0-2'"
        in run("identify", "g", "t.h5", "--shortlists", "lists.csv", status=1).err
    )


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        ("lsh", {}, "must be auto, keypoints"),
        ("nowhere:Index", {}, "PYTHONPATH"),
        ("pathlib:Path", {}, "not a subclass"),
        ("sketch:size=3", {}, "no setting 'size'"),
        ("sketch:bits=0.5", {}, "whole number"),
        ("sketch", {"penetration": 5}, "from 0 to 1"),
        (None, {"penetration": 0.1}, "name an index"),
        (Fixed([-1]), {}, "positions from 0 to 4"),
    ],
)
def test_a_bad_index_is_refused(make_gallery, index, options, message):
    with pytest.raises(gs.InputError, match=message):
        identify(make_gallery(random_templates(5)), random_templates(1), index, **options)
