"""The manifest: the one file that says what a gallery holds. docs/format.md specifies it."""

import json
import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from xxhash import xxh3_64_hexdigest as checksum

from gpusearch import files
from gpusearch.errors import CorruptGalleryError, GalleryError
from gpusearch.gallery.descriptors import make_room
from gpusearch.gallery.ownership import assign_gallery_owner
from gpusearch.gallery.schema import FILE_NAME, validate_head, validate_shard
from gpusearch.gallery.spelling import assemble, canonical, take_apart
from gpusearch.layout import Layout

FORMAT = "gpusearch-gallery"
VERSION = 1
MANIFEST_NAME = "manifest.json"
LOCK_NAME = "writer.lock"
# Stands in a folder until its first commit. Named as a draft, it is swept up after that.
FOUNDING_NAME = f".{MANIFEST_NAME}.first{files.TEMPORARY_SUFFIX}"


class Extent(NamedTuple):
    """Where a dataset lies in its file."""

    dtype: str
    shape: list[int]
    offset: int
    checksum: str


@dataclass(frozen=True)
class FileRecord:
    name: str
    size: int
    frame_checksum: str  # Of all the bytes outside the datasets.
    datasets: dict[str, Extent]

    def damaged(self, folder: Path, problem: str) -> CorruptGalleryError:
        return damaged(folder / self.name, problem)


@dataclass(frozen=True)
class ShardRecord(FileRecord):
    rows: int
    deleted: tuple[int, ...] = ()

    @property
    def live_rows(self) -> int:
        return self.rows - len(self.deleted)

    @cached_property
    def spelling(self) -> bytes:
        return canonical(_entry(self))


@dataclass(frozen=True)
class IndexRecord(FileRecord):
    settings: dict[str, float]
    build_seconds: float
    # It was built from this many templates: the live ones enrolled before `next_sequence`.
    templates: int
    next_sequence: int

    @property
    def spec(self) -> str:
        """The `--kind` that builds it again as it was."""
        settings = ",".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.name.split('-')[1]}:{settings}"

    def remedy(self, folder: Path) -> str:
        command = "gpusearch", "index", str(folder), "--kind", self.spec
        return f"build it again: {shlex.join(command)}"

    def damaged(self, folder: Path, problem: str) -> CorruptGalleryError:
        return damaged(folder / self.name, problem, self.remedy(folder))


@dataclass(frozen=True)
class CalibrationRecord:
    version: int  # Of the model. A search ignores one that it does not know.
    settings: dict[str, int]
    model: dict[str, float]
    # Like an index's.
    templates: int
    next_sequence: int


@dataclass(frozen=True)
class Manifest:
    layout: Layout
    shard_rows: int
    generation: int = 0
    next_sequence: int = 0
    shards: tuple[ShardRecord, ...] = ()  # In order of enrolment.
    indexes: dict[str, IndexRecord] = field(default_factory=dict)  # By kind.
    calibration: CalibrationRecord | None = None
    obsolete_shards: tuple[str, ...] = ()  # Names of files that the sweep may remove.

    @property
    def files(self) -> list[FileRecord]:
        return [*self.shards, *self.indexes.values()]


# The shards' records that are in use, by a row's bytes and their spelling.
_VALID = WeakValueDictionary[tuple[int, bytes], ShardRecord]()
_MALFORMED = ValueError, KeyError, TypeError, AttributeError, RecursionError


def damaged(
    path: Path, problem: str, remedy: str = "restore it from a backup"
) -> CorruptGalleryError:
    return CorruptGalleryError(f"{path} {problem}; {remedy}")


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 - A `Path` for each shard would slow every commit.
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_manifest_bytes(folder: Path) -> bytes:
    path = folder / MANIFEST_NAME
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    if not _has_committed_files(folder):
        raise GalleryError(f"{folder} is not a gallery; enroll templates to make one")
    try:
        return path.read_bytes()  # The first commit may have come meanwhile.
    except FileNotFoundError:
        raise damaged(path, "is missing") from None


def _has_committed_files(folder: Path) -> bool:
    names = list(filter(FILE_NAME.fullmatch, names_in(folder)))
    # In this order, since a first enrolment that gives up removes its shards and then its mark.
    is_marked = (folder / FOUNDING_NAME).exists()
    return not is_marked and any(os.path.lexists(folder / name) for name in names)


