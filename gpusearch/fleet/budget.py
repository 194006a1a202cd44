"""How a limit on memory is divided between the templates that are held and the work on them."""

import math
from typing import NamedTuple

from gpusearch.backends.contract import HIT
from gpusearch.backends.jobs import CAPACITY
from gpusearch.memory import total_bytes
from gpusearch.scoring import Matcher

_WINDOW_BYTES = 1 << 25
_HOST_RESERVE = 3 << 27  # The interpreter, its libraries, windows and the work of a batch.
_CARD_RESERVE = 1 << 29  # Windows, rotated probes, hits and kernels.
_FEWEST_PROBES = 32  # In a batch, since each batch streams all the rest.
_TILE_COST = 1.25  # The CPU's tiles are at most a fifth larger than their rows. Labels take some.


class Budget(NamedTuple):
    room: float = math.inf  # Bytes of templates that may be held.
    window: int = _WINDOW_BYTES  # Bytes of them that are streamed at once.
    capacity: int = CAPACITY  # Hits of one scan.
    is_limited: bool = False  # By the user.


def on_host(limit: int | None) -> Budget:
    if limit is not None:
        return _within(limit, max(limit - _HOST_RESERVE, 0) / _TILE_COST, windows=4)
    # Rows past this would only push the earlier ones out of the system's cache.
    return Budget(0.75 * (total_bytes() or math.inf))


def on_card(limit: int | None, free: int) -> Budget:
    usable = min(limit or free, free)
    budget = _within(usable, usable - min(_CARD_RESERVE, usable // 2), windows=8)
    return budget._replace(is_limited=limit is not None)


def batch_size(limit: int, matcher: Matcher) -> int:
    """Rotated probes take a sixteenth of a limit: once for what is held, and once for the rest."""
    rotated = 2 * matcher.layout.row_bytes * len(matcher.shifts)
    fitting = max(limit // (16 * rotated), _FEWEST_PROBES)
    return min(fitting, matcher.batch_size)


def _within(limit: int, room: float, windows: int) -> Budget:
    """The `windows` that may be on the way at once take a quarter of the limit."""
    window = min(max(limit // (4 * windows), 1 << 12), _WINDOW_BYTES)
    capacity = min(max(limit // (16 * HIT.itemsize), 1 << 13), CAPACITY)
    return Budget(room, window, capacity, is_limited=True)
