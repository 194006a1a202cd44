"""Enrolments and deletions. Those that wait at the same time share a commit."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from gpusearch.errors import RejectedError, Rejection
from gpusearch.gallery import Enrolment, Gallery, enrolment
from gpusearch.gallery.gallery import Screen
from gpusearch.gallery.lock import BusyError
from gpusearch.gallery.transaction import Transaction
from gpusearch.labels import encode_labels
from gpusearch.service.limits import Limits
from gpusearch.service.metrics import Metrics
from gpusearch.service.refusals import RETRY, Fault, Refusal
from gpusearch.templates import Stream, Templates

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.005
_MOST_SHARING = 64
_BUSY = "another program is writing to the gallery, so nothing was done; try again"

Outcome = tuple[Any, int] | Refusal  # A result, with the generation that holds it.


class _Write(NamedTuple):
    apply: Callable[[Transaction], Any]
    refused: int  # The status, should the gallery reject it.
    deadline: float  # For another program to give up the lock.
    outcome: asyncio.Future[Outcome]


class Writer:
    """A write returns once its commit is on the disk. `problem` is why the last commit failed."""

    def __init__(
        self, gallery: Gallery, screen: Screen | None, limits: Limits, metrics: Metrics
    ) -> None:
        self._gallery, self._limits, self._metrics = gallery, limits, metrics
        self._screen = partial(screen, gallery) if screen else None
        # A screen takes all that is not committed yet for one enrolment.
        self._sharing = 1 if screen else _MOST_SHARING
        self.problem: str | None = None
        self.pool = ThreadPoolExecutor(1, "gpusearch-writer")
        self._waiting: list[_Write] = []
        self._task: asyncio.Task[None] | None = None

    async def enroll(
        self, templates: Templates, skipped: list[Rejection], *, skip_failed: bool
    ) -> tuple[Enrolment, int]:
        """The inputs that were `skipped` already are listed with those that it rejects."""

        def apply(change: Transaction) -> Enrolment:
            stream: Stream = [*skipped, templates]
            return enrolment.enroll(
                change,
                stream,
                min_bits=None,
                skip_failed=skip_failed,
                screen=self._screen,
                ids_are_paths=False,  # A client's ids do not refer to this machine's files.
            )

        unusable_count = len(enrolment.find_unusable_rows(templates, self._gallery.layout.min_bits))
        # Under `skip_failed`, only an id that is taken can stop it.
        refused = 422 if unusable_count and not skip_failed else 409
        outcome, generation = await self._write(apply, refused)
        self._metrics.enrolled.inc(outcome.added)
        if not outcome.added + outcome.unchanged:
            status = 422 if unusable_count == len(templates) else 409
            raise Refusal.of_rejections(status, outcome.rejected)
        return outcome, generation

    async def delete(self, ids: list[str]) -> tuple[int, int]:
        apply = partial(enrolment.delete, ids=encode_labels("ids", ids))
        count, generation = await self._write(apply, 404)
        self._metrics.deleted.inc(count)
        return count, generation

    async def _write(self, apply: Callable[[Transaction], Any], refused: int) -> tuple[Any, int]:
        deadline = time.monotonic() + self._limits.lock_patience
        write = _Write(apply, refused, deadline, asyncio.get_running_loop().create_future())
        self._waiting.append(write)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        if isinstance(outcome := await asyncio.shield(write.outcome), Refusal):
            raise Refusal.of(outcome)
        return outcome

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while writes := self._waiting[: self._sharing]:
            del self._waiting[: len(writes)]
            outcomes = await loop.run_in_executor(self.pool, self._commit, writes)
            for write, outcome in zip(writes, outcomes, strict=True):
                write.outcome.set_result(outcome)

    def _commit(self, writes: list[_Write]) -> list[Outcome]:
        try:
            with self._transaction(writes[-1].deadline) as change:
                results = [_attempt(write, change) for write in writes]
        except BusyError:
            return [Refusal(503, _BUSY, headers=RETRY)] * len(writes)
        except Exception as error:
            refusal = Refusal.of(error)
            if self.problem != str(refusal):
                log.warning("A commit failed: %s", refusal)
            self.problem = str(refusal)
            return [refusal] * len(writes)
        self.problem, generation = None, change.draft.manifest.generation
        self._metrics.commit_requests.observe(len(writes))
        return [each if isinstance(each, Refusal) else (each, generation) for each in results]

    @contextmanager
    def _transaction(self, deadline: float) -> Iterator[Transaction]:
        with ExitStack() as stack:
            while True:
                try:
                    change = stack.enter_context(self._gallery.transaction(wait=False))
                    break
                except BusyError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(_POLL_SECONDS)
            yield change


def _attempt(write: _Write, change: Transaction) -> Any:
    """Apply a write whole or not at all. The files of one that fails are swept with the commit."""
    before = change.draft
    try:
        return write.apply(change)
    except RejectedError as error:
        refusal = Refusal.of_rejections(write.refused, error.rejections)
    except Exception as error:
        if isinstance(refusal := Refusal.of(error), Fault):
            raise
    change.draft = before
    return refusal
