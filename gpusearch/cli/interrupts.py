"""Ctrl-C and `kill` unwind a command, so that it leaves nothing half-written.

Python raises a signal's exception wherever it happens to be, and some places cannot take it. A
finaliser or a callback from C, of which Numba has many, swallows it or turns it into another error.
Entering or leaving a `threading.Condition`, as futures do, keeps the lock, and their pool hangs.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Stopped(BaseException):
    """By a signal. `status` is the exit status that a shell would report."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


@contextmanager
def stoppable() -> Iterator[None]:
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if frame is None or not _passes_a_lock(frame):
            raise Stopped(number)
        _stop_at_next_call(number)

    def stop_again(lost: Any) -> None:
        if isinstance(lost.exc_value, Stopped):
            _stop_at_next_call(received[-1])
        else:
            usual_hook(lost)

    # A shell has its background jobs ignore Ctrl-C.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    usual_hook, sys.unraisablehook = sys.unraisablehook, stop_again
    usual_handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    except Exception as error:
        if received:
            raise Stopped(received[-1]) from error
        raise
    finally:
        sys.unraisablehook = usual_hook
        for number, handler in usual_handlers.items():
            signal.signal(number, handler)


def _stop_at_next_call(number: int) -> None:
    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and not _passes_a_lock(frame):
            raise Stopped(number)  # Which also ends the watch.

    sys.setprofile(watch)


def _passes_a_lock(frame: FrameType) -> bool:
    return frame.f_code.co_qualname in ("Condition.__enter__", "Condition.__exit__")
