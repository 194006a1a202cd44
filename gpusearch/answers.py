"""Results as plain records, which the commands print and the service returns."""

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gpusearch.search import Candidate, Comparison, Ranking


class _Decided(Protocol):
    @property
    def decision(self) -> str: ...
    @property
    def undecided_reason(self) -> str | None: ...


CANDIDATE = "id", "subject", "eye", "score", "distance", "bits", "shift", "match"


def ranking_record(ranking: "Ranking") -> dict[str, Any]:
    return {
        "probe": ranking.probe,
        "threshold": shortest(ranking.threshold) if ranking.compared else None,
        "compared": ranking.compared,
        **describe_decision(ranking),
        "candidates": [
            {
                "rank": rank,
                **dict(zip(CANDIDATE, candidate_values(candidate), strict=True)),
                "false_match_chance": candidate.false_match_chance,
            }
            for rank, candidate in enumerate(ranking, 1)
        ],
    }


def comparison_record(a: str, b: str, result: "Comparison") -> dict[str, Any]:
    return {
        "a": a,
        "b": b,
        "score": shortest(result.score),
        "distance": result.distance,
        "bits": result.bits,
        "shift": result.shift,
        "threshold": shortest(result.threshold),
        "match": result.is_match,
        "device": result.device,
        **describe_decision(result),
    }


def describe_decision(result: _Decided) -> dict[str, Any]:
    return {"decision": str(result.decision), "reason": result.undecided_reason}


def candidate_values(found: "Candidate") -> tuple[Any, ...]:
    """In the order of `CANDIDATE`."""
    measures = shortest(found.score), found.distance, found.bits, found.shift
    return found.id, found.subject, found.eye, *measures, found.is_match


def shortest(score: float | None) -> float | None:
    """The shortest decimal that is the same float32: 0.37, not 0.3700000047683716."""
    from numpy import float32

    return None if score is None else float(str(float32(score)))
