"""What a manifest must satisfy beyond its checksum, which another program can compute too.

Files are mapped where the manifest says, and the kernels check no bounds.
"""

import math
import re
from typing import Any

import numpy as np

from gpusearch.labels import SPELLINGS
from gpusearch.layout import Layout

FILE_NAME = re.compile(r"(shard-[0-9]+|index-[a-z]+)-[0-9a-f]+\.h5")  # No path out of the folder.
_PLAIN_TYPE = re.compile(r"[<|][biufcS][1-9][0-9]*")  # No objects, and so no pickles.
_REQUIRED = {"codes", "masks", "ids", "sequence", "id_order"}

Entry = dict[str, Any]


def validate_head(document: Entry, shard_names: list[str]) -> None:
    """All but the shards' entries. Raises `ValueError`, or whatever a wrong type leads to."""
    _counts(document["generation"], document["next_sequence"], document["shard_rows"] - 1)
    _require(len(set(shard_names)) == len(shard_names))
    for kind, entry in document["indexes"].items():
        _file(entry, f"index-{kind}-")
        _derived(entry)
    if calibration := document.get("calibration"):
        _derived(calibration)
    _require(all(map(FILE_NAME.fullmatch, document.get("obsolete_shards", ()))))


def _file(entry: Entry, prefix: str) -> None:
    _require(FILE_NAME.fullmatch(entry["name"]) and entry["name"].startswith(prefix))
    _counts(entry["size"] - 1)
    for at in entry["datasets"].values():
        _counts(at["offset"], *at["shape"])
        _require(_PLAIN_TYPE.fullmatch(at["dtype"]))
        size = math.prod(at["shape"]) * np.dtype(at["dtype"]).itemsize
        _require(at["offset"] + size <= entry["size"])


def validate_shard(entry: Entry, layout: Layout) -> None:
    _file(entry, "shard-")
    rows, datasets, bits = entry["rows"], entry["datasets"], (np.uint8, (layout.row_bytes,))
    numbers = {
        "codes": bits,
        "masks": bits,
        "sequence": (np.uint64, ()),
        "id_order": (np.int64, ()),
        "code_hashes": (np.uint64, ()),
    }
    _counts(rows - 1)
    _require(datasets.keys() >= _REQUIRED)
    for name, at in datasets.items():
        _require(at["shape"][:1] == [rows])
        if name in SPELLINGS:
            _require(at["dtype"].startswith("|S") and len(at["shape"]) == 1)
        elif wanted := numbers.get(name):
            _require((np.dtype(at["dtype"]), tuple(at["shape"][1:])) == wanted)
    bounded = np.array([-1, *entry["deleted"], rows])
    _require(bounded.dtype.kind == "i" and (bounded[:-1] < bounded[1:]).all())


def _derived(entry: Entry) -> None:
    _counts(entry["templates"], entry["next_sequence"])
    _require(isinstance(entry["settings"], dict))


def _counts(*values: object) -> None:
    _require(all(type(value) is int and 0 <= value < 1 << 63 for value in values))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("the manifest does not fit the format")
