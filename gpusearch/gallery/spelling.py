"""The one way to spell a manifest, as a head and an entry for each shard.

A commit changes few entries, so those of the others need be neither parsed nor spelt again.
"""

import json
from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_64_hexdigest as checksum

_SHARDS, _NO_SHARDS, _ENTRY = b',"shards":[', b',"shards":[]', b'{"datasets":'


def canonical(document: dict[str, Any]) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def assemble(head: dict[str, Any], entries: Iterable[bytes]) -> bytes:
    """The file for every field but `shards` and `checksum`, and the shards' canonical entries."""
    shards = b",".join(entries)

    def spell(fields: dict[str, Any], end: bytes = b"") -> bytes:
        before, _, after = canonical(fields | {"shards": []}).rpartition(_NO_SHARDS)
        return b"".join([before, _SHARDS, shards, b"]", after, end])

    return spell(head | {"checksum": checksum(spell(head))}, b"\n")


def take_apart(data: bytes) -> tuple[dict[str, Any], list[bytes]]:
    """The inverse of `assemble`. Raises `ValueError`, or the like, if that did not make `data`."""
    start, stop = data.index(_SHARDS) + len(_SHARDS), data.rindex(b"]")
    head = json.loads(data[:start] + data[stop:])
    del head["checksum"]
    first, *others = data[start:stop].split(b"," + _ENTRY)
    entries = [first, *(_ENTRY + rest for rest in others)] if first else []
    if assemble(head, entries) != data:
        raise ValueError("the manifest is damaged, or spelt in another way")
    return head, entries
