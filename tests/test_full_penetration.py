"""A tree index gives its own shortlist at a penetration of 1, whether or not it is stored."""

import pytest
from test_indexes import photographs

import gpusearch as gs


@pytest.mark.parametrize("kind", ["kdtree", "kdbtree", "rtree"])
def test_stored_tree_index_is_queried_at_full_penetration(make_gallery, kind):
    references, probes = (
        photographs(sample).with_labels(
            ids=[f"{sample}-{index}" for index in range(12)], subjects=range(12)
        )
        for sample in (0, 1)
    )
    gallery, spec = make_gallery(references), f"{kind}:m=4,p=1"

    def measure_penetration():
        evaluation = gs.evaluate(gallery, probes, [spec], penetrations=[1], accuracy=False)
        return evaluation.indexes[0].settings[0].penetration

    expected_penetration = measure_penetration()
    with gs.Searcher(gallery, device="cpu") as searcher:
        searcher.build_index(spec)

    assert measure_penetration() == expected_penetration <= 4 / 12
