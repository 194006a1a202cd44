"""One request's search: what it asks of the shared scan, and its own answer out of that."""

import asyncio

from fastapi import Request, Response

from gpusearch.answers import ranking_record
from gpusearch.errors import InputError
from gpusearch.search.decisions import DEFAULT_FPIR
from gpusearch.search.results import narrowed, select_matches
from gpusearch.search.searcher import DEFAULT_K
from gpusearch.service.limits import MOST_CANDIDATES, MOST_TOP
from gpusearch.service.refusals import Refusal, reply
from gpusearch.service.samples import Reading
from gpusearch.service.scanner import Scanner
from gpusearch.service.schemas import Identify

_CANDIDATE_BYTES = 1000  # About what one takes on its way to JSON.
_FEW = 100  # Candidates that are written sooner than a thread wakes.
_USUAL_MATCHES = 64  # More are sought only if need be: every probe of a scan pays for its depth.


async def identify(
    scanner: Scanner, reading: Reading, body: Identify, request: Request
) -> Response:
    if body.all_matches and body.top is not None:
        raise InputError("give either top or all_matches, not both")
    count, share = len(reading.templates), request.state.share
    most = min(MOST_CANDIDATES // count, MOST_TOP)
    k = None if body.all_matches else body.top or DEFAULT_K
    if k and k > most:
        raise Refusal(413, f"{count:,} probes may have {most:,} candidates each; ask for fewer")

    def answer() -> Response | None:
        """None if there may be more matches than the `depth` that was scanned for."""
        rankings = [
            (ranking, part.scan.generation)
            for part in parts
            for ranking in narrowed(part.rankings, k, body.fpir or DEFAULT_FPIR, body.threshold)
        ]
        full = [ranking.probe for ranking, _ in rankings if len(ranking) == depth]
        if k or not full:
            results = [
                ranking_record(ranking if k else select_matches(ranking))
                | {"generation": generation}
                for ranking, generation in rankings
            ]
            return reply(vars(parts[0].scan) | {"results": results} | reading.remarks())
        if depth > most:
            remedy = "give top instead" + (", or send fewer probes" if most < MOST_TOP else "")
            raise Refusal(413, f"the probe {full[0]} has over {most:,} matches; {remedy}")
        return None

    depth = k or min(_USUAL_MATCHES, most + 1)
    while True:
        share.hold(expected := count * depth * _CANDIDATE_BYTES)
        parts = await scanner.search(reading.templates, depth, request.is_disconnected)
        if response := answer() if count * depth <= _FEW else await asyncio.to_thread(answer):
            share.hold(max(len(response.body) - expected, 0))  # Labels may be long.
            return response
        depth = most + 1  # One more than may be listed shows whether those are all.
