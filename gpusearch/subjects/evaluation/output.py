"""The folder that an evaluation by subject is written to."""

import os
from functools import partial
from pathlib import Path
from typing import TextIO

from gpusearch import fusion
from gpusearch.errors import InputError
from gpusearch.fusion.storage import as_json
from gpusearch.reports import folders
from gpusearch.subjects.evaluation import report
from gpusearch.subjects.evaluation.results import FORMAT, SubjectEvaluation, model_file
from gpusearch.text import write_csv


def check_folder(path: str | os.PathLike[str]) -> None:
    """Refuse a folder that cannot be written, or only over files that are not from such a run."""
    folder = Path(path)
    names = *_ALWAYS, *map(model_file, fusion.TRAINED)
    folders.check(folder, names, ours=_earlier_files(folder), kind="an evaluation by subject")


def write(evaluation: SubjectEvaluation, path: str | os.PathLike[str]) -> None:
    check_folder(folder := Path(path))
    others: dict[str, folders.Content] = {
        **{model_file(name): as_json(model) for name, model in evaluation.models.items()},
        **{name: partial(writer, evaluation) for name, writer in _TABLES.items()},
    }
    # Left there, an earlier rule would pass for this report's. But searches may be using it.
    for name in map(model_file, fusion.TRAINED):
        if name not in others and (folder / name).exists():
            raise InputError(
                f"{folder / name} is from an earlier run, and this one cannot train that rule "
                f"({evaluation.untrained_because}); name another folder for --out"
            )
    folders.write(folder, evaluation.summary(), report.page(evaluation), others, earlier=())


def _earlier_files(folder: Path) -> set[str]:
    """Those that such a run wrote there, going by the rules that its summary has."""
    if not (summary := folders.earlier_summary(folder, FORMAT)):
        return set()
    rules = summary.get("rules")
    return {*_ALWAYS, *map(model_file, rules if isinstance(rules, dict) else ())}


def _write_rules(evaluation: SubjectEvaluation, file: TextIO) -> None:
    header = ["rule", "fmr", "fnmr", "fnmr_low", "fnmr_high", "misses", "genuine_pairs"]
    rows = (
        (rule.name, fmr, *vars(miss).values(), rule.impostor_pairs, rule.training_seconds)
        for rule in evaluation.rules.values()
        for fmr, miss in zip(evaluation.fmrs, rule.misses, strict=True)
    )
    write_csv(file, [*header, "impostor_pairs", "training_seconds"], rows)


def _write_det(evaluation: SubjectEvaluation, file: TextIO) -> None:
    rows = ((rule.name, *point) for rule in evaluation.rules.values() for point in rule.det)
    write_csv(file, ("rule", "fmr", "fnmr"), rows)


_TABLES = {"rules.csv": _write_rules, "det.csv": _write_det}
_ALWAYS = folders.SUMMARY, folders.REPORT, *_TABLES
