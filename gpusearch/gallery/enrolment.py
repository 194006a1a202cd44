"""Which templates may join a gallery, checked as they stream into new shards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gpusearch.errors import RejectedError, Rejection, whole_number
from gpusearch.gallery.copies import Copy, find_copies
from gpusearch.gallery.snapshot import Snapshot
from gpusearch.gallery.transaction import Transaction
from gpusearch.labels import SPELLINGS, decode_labels, encode_labels
from gpusearch.templates import Stream, Templates, as_stream
from gpusearch.texture import find_textureless_rows

_CLASH = "this id is already taken by other bits; delete that first, or use --id-prefix"
_BATCH_BYTES = 1 << 22  # Checks make temporary arrays; at this size they stay in the cache.
_LABEL_NOUNS = {"subjects": "subject", "eyes": "eye", "captured": "capture date"}
_LABEL_COLUMNS = tuple(SPELLINGS)
_MAX_EXAMPLE_COUNT = 3


@dataclass
class Enrolment:
    """What came of enrolling: templates added, those already there, and inputs left out.

    `notices` describes the inputs whose bits are identical to those of another id.
    """

    added: int = 0
    unchanged: int = 0
    rejected: list[Rejection] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def enroll(
    change: Transaction,
    stream: Templates | Stream,
    *,
    min_bits: int | None,
    skip_failed: bool,
    screen: Callable[[Snapshot], list[Rejection]] | None,
    ids_are_paths: bool = True,
) -> Enrolment:
    """Append the stream to the draft. It is read to its end, so that every fault is listed.

    With `ids_are_paths`, two ids that are paths to the same local file count as one id.
    """
    outcome, clashes = Enrolment(), list[Rejection]()
    layout, shard_rows = change.draft.manifest.layout, change.draft.manifest.shard_rows
    min_bits = whole_number("min_bits", layout.min_bits if min_bits is None else min_bits, least=0)
    base, waiting, rows = change.draft, list[Templates](), 0
    repeats = [np.empty(0, "S1")]  # Ids that were passed over.

    def record_repeats(repeated: Templates, originals: Templates) -> None:
        conflicts = _find_label_conflicts(repeated, originals)
        outcome.rejected += conflicts.values()
        repeats.append(np.delete(originals.column("ids"), list(conflicts)))

    def append(batch: Templates) -> None:
        is_repeat = np.zeros(len(batch), bool)
        for repeat_rows, originals in _find_repeated_ids(change.draft, batch):
            is_repeat[repeat_rows] = True
            repeated = batch[repeat_rows]
            is_clash = _differ(repeated, originals)
            clashes.extend(Rejection(name, _CLASH) for name in repeated[is_clash].ids)
            record_repeats(repeated[~is_clash], originals[~is_clash])
        if len(new := batch[~is_repeat] if is_repeat.any() else batch):
            change.append(Templates(layout, new.columns))

    for item in as_stream(stream):
        if isinstance(item, Rejection):
            outcome.rejected.append(item)
        elif problem := layout.mismatch(item.layout):
            outcome.rejected.append(Rejection(item.name, problem))
        else:
            unusable_rows = find_unusable_rows(item, min_bits)
            outcome.rejected += unusable_rows.values()
            usable = item
            if unusable_rows:
                usable = item[np.delete(np.arange(len(item)), list(unusable_rows))]
            while len(usable):
                part, usable = usable[: shard_rows - rows], usable[shard_rows - rows :]
                rows += len(part)
                if rows < shard_rows:
                    waiting.append(part.copy())  # The stream may reuse its arrays.
                    continue
                full, waiting, rows = Templates.concatenate([*waiting, part]), [], 0
                append(full)
                del full
    if waiting:
        last_batch, waiting = Templates.concatenate(waiting), []
        append(last_batch)
        del last_batch

    copies = find_copies(change.draft, len(base.shards), ids_are_paths=ids_are_paths)
    same_file_copies = [copy for copy in copies if copy.is_same_path]
    if same_file_copies:
        repeated, originals = _take_labels(change.draft, same_file_copies)
        record_repeats(repeated, originals)
        summary = "Inputs that are already enrolled from the same file, under another path"
        outcome.notices.append(_describe_copies(summary, repeated, originals))
        _withdraw(change, base, repeated.column("ids"))

    refused = screen(change.draft) if screen and len(change.draft) > len(base) else []
    outcome.rejected += refused
    if clashes or (outcome.rejected and not skip_failed):
        raise RejectedError(outcome.rejected + clashes)
    passed_over = np.concatenate(repeats)
    if refused:
        ids = encode_labels("ids", [rejection.name for rejection in refused])
        _withdraw(change, base, ids)
        passed_over = passed_over[~np.isin(passed_over, ids)]
    if copies and (same_file_copies or refused):  # Withdrawing renumbers the rows.
        copies = find_copies(change.draft, len(base.shards), ids_are_paths=False)
    if copies:
        summary = "Templates that were enrolled although another id has identical bits"
        outcome.notices.append(_describe_copies(summary, *_take_labels(change.draft, copies)))
    outcome.added, outcome.unchanged = len(change.draft) - len(base), len(passed_over)
    change.merge_small_shards()
    return outcome


def delete(change: Transaction, ids: np.ndarray) -> int:
    """Hide all of these encoded ids in the draft, or none. Returns how many they are."""
    rows = change.draft.find(ids)
    if unknown := decode_labels(ids[rows < 0]):
        raise RejectedError([Rejection(name, "no such id is enrolled") for name in unknown])
    if len(rows):
        change.delete(rows)
    return len(set(rows.tolist()))


def _withdraw(change: Transaction, base: Snapshot, ids: np.ndarray) -> None:
    """Append the newcomers again without these. Deleted ones would stay on the disk."""
    draft, change.draft = change.draft, base
    kept = np.setdiff1d(np.arange(base.offsets[-1], draft.offsets[-1]), draft.find(ids))
    for batch in draft.batches(draft.manifest.shard_rows, kept):
        change.append(batch)


def find_unusable_rows(templates: Templates, min_bits: int) -> dict[int, Rejection]:
    """Return a rejection, by row, for each template with too few usable bits or no texture."""
    if not min_bits:
        return {}
    batches = templates.batches(_BATCH_BYTES // templates.layout.row_bytes)
    bits = np.concatenate([np.empty(0, np.int32), *(batch.usable_bits() for batch in batches)])
    rejections = find_textureless_rows(templates)
    for row in np.flatnonzero(bits < min_bits).tolist():
        rejections[row] = Rejection(
            templates.ids[row],
            f"only {bits[row]:,} of {templates.layout.bits:,} bits are usable, and {min_bits:,} "
            "are needed; capture the eye again, or check that a set mask bit means usable",
        )
    return dict(sorted(rejections.items()))


def _find_repeated_ids(draft: Snapshot, batch: Templates) -> Iterator[tuple[np.ndarray, Templates]]:
    """Yield the rows whose id is enrolled or is earlier in `batch`, each with its first holder."""
    ids = batch.column("ids")
    enrolled_rows = draft.find(ids)
    is_enrolled = enrolled_rows >= 0
    if is_enrolled.any():
        columns = "codes", "masks", *_LABEL_COLUMNS
        yield np.flatnonzero(is_enrolled), draft.take(enrolled_rows[is_enrolled], columns)
    _, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
    first_rows = first_indices[inverse]
    is_repeat = ~is_enrolled & (first_rows != np.arange(len(ids)))
    if is_repeat.any():
        yield np.flatnonzero(is_repeat), batch[first_rows[is_repeat]]


def _find_label_conflicts(repeated: Templates, originals: Templates) -> dict[int, Rejection]:
    """Reject, by row, each repeat that gives a label which its original does not have."""
    rejections = dict[int, Rejection]()
    for name, noun in _LABEL_NOUNS.items():
        new_labels, old_labels = repeated.column(name), originals.column(name)
        for row in np.flatnonzero((new_labels != b"") & (new_labels != old_labels)).tolist():
            old_label = repr(old_labels[row].decode()) if old_labels[row] else "none"
            reason = (
                f"the same bits already have the id {originals.ids[row]} and a different {noun}: "
                f"{old_label}, not {new_labels[row].decode()!r}; correct the input, or delete "
                "that template first"
            )
            rejections.setdefault(row, Rejection(repeated.ids[row], reason))
    return dict(sorted(rejections.items()))


def _take_labels(draft: Snapshot, copies: list[Copy]) -> tuple[Templates, Templates]:
    """Return the labels of the copies, and those of their originals."""
    rows = np.array([copy.row for copy in copies])
    original_rows = np.array([copy.original_row for copy in copies])
    return draft.take(rows, _LABEL_COLUMNS), draft.take(original_rows, _LABEL_COLUMNS)


def _describe_copies(summary: str, copies: Templates, originals: Templates) -> str:
    """Give the count and some examples. Pairs whose subjects differ are listed first."""

    def describe_template(template: Templates) -> str:
        subject = template.subjects[0]
        return f"{template.ids[0]} (subject {subject})" if subject else template.ids[0]

    is_same_subject = copies.column("subjects") == originals.column("subjects")
    examples = "; ".join(
        f"{describe_template(copies[row])} is identical to {describe_template(originals[row])}"
        for row in is_same_subject.argsort(kind="stable")[:_MAX_EXAMPLE_COUNT]
    )
    conflict_count = np.count_nonzero(~is_same_subject)
    conflicts = f", {conflict_count:,} with a different subject" if conflict_count else ""
    return f"{summary}: {len(copies):,}{conflicts}. For example, {examples}."


def _differ(these: Templates, those: Templates) -> np.ndarray:
    return (these.codes != those.codes).any(axis=1) | (these.masks != those.masks).any(axis=1)
