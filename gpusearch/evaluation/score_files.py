"""Scores in the formats of pyeer and bob. Both expect a similarity, so they get 1 - score."""

from collections.abc import Iterable, Iterator
from typing import TextIO
from urllib.parse import quote

import numpy as np

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.templates import Templates

_LINES = 1 << 16  # Formatted at a time.
_BOB_HEADER = "probe_template_id,probe_subject_id,bio_ref_template_id,bio_ref_subject_id,score\n"


def write_genuine(accuracy: Accuracy, file: TextIO) -> None:
    file.writelines(_lines(accuracy.scores.genuine, "{2:.9f}\n"))


def write_impostor(accuracy: Accuracy, file: TextIO) -> None:
    file.writelines(_lines(accuracy.scores.impostor, "{2:.9f}\n"))


def write_candidates(accuracy: Accuracy, file: TextIO) -> None:
    scores = accuracy.scores
    names = _words(scores.probes.ids), _words(scores.enrolled.ids)
    file.writelines(_lines(scores.candidates, "{} {} {:.9f}\n", names))


def write_mates(accuracy: Accuracy, file: TextIO) -> None:
    """Only each probe's closest, since pyeer would count every one that it finds as a hit."""
    scores = accuracy.scores
    names = _words(scores.probes.ids), _words(scores.enrolled.ids)
    file.writelines(_lines(scores.mates, "{} {}\n", names))


def write_two_columns(accuracy: Accuracy, file: TextIO) -> None:
    file.writelines(_lines(accuracy.scores.genuine, "1 {2:.9f}\n"))
    file.writelines(_lines(accuracy.scores.impostor, "-1 {2:.9f}\n"))


def write_labelled(accuracy: Accuracy, file: TextIO) -> None:
    scores = accuracy.scores
    names = _ids_and_eyes(scores.probes), _ids_and_eyes(scores.enrolled)
    file.write(_BOB_HEADER)
    for pairs in scores.genuine, scores.impostor:
        file.writelines(_lines(pairs, "{},{},{:.9f}\n", names))


def _lines(
    pairs: np.ndarray, form: str, names: tuple[np.ndarray, np.ndarray] | None = None
) -> Iterator[str]:
    """Fill the form with each pair's probe, its template and its similarity."""
    for start in range(0, len(pairs), _LINES):
        part = pairs[start : start + _LINES]
        probes, rows = part["probe"], part["row"]
        if names:
            probes, rows = names[0][probes], names[1][rows]
        similarities = 1 - part["score"].astype(float)
        yield "".join(map(form.format, probes.tolist(), rows.tolist(), similarities.tolist()))


def _ids_and_eyes(templates: Templates) -> np.ndarray:
    """To bob, an eye is a subject. A template with no subject is an eye of its own."""
    labels = zip(templates.ids, templates.subjects, templates.eyes, strict=True)
    eyes = (
        f"{subject}:{eye or 'U'}" if subject else f"{name}:none" for name, subject, eye in labels
    )
    return _words(templates.ids) + "," + _words(eyes)


def _words(labels: Iterable[str]) -> np.ndarray:
    """Percent-encode, so that no label splits a line, or starts a spreadsheet's formula."""
    words = (quote(label, safe="/:") for label in labels)
    return np.array([f"%2D{word[1:]}" if word[0] == "-" else word for word in words], object)
