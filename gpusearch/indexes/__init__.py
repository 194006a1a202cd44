"""Indexes, by name. Each kind is imported only when it is asked for."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

from gpusearch.errors import InputError
from gpusearch.indexes.contract import Corpus, Index, Shortlist, StoredIndex

__all__ = ["KINDS", "Corpus", "Index", "Shortlist", "StoredIndex", "make_stored", "parse"]

KINDS = {
    "keypoints": "keypoints:KeypointIndex",
    "patches": "patches:PatchIndex",
    "sketch": "sketch:SketchIndex",
    "kdtree": "trees:KdTreeIndex",
    "kdbtree": "trees:KdbTreeIndex",
    "rtree": "trees:RTreeIndex",
}
AUTO = "auto"  # Keypoints if the gallery has them, else patches.


def parse(spec: str) -> Index | tuple[str, dict[str, float]]:
    """Read `KIND`, `KIND:NAME=VALUE,...` or `module:Class`: a kind with settings, or an index."""
    kind, _, rest = spec.partition(":")
    if kind in KINDS or kind == AUTO:
        try:
            pairs = [item.split("=") for item in rest.split(",") if item]
            settings = {name.strip(): float(value) for name, value in pairs}
        except ValueError:
            raise InputError(f"index {spec!r}: write settings as {kind}:NAME=NUMBER,...") from None
        if len(settings) < len(pairs):
            raise InputError(f"index {spec!r} repeats a setting; give each setting once")
        return kind, settings
    if not rest:
        raise InputError(f"index must be {', '.join([AUTO, *KINDS])} or module:Class, not {spec!r}")
    try:
        made = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"index {spec!r}: {error}; is its folder on PYTHONPATH?") from error
    if not (isinstance(made, type) and issubclass(made, Index)):
        raise InputError(f"index {spec!r} is not a subclass of gpusearch.Index")
    try:
        return made()
    except TypeError as error:
        raise InputError(f"index {spec!r} cannot be made without arguments: {error}") from error


def make_stored(kind: str, settings: Mapping[str, Any]) -> StoredIndex:
    made = pkgutil.resolve_name(f"{__name__}.{KINDS[kind]}")
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(made)}
    for name, value in settings.items():
        if name not in types:
            raise InputError(f"{kind} has no setting {name!r}, but {', '.join(types) or 'none'}")
        if not 0 <= value < 1e9 or (types[name] is int and (value % 1 or not value)):
            wanted = "a whole number from 1" if types[name] is int else "a number from 0"
            raise InputError(f"{kind}'s {name} must be {wanted}, not {value:g}")
    return made(**{name: types[name](value) for name, value in settings.items()})
