"""Doing parts of one search at the same time, so that all succeed or the search fails."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future, wait


def together[Result](
    pool: Executor, parts: Sequence[Callable[[], Result]], stop: threading.Event
) -> list[Result]:
    """Do the first part on this thread and the others on the pool. A failure sets `stop`."""
    if len(parts) < 2:
        return [part() for part in parts]

    def attempt(part: Callable[[], Result]) -> Result | CancelledError:
        try:
            return part()
        except CancelledError as cancelled:  # Only a sign that another part has failed.
            return cancelled
        except BaseException:
            stop.set()
            raise

    others = list[Future[Result | CancelledError]]()
    try:
        others += (pool.submit(attempt, part) for part in parts[1:])
        outcomes = [attempt(parts[0]), *(other.result() for other in others)]
    except BaseException:
        stop.set()
        wait(others)
        raise
    results = [outcome for outcome in outcomes if not isinstance(outcome, CancelledError)]
    if len(results) < len(parts):
        raise CancelledError
    return results
