"""This process's one connection to Ray, which its searchers share."""

import atexit
import logging
import os
import re
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType

from gpusearch.errors import ClusterError, InputError

log = logging.getLogger(__name__)


HEAD_SECONDS = 15  # For the head to answer. Ray itself would wait for minutes.
POLL_SECONDS = 0.1
_KNOCK_SECONDS = 5
_SHUTDOWN_SECONDS = 3
_AUTO = "auto"
_LOG_LINE = re.compile(rb"^\[[-\d]+ [:,\d]+ [A-Z] \d+ \d+\] .*\n", re.MULTILINE)  # Of Ray's C++.

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would print a stack for every SIGTERM.
    # Once the head has been away for so long, Ray ends this process without an exception.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**9),
}

_lock = threading.Lock()
_owners = set["Connection"]()  # Of a connection that we made. The last one closes it.


class HeadError(ClusterError):
    """The head does not answer, so no worker can be started anywhere."""


class Connection:
    """To the cluster at `address`, unless the program is connected already."""

    def __init__(self, address: str) -> None:
        self._is_head_lost = False
        with _lock, _environment(_SETTINGS):
            self._ray = ray = _import_ray()
            is_ours = bool(_owners) or not ray.is_initialized()
            if not ray.is_initialized():
                _connect(ray, address)
            context = ray.get_runtime_context()
            self.address, self._job = context.gcs_address, context.get_job_id()
            if address not in (_AUTO, self.address) and (_owners or not is_ours):
                log.info("Using this program's connection to Ray, at %s.", self.address)
            _owners.update([self] if is_ours else [])

    @property
    def ray(self) -> ModuleType:
        """Always go through this: called without a connection, Ray starts a cluster of its own."""
        self.check()
        return self._ray

    def check(self) -> None:
        if (
            not self._ray.is_initialized()
            or self._ray.get_runtime_context().get_job_id() != self._job
        ):
            raise ClusterError("the connection to Ray has been shut down; open a new searcher")

    def of_head[T](self, call: Callable[[ModuleType], T], stop: threading.Event) -> T:
        """Make a call that needs the head."""
        try:
            return _within(HEAD_SECONDS, lambda: call(self.ray), stop)
        except TimeoutError:
            self._is_head_lost = True
            raise HeadError(
                f"the head at {self.address} does not answer; start the cluster again"
            ) from None

    def parting(self, call: Callable[[ModuleType], object], seconds: float = 1) -> None:
        """Make a call that gives something back. Ray does so anyway when this process ends."""
        with suppress(TimeoutError, ClusterError):
            _within(seconds, lambda: call(self.ray))

    def close(self, *, is_exiting: bool = False) -> None:
        with _lock:
            shut_down = partial(self.parting, _disconnect, _SHUTDOWN_SECONDS)
            if _owners == {self} and self._is_head_lost and not is_exiting:
                # Without a head, this can end the process, so the error is reported first.
                atexit.register(shut_down)
            elif _owners == {self}:
                shut_down()
            _owners.discard(self)


def _import_ray() -> ModuleType:
    hook = sys.excepthook
    try:
        import ray
    except ImportError:
        raise ClusterError(
            "a cluster needs its extra; in the clone, run: pip install '.[ray]'"
        ) from None
    sys.excepthook = hook  # Ray's would send tracebacks to the head, and wait for one that is lost.
    return ray


def _connect(ray: ModuleType, address: str) -> None:
    # Ray would take this variable too, and start a cluster if it said "local".
    if address == _AUTO:
        address = os.environ.get("RAY_ADDRESS") or address
    if address != _AUTO:
        _knock(address)
    # At exit it could wait for a head that is lost. Our searchers close then, in limited time.
    atexit.unregister(ray.shutdown)
    quietly = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    try:
        # Off the main thread, Ray also leaves the program's handler of SIGTERM alone.
        with _sifted_stderr():
            _within(HEAD_SECONDS, lambda: ray.init(address, **quietly))
    except ray.exceptions.AuthenticationError:
        raise ClusterError(
            f"the cluster at {address} needs its token: set RAY_AUTH_MODE=token, "
            "and copy ~/.ray/auth_token from the head"
        ) from None
    except TimeoutError:
        raise ClusterError(
            f"cannot join a cluster at {address}; check that this is the head's port, "
            "and that `ray start` has made this machine one of its nodes"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise ClusterError(f"cannot join a cluster at {address}: {cause}") from error
    # `log_to_driver` leaves the nodes' own messages on standard output.
    ray._private.worker._worker_logs_enabled = False


def _disconnect(ray: ModuleType) -> None:
    """And undo `_connect`'s changes, in case the program goes on to use Ray itself."""
    ray.shutdown()
    ray._private.worker._worker_logs_enabled = True
    atexit.register(ray.shutdown)


def _knock(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise InputError(f"cluster must be the HOST:PORT of Ray's head, not {address!r:.80}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClusterError(
            f"cannot reach {address} ({cause}); check the address, and that Ray's head is running"
        ) from None


def _within[T](seconds: float, call: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Ray's calls can be neither interrupted nor timed out, so one is left behind on its thread."""
    outcome = Future[T]()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="gpusearch-ray", daemon=True).start()
    for _ in range(round(seconds / POLL_SECONDS)):
        if wait([outcome], POLL_SECONDS).done:
            return outcome.result()
        if stop and stop.is_set():
            raise CancelledError
    raise TimeoutError


@contextmanager
def _sifted_stderr() -> Iterator[None]:
    """Leave out Ray's warnings, which repeat its exceptions. Other output is only delayed."""
    with tempfile.TemporaryFile() as caught, os.fdopen(os.dup(2), "wb") as usual:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual.fileno(), 2)
            caught.seek(0)
            usual.write(_LOG_LINE.sub(b"", caught.read()))


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
