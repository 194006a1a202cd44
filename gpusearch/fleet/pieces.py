"""A block as a fleet holds it: in pieces, each with a home of its own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpusearch.backends.contract import Span
from gpusearch.fleet.contract import Host
from gpusearch.fleet.source import Source


class Home(NamedTuple):
    host: Host
    block: Any  # The host's own.
    start: int = 0  # Of the piece, in that block.


@dataclass(eq=False)
class Piece:
    """Rows `start` to `stop` of a block. It may move at any time, so read `home` only once."""

    start: int
    stop: int
    source: Source  # Of a gathered piece, only where its first rows came from.
    home: Home


Block = Sequence[Piece]


def by_host(spans: Iterable[Span]) -> dict[Host, list[Span]]:
    """Turn spans of a fleet's blocks into spans of its hosts' blocks, which name the same rows."""
    shares = defaultdict(list)
    for pieces, start, stop, offset in spans:
        for piece in pieces:
            if (first := max(start, piece.start)) < (last := min(stop, piece.stop)):
                host, block, at = piece.home
                moved = at - piece.start
                shares[host].append(Span(block, first + moved, last + moved, offset - moved))
    return shares
