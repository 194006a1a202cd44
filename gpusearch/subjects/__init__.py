"""Identifying people, by one eye or two and by any number of samples."""

from gpusearch.subjects.identification import identify_subjects
from gpusearch.subjects.results import (
    EyeScore,
    SubjectCandidate,
    SubjectIdentification,
    SubjectRanking,
)

__all__ = [
    "EyeScore",
    "SubjectCandidate",
    "SubjectIdentification",
    "SubjectRanking",
    "identify_subjects",
]