def is_gallery_directory(directory: Path) -> bool:
    """Return whether `directory` is a gallery, even a damaged one.

    Other programs also have files named manifest.json, so the name alone is not sufficient.
    """
    manifest_path = directory / MANIFEST_NAME
    with suppress(OSError):
        if manifest_path.is_file() and f'"{FORMAT}"'.encode() in manifest_path.read_bytes():
            return True
    if not any(os.path.lexists(directory / name) for name in (MANIFEST_NAME, LOCK_NAME)):
        return False
    with suppress(OSError):
        return any(map(FILE_NAME.fullmatch, names_in(directory)))
    return False


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest(folder, read_manifest_bytes(folder))


def parse_manifest(folder: Path, data: bytes, *, to_the_byte: bool = False) -> Manifest:
    """`to_the_byte` also refuses a change that leaves the meaning, as to a float's 17th digit."""
    path = folder / MANIFEST_NAME
    with suppress(*_MALFORMED):  # Only a full parse can tell what is wrong, if anything is.
        return _manifest(path, *take_apart(data))
    try:
        document = json.loads(data)
        _check_version(path, document)
        is_respelt = to_the_byte and data != canonical(document) + b"\n"
        if document.pop("checksum") != checksum(canonical(document)):
            raise damaged(path, "does not match its checksum")
        if is_respelt:
            remedy = "the next commit writes it afresh"
            raise damaged(path, "has changed, though it still means the same", remedy)
        return _manifest(path, document, map(canonical, document["shards"]))
    except _MALFORMED as error:
        raise damaged(path, "is not a valid gallery manifest") from error


def _check_version(path: Path, head: dict[str, Any]) -> None:
    if head["format"] != FORMAT:
        raise ValueError
    if head["version"] > VERSION:
        raise GalleryError(
            f"{path} has format version {head['version']}, and this release reads up to "
            f"{VERSION}; upgrade gpusearch"
        )


def _manifest(path: Path, head: dict[str, Any], entries: Iterable[bytes]) -> Manifest:
    _check_version(path, head)
    layout, calibration = Layout(**head["layout"]), head.get("calibration")
    width = layout.row_bytes
    shards = tuple(_VALID.get((width, entry)) or _shard(entry, layout) for entry in entries)
    validate_head(head, [record.name for record in shards])
    make_room(len(shards) + len(head["indexes"]))  # Its reader opens them next.
    return Manifest(
        layout=layout,
        shard_rows=head["shard_rows"],
        generation=head["generation"],
        next_sequence=head["next_sequence"],
        shards=shards,
        indexes={kind: IndexRecord(**_fields(entry)) for kind, entry in head["indexes"].items()},
        calibration=CalibrationRecord(**calibration) if calibration else None,
        obsolete_shards=tuple(head.get("obsolete_shards", ())),
    )


def _shard(spelling: bytes, layout: Layout) -> ShardRecord:
    validate_shard(entry := json.loads(spelling), layout)
    record = ShardRecord(**_fields(entry))
    if record.spelling != spelling:
        raise ValueError
    _VALID[layout.row_bytes, record.spelling] = record
    return record


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    values = {name: tuple(value) if name == "deleted" else value for name, value in entry.items()}
    return values | {"datasets": {name: Extent(**at) for name, at in entry["datasets"].items()}}


def _entry(record: FileRecord) -> dict[str, Any]:
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    return values | {"datasets": {name: at._asdict() for name, at in record.datasets.items()}}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Commit: once this returns, the manifest is the gallery, also after a power cut."""
    head = {
        **vars(manifest),
        "format": FORMAT,
        "version": VERSION,
        "layout": manifest.layout.to_dict(),
        "indexes": {kind: _entry(record) for kind, record in manifest.indexes.items()},
    }
    if calibration := head.pop("calibration"):
        head["calibration"] = vars(calibration)
    if not manifest.obsolete_shards:
        del head["obsolete_shards"]
    shards, width = head.pop("shards"), manifest.layout.row_bytes
    validate_head(head, [record.name for record in shards])  # Or nothing could open it again.
    for record in shards:
        if (width, record.spelling) not in _VALID:
            validate_shard(_entry(record), manifest.layout)
    with files.stage_file(folder / MANIFEST_NAME) as temporary:
        assign_gallery_owner(temporary, folder / MANIFEST_NAME)
        temporary.write_bytes(assemble(head, (record.spelling for record in shards)))
