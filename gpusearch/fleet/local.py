"""The fleet of one machine: all of its visible cards, or its CPU."""

import logging
from collections import Counter
from functools import cache

from gpusearch.backends import open_backend
from gpusearch.errors import DeviceError
from gpusearch.fleet import budget
from gpusearch.fleet.fleet import Fleet
from gpusearch.fleet.holder import Holder
from gpusearch.fleet.streamer import Taker
from gpusearch.parallel import parallel_map

log = logging.getLogger(__name__)

_CROWDED_BYTES = 1 << 29  # A card with less is left alone, if another has more.


def open_fleet(device: str, *, threads: int, memory_limit: int | None = None) -> Fleet:
    """Return the fleet of "cpu", "gpu" or "reference", or raise `DeviceError`."""
    on_host = budget.on_host(memory_limit)

    @cache
    def processor() -> Holder:
        return Holder(open_backend("cpu" if device == "gpu" else device, threads=threads), on_host)

    if device != "gpu":
        return Fleet(processor().backend.name, [processor()], [processor], on_host, threads)
    name, cards = _open_cards(memory_limit)
    return Fleet(name, cards, [*map(_taker, cards), processor], on_host, threads)


def _taker(holder: Holder) -> Taker:
    return lambda: holder


def _open_cards(limit: int | None) -> tuple[str, list[Holder]]:
    from gpusearch.backends import cuda

    def attempt(number: int) -> tuple[cuda.CudaBackend, int] | DeviceError:
        try:
            backend = cuda.CudaBackend(number)
            return backend, backend.device.get_free_bytes()
        except DeviceError as error:
            return error

    count = cuda.count_devices()
    outcomes = list(parallel_map(attempt, range(count), threads=count))
    if not (opened := [outcome for outcome in outcomes if isinstance(outcome, tuple)]):
        raise next(outcome for outcome in outcomes if isinstance(outcome, DeviceError))
    chosen = [(backend, free) for backend, free in opened if free >= _CROWDED_BYTES] or opened
    for number, outcome in enumerate(outcomes):
        if outcome not in chosen:
            reason = outcome if isinstance(outcome, DeviceError) else "its memory is nearly full"
            log.warning("Searching without card %d: %s", number, reason)
    models = Counter(backend.device.model for backend, _ in chosen)
    names = (model if number == 1 else f"{number} x {model}" for model, number in models.items())
    holders = [Holder(b, budget.on_card(limit, free), b.device.index) for b, free in chosen]
    return f"gpu ({', '.join(names)})", holders
