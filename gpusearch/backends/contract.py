"""What a device must do: find the pairs that score within a limit, or count them all by score."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

# A probe and a row at their best shift.
HIT = np.dtype(
    [
        ("probe", "u4"),
        ("row", "u4"),
        ("score", "f4"),
        ("disagreeing", "i4"),
        ("bits", "i4"),
        ("shift", "i4"),
    ]
)


class Span(NamedTuple):
    """Rows `start` to `stop` of a loaded block. Hits name its row `r` as `offset + r`."""

    block: Any
    start: int
    stop: int
    offset: int = 0


class NearestRequest(NamedTuple):
    k: int
    limits: np.ndarray  # Inclusive float32 upper bounds on the score, by probe.
    deleted_rows: np.ndarray  # Ascending.
    scanned_count: int  # Earlier rows whose k-th scores `limits` already reflects.
    capacity: int  # Hits that the device may hold at once.


class Scan(Protocol):
    """Probes that are ready to meet spans.

    A `submit_*` method enqueues work and returns a function that waits for the result. It returns
    None if the device leaves that work to the host, which then builds it on `hits`.
    """

    bit_comparisons_per_scan: int  # Enough to amortise a call, few enough to interrupt.

    def hits(self, spans: Sequence[Span], limits: np.ndarray, capacity: int) -> np.ndarray | None:
        """A hit, in any order, for each comparable pair that scores at most its probe's limit.

        Limits are float32. Returns None if there are more than `capacity` hits.
        """

    def tally(self, spans: Sequence[Span], bins: Bins, counts: np.ndarray) -> None:
        """Add every comparable pair to `counts`, which came from `bins.empty`."""

    def submit_matrix(self, span: Span) -> Callable[[], np.ndarray] | None:
        """The result is hits by probe and row. A pair that is not comparable is all zeros."""
        return None

    def submit_nearest(
        self, spans: Sequence[Span], nearest: NearestRequest
    ) -> Callable[[], np.ndarray | None] | None:
        """The result is each probe's `k` nearest hits, ranked, or None after an overflow."""
        return None


class Backend(Protocol):
    name: str  # The device, as results report it.
    pace: int  # Typical bit comparisons per scan. A cluster weighs its workers by it.

    def load(self, templates: Templates, release: Callable[[], None] = ...) -> Any:
        """Make a block of codes and masks ready to be scanned.

        `release` is called when scans have a copy to read instead. The arrays must stay readable.
        """

    def gather(self, picks: Sequence[tuple[Any, np.ndarray]]) -> Any:
        """Make one block of the given rows of each of some loaded blocks, in that order."""

    def prepare(self, matcher: Matcher, probes: Templates) -> Scan:
        """Make probes ready to scan blocks with."""

    def close(self) -> None:
        """Give back threads and device memory."""
