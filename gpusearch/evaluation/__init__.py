"""Measure searches on labelled probes, and report what was found."""

from gpusearch.evaluation.results import Evaluation
from gpusearch.evaluation.study import evaluate

__all__ = ["Evaluation", "evaluate"]
