"""The three tree indexes against brute force, on made-up keypoints."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusearch as gs
from gpusearch import indexes
from gpusearch.imaging.keypoints import Keypoints, pack_keypoints, unpack_keypoints
from gpusearch.indexes import centres, kdb, trees

KINDS = ["kdtree", "kdbtree", "rtree"]


def eyes(counts, *, sample=0):
    """Eye i with `counts[i]` keypoints. Samples of one eye differ by noise."""
    packed = []
    for eye, count in enumerate(counts):
        descriptors = np.random.default_rng(eye).normal(size=(count, 64))
        descriptors += 0.2 * np.random.default_rng([eye, sample + 1]).normal(size=(count, 64))
        places = np.zeros(count, int)
        packed.append(pack_keypoints(Keypoints(places, places, places + 1, descriptors / 8)))
    codes = np.random.default_rng(0).integers(2, size=(len(counts), 4, 128))
    plain = gs.Templates.from_arrays(codes, np.ones_like(codes))
    return gs.Templates(plain.layout, {**plain.columns, "keypoints": np.array(packed)})


class Corpus:
    def __init__(self, templates):
        self.templates, self.batches = templates, lambda size: templates.batches(7)

    def __len__(self):
        return len(self.templates)

    def sample(self, count):
        return self.templates[:count]


def make(spec):
    return indexes.make_stored(*indexes.parse(spec))


def point_pages(page, low=-np.inf, high=np.inf, depth=0):
    """Each point page's members, box and depth."""
    if isinstance(page, kdb.PointPage):
        yield page.members, low, high, depth
    else:
        for child in zip(page.children, page.lows, page.highs, strict=True):
            yield from point_pages(*child, depth + 1)


def within_radius(index, stored, spreads, centre, spread):
    return np.flatnonzero(np.linalg.norm(stored - centre, axis=1) < index.R)


def on_pages_met(index, stored, spreads, centre, spread):
    return [
        member
        for members, low, high, _ in point_pages(kdb.load(stored, index.page))
        if np.all((low <= centre + index.R) & (centre - index.R <= high))
        for member in members
    ]


def overlapping(index, stored, spreads, centre, spread):
    deviations = np.hypot(spreads, trees._ROUNDING) + np.hypot(spread, trees._ROUNDING)
    return np.flatnonzero((abs(stored - centre) <= index.R * deviations).all(axis=1))


@pytest.mark.parametrize("p", [1, 3, 1000])
@pytest.mark.parametrize(
    ("spec", "rule"),
    [
        ("kdtree:R=0.4", within_radius),
        ("kdbtree:R=0,page=4", on_pages_met),
        ("kdbtree:R=0.03,page=4", on_pages_met),
        ("rtree:R=0.55", overlapping),
    ],
)
def test_shortlists_are_those_of_brute_force(spec, rule, p):
    # More than one node of an R-tree holds, and some too sparse to fill every cluster.
    gallery, probe = eyes([100] * 120 + [2] * 5), eyes([100], sample=1)
    index, corpus = make(f"{spec},m=8,p={p}"), Corpus(gallery)
    index.attach(arrays := index.compute(corpus), corpus)
    stored, asked = (
        centres.cluster(each.column("keypoints"), arrays["codebook"]) for each in (gallery, probe)
    )

    votes, retrieved = np.zeros(len(gallery)), 0
    for i in np.flatnonzero(asked.occupied[0]):
        held = np.flatnonzero(stored.occupied[:, i])
        centre, spread = asked.centres[0, i], asked.spreads[0, i]
        found = held[rule(index, stored.centres[held, i], stored.spreads[held, i], centre, spread)]
        retrieved += len(found)
        distances = np.linalg.norm(stored.centres[found, i] - centre, axis=1)
        nearest = np.argsort(distances)[:p]
        votes[found[nearest]] += 1 / (distances[nearest] + 0.1)

    assert 8 < retrieved < 0.8 * stored.occupied.sum(), "the rule should keep some and drop some"
    positions, scores = index.shortlist(probe, len(gallery))
    assert sorted(positions) == list(np.flatnonzero(votes))
    assert scores == pytest.approx(votes[positions], rel=1e-5)
    assert list(scores) == sorted(scores, reverse=True)
    assert list(index.shortlist(probe, 2).positions) == list(positions[:2])


def test_clusters_are_those_of_plain_k_means():
    keypoints = eyes([100, 30, 2]).column("keypoints")
    codebook = centres.train_codebook(keypoints, 6)
    for packed, *clusters in zip(keypoints, *centres.cluster(keypoints, codebook), strict=True):
        points, means = unpack_keypoints(packed).descriptors, codebook.copy()
        for _ in range(3):
            labels = np.linalg.norm(points[:, None] - means, axis=2).argmin(axis=1)
            for i in set(labels):
                means[i] = points[labels == i].mean(axis=0)
        found, spreads, occupied = clusters
        assert set(np.flatnonzero(occupied)) == set(labels)
        for i in set(labels):
            assert found[i] == pytest.approx(means[i], abs=1e-6)
            assert spreads[i] == pytest.approx(points[labels == i].std(axis=0), abs=1e-3)


