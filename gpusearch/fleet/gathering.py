"""A block of scattered rows, such as a shortlist, made where those rows already are."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpusearch.errors import NoRoomError
from gpusearch.fleet.contract import Host, Member
from gpusearch.fleet.pieces import Block, Home, Piece

Picks = Sequence[tuple[Block, np.ndarray]]  # Rising rows of each of some loaded blocks.


class Run(NamedTuple):
    """The picked rows within one piece. A loaded piece begins its home's block."""

    piece: Piece
    home: Home
    rows: np.ndarray


def runs_of(picks: Picks) -> Iterator[Run]:
    for block, rows in picks:
        edges = rows.searchsorted([piece.start for piece in block]).tolist()
        for piece, first, last in zip(block, edges, [*edges[1:], len(rows)], strict=True):
            if first < last:
                yield Run(piece, piece.home, rows[first:last] - piece.start)


def gather(runs: Sequence[Run], members: Sequence[Member], streamer: Host) -> Block:
    """Each of `members` copies its own rows together. All others are streamed from their source."""
    wanted, copies = defaultdict(list), dict[Host, Any]()
    for _, home, rows in runs:
        wanted[home.host].append((home.block, rows))
    for member in members:
        if member in wanted:
            with suppress(NoRoomError):
                copies[member] = member.gather(wanted[member])
    gathered, done, used = list[Piece](), 0, Counter[Host]()
    for piece, (host, _, _), rows in runs:
        if host not in copies:
            source = piece.source.pick(rows)
            gathered.append(Piece(done, done + len(rows), source, Home(streamer, source)))
        elif gathered and gathered[-1].home.host is host:
            gathered[-1].stop += len(rows)
        else:
            home = Home(host, copies[host], used[host])
            gathered.append(Piece(done, done + len(rows), piece.source, home))
        used[host] += len(rows)
        done += len(rows)
    return gathered
