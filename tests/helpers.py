"""Templates to test with, and a search that shares no code with the product."""

import csv
import io
import os
from pathlib import Path

import numpy as np
import pytest

import gpusearch as gs

DATA = Path(__file__).parent / "data"


def require(condition, reason):
    """Skip for want of a tool, except in CI, which must have them all."""
    if not condition:
        (pytest.fail if os.environ.get("GPUSEARCH_REQUIRE_TOOLS") else pytest.skip)(reason)


def random_bits(count, shape=(4, 32, 2), *, seed=0, usable=0.8):
    random = np.random.default_rng(seed)
    return random.random((count, *shape)) < 0.5, random.random((count, *shape)) < usable


def random_templates(count, shape=(4, 32, 2), *, seed=0, **labels):
    labels.setdefault("ids", [f"t{seed}-{row}" for row in range(count)])
    return gs.Templates.from_arrays(*random_bits(count, shape, seed=seed), **labels)


def contents(templates):
    """Everything that a batch or a gallery holds, in a form that compares."""
    if isinstance(templates, gs.Gallery):
        return [row for batch in templates.batches() for row in contents(batch)]
    labels = templates.ids, templates.subjects, templates.eyes, templates.captured
    arrays = (map(bytes, templates.column(name)) for name in ("codes", "masks", "keypoints"))
    quality = (str(row) for row in templates.column("quality"))
    return list(zip(*labels, *arrays, quality, strict=True))


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def measures(found):
    return [[(c.id, c.score, c.distance, c.bits, c.shift) for c in ranking] for ranking in found]


def brute_force(enrolled, probes, *, score="sqrt", max_shift=None, min_bits=None):
    """Every comparable template for each probe, closest first, as `measures` lists them."""
    layout, f32 = enrolled.layout, np.float32
    max_shift = layout.max_shift if max_shift is None else max_shift
    min_bits = min_bits or layout.min_bits
    shifts = sorted(range(-max_shift, max_shift + 1), key=lambda shift: (abs(shift), shift))

    def rule(d, n):
        if score == "raw":
            return f32(d) / f32(n)
        if score in ("sqrt", "hybrid"):
            share = n / layout.reference_bits
            weight = 1 if score == "sqrt" else min(max(2 - 2 * share, 0), 1)
            gain = weight * share**0.5 + 1 - weight if weight < 1 else share**0.5
            return f32(0.5) - (f32(0.5) - f32(d) / f32(n)) * f32(gain)
        return min(max(f32(0.45) - (f32(0.45) - f32(d) / f32(n)) * f32(0.5 + 5e-5 * n), 0), 1)

    rankings = []
    for probe_code, probe_mask in zip(*probes.unpack(), strict=True):
        rolled = [(s, np.roll(probe_code, s, 1), np.roll(probe_mask, s, 1)) for s in shifts]
        ranking = []
        for name, code, mask in zip(enrolled.ids, *enrolled.unpack(), strict=True):
            tries = []
            for shift, rolled_code, rolled_mask in rolled:
                usable = mask & rolled_mask
                if (n := int(np.count_nonzero(usable))) >= min_bits:
                    d = int(np.count_nonzero(usable & (code != rolled_code)))
                    tries.append((name, float(rule(d, n)), d / n, n, shift))
            if tries:
                ranking.append(min(tries, key=lambda entry: entry[1]))
        rankings.append(sorted(ranking, key=lambda entry: entry[1]))
    return rankings
