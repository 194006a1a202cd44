"""One score from several: of two eyes, two fingers or two matchers. Knows only score arrays."""

from gpusearch.fusion.contract import Fusion
from gpusearch.fusion.names import UNTRAINED, rule
from gpusearch.fusion.storage import load, save
from gpusearch.fusion.trained import TRAINED, Trained, decidability_weights, train
from gpusearch.fusion.untrained import Maximum, Mean, Minimum

__all__ = [
    "TRAINED",
    "UNTRAINED",
    "Fusion",
    "Maximum",
    "Mean",
    "Minimum",
    "Trained",
    "decidability_weights",
    "load",
    "rule",
    "save",
    "train",
]
