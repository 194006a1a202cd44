"""How far a sweep has come, kept outside the gallery, which may be read-only.

A file holds row numbers and scores, but no bits and no labels. Its seal is a checksum of the
contents and of all that they depend on, so that a stale file and a damaged one fail the same test.
"""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

import gpusearch
from gpusearch import files
from gpusearch.duplicates.pairs import PAIR

log = logging.getLogger(__name__)

VERSION = 1
INTERVAL_SECONDS = 5


class Checkpoint:
    """`job` names the file: which gallery, and which options. `basis` is what may go stale."""

    def __init__(self, job: object, basis: object) -> None:
        home = os.path.expanduser("~")  # noqa: PTH111 - Path.home() raises if there is none.
        cache = os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache")
        name = xxh3_128(ascii(job).encode()).hexdigest()
        self.path = Path(cache, "gpusearch", f"dedupe-{name}")
        self._key = ascii((VERSION, gpusearch.__version__, job, basis)).encode()
        self._saved_at, self._is_writable = time.monotonic(), True

    def load(self) -> tuple[int, np.ndarray]:
        """Return how many templates have been probes, and the pairs that they found."""
        with suppress(OSError):
            data = self.path.read_bytes()
            seal, body = data[:16], data[16:]
            if seal == self._seal(body):
                return int.from_bytes(body[:8], "little"), np.frombuffer(body[8:], PAIR)
            log.info("Starting again: the saved progress does not fit the gallery as it is now.")
        return 0, np.empty(0, PAIR)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= INTERVAL_SECONDS

    def save(self, done: int, pairs: Sequence[np.ndarray]) -> bool:
        """Return whether it worked. The sweep is worth finishing even if not."""
        if self._is_writable:
            body = b"".join([done.to_bytes(8, "little"), *(part.tobytes() for part in pairs)])
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with files.replacing(self.path) as temporary:
                    temporary.write_bytes(self._seal(body) + body)
            except OSError as error:
                self._is_writable = False
                log.warning(
                    "Progress cannot be saved in %s (%s); to be able to resume, set "
                    "XDG_CACHE_HOME to a folder that you can write to.",
                    self.path.parent,
                    error.strerror,
                )
        self._saved_at = time.monotonic()
        return self._is_writable

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _seal(self, body: bytes) -> bytes:
        return xxh3_128(self._key + body).digest()
