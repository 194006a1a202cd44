"""The folder that an evaluation is written to."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from gpusearch.evaluation import report, score_files, tables
from gpusearch.evaluation.results import FORMAT, Evaluation
from gpusearch.reports import folders

_Writers = Mapping[str, Callable[[Any, TextIO], object]]


def check_folder(path: str | os.PathLike[str]) -> None:
    """Refuse a folder that cannot be written, or only over files that no evaluation left there."""
    folder = Path(path)
    names = *_ALWAYS, *_OF_ACCURACY, *_OF_AGING
    folders.check(folder, names, ours=_earlier_files(folder), kind="an evaluation")


def write(evaluation: Evaluation, path: str | os.PathLike[str]) -> None:
    check_folder(path)
    folder, accuracy = Path(path), evaluation.accuracy
    parts = (
        (_OF_EVALUATION, evaluation),
        (_OF_ACCURACY, accuracy),
        (_OF_AGING, accuracy and accuracy.aging),
    )
    writers = {name: partial(w, part) for group, part in parts if part for name, w in group.items()}
    summary, page = evaluation.summary(), report.page(evaluation)
    folders.write(folder, summary, page, writers, earlier=_earlier_files(folder))


def _earlier_files(folder: Path) -> set[str]:
    """Those that an evaluation wrote there, going by the parts that its summary has."""
    if not (summary := folders.earlier_summary(folder, FORMAT)):
        return set()
    if not isinstance(accuracy := summary.get("accuracy"), dict):
        return {*_ALWAYS}
    return {*_ALWAYS, *_OF_ACCURACY, *(_OF_AGING if accuracy.get("aging") else ())}


_OF_EVALUATION: _Writers = {
    "settings.csv": tables.write_settings,
    "indexes.csv": tables.write_indexes,
    "cmc.csv": tables.write_cmc,
    "left_out.csv": tables.write_left_out,
}
_ALWAYS = folders.SUMMARY, folders.REPORT, *_OF_EVALUATION
_OF_ACCURACY: _Writers = {
    "accuracy.csv": tables.write_figures,
    "det_open_set.csv": tables.write_open_set,
    "det_verification.csv": tables.write_verification,
    "histograms.csv": tables.write_histograms,
    "fmr_by_bits.csv": tables.write_overlaps,
    "worst_misses.csv": tables.write_misses,
    "worst_false_matches.csv": tables.write_false_matches,
    "pyeer_genuine.txt": score_files.write_genuine,
    "pyeer_impostor.txt": score_files.write_impostor,
    "pyeer_candidates.txt": score_files.write_candidates,
    "pyeer_mates.txt": score_files.write_mates,
    "bob_measure.txt": score_files.write_two_columns,
    "bob_bio.csv": score_files.write_labelled,
}
_OF_AGING: _Writers = {
    "aging.csv": tables.write_periods,
    "aging_quality.csv": tables.write_quality_gaps,
}
