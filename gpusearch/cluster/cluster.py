"""The fleet of a Ray cluster. The driver's own CPU keeps only small blocks, such as the cohort."""

import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from threading import Thread
from typing import Any

import numpy as np

from gpusearch.backends import open_backend
from gpusearch.cluster.cargo import Cargo, Portion, stretches
from gpusearch.cluster.crew import Crew
from gpusearch.cluster.station import Station
from gpusearch.cluster.worker import Worker, merged, packed
from gpusearch.errors import InputError
from gpusearch.fleet import Fleet, Source, budget
from gpusearch.fleet.holder import Holder
from gpusearch.fleet.parts import Arrays, Cut, Divided
from gpusearch.fleet.pieces import Block, Piece, by_host
from gpusearch.fleet.query import Task
from gpusearch.fleet.together import together
from gpusearch.parallel import core_count


def open_cluster(
    address: str, device: str, *, threads: int | None = None, memory_limit: int | None = None
) -> "Cluster":
    """Start workers with these options on all nodes. `threads` defaults to each node's CPUs."""
    if not isinstance(address, str):
        raise InputError(f"cluster must be the HOST:PORT of Ray's head, not {address!r:.80}")
    crew = Crew(address)
    try:
        crew.hire(device, threads, memory_limit)
        return Cluster(crew, threads or core_count(), memory_limit)
    except BaseException:
        crew.dismiss()
        raise


class Cluster(Fleet):
    convoy = 32

    def __init__(self, crew: Crew, threads: int, limit: int | None) -> None:
        near = cache(lambda: Holder(open_backend("cpu", threads=threads), budget.on_host(limit)))
        # The workers have the budgets. Under one, this fleet would read long shortlists itself.
        super().__init__("cluster", crew.workers, [near], budget.Budget(), threads)
        self._crew = crew
        # If it is forgotten. On a thread, since the collector may run under any lock.
        self._finalizer = weakref.finalize(self, Thread(target=crew.dismiss, daemon=True).start)
        self._finalizer.atexit = False

    @property
    def name(self) -> str:
        devices = Counter(worker.name for worker in self._present())
        return f"cluster ({', '.join(f'{count} x {name}' for name, count in devices.items())})"

    def load(self, sources: Sequence[Source]) -> list[Block]:
        blocks = super().load(sources)
        self.ask([(piece, id) for block in blocks for piece in block])  # Delivers them.
        return blocks

    def ask[T](self, questions: Sequence[tuple[Piece, Callable[[Source], T]]]) -> list[T]:
        return self._ask([(piece.home.host, piece.home.block, q) for piece, q in questions])

    def divide(
        self, arrays: Arrays, count: int, cut: Cut, use: Callable[[Arrays, int], Any]
    ) -> Divided:
        crew = self._present()
        powers = np.cumsum([0, *(worker.power for worker in crew)])
        edges = itertools.pairwise((count * powers / powers[-1]).round().astype(int).tolist())
        portions = [
            (worker, Portion(arrays, partial(cut, start=start, stop=stop), use).trimmed())
            for worker, (start, stop) in zip(crew, edges, strict=True)
            if start < stop
        ]

        def divided[T](question: Callable[[Any], T]) -> list[T]:
            return self._ask([(worker, portion, question) for worker, portion in portions])

        divided(id)  # Delivers them.
        return divided

    def run_all(self, tasks: Sequence[Task]) -> list[np.ndarray | None]:
        batch = cache(lambda query: packed(query.matcher, query.probes))  # So it travels once.
        jobs = [(batch(query), job) for query, job, _ in tasks]
        shares, stop = defaultdict[Any, list](list), threading.Event()
        for place, (_, _, spans) in enumerate(tasks):
            for worker, own in by_host(spans).items():
                shares[worker] += stretches(own, place)
        orders = [partial(w.order, Station.search, (jobs,), own, stop) for w, own in shares.items()]
        return merged([job for _, job in jobs], self._replies(orders, stop))

    def visit[T](self, call: Callable[[Fleet], T]) -> list[T]:
        """Call a picklable function with each worker's own fleet, in that worker's process."""
        stop = threading.Event()
        orders = [partial(w.order, Station.visit, (call,), [], stop) for w in self._present()]
        return self._replies(orders, stop)

    def close(self) -> None:
        self._finalizer.detach()
        self._crew.dismiss()

    def _present(self) -> list[Worker]:
        """If all are gone, any order to them says why."""
        return [
            worker for worker in self._crew.workers if not worker.farewell
        ] or self._crew.workers

    def _ask[T](self, questions: Sequence[tuple[Any, Cargo, Callable[[Any], T]]]) -> list[T]:
        shares, stop = defaultdict(list), threading.Event()
        for place, (worker, cargo, question) in enumerate(questions):
            shares[worker].append((cargo, (place, question)))
        orders = [
            partial(worker.order, Station.ask, (), own, stop) for worker, own in shares.items()
        ]
        answers = {place: a for reply in self._replies(orders, stop) for place, a in reply.items()}
        return [answers[place] for place in range(len(questions))]

    def _replies[T](
        self, orders: Sequence[Callable[[], list[T]]], stop: threading.Event
    ) -> list[T]:
        return [*itertools.chain(*together(self._pool, orders, stop))]
