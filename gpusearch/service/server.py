"""Uvicorn, set up to log no request, to drop stalled connections and to stop in good order."""

import ipaddress
import logging
import math
import os
import signal
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Self

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpusearch.errors import InputError
from gpusearch.service.limits import Limits

log = logging.getLogger(__name__)


class Server:
    """Takes its port at once, so that a mistake shows before a gallery is loaded. 0 is any port.

    Beyond loopback it needs a `certificate`, with its `key` unless that is in the same file; or
    `plain_http`, where something else encrypts.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        certificate: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
        plain_http: bool = False,
    ) -> None:
        if key and not certificate:
            raise InputError("--tls-key needs --tls-cert too")
        self._tls = _tls(Path(certificate), Path(key or certificate)) if certificate else None
        self._running: _Uvicorn | None = None
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if not (ipaddress.ip_address(address[0]).is_loopback or self._tls or plain_http):
                raise InputError(
                    f"on {host}, tokens and irises would cross the network in the clear; give "
                    "--tls-cert and --tls-key, or --plain-http if something else encrypts"
                )
            self._listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            reason = str(getattr(error, "strerror", error)).partition(" (")[0]
            remedy = "choose another --host or --port"
            raise InputError(f"cannot listen on {host}, port {port}: {reason}; {remedy}") from None
        # Or an answer's body waits 40 ms for the acknowledgement of its headers.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name, scheme = f"[{host}]" if ":" in host else host, "https" if self._tls else "http"
        self.url = f"{scheme}://{name}:{self._listener.getsockname()[1]}"

    def run(self, app: FastAPI, *, ready: Callable[[], None] = lambda: None) -> None:
        """Serve until Ctrl-C, SIGTERM or `stop`, and then finish what was accepted."""

        class Connection(_Connection):
            limits = app.state.limits

        tls = self._tls
        config = uvicorn.Config(
            app,
            loop="asyncio",  # Not whichever is installed: uvloop gains next to nothing here.
            http=Connection,
            ws="none",
            lifespan="on",
            workers=1,
            log_config=None,
            log_level=logging.CRITICAL,  # Its warnings are of clients' doings, a line for each.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=Connection.limits.patience,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        self._running = _Uvicorn(config, ready)
        self._running.run([self._listener])

    def stop(self) -> None:
        """Have `run` return. For another thread, once the server is ready."""
        if self._running:
            self._running.should_exit = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._ready, self._first_signal = ready, math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            log.info("Finishing the requests under way. Another Ctrl-C or kill stops at once.")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # A wrapper such as `timeout` may deliver one signal twice.
        self._first_signal = min(self._first_signal, now := time.monotonic())
        if now - self._first_signal > 1:  # Scans cannot be called off; commits survive any death.
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        self.should_exit = True


class _Connection(H11Protocol):
    """The gate times requests. This times the rest, which Uvicorn would wait for without end:
    headers, the body of a request that was refused, and the last bytes of an answer.

    The parser is h11. httptools is quicker, but takes headers of any size, and drops the body of
    a request that offers HTTP/2, as `curl --http2` does.
    """

    limits: Limits

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._idle_since = time.monotonic()
        self._timer = self.loop.call_later(self.limits.patience, self._watch)
        if len(self.connections) > self.limits.connections:
            # The one that has dawdled longest goes, so that a crowd of them locks nobody out.
            idle = [c for c in self.connections if isinstance(c, _Connection) and c._is_idle()]
            (longest := min(idle, key=lambda other: other._idle_since)).transport.abort()
            self.connections.discard(longest)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()

    def _watch(self) -> None:
        if self._is_idle() and time.monotonic() - self._idle_since >= self.limits.patience:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.limits.patience / 10, self._watch)


def _tls(certificate: Path, key: Path) -> ssl.SSLContext:
    for path in certificate, key:
        path.open("rb").close()  # OpenSSL's error would not name the file.
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Or it would prompt.
    except ssl.SSLError:
        raise InputError(
            f"{certificate} and {key} are not a certificate and its key; "
            "give --tls-cert and --tls-key as PEM files without a password"
        ) from None
    return context
