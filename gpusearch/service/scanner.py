"""Searches that wait at the same time share a scan."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpusearch.search import Identification, Ranking, Searcher
from gpusearch.service.metrics import Metrics
from gpusearch.service.refusals import Fault, Refusal
from gpusearch.templates import Templates

log = logging.getLogger(__name__)

FOLLOW_SECONDS, RETRY_SECONDS = 1, 5  # Between looks at the gallery; and while searches fail.
_TURN_SECONDS, _FEWEST_PROBES = 0.25, 32  # A scan is about so long, but never cut below so many.


class Part(NamedTuple):
    """Some of a request's rankings, with at least the candidates that it asked for."""

    scan: Identification
    rankings: list[Ranking]


@dataclass(eq=False)
class _Search:
    probes: Templates  # Those still to go.
    k: int
    is_abandoned: Callable[[], Awaitable[bool]]
    outcome: asyncio.Future[Refusal | None]
    parts: list[Part] = field(default_factory=list)


Turn = list[tuple[_Search, Templates]]


class Scanner:
    """One thread scans. The queue belongs to the event loop, and so needs no lock.

    Every scan begins with the latest commit, after its requests came: it sees whatever was
    acknowledged before them. `problem` is why the last scan or look at the gallery failed.
    """

    def __init__(self, searcher: Searcher, metrics: Metrics) -> None:
        self._searcher, self._metrics = searcher, metrics
        self.problem: str | None = None
        self.pool = ThreadPoolExecutor(1, "gpusearch-scanner")
        self._waiting: deque[_Search] = deque()
        self._task: asyncio.Task[None] | None = None
        self._arrival = asyncio.Event()
        self._room, self._lone_seconds = _FEWEST_PROBES, math.inf
        layout = searcher.gallery.layout
        codes = np.random.default_rng(0).random((8, *layout.shape)) < 0.5
        self.strangers = Templates.from_arrays(codes, np.ones_like(codes), encoder=layout.encoder)

    def warm_up(self) -> None:
        """The first search loads and fits, a second prepares the fastest kernels."""
        for count in 1, len(self.strangers), 1:
            self._timed(self.strangers[:count], 1)

    async def search(
        self, probes: Templates, k: int, is_abandoned: Callable[[], Awaitable[bool]]
    ) -> list[Part]:
        """One that takes several turns is asked between them whether its client has gone."""
        search = _Search(probes, k, is_abandoned, asyncio.get_running_loop().create_future())
        self._waiting.append(search)
        self._arrival.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        if refusal := await asyncio.shield(search.outcome):
            raise Refusal.of(refusal)
        return search.parts

    async def follow(self) -> None:
        """Keep up while nobody searches, so that compacted shards are let go and damage shows."""
        while True:
            await asyncio.sleep(RETRY_SECONDS if self.problem else FOLLOW_SECONDS)
            await asyncio.get_running_loop().run_in_executor(self.pool, self._look)

    async def _drain(self) -> None:
        while self._waiting:
            turn = self._next_turn()
            outcomes = await asyncio.get_running_loop().run_in_executor(self.pool, self._scan, turn)
            answered = 0
            for (search, probes), outcome in zip(turn, outcomes, strict=True):
                if isinstance(outcome, Refusal):
                    search.outcome.set_result(outcome)
                    continue
                search.parts.append(outcome)
                if len(probes) == len(search.probes):
                    search.outcome.set_result(None)
                    answered += 1
                elif await search.is_abandoned():
                    search.outcome.set_result(Refusal(499, "the client has gone"))
                else:
                    search.probes = search.probes[len(probes) :]
                    self._waiting.append(search)
            if answered > 1:
                await self._linger(len(self._waiting) + answered)

    def _next_turn(self) -> Turn:
        """An equal share of the scan for each request, so that a large one holds up no other."""
        count = min(len(self._waiting), self._searcher.matcher.batch_size)
        searches = [self._waiting.popleft() for _ in range(count)]
        return [(search, search.probes[: max(self._room // count, 1)]) for search in searches]

    async def _linger(self, expected: int) -> None:
        """Give a crowd that was just answered a moment to ask again.

        Otherwise the first one back gets a scan to itself, and the rest the next, for ever. To
        wait longer than a lone probe takes would cost more than that extra scan does.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(self._lone_seconds):
                while len(self._waiting) < min(expected, self._searcher.matcher.batch_size):
                    self._arrival.clear()
                    await self._arrival.wait()

    def _scan(self, turn: Turn) -> list[Part | Refusal]:
        try:
            started, probes = time.perf_counter(), Templates.concatenate([p for _, p in turn])
            found = self._timed(probes, max(search.k for search, _ in turn))
        except Exception as error:
            refusal = Refusal.of(error)
            if isinstance(refusal, Fault):
                self._note(str(refusal))
            elif len(turn) > 1:  # It may be one request's doing.
                return [self._scan([each])[0] for each in turn]
            return [refusal] * len(turn)
        self._note(None)
        self._metrics.scan_probes.observe(len(probes))
        self._metrics.scan_seconds.observe(time.perf_counter() - started)
        rankings = iter(found)
        return [Part(found, [next(rankings) for _ in range(len(own))]) for _, own in turn]

    def _timed(self, probes: Templates, k: int) -> Identification:
        started = time.perf_counter()
        found = self._searcher.identify(probes, k=k)
        seconds = time.perf_counter() - started
        self._lone_seconds = seconds if len(probes) == 1 else min(self._lone_seconds, seconds)
        fitting = max(int(len(probes) * _TURN_SECONDS / seconds), _FEWEST_PROBES)
        self._room = min(fitting, self._searcher.matcher.batch_size)
        return found

    def _look(self) -> None:
        try:
            if self.problem:  # Only a search shows that a device works again.
                self._searcher.identify(self.strangers[0], k=1)
            else:
                self._searcher.with_fallback(self._searcher.refresh)
            self._note(None)
        except Exception as error:
            self._note(str(Refusal.of(error)))

    def _note(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning("Searches %s", f"fail: {problem}" if problem else "work again.")
        self.problem = problem
