"""What a member of a fleet must do: hold some of the rows, and run jobs on them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from gpusearch.backends.contract import Span
from gpusearch.backends.jobs import Job
from gpusearch.fleet.source import Source
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

# Runs a job on rising spans of its member's blocks. The event is set if the answer is no longer
# wanted, and the lane must then soon raise `CancelledError`.
Lane = Callable[[Job, Sequence[Span], threading.Event], np.ndarray]


class Host(Protocol):
    """Whatever can search the blocks that it was given: a member, or the streamer."""

    def prepare(self, matcher: Matcher, probes: Templates) -> Lane: ...


class Member(Host, Protocol):
    room: float  # Bytes of templates that it may hold.
    power: float  # Members are given rows in proportion to this.
    card: int | None  # The one that a `NoRoomError` would name.

    def hold(self, source: Source) -> Any:
        """Verify the rows and make a block of them, which lasts until it is let go."""

    def gather(self, picks: Sequence[tuple[Any, np.ndarray]]) -> Any:
        """Make one block of the given rows of each of some of its blocks, in that order."""

    def close(self) -> None: ...
