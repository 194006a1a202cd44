"""The hardware of a run, and the memory that a process holds. Linux tells the most."""

import mmap
import platform
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpusearch.backends.cuda import CudaBackend
from gpusearch.cluster import Cluster
from gpusearch.fleet import Fleet
from gpusearch.fleet.holder import Holder
from gpusearch.parallel import core_count
from gpusearch.reports import provenance

_PAGES = Path("/proc/self/statm")
_SAMPLING_SECONDS = 0.002


def hardware() -> dict[str, Any]:
    kibibytes = _fact("/proc/meminfo", r"MemTotal:\s*(\d+)")
    return {
        "platform": provenance.system(),
        "processor": _fact("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor(),
        "cores": core_count(),
        "memory_bytes": kibibytes and 1024 * int(kibibytes),
    }


@dataclass
class Peak:
    """The most bytes that were in use. None where the system does not tell."""

    host: int | None = None
    private: int | None = None  # Without mapped files, which the system can share or drop.
    card: int | None = None


@contextmanager
def watching_memory(fleet: Fleet) -> Iterator[Peak]:
    """The sum of the peaks of this process and any cluster's workers, with all their cards."""
    total, visit = Peak(), fleet.visit if isinstance(fleet, Cluster) else lambda _: []
    visit(_begin)
    own = _Watch(fleet)
    try:
        yield total
    finally:
        peak = own.end()
    peaks = [peak, *visit(_end)]
    for name in vars(total):
        known = [value for each in peaks if each and (value := getattr(each, name)) is not None]
        setattr(total, name, sum(known) if known and all(peaks) else None)


class _Watch:
    """Samples this process from a thread. The system's own peak would count the past too."""

    def __init__(self, fleet: Fleet) -> None:
        self._peak, self._is_over = Peak(), threading.Event()
        backends = (member.backend for member in fleet.members if isinstance(member, Holder))
        self._cards = [backend.device for backend in backends if isinstance(backend, CudaBackend)]
        # A pool keeps what is freed, so what it holds afterwards is its peak since now.
        self._on_cards(lambda pool: pool.free_all_blocks())
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()

    def end(self) -> Peak:
        self._is_over.set()
        self._watcher.join()
        if self._cards:
            self._peak.card = sum(self._on_cards(lambda pool: pool.total_bytes()))
        return self._peak

    def _watch(self) -> None:
        if _PAGES.exists():
            while not self._is_over.wait(_SAMPLING_SECONDS):
                self._sample()
            self._sample()

    def _sample(self) -> None:
        resident, shared = (mmap.PAGESIZE * int(n) for n in _PAGES.read_text().split()[1:3])
        self._peak.host = max(self._peak.host or 0, resident)
        self._peak.private = max(self._peak.private or 0, resident - shared)

    def _on_cards(self, call: Callable[[Any], Any]) -> list[Any]:
        """CuPy's pool answers for the current card only."""
        answers = []
        for card in self._cards:
            with card.activate():
                answers.append(call(card.cupy.get_default_memory_pool()))
        return answers


_begun = list[_Watch]()  # In a worker's process.


def _begin(fleet: Fleet) -> None:
    _begun.append(_Watch(fleet))


def _end(fleet: Fleet) -> Peak | None:
    """None from a worker that was restarted meanwhile."""
    return _begun.pop().end() if _begun else None


def _fact(file: str, pattern: str) -> str | None:
    found = Path(file).exists() and re.search(pattern, Path(file).read_text())
    return found[1] if found else None
