"""Small fleets to test with, and galleries that are awkward for them."""

import numpy as np
from helpers import random_templates

from gpusearch.backends.contract import Span
from gpusearch.fleet import Fleet, Source
from gpusearch.fleet.budget import Budget
from gpusearch.fleet.holder import Holder

ROW = 128  # Bytes of a random template.


def fleet_of(backends, *, rows=np.inf, window=1 << 20, card=None):
    limits = Budget(rows * ROW, window * ROW, 1000, is_limited=True)
    holders = [Holder(backend, limits, card) for backend in backends]
    return Fleet("fleet", holders, [lambda h=h: h for h in holders], limits, threads=2)


def spans_of(fleet, *batches):
    blocks, starts = fleet.load([*map(Source.of, batches)]), np.cumsum([0, *map(len, batches)])
    return [Span(b, 0, len(t), int(s)) for b, t, s in zip(blocks, batches, starts, strict=False)]


def with_ties(count):
    """Each of a few templates many times over, so that ties cross every border."""
    rows = np.random.default_rng(0).integers(count // 4 + 1, size=count)
    return random_templates(count // 4 + 1)[rows].with_labels(ids=range(count))


def shares(searcher):
    """The share of the gallery on each member, and that which is streamed."""
    fleet = searcher.refresh().fleet
    held = fleet.shares()
    own = [held[member] / held.total() for member in fleet.members]
    return own, 1 - sum(own)
