"""Trained rules as JSON files. docs/fusion.md specifies the format."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from gpusearch import files
from gpusearch.errors import InputError
from gpusearch.fusion.machines import Posteriors
from gpusearch.fusion.mixtures import LikelihoodRatio, Mixture
from gpusearch.fusion.rvm import Machine
from gpusearch.fusion.trained import TRAINED, Trained
from gpusearch.outputs import check_output_file

FORMAT = "gpusearch-fusion"
VERSION = 1
_LARGEST = 1 << 24  # Bytes. Models have a few thousand, so a file this large is something else.


def save(rule: Trained, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    if not isinstance(rule, Trained):
        raise InputError("only a trained rule is saved; the others go by their names")
    path = Path(path)
    check_output_file(path, overwrite=overwrite)
    with files.replacing(path, overwrite=overwrite) as temporary:
        temporary.write_text(as_json(rule))


def as_json(rule: Trained) -> str:
    document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(rule)}
    document["checksum"] = _checksum(document)
    return json.dumps(document, indent=1, default=np.ndarray.tolist) + "\n"


def load(path: str | os.PathLike[str]) -> Trained:
    with Path(path).open("rb") as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise InputError(
            f"{path} is past the size limit of {_LARGEST:,} bytes, so it is no fusion model; "
            "`gpusearch evaluate --by subject` writes them"
        )
    try:
        document = json.loads(data)
        if document.pop("format") != FORMAT:
            raise ValueError
        if (version := document.pop("version")) > VERSION:
            problem = (
                f"has format version {version}, and this release reads up to {VERSION}; "
                "upgrade gpusearch"
            )
        elif document.pop("checksum") != _checksum(
            document | {"format": FORMAT, "version": version}
        ):
            problem = "does not match its checksum; restore it, or train it again"
        else:
            return _parse(**document)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        problem = "is damaged or is no fusion model; `gpusearch evaluate --by subject` writes them"
    raise InputError(f"{path} {problem}")


def _parse(
    name: str, similarities: bool, conditions: Any, closest: Any, farthest: Any, model: Any
) -> Trained:
    def mixture(fields: dict[str, Any]) -> Mixture:
        return Mixture(**{field: _numbers(values) for field, values in fields.items()})

    def machine(vectors: Any, weights: Any, bias: Any, width: Any) -> Machine:
        return Machine(_numbers(vectors), _numbers(weights), *_numbers([bias, width]).tolist())

    parsed: LikelihoodRatio | Posteriors
    if name == "llr":
        parsed = LikelihoodRatio(mixture(model["genuine"]), mixture(model["impostor"]))
        shapes = {parsed.genuine.means.shape[1:], parsed.impostor.means.shape[1:]}
    else:
        parsed = Posteriors([machine(**m) for m in model["machines"]], _numbers(model["shares"]))
        shapes = {parsed.shares.shape}
    ends = _numbers([closest, farthest])
    if name not in TRAINED or shapes != {ends.shape[1:]} or not isinstance(similarities, bool):
        raise ValueError
    return Trained(name, similarities, dict(conditions), ends[0], ends[1], parsed)


def _numbers(values: Any) -> np.ndarray:
    if not np.isfinite(array := np.array(values, np.float64)).all():
        raise ValueError
    return array


def _checksum(document: dict[str, Any]) -> str:
    """Of the values, so that an editor's or git's changes to the white space do no harm."""
    text = json.dumps(document, sort_keys=True, separators=(",", ":"), default=np.ndarray.tolist)
    return hashlib.sha256(text.encode()).hexdigest()
