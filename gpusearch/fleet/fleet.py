"""What a searcher asks of all its devices together."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpusearch.fleet.budget import Budget
from gpusearch.fleet.contract import Host, Member
from gpusearch.fleet.gathering import Picks, gather, runs_of
from gpusearch.fleet.holder import Holder
from gpusearch.fleet.parts import Arrays, Cut, Divided
from gpusearch.fleet.pieces import Block, Piece
from gpusearch.fleet.placement import Placement
from gpusearch.fleet.query import Query, Task
from gpusearch.fleet.source import Source
from gpusearch.fleet.streamer import Streamer, Taker
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates

log = logging.getLogger(__name__)


_LANES = 4096  # Threads start only as they are needed. A lane that had to queue could deadlock.


class Fleet:
    """The `members` hold what fits, and the `local` devices stream the rest.

    The first local device also keeps small blocks. `budget` is that of this process.
    """

    convoy = 1  # Probes that go through an index together, to share their round trips.

    def __init__(
        self,
        name: str,
        members: Sequence[Member],
        local: Sequence[Taker],
        budget: Budget,
        threads: int,
    ) -> None:
        self._name, self.members, self.threads, self._near = name, members, threads, local[0]
        self.budget, self._has_announced = budget, False
        self._pool = ThreadPoolExecutor(_LANES, thread_name_prefix="gpusearch-lane")
        # What overflows a card may well fit the host.
        keep_mapped = members[0].card is not None and not budget.is_limited
        self._streamer = Streamer(local, self._pool, keep_mapped=keep_mapped)
        self._placement = Placement(members, self._streamer, threads)

    @property
    def name(self) -> str:
        return self._name

    @cached_property
    def is_local_and_unlimited(self) -> bool:
        """Whether this process has verified every loaded shard, and may keep them mapped."""
        is_local = all(isinstance(member, Holder) for member in self.members)
        return is_local and not self.budget.is_limited

    def load(self, sources: Sequence[Source]) -> list[Block]:
        """Verify the sources and make a block of each."""
        blocks = self._placement.place(sources)
        if not self._has_announced and (held := self.shares())[self._streamer]:
            self._announce(held[self._streamer] / held.total())
        return blocks

    def keep(self, templates: Templates) -> Block:
        """Make a block of a few templates, near at hand and whatever the limit."""
        return self._placement.put(Source.of(templates), self._near())

    def gather(self, picks: Picks) -> Block:
        """Make one block of the picked rows, in that order."""
        runs = list(runs_of(picks))
        size = sum(len(rows) * piece.source.template_bytes for piece, _, rows in runs)
        may_copy = size <= self.budget.window or not self.budget.is_limited
        return gather(runs, self.members if may_copy else (), self._streamer)

    def read(self, picks: Picks) -> Templates:
        """The codes and masks of the rows that `gather` would take."""
        read = partial(_read, keep_mapped=not self.budget.is_limited)
        parts = self.ask([(piece, partial(read, rows)) for piece, _, rows in runs_of(picks)])
        return Templates.concatenate(parts)

    def ask[T](self, questions: Sequence[tuple[Piece, Callable[[Source], T]]]) -> list[T]:
        """Put picklable questions about loaded pieces, on the machines that have verified them."""
        return [question(piece.source) for piece, question in questions]

    def divide(
        self, arrays: Arrays, count: int, cut: Cut, use: Callable[[Arrays, int], Any]
    ) -> Divided:
        """Give each machine a `cut` of arrays on `count` templates, to `use` with its threads."""
        whole = use(cut(arrays, 0, count), self.threads)
        return lambda question: [question(whole)]

    def query(self, matcher: Matcher, probes: Templates) -> Query:
        return Query(matcher, probes, self._pool, self._placement.make_room)

    def run_all(self, tasks: Sequence[Task]) -> list[np.ndarray | None]:
        """`Query.run` for each. Over a network, they share one round trip."""
        return [query.run(job, spans) for query, job, spans in tasks]

    def shares(self) -> Counter[Host]:
        """The bytes that each member holds, and those that are streamed."""
        return self._placement.shares()

    def close(self) -> None:
        for member in self.members:
            member.close()

    def _announce(self, streamed: float) -> None:
        self._has_announced = True
        is_asked, is_card = self.budget.is_limited, self.members[0].card is not None
        log.log(
            logging.INFO if is_asked else logging.WARNING,
            "%s of the templates do not fit the %s, and are streamed for each batch of probes.",
            f"{max(streamed, 0.01):.0%}",
            "memory limit" if is_asked else self.name if is_card else "memory",
        )


def _read(rows: np.ndarray, source: Source, *, keep_mapped: bool) -> Templates:
    return source.pick(rows).read(keep_mapped=keep_mapped)
