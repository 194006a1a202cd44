"""Compare the fusion rules on labelled probes, and report what was found."""

from gpusearch.subjects.evaluation.results import SubjectEvaluation
from gpusearch.subjects.evaluation.study import evaluate_subjects

__all__ = ["SubjectEvaluation", "evaluate_subjects"]
