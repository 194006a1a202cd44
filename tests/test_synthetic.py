import numpy as np
import pytest
from helpers import contents

import gpusearch as gs


def test_short_codes_have_daugmans_statistics():
    codes, masks = gs.Population(masked=False).templates(range(30_000)).unpack()
    distances = [(np.roll(codes[1:], s, 2) ^ codes[:-1]).mean((1, 2, 3)) for s in range(-3, 4)]

    assert masks.all()
    assert 0.25 / np.var(distances) == pytest.approx(249, rel=0.03)
    assert np.min(distances, axis=0).mean() == pytest.approx(0.458, abs=0.003)


def test_long_codes_have_the_runs_and_masks_of_real_ones():
    codes, masks = gs.Population("long").templates(range(200)).unpack()

    assert (codes != np.roll(codes, 1, 2)).mean() == pytest.approx(0.146, abs=0.01)
    assert masks.mean() == pytest.approx(0.77, abs=0.03)
    assert masks[:, 0].mean() > masks[:, -1].mean() + 0.2, "eyelids hide the outer rings"


def test_mates_are_spread_and_rotated():
    eyes = gs.Population()
    pairs = zip(eyes.templates(range(400), sample=1), eyes.templates(range(400)), strict=True)
    results = [gs.compare(later, first, score="raw") for later, first in pairs]

    assert np.mean([r.distance for r in results]) == pytest.approx(0.11, abs=0.01)
    assert np.std([r.distance for r in results]) == pytest.approx(0.065, abs=0.012)
    assert len({r.shift for r in results}) > 10


def test_a_template_depends_only_on_the_seed_and_its_number():
    streamed = gs.Templates.concatenate(list(gs.Population(seed=3).stream(5000)))
    rows = [4999, 0, 4096, 4097]

    assert contents(gs.Population(seed=3).templates(rows)) == contents(streamed[rows])
    assert contents(gs.Population(seed=4).templates(rows)) != contents(streamed[rows])
