"""What an evaluation by subject returns. Rates are shares from 0 to 1."""

from dataclasses import asdict, dataclass
from typing import Any

from gpusearch.errors import Rejection
from gpusearch.evaluation.metrics import Rate
from gpusearch.fusion import Trained

FORMAT = "gpusearch-subject-evaluation"
VERSION = 1
EYES = "left", "right"


@dataclass(frozen=True)
class RuleResult:
    """A fusion rule, or one of `EYES` alone."""

    name: str
    fusion: str | None  # What `identify --fusion` takes: a name, or a file in the report's folder.
    impostor_pairs: int
    misses: list[Rate]  # At each of the evaluation's `fmrs`.
    det: list[tuple[float, float]]  # FMR and FNMR.
    training_seconds: float | None  # On both halves together.


@dataclass(frozen=True)
class SubjectEvaluation:
    conditions: dict[str, Any]
    subjects: int  # Those that have both probes and templates.
    genuine_pairs: int
    two_eyed_pairs: int  # Of the genuine ones, those with a score for each eye.
    impostor_pairs: int
    fmrs: list[float]  # Falling, to the lowest that the impostor pairs can show.
    rules: dict[str, RuleResult]
    untrained_because: str | None  # Why no rule could be trained, if none could.
    enrolled: list[Rejection]  # Probes left out, since they are themselves in the gallery.
    failed: list[Rejection]  # Inputs that gave no template.
    models: dict[str, Trained]  # Trained on both halves.

    def summary(self) -> dict[str, Any]:
        """Everything but the models, as plain values for JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "models"}
        fields["rules"] = {name: asdict(rule) for name, rule in self.rules.items()}
        for name in "enrolled", "failed":
            fields[name] = [rejection._asdict() for rejection in fields[name]]
        return {"format": FORMAT, "version": VERSION, **fields}


def model_file(rule: str) -> str:
    return f"fusion-{rule}.json"
