"""Every way that a request can fail, as a status and one line. None repeats a template."""

import json
import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Response

from gpusearch.errors import (
    DeviceTimeoutError,
    GpusearchError,
    InputError,
    RejectedError,
    Rejection,
)

log = logging.getLogger(__name__)

RETRY = {"Retry-After": "1"}
# The library's remedies name the command line's options.
_REWORDINGS = {
    "with --encoder ": "with encoder=",
    "but --encoder says": "but the request says",
    "or use --id-prefix": "or give another id",
}


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        rejected: Sequence[Rejection] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.rejected, self.headers = status, rejected, headers

    @classmethod
    def of_rejections(cls, status: int, rejected: Sequence[Rejection]) -> "Refusal":
        more = f" (and {len(rejected) - 1:,} more)" if len(rejected) > 1 else ""
        cause = rejected[-1 if status == 409 else 0]  # Conflicts follow what was merely skipped.
        return cls(status, f"{_reworded(cause)}{more}", rejected=rejected)

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """Always a new one, since several requests may raise it."""
        # The error may sit in a cycle for long, and its frames would keep erased shards mapped.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, Refusal):
            return cls(error.status, str(error), rejected=error.rejected, headers=error.headers)
        if isinstance(error, RejectedError):
            return cls.of_rejections(422, error.rejections)
        if isinstance(error, InputError):
            return cls(422, str(error))
        if isinstance(error, OSError) and error.filename:
            return Fault(500, f"{error.filename}: {error.strerror}")
        if isinstance(error, DeviceTimeoutError):
            return Fault(503, str(error))
        if isinstance(error, GpusearchError | OSError):
            return Fault(500, "; ".join(str(error).splitlines()))
        if isinstance(error, MemoryError):
            return cls(503, "the server is out of memory; ask for less at a time", headers=RETRY)
        # A bug. Its message is left out, since that may quote the data.
        log.error("A request failed with %s, at:", kind := type(error).__name__)
        for frame in traceback.extract_tb(error.__traceback__):
            log.error("  %s, line %s, in %s", frame.filename, frame.lineno, frame.name)
        return cls(500, f"an unexpected {kind}; the server's log says where")

    def response(self) -> Response:
        record = {"error": str(self), "rejected": rejection_records(self.rejected)}
        return reply(record, self.status, self.headers)


class Fault(Refusal):
    """The gallery, the disk or the device has failed, through no request's doing."""


def reply(record: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """JSON in ASCII, so that no id can act on the terminal that shows it."""
    return Response(json.dumps(record) + "\n", status, headers, "application/json")


def rejection_records(rejections: Sequence[Rejection]) -> list[dict[str, str]]:
    return [{"input": name, "reason": reason} for name, reason in map(_reworded, rejections)]


def _reworded(rejection: Rejection) -> Rejection:
    name, reason = rejection
    for old, new in _REWORDINGS.items():
        reason = reason.replace(old, new)
    return Rejection(name, reason)
