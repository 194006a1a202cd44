"""What every request passes first: its token, its size, room for it, and a clock on its client."""

import asyncio
import time
from collections.abc import Collection
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpusearch.service.limits import Load, Share
from gpusearch.service.metrics import Metrics
from gpusearch.service.refusals import Refusal
from gpusearch.service.tokens import Tokens

_OPEN = "/", "/docs", "/openapi.json"  # The same for every gallery.
_SLOWEST_RATE = 100_000  # Bytes a second, either way.
_PIECE = 1 << 16
_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class Gate:
    """ASGI middleware. Routes find `may_write` and their `share` in `request.state`."""

    def __init__(
        self, app: ASGIApp, *, tokens: Tokens, load: Load, metrics: Metrics, paths: Collection[str]
    ) -> None:
        self._app, self._tokens, self._load = app, tokens, load
        self._metrics, self._paths = metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, started = scope["path"].removeprefix(scope.get("root_path", "")), time.perf_counter()
        exchange = _Exchange(receive, send, self._load)
        with ExitStack() as held:
            try:
                if path not in _OPEN or scope["method"] != "GET":
                    self._admit(scope, exchange, held)
                await self._app(scope, exchange.receive, exchange.send)
            except ClientDisconnect:
                return
            except Exception as error:
                if not exchange.status:
                    await Refusal.of(error).response()(scope, receive, exchange.send)
        path = path if path in self._paths else "other"
        self._metrics.requests.labels(path, exchange.status).inc()
        self._metrics.request_seconds.labels(path).observe(time.perf_counter() - started)

    def _admit(self, scope: Scope, exchange: "_Exchange", held: ExitStack) -> None:
        headers = Headers(scope=scope)
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        may_read, may_write = self._tokens.rights(offered.strip().encode("latin-1"))
        if not may_read or scheme.lower() != "bearer":
            message = "the token is missing or wrong; send the header Authorization: Bearer TOKEN"
            raise Refusal(401, message, headers={"WWW-Authenticate": "Bearer"})
        if scope["query_string"]:
            raise Refusal(422, "options go in the body, not in the address; with curl, use -F")
        exchange.check_size(int(headers.get("content-length", 0)))
        if scope["method"] != "GET":  # Health and metrics matter most under overload.
            held.enter_context(exchange.share)
        scope.setdefault("state", {}).update(may_write=may_write, share=exchange.share)


class _Exchange:
    """One request's bytes in and out. A client that is too slow with either loses its place."""

    def __init__(self, receive: Receive, send: Send, load: Load) -> None:
        self._receive, self._send, self._limits = receive, send, load.limits
        self.share, self.status = Share(load), 0
        self._received, self._has_body, self._time_left = 0, False, load.limits.patience

    def check_size(self, size: int) -> None:
        if size > (most := self._limits.body_bytes):
            raise Refusal(413, f"a request may have {most:,} bytes; send less at a time")

    async def receive(self) -> Message:
        if self._has_body:  # All that can still come is word that the client has gone.
            return await self._receive()
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._time_left):
                message = await self._receive()
        except TimeoutError:
            closing = {"Connection": "close"}
            raise Refusal(408, "the body came too slowly; send it again", headers=closing) from None
        size, self._has_body = len(message.get("body", b"")), not message.get("more_body")
        self._account(size, started)
        self._received += size
        self.check_size(self._received)
        self.share.hold(size)  # As it comes, so that a promise of bytes takes no room.
        return message

    async def send(self, message: Message) -> None:
        self._time_left = self._limits.patience
        if message["type"] == "http.response.start":
            self.status = message["status"]
            messages = [{**message, "headers": [*message["headers"], *_HEADERS]}]
        else:
            # In pieces, since the server would buffer a whole answer that is not being read.
            body = message["body"]
            messages = [
                {**message, "body": body[at : at + _PIECE], "more_body": at + _PIECE < len(body)}
                for at in range(0, len(body) or 1, _PIECE)
            ]
        for piece in messages:
            started = time.monotonic()
            try:
                async with asyncio.timeout(self._time_left):
                    await self._send(piece)
            except TimeoutError:
                return  # The server closes a connection whose answer is unfinished.
            self._account(_PIECE, started)
            if piece.get("more_body"):
                await asyncio.sleep(0)  # Or a client that has gone is not missed, and asyncio logs.

    def _account(self, size: int, started: float) -> None:
        """Bytes earn time, but none can be saved up."""
        left = self._time_left - (time.monotonic() - started) + size / _SLOWEST_RATE
        self._time_left = min(left, self._limits.patience)
