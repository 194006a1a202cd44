"""Measure how speed, memory and errors change as a gallery grows, and project beyond it."""

from gpusearch.scaling.results import Scaling
from gpusearch.scaling.study import scale

__all__ = ["Scaling", "scale"]
