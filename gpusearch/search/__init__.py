"""Identification and verification, and the decisions that they end in."""

from gpusearch.search.calibrating import CalibrationReport
from gpusearch.search.comparison import Comparison, compare
from gpusearch.search.results import Candidate, Identification, Ranking
from gpusearch.search.searcher import Searcher

__all__ = [
    "CalibrationReport",
    "Candidate",
    "Comparison",
    "Identification",
    "Ranking",
    "Searcher",
    "compare",
]
