"""One batch of probes on a whole fleet. Each host answers for its own rows, all at once."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

import numpy as np

from gpusearch.backends.bins import Bins
from gpusearch.backends.contract import HIT, Span
from gpusearch.backends.jobs import Job, Pairs, Ready, Tally
from gpusearch.backends.selection import Closest
from gpusearch.errors import NoRoomError
from gpusearch.fleet.contract import Host, Lane
from gpusearch.fleet.holder import LocalJobRunner
from gpusearch.fleet.pieces import by_host
from gpusearch.fleet.together import together
from gpusearch.scoring import Matcher
from gpusearch.templates import Templates


class Query:
    """At most `matcher.batch_size` probes. Spans must come in the order of their rows."""

    def __init__(
        self, matcher: Matcher, probes: Templates, pool: Executor, make_room: Callable[[int], bool]
    ) -> None:
        self.probes, self.matcher = probes, matcher
        self._pool, self._make_room = pool, make_room
        self._lanes: dict[Host, Lane] = {}

    def closest(
        self,
        spans: Iterable[Span],
        *,
        k: int | None,
        limits: np.ndarray | float = np.inf,
        deleted: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each probe's `k` closest rows within its limit, but for the `deleted`; ranked."""
        return self._run_closest(Closest(k, limits, deleted), list(spans))

    def submit_closest(
        self, spans: Sequence[Span], *, k: int, deleted: np.ndarray
    ) -> Callable[[], np.ndarray]:
        """Start `closest` on a GPU, while the caller works on. Call the result for the hits."""
        job = Closest(k, np.inf, deleted)

        def submit_job(ready: Ready, local_spans: list[Span]) -> Callable[[], np.ndarray]:
            return job.submit(ready, [local_spans])

        return self._submit(spans, submit_job, partial(self._run_closest, job, spans))

    def table(self, span: Span) -> np.ndarray:
        """Hits by probe and row, for a few rows. A pair that is not comparable has no bits."""
        return self.submit_table(span)()

    def submit_table(self, span: Span) -> Callable[[], np.ndarray]:
        """Start `table` on a GPU, while the caller works on. Call the result for the hits."""

        def submit_matrix(ready: Ready, local_spans: list[Span]) -> Callable[[], np.ndarray] | None:
            row_count = span.stop - span.start
            fits_scan = row_count <= min(ready.most_rows, ready.capacity // ready.probes)
            return (
                ready.scan.submit_matrix(*local_spans)
                if fits_scan and len(local_spans) == 1
                else None
            )

        return self._submit([span], submit_matrix, partial(self._run_table, span))

    def _submit(
        self,
        spans: Sequence[Span],
        submit_work: Callable[[Ready, list[Span]], Callable[[], np.ndarray] | None],
        run_work: Callable[[], np.ndarray],
    ) -> Callable[[], np.ndarray]:
        """Use `submit_work` if one local device has all rows. `run_work` handles any other case."""
        spans_by_host, wait_for_result = by_host(spans), None
        if len(spans_by_host) == 1:
            ((host, local_spans),) = spans_by_host.items()
            with suppress(NoRoomError):
                if isinstance(job_runner := self._get_job_runner(host), LocalJobRunner):
                    wait_for_result = submit_work(job_runner.ready, local_spans)
        if wait_for_result is None:
            return run_work

        def finish_work() -> np.ndarray:
            with suppress(NoRoomError):
                return wait_for_result()
            return run_work()

        return finish_work

    def _get_job_runner(self, host: Host) -> Lane:
        if host not in self._lanes:
            self._lanes[host] = host.prepare(self.matcher, self.probes)
        return self._lanes[host]

    def _run_closest(self, job: Closest, spans: Sequence[Span]) -> np.ndarray:
        hits = self.run(job, spans)
        return np.empty(0, HIT) if hits is None else hits

    def _run_table(self, span: Span) -> np.ndarray:
        table = np.zeros((len(self.probes), span.stop - span.start), HIT)
        if (hits := self.run(Pairs(), [span])) is not None:
            rows = hits["row"] - (span.offset + span.start)
            table.put(hits["probe"] * np.intp(table.shape[1]) + rows, hits)
        return table

    def tally(self, spans: Iterable[Span], bins: Bins) -> np.ndarray:
        """Count the comparable pairs by probe, overlap and score, without keeping any."""
        counts = self.run(Tally(bins), list(spans))
        return bins.empty(len(self.probes)) if counts is None else counts

    def run(
        self, job: Job, spans: Sequence[Span], stop: threading.Event | None = None
    ) -> np.ndarray | None:
        """The job's answer, or None if there are no rows. Setting `stop` cancels it."""
        stop = stop or threading.Event()
        while True:
            try:
                return self._attempt(job, spans, stop)
            except NoRoomError as error:
                if not self._make_room(error.card):
                    raise
            stop.clear()

    def _attempt(self, job: Job, spans: Sequence[Span], stop: threading.Event) -> np.ndarray | None:
        def answer(host: Host, own: list[Span]) -> np.ndarray:
            return self._get_job_runner(host)(job, own, stop)

        if not (shares := by_host(spans)):
            return None
        parts = together(self._pool, [partial(answer, *share) for share in shares.items()], stop)
        return job.merge(parts) if len(parts) > 1 else parts[0]


Task = tuple[Query, Job, Sequence[Span]]
