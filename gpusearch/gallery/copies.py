"""Finding new templates whose code and mask are identical to those of an earlier template."""

import os
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from gpusearch.gallery.shard import Shard, hash_codes
from gpusearch.gallery.snapshot import Snapshot

_MAX_GROUP_ROWS = 1 << 23  # New rows whose hashes are sorted together, in 64 MiB.
_BATCH_BYTES = 1 << 22
# Shards with no stored hashes must be read whole. Above this size of their codes they are skipped.
_MAX_UNHASHED_BYTES = 1 << 30


class Copy(NamedTuple):
    row: int
    original_row: int
    is_same_path: bool  # The two ids are different paths to one file.


def find_copies(draft: Snapshot, first_new_shard: int, *, ids_are_paths: bool) -> list[Copy]:
    """Return the copies among the shards of `draft` from index `first_new_shard`, in row order."""
    old_shards = _select_old_shards(draft.shards[:first_new_shard])
    new_shards = draft.shards[first_new_shard:]
    hashes = _find_repeated_hashes(old_shards, new_shards)
    if not len(hashes):
        return []
    candidate_rows = _find_rows(draft, {*old_shards, *new_shards}, hashes)
    batch_row_count = _BATCH_BYTES // draft.manifest.layout.row_bytes
    batches = draft.batches(batch_row_count, candidate_rows, ("codes", "masks", "ids"))
    templates = (
        template
        for batch in batches
        for template in zip(batch.codes, batch.masks, batch.ids, strict=True)
    )
    rows_by_digest, rows_by_path, copies = dict[bytes, int](), dict[tuple[bytes, str], int](), []
    for row, (code, mask, template_id) in zip(candidate_rows.tolist(), templates, strict=True):
        digest = xxh3_128_digest(code.tobytes() + mask.tobytes())
        original_row = rows_by_digest.setdefault(digest, row)
        path = _resolve_id(template_id) if ids_are_paths else None
        same_path_row = row if path is None else rows_by_path.setdefault((digest, path), row)
        if row < draft.offsets[first_new_shard]:
            continue
        if same_path_row != row:
            copies.append(Copy(row, same_path_row, is_same_path=True))
        elif original_row != row:
            copies.append(Copy(row, original_row, is_same_path=False))
    return copies


def _resolve_id(template_id: str) -> str | None:
    """Return the canonical form of an id that is `PATH` or `PATH#NUMBER` of an existing file."""
    for path, separator, number in (template_id, "", ""), template_id.rpartition("#"):
        if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a long id in Python 3.12.
            return f"{os.path.realpath(path)}{separator}{number}"
    return None


def _select_old_shards(shards: list[Shard]) -> list[Shard]:
    unhashed_shards = {shard for shard in shards if "code_hashes" not in shard.extents}
    if sum(shard.rows * shard.layout.row_bytes for shard in unhashed_shards) <= _MAX_UNHASHED_BYTES:
        return shards
    return [shard for shard in shards if shard not in unhashed_shards]


def _find_repeated_hashes(old_shards: list[Shard], new_shards: list[Shard]) -> np.ndarray:
    """Return the sorted hashes that occur in a new shard and in at least one other row."""
    repeated_hashes, group = [np.empty(0, np.uint64)], list[Shard]()
    for shard in new_shards:
        group.append(shard)
        if shard is new_shards[-1] or sum(member.rows for member in group) >= _MAX_GROUP_ROWS:
            hashes = np.concatenate([member.code_hashes for member in group])
            hashes.sort()
            repeated_hashes.append(hashes[1:][hashes[1:] == hashes[:-1]])
            repeated_hashes += (_intersect(hashes, other.code_hashes) for other in old_shards)
            old_shards, group = [*old_shards, *group], []
    return np.unique(np.concatenate(repeated_hashes))


def _find_rows(draft: Snapshot, shards: set[Shard], hashes: np.ndarray) -> np.ndarray:
    """Return the rising live rows of `shards` whose code has one of the sorted `hashes`."""
    rows = [np.empty(0, np.int64)]
    for shard, offset in zip(draft.shards, draft.offsets, strict=False):
        if shard in shards and len(shard_hashes := _intersect(hashes, shard.code_hashes)):
            is_candidate = np.isin(hash_codes(shard.read("codes")), shard_hashes)
            rows.append(np.flatnonzero(is_candidate) + offset)
            shard.release()
    all_rows = np.concatenate(rows)
    return all_rows[draft.is_live(all_rows)]


def _intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersect two sorted, non-empty arrays. Unlike np.intersect1d, this does not sort again."""
    smaller, larger = sorted((first, second), key=len)
    return smaller[larger.take(larger.searchsorted(smaller), mode="clip") == smaller]
