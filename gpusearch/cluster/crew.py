"""All the workers of one searcher, from their start to their end."""

import atexit
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from gpusearch.cluster.connection import Connection
from gpusearch.cluster.seats import seats
from gpusearch.cluster.worker import Worker
from gpusearch.fleet.together import together

_THREADS = 4096  # They start only as they are needed. An order that had to queue could deadlock.


class Crew:
    def __init__(self, address: str) -> None:
        self._connection, self.workers = Connection(address), list[Worker]()
        # Ray may crash if the interpreter ends under its threads.
        atexit.register(self.dismiss, is_exiting=True)

    def hire(self, device: str, threads: int | None, memory_limit: int | None) -> None:
        pool, stop = ThreadPoolExecutor(_THREADS, "gpusearch-order"), threading.Event()
        new = partial(Worker, self._connection, self.workers, pool, may_fall_back=device == "auto")
        nodes = self._connection.of_head(lambda ray: ray.nodes(), stop)
        self.workers += map(new, seats(nodes, device, threads, memory_limit))
        together(pool, [partial(worker.start, stop) for worker in self.workers], stop)

    def dismiss(self, *, is_exiting: bool = False) -> None:
        atexit.unregister(self.dismiss)
        # All at once, since each may wait a while for a head that is lost.
        partings = [threading.Thread(target=worker.close, daemon=True) for worker in self.workers]
        for parting in partings:
            parting.start()
        for parting in partings:
            parting.join()
        self._connection.close(is_exiting=is_exiting)
