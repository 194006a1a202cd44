"""What one request may ask for, and what all of them together may hold."""

import os
from dataclasses import dataclass

from gpusearch.errors import InputError, whole_number
from gpusearch.service.refusals import RETRY, Refusal

MOST_TEMPLATES = 1024  # In a request.
MOST_TOP = 1000  # Candidates for a probe.
MOST_CANDIDATES = 20_480  # In an answer.
_MOST_VALUES = 1 << 18  # In a JSON text.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`patience` is how many seconds a client may stall, and `lock_patience` another writer."""

    body_bytes: int = 16_000_000
    requests: int = 256
    patience: float = 10
    lock_patience: float = 2

    def __post_init__(self) -> None:
        whole_number("body_bytes", self.body_bytes, least=1)
        whole_number("requests", self.requests, least=1)
        if not (self.patience > 0 and self.lock_patience >= 0):
            raise InputError("patience and lock_patience must be seconds, above zero")

    @property
    def held_bytes(self) -> int:
        """For the bodies, templates and answers of all requests under way."""
        return 16 * max(self.body_bytes, Limits.body_bytes)

    @property
    def connections(self) -> int:
        """Enough to tell a crowd to try again, while half of the descriptors stay for shards."""
        most = 16 * max(self.requests, Limits.requests)
        return min(most, os.sysconf("SC_OPEN_MAX") // 2) if os.name == "posix" else most


class Load:
    """The requests under way. Only the event loop touches it."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.requests, self.bytes = limits, 0, 0


class Share:
    """One request's part of the load. With no room it is refused at once: waiting is a pile-up."""

    def __init__(self, load: Load) -> None:
        self._load, self._bytes = load, 0

    def __enter__(self) -> "Share":
        if self._load.requests >= self._load.limits.requests:
            raise Refusal(429, "too many requests are under way; try again", headers=RETRY)
        self._load.requests += 1
        return self

    def hold(self, size: int) -> None:
        if self._load.bytes + size > self._load.limits.held_bytes:
            raise Refusal(429, "too much data is under way; try again", headers=RETRY)
        self._load.bytes += size
        self._bytes += size

    def __exit__(self, *_: object) -> None:
        self._load.requests -= 1
        self._load.bytes -= self._bytes


def check_count(templates: int) -> None:
    if templates > MOST_TEMPLATES:
        raise Refusal(413, f"a request may hold {MOST_TEMPLATES:,} templates; send fewer at a time")


def check_values(text: bytes) -> None:
    """Before JSON is parsed, since a value of two bytes takes a hundred in memory."""
    if sum(map(text.count, b",[{\n\r")) > _MOST_VALUES:
        raise Refusal(413, f"JSON may hold {_MOST_VALUES:,} values and lines; send less at a time")
