"""Which member holds which rows, and which are left to be streamed."""

import itertools
import logging
import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

from gpusearch.errors import NoRoomError
from gpusearch.fleet.contract import Host, Member
from gpusearch.fleet.pieces import Block, Home, Piece
from gpusearch.fleet.source import Source
from gpusearch.fleet.streamer import Streamer
from gpusearch.parallel import parallel_map

log = logging.getLogger(__name__)

PIECE_ROWS = 2048  # Shards are cut at multiples of this, which keeps the CPU's tiles whole.
_PIECES = 8  # For each member, at least, so that their shares are nearly even.


class Placement:
    """A piece takes up its member's room for as long as anything refers to it."""

    def __init__(self, members: Sequence[Member], streamer: Streamer, threads: int) -> None:
        self._members, self._streamer = members, streamer
        self._threads, self._lock = max(threads, len(members)), threading.RLock()
        self._pieces, self._numbers = WeakValueDictionary[int, Piece](), itertools.count()

    def place(self, sources: Sequence[Source]) -> list[Block]:
        """Verify the sources and make a block of each. Room that has come free is used again."""
        with self._lock:
            held, full = self.shares(), set[Member]()
            most = self._piece_bytes(held.total() + sum(source.nbytes for source in sources))
            blocks: list[Block] = [list(self._cut(source, most)) for source in sources]
            new = [piece for block in blocks for piece in block]

            def choose(piece: Piece) -> tuple[Piece, Member | None]:
                size = piece.source.nbytes
                fitting = (m for m in self._members if held[m] + size <= m.room)
                if member := min(fitting, key=lambda m: (held[m] + size) / m.power, default=None):
                    held[member] += size
                return piece, member

            def settle(choice: tuple[Piece, Member | None]) -> None:
                piece, member = choice
                if member is None or member in full or not _move(piece, member):
                    self._streamer.admit(piece.source)
                    full.update([member] if member else [])

            retried = [choose(piece) for piece in self._at(self._streamer)]
            choices = [*(choice for choice in retried if choice[1]), *map(choose, new)]
            list(parallel_map(settle, choices, threads=self._threads))
            self._pieces.update(zip(self._numbers, new, strict=False))
            for member in full:
                self._retreat(member)
            return blocks

    def put(self, source: Source, member: Member) -> Block:
        """Make a block on this member, without counting it against its room."""
        (piece,) = self._cut(source, math.inf)
        _move(piece, member)
        return [piece]

    def make_room(self, card: int) -> bool:
        """Stream some of what a card holds, since it is full. False if it holds nothing."""
        with self._lock:
            return any(self._retreat(member) for member in self._members if member.card == card)

    def shares(self) -> Counter[Host]:
        """The bytes that each member holds, and those that are streamed."""
        shares = Counter[Host]()
        with self._lock:
            for piece in self._pieces.values():
                shares[piece.home.host] += piece.source.nbytes
        return shares

    def _piece_bytes(self, total: int) -> float:
        count, rooms = len(self._members), [member.room for member in self._members]
        even = total / (_PIECES * count) if count > 1 else math.inf
        return min(even, max(rooms) / _PIECES) if 0 < sum(rooms) < total else even

    def _cut(self, source: Source, most_bytes: float) -> Iterator[Piece]:
        """Into nearly equal pieces, which are streamed until they are moved."""
        count = max(math.ceil(source.nbytes / most_bytes), 1) if len(source) else 1
        step = max(math.ceil(len(source) / count / PIECE_ROWS), 1) * PIECE_ROWS
        for start in range(0, max(len(source), 1), step):
            part = source.cut(start, start + step)
            yield Piece(start, start + len(part), part, Home(self._streamer, part))

    def _at(self, host: Host) -> list[Piece]:
        return [piece for piece in self._pieces.values() if piece.home.host is host]

    def _retreat(self, member: Member) -> bool:
        if not member.room:
            return False
        pieces = self._at(member)
        for piece in pieces[3 * len(pieces) // 4 :]:
            piece.home = Home(self._streamer, piece.source)
        member.room = (held := self.shares())[member]
        log.warning(
            "Card %s has run out of memory. It keeps %s of the templates, and %s are streamed.",
            member.card,
            *(f"{held[host] / max(held.total(), 1):.0%}" for host in (member, self._streamer)),
        )
        return bool(pieces)


def _move(piece: Piece, member: Member) -> bool:
    try:
        piece.home = Home(member, member.hold(piece.source))
    except NoRoomError:
        return False
    return True
