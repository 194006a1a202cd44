"""Where workers run: one on each card, or on each node that has none."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpusearch.errors import ClusterError, DeviceError


class Seat(NamedTuple):
    node: str  # Ray's id.
    address: str
    threads: int
    cpus: float  # What the worker reserves.
    gpus: int
    device: str
    memory_limit: int | None

    def __str__(self) -> str:
        return f"node {self.address}"


def seats(
    nodes: Iterable[dict[str, Any]], device: str, threads: int | None, memory_limit: int | None
) -> list[Seat]:
    """From `ray.nodes()`. A node without CPUs, as a head often is, takes no work.

    Only `threads` reserves CPUs. Taking all would shut other jobs out while a searcher is idle.
    """
    working = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    if not working:
        raise ClusterError("the cluster has no node with CPUs; add one with `ray start --address`")

    def on(node: dict[str, Any]) -> Iterator[Seat]:
        cards = int(node["Resources"].get("GPU", 0)) if device in ("auto", "gpu") else 0
        kind = "gpu" if cards else "cpu" if device == "auto" else device
        # Ray takes whole CPUs, or a part of one.
        share = node["Resources"]["CPU"] / max(cards, 1)
        cpus = min(int(share) or int(share * 1000) / 1000, threads or share)
        needs = max(int(cpus), 1), cpus if threads else 0, min(cards, 1)
        seat = Seat(node["NodeID"], node["NodeManagerAddress"], *needs, kind, memory_limit)
        yield from [seat] * (cards if kind == "gpu" else 1)

    if not (found := sorted((s for node in working for s in on(node)), key=lambda s: s.address)):
        raise DeviceError("the cluster has no node with a GPU; use --device cpu")
    return found
