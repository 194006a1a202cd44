"""One-to-many identification."""

import logging
import os
import threading
from collections.abc import Callable
from typing import Self

from gpusearch import indexes
from gpusearch.cluster import open_cluster
from gpusearch.errors import DeviceError, InputError, NoGpuError, NoRoomError, whole_number
from gpusearch.fleet import Fleet, budget, open_fleet
from gpusearch.gallery import Gallery
from gpusearch.indexes import Index
from gpusearch.memory import parse_size
from gpusearch.parallel import core_count
from gpusearch.scoring import Matcher
from gpusearch.search import calibrating, indexing
from gpusearch.search.calibrating import DEFAULT_PAIRS, CalibrationReport
from gpusearch.search.decisions import DEFAULT_FPIR, check_decision
from gpusearch.search.indexing import BoundIndex, BuiltIndex, Progress
from gpusearch.search.norms import check_norm
from gpusearch.search.ranking import (
    Request,
    check_penetration,
    check_probes,
    identify,
    shortlist_size,
)
from gpusearch.search.resident import Resident
from gpusearch.search.results import Identification
from gpusearch.templates import Templates

log = logging.getLogger(__name__)


DEFAULT_K = 10
DEFAULT_PENETRATION = 0.01


class Searcher:
    """Keeps a gallery ready on its devices, and follows its commits. Threads may share one.

    `device` is "gpu", "cpu", "reference" (slow NumPy) or "auto": all visible cards if they work,
    else the CPU, with the reason in `fallback`. `score` names the rule, "sqrt" by default.
    `max_shift` and `min_bits` default to the layout's, and `threads` to all cores. `memory_limit`,
    in bytes or as "8GB", caps this process and each card; what does not fit is streamed. With the
    address of a Ray `cluster`, its workers hold the gallery, and the options are theirs.
    """

    def __init__(
        self,
        gallery: Gallery | str | os.PathLike[str],
        *,
        device: str = "auto",
        score: str | None = None,
        max_shift: int | None = None,
        min_bits: int | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        cluster: str | None = None,
    ) -> None:
        self.gallery = gallery if isinstance(gallery, Gallery) else Gallery.open(gallery)
        layout = self.gallery.layout
        self.matcher = Matcher(layout, score=score, max_shift=max_shift, min_bits=min_bits)
        self.threads = whole_number(
            "threads", core_count() if threads is None else threads, least=1
        )
        self.memory_limit = (
            None if memory_limit is None else parse_size("memory_limit", memory_limit)
        )
        if self.memory_limit is not None:
            self.matcher.batch_size = budget.batch_size(self.memory_limit, self.matcher)
        self.fallback: str | None = None
        self.named_score = score  # None if left to the default, which admits no given threshold.
        self._may_fall_back = device == "auto"
        self._lock, self._index_lock = threading.Lock(), threading.Lock()
        self._resident: Resident | None = None
        self._built: dict[str | int, BuiltIndex] = {}
        self._bound: dict[str | int, BoundIndex] = {}
        self._fleet: Fleet | None = None
        self._failed: Fleet | None = None  # Other threads' searches may end on it after it fails.
        if cluster is not None:  # Each of its workers falls back by itself.
            self._fleet = open_cluster(
                cluster, device, threads=threads and self.threads, memory_limit=self.memory_limit
            )
            return
        try:
            self._fleet = self._new_fleet("gpu" if device == "auto" else device)
        except DeviceError as error:
            self._fall_back(error)

    @property
    def device(self) -> str:
        """The device in use: "cpu", "reference", "gpu (its models)" or "cluster (its devices)"."""
        return self._open_fleet().name

    def identify(
        self,
        probes: Templates,
        *,
        k: int | None = DEFAULT_K,
        fpir: float | None = None,
        threshold: float | None = None,
        index: str | Index | None = None,
        penetration: float | None = None,
        norm: str | None = None,
        progress: Progress = lambda share: None,
    ) -> Identification:
        """Return each probe's `k` closest templates or, with `k=None`, all of its matches.

        A candidate matches if its score is at most `threshold`. By default that is set so that a
        stranger gets any match with probability `fpir`, 0.001 unless given. The search is exact
        unless an `index` shortlists a share of the gallery: `penetration`, 0.01 unless given.
        With `norm`, scores and `threshold` are in standard deviations of the impostors of the
        template ("z") or of the probe ("t"). `progress` is called with the share that is done.
        """
        check_decision("fpir", fpir, threshold, self.named_score)
        k = None if k is None else whole_number("k", k, least=1)
        if penetration is not None:
            check_penetration(penetration, has_index=index is not None)
        check_norm(norm, has_index=index is not None)
        check_probes(probes, self.gallery.layout)
        share = penetration or DEFAULT_PENETRATION

        def work() -> Identification:
            resident, bound = self.refresh(), None
            if index is not None and len(resident.snapshot):
                bound = self.open_index(index, progress=progress)
                resident = bound.resident
            size = shortlist_size(share, len(resident.snapshot), k or DEFAULT_K)
            bound = bound if bound and bound.can_prune(size) else None
            request = Request(k, fpir or DEFAULT_FPIR, threshold, bound, size, norm)
            return identify(resident, probes, request, progress)

        return self.with_fallback(work)

    def calibrate(
        self,
        *,
        pairs: int | None = None,
        store: bool = True,
        progress: Progress = lambda share: None,
    ) -> CalibrationReport:
        """Fit the impostor model to about `pairs` pairs, a billion unless given, and store it."""
        pairs = whole_number("pairs", DEFAULT_PAIRS if pairs is None else pairs, least=1)
        return self.with_fallback(
            lambda: calibrating.calibrate(
                self.gallery, self.refresh(), pairs, progress, store=store
            )
        )

    def with_fallback[T](self, work: Callable[[], T]) -> T:
        """Do the work, and again on the CPU if a card fails under `device="auto"`, or is full.

        It must begin with `refresh`, since what was loaded on the cards is then gone.
        """
        fleet = self._open_fleet()
        try:
            return work()
        except DeviceError as error:
            if not fleet.name.startswith("gpu"):
                raise
            self._fall_back(error)
        fleet.close()  # Not sooner: the error's traceback held on to the cards' memory.
        return work()

    def build_index(
        self, kind: str = indexes.AUTO, *, progress: Progress = lambda share: None
    ) -> str:
        """Build and store `KIND` or `KIND:NAME=VALUE,...` afresh. Returns the kind."""
        if isinstance(spec := indexes.parse(kind), Index):
            raise InputError(
                f"only {', '.join(indexes.KINDS)} are stored; {kind} is built when used"
            )
        kind = indexing.resolve_kind(spec[0], self.gallery.snapshot())
        self._store(kind, spec[1], progress, replace=True)
        return kind

    def open_index(
        self, index: str | Index, *, progress: Progress = lambda share: None
    ) -> BoundIndex:
        """Make an index ready for the latest generation, building it first if there is none."""
        if not isinstance(index, str | Index):
            raise InputError(f"index must be a name or a gpusearch.Index, not {index!r}")
        key = index if isinstance(index, str) else id(index)
        with self._index_lock:
            resident, bound = self.refresh(), self._bound.get(key)
            if bound and bound.resident is resident:
                return bound
            if (built := self._built.get(key)) is None or not built.is_current(resident.snapshot):
                spec = indexes.parse(index) if isinstance(index, str) else index
                if not isinstance(spec, Index):
                    spec = indexing.resolve_kind(spec[0], resident.snapshot), spec[1]
                    if indexing.is_worth_storing(*spec, resident.snapshot):
                        self._store(*spec, progress, replace=False)
                        resident = self.refresh()
                built = self._built[key] = indexing.prepare(spec, resident, progress)
            bound = self._bound[key] = BoundIndex(built, resident)
            return bound

    def refresh(self) -> Resident:
        """Catch up with the latest commit, as every search does. Only new shards are loaded."""
        with self._lock:
            fleet, snapshot = self._open_fleet(), self.gallery.snapshot()
            if self._resident is None or self._resident.snapshot is not snapshot:
                loaded = self._resident.blocks if self._resident else {}
                # Replaced shards are let go before their successors load.
                loaded = {shard: loaded[shard] for shard in snapshot.shards if shard in loaded}
                built = {key: b for key, b in list(self._built.items()) if b.is_current(snapshot)}
                self._resident, self._bound, self._built = None, {}, built
                self._resident = Resident(snapshot, fleet, self.matcher, loaded)
            return self._resident

    def close(self) -> None:
        """Give back the device's memory and the threads."""
        with self._lock:
            fleets, self._fleet, self._failed = (self._failed, self._fleet), None, None
            self._resident, self._bound, self._built = None, {}, {}
        for fleet in filter(None, fleets):
            fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_fleet(self, device: str) -> Fleet:
        return open_fleet(device, threads=self.threads, memory_limit=self.memory_limit)

    def _open_fleet(self) -> Fleet:
        if self._fleet is None:
            raise InputError("this searcher is closed")
        return self._fleet

    def _fall_back(self, error: DeviceError) -> None:
        if not (self._may_fall_back or isinstance(error, NoRoomError)):
            raise error
        with self._lock:
            if self.fallback is None:
                self.fallback = str(error)
                level = logging.DEBUG if isinstance(error, NoGpuError) else logging.WARNING
                log.log(level, "Searching on the CPU: %s", self.fallback)
                self._failed, self._fleet = self._fleet, self._new_fleet("cpu")
                self._resident, self._bound, self._built = None, {}, {}

    def _store(
        self, kind: str, settings: dict[str, float], progress: Progress, *, replace: bool
    ) -> None:
        engine = self.matcher, self._open_fleet()
        indexing.store(self.gallery, kind, settings, engine, progress, replace=replace)
