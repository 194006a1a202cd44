"""The ASGI application: routes behind a gate, warm before its first request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from gpusearch import imaging
from gpusearch.formats import encode_image
from gpusearch.gallery import bus_errors
from gpusearch.gallery.gallery import Screen
from gpusearch.search import Searcher, compare
from gpusearch.service import description
from gpusearch.service.gate import Gate
from gpusearch.service.limits import Limits, Load
from gpusearch.service.metrics import Metrics
from gpusearch.service.refusals import Refusal, reply
from gpusearch.service.routes import Routes
from gpusearch.service.tokens import Tokens


def create_app(
    searcher: Searcher,
    tokens: Tokens,
    *,
    screen: Screen | None = None,
    limits: Limits | None = None,
    read_only: bool = False,
) -> FastAPI:
    """Load the searcher's gallery, and return an application for one run of one process.

    Enrolments must pass the `screen`, such as `DuplicateScreen(searcher=searcher)`. With
    `read_only`, no token may change the gallery. The searcher stays yours to close.
    """
    bus_errors.install_handler()
    load = Load(limits or Limits())
    metrics = Metrics(load)
    read_only = read_only or tokens.write is None
    routes = Routes(searcher, screen, load.limits, metrics, read_only=read_only)
    routes.scanner.warm_up()
    compare(*routes.scanner.strangers[:2])
    if searcher.gallery.layout.encoder == imaging.ENCODER:
        encode_image(imaging.synthetic_eye(0).image)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(routes.scanner.follow())
        yield
        following.cancel()
        for part in routes.reader, routes.scanner, routes.writer:
            await asyncio.to_thread(part.pool.shutdown)

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,  # Its own pages load their scripts from another host.
        redirect_slashes=False,
        # By default a variable of the environment can have it export errors and their messages.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        exception_handlers={HTTPException: _no_such_route},
    )
    # Plain routes: they read their own bodies, and FastAPI's cost more for each request.
    for name, (body, _) in description.OPERATIONS.items():
        app.add_route(f"/{name}", getattr(routes, name), methods=["POST" if body else "GET"])
    document = description.document()
    page = description.page(document)

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return reply(document)

    @app.get("/")
    @app.get("/docs")
    async def docs() -> Response:
        policy = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        return Response(page, headers=policy, media_type="text/html")

    app.state.limits = load.limits
    app.add_middleware(Gate, tokens=tokens, load=load, metrics=metrics, paths=document["paths"])
    return app


async def _no_such_route(_: Request, error: HTTPException) -> Response:
    message = f"{error.detail.lower()}; /docs lists the addresses and their methods"
    return Refusal(error.status_code, message, headers=error.headers).response()
