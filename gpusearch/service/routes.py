"""What each address does. The docstrings are the API's description."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

import gpusearch
from gpusearch.errors import GalleryError, InputError
from gpusearch.gallery import bus_errors
from gpusearch.gallery.gallery import Screen
from gpusearch.search import Searcher
from gpusearch.search.decisions import check_decision
from gpusearch.service import identifying, schemas, verifying
from gpusearch.service.bodies import read_body
from gpusearch.service.limits import Limits
from gpusearch.service.metrics import Metrics
from gpusearch.service.refusals import RETRY, Refusal, reply
from gpusearch.service.samples import SampleReader
from gpusearch.service.scanner import Scanner
from gpusearch.service.writer import Writer


class Routes:
    def __init__(
        self,
        searcher: Searcher,
        screen: Screen | None,
        limits: Limits,
        metrics: Metrics,
        *,
        read_only: bool,
    ) -> None:
        self._searcher, self._metrics, self._read_only = searcher, metrics, read_only
        self.reader = SampleReader(searcher.gallery.layout)
        self.scanner = Scanner(searcher, metrics)
        self.writer = Writer(searcher.gallery, screen, limits, metrics)

    async def identify(self, request: Request) -> Response:
        """Find each probe's closest templates, and say which of them match."""
        (body, uploads), share = await read_body(request, schemas.Identify), request.state.share
        self._check_decision("fpir", body.fpir, body.threshold)
        reading = await self.reader.read(body, uploads, share, skip_failed=body.skip_failed)
        with _discard_after_bus_error():
            return await identifying.identify(self.scanner, reading, body, request)

    async def verify(self, request: Request) -> Response:
        """Compare a probe with an enrolled id or subject, or two samples with each other."""
        body, uploads = await read_body(request, schemas.Verify)
        self._check_decision("fmr", body.fmr, body.threshold)
        reading = await self.reader.read(body, uploads, request.state.share)
        with _discard_after_bus_error():
            work = self.reader.pool.submit(
                verifying.verify, self._searcher, reading.templates, body
            )
            return reply(await asyncio.wrap_future(work) | {"notices": reading.notices})

    async def enroll(self, request: Request) -> Response:
        """Add templates or images, all or none. Needs the write token, and is safe to repeat."""
        self._check_may_write(request)
        (body, uploads), share = await read_body(request, schemas.Enroll), request.state.share
        ids = [sample.id for sample in body.templates]
        if not all(ids + [upload.labels.id for upload in uploads if not upload.suffix]):
            raise InputError("each template needs an id to be enrolled under")
        reading = await self.reader.read(body, uploads, share, skip_failed=body.skip_failed)
        done, generation = await self.writer.enroll(
            reading.templates, reading.skipped, skip_failed=body.skip_failed
        )
        counts = {"added": done.added, "unchanged": done.unchanged, "generation": generation}
        reading = reading._replace(skipped=done.rejected, notices=reading.notices + done.notices)
        return reply(counts | reading.remarks())

    async def delete(self, request: Request) -> Response:
        """Hide templates from every later search, all or none. Needs the write token."""
        self._check_may_write(request)
        body, _ = await read_body(request, schemas.Delete)
        count, generation = await self.writer.delete(body.ids)
        return reply({"deleted": count, "generation": generation})

    async def health(self, _: Request) -> Response:
        """Say whether searches work, with the status 200 or 503, and describe the gallery."""
        health = await asyncio.to_thread(self._health)
        return reply(health, 503 if health["problem"] else 200)

    async def metrics(self, _: Request) -> Response:
        """Counts and times, in Prometheus's text format."""
        health, metrics = await asyncio.to_thread(self._health), self._metrics
        metrics.healthy.set(health["problem"] is None)
        if health["generation"] is not None:
            metrics.templates.set(health["templates"])
            metrics.generation.set(health["generation"])
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _health(self) -> dict[str, Any]:
        searcher, problem, templates, generation = self._searcher, self.scanner.problem, None, None
        try:
            info = searcher.gallery.info()
            templates, generation = info.templates, info.generation
        except (GalleryError, OSError) as error:
            problem = str(Refusal.of(error))
        return {
            "status": "failing" if problem else "ok",
            "problem": problem,
            "write_problem": self.writer.problem,
            "device": searcher.device,
            "fallback": searcher.fallback,
            "templates": templates,
            "generation": generation,
            "layout": searcher.gallery.layout.to_dict(),
            "score": searcher.matcher.score,
            "version": gpusearch.__version__,
        }

    def _check_decision(self, rate_name: str, rate: float | None, threshold: float | None) -> None:
        if threshold is not None and self._searcher.named_score is None:
            raise InputError(
                f"a threshold means something else under each rule; give {rate_name} instead, or "
                "have the server started with --score"
            )
        check_decision(rate_name, rate, threshold, self._searcher.named_score)

    def _check_may_write(self, request: Request) -> None:
        if self._read_only:
            raise Refusal(403, "this server was started for reading only")
        if not request.state.may_write:
            raise Refusal(403, "this token may only read; use the write token")


@contextmanager
def _discard_after_bus_error() -> Iterator[None]:
    """Replace the block's result or error with a 503 if the block may have read zeros."""
    initial_fault_count = bus_errors.get_fault_count()
    try:
        yield
    finally:
        if bus_errors.get_fault_count() != initial_fault_count:
            message = "a gallery file was truncated during the search; try again"
            raise Refusal(503, message, headers=RETRY)
