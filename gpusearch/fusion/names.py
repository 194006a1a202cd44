"""A rule from the way that users name it."""

import os
from pathlib import Path

from gpusearch.errors import InputError
from gpusearch.fusion.contract import Fusion
from gpusearch.fusion.storage import load
from gpusearch.fusion.trained import TRAINED
from gpusearch.fusion.untrained import Maximum, Mean, Minimum

UNTRAINED: dict[str, Fusion] = {"mean": Mean(), "min": Minimum(), "max": Maximum()}

Named = Fusion | str | os.PathLike[str]


def rule(named: Named) -> Fusion:
    """Take "mean", "min", "max", "weighted:W,W...", the file of a trained rule, or a rule."""
    if isinstance(named, Fusion):
        return named
    if isinstance(named, str):
        if named in UNTRAINED:
            return UNTRAINED[named]
        if (parts := named.partition(":"))[0] == "weighted":
            try:
                return Mean([float(weight) for weight in parts[2].split(",")])
            except ValueError:
                raise InputError(
                    f"{named} needs positive weights, as in weighted:0.6,0.4"
                ) from None
    if isinstance(named, str | os.PathLike) and Path(named).is_file():
        return load(named)
    if named in TRAINED:
        raise InputError(
            f"{named} must be trained first: give the file fusion-{named}.json "
            "that `gpusearch evaluate --by subject` writes"
        )
    raise InputError(
        f"the fusion rule must be {', '.join(UNTRAINED)}, weighted:W,W or a trained rule's file, "
        f"and {named} is none of them"
    )