@pytest.mark.parametrize("capacity", [2, 5, 16])
@pytest.mark.parametrize("count", [1, 2, 16, 17, 125, 126, 300])
@pytest.mark.parametrize("values", [1, 3, 10**6], ids=["identical", "tied", "distinct"])
def test_kdb_pages_are_balanced_and_tile_the_space(capacity, count, values):
    points = np.random.default_rng(count).integers(values, size=(count, 3)).astype(np.float32)
    root = kdb.load(points, capacity)

    members, lows, highs, depths = zip(*point_pages(root), strict=True)
    assert len(set(depths)) == 1
    assert sorted(np.concatenate(members)) == list(range(count))
    for held, low, high in zip(members, lows, highs, strict=True):
        assert ((low <= points[held]) & (points[held] <= high)).all()

    def check(page, low, high, least):
        if isinstance(page, kdb.PointPage):
            assert least <= len(page.members) <= capacity
            return
        assert least <= len(page.children) <= capacity
        lows, highs = (
            np.clip(corner, -1, values, dtype=float) for corner in (page.lows, page.highs)
        )
        assert ((low <= lows) & (highs <= high)).all()
        shared = np.minimum(highs[:, None], highs) > np.maximum(lows[:, None], lows)
        assert not np.triu(shared.all(axis=2), 1).any()
        assert (highs - lows).prod(axis=1).sum() == pytest.approx((high - low).prod())
        for child in zip(page.children, lows, highs, strict=True):
            check(*child, least=capacity // 2)

    check(root, np.full(3, -1.0), np.full(3, float(values)), least=1)
    for row, point in enumerate(points[:20]):
        assert any(row in page.members for page in root.search(point, point))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_index_finds_mates_from_many_threads(kind, make_gallery):
    gallery, probes = make_gallery(eyes([100] * 40)), list(eyes([100] * 40, sample=1))
    with gs.Searcher(gallery, device="reference") as searcher:
        built = searcher.open_index(kind)
        alone = [built.shortlist(probe, 5) for probe in probes]
    with gs.Searcher(gallery, device="reference") as searcher, ThreadPoolExecutor(4) as pool:
        loaded = searcher.open_index(kind)
        together = list(pool.map(loaded.shortlist, probes, [5] * 40))

    assert loaded.built.file is not None
    assert [found.positions[0] for found in alone] == list(range(40))
    np.testing.assert_equal(together, alone)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [[100], [1], [1, 3, 100]])
def test_tiny_galleries_and_sparse_templates_are_found(kind, counts):
    index, gallery = make(f"{kind}:m=4,R=2"), eyes(counts)
    index.build(Corpus(gallery))
    for position, probe in enumerate(eyes([100] * len(counts))):
        assert position in index.shortlist(probe, len(gallery)).positions


@pytest.mark.parametrize("kind", KINDS)
def test_a_probe_needs_m_keypoints(kind):
    index = make(kind)
    index.build(Corpus(eyes([100] * 3)))
    assert index.shortlist(eyes([index.m]), 5) is not None
    assert index.shortlist(eyes([index.m - 1]), 5) is None
    assert index.shortlist(gs.Templates.from_arrays(*eyes([100]).unpack()), 5) is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reach", [0.01, 1e8])
def test_identical_templates_are_all_found_in_order(kind, reach):
    index = make(f"{kind}:m=4,R={reach}")
    index.build(Corpus(eyes([100] * 3)[[1, 0, 2, 0, 0]]))
    assert list(index.shortlist(eyes([100]), 3).positions) == [1, 3, 4]


@pytest.mark.parametrize("name", ["codebook", "centres", "spreads"])
@pytest.mark.parametrize(
    "damage",
    [lambda a: a[1:], lambda a: a.astype(float), lambda a: a * np.nan, lambda a: a + 2],
    ids=["short", "double", "nan", "large"],
)
def test_damaged_arrays_are_refused(name, damage):
    index, corpus = make("rtree:m=4"), Corpus(eyes([100] * 3))
    arrays = index.compute(corpus)
    with pytest.raises(ValueError, match=name):
        index.attach({**arrays, name: damage(arrays[name])}, corpus)


@pytest.mark.parametrize(("spec", "setting"), [("kdtree:m=101", "m"), ("kdbtree:page=1", "page")])
def test_impossible_settings_are_refused(spec, setting):
    with pytest.raises(gs.InputError, match=f"'s {setting} must"):
        make(spec)
