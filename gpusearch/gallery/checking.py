"""Verifying a whole gallery, and not only what a search reads."""

from pathlib import Path

from gpusearch.errors import CorruptGalleryError, Rejection
from gpusearch.gallery.arrayfile import ArrayFile
from gpusearch.gallery.manifest import (
    FileRecord,
    ShardRecord,
    parse_manifest,
    read_manifest,
    read_manifest_bytes,
)
from gpusearch.gallery.shard import Shard
from gpusearch.gallery.sweeping import describe_unlisted_shard, find_unlisted_shards
from gpusearch.parallel import parallel_map
from gpusearch.texture import find_textureless_rows


def check(folder: Path) -> list[Rejection]:
    """See `Gallery.check`."""

    def check_file(record: FileRecord) -> tuple[str, list[Rejection]]:
        """Return the file's error message, which may be empty, and its textureless templates."""
        try:
            (file := ArrayFile(folder, record)).read_all()
        except FileNotFoundError:
            # A writer may have merged it away since the manifest was read.
            is_listed = any(record.name == other.name for other in read_manifest(folder).files)
            return str(record.damaged(folder, "is missing")) if is_listed else "", []
        except CorruptGalleryError as error:
            return str(error), []
        if not isinstance(record, ShardRecord):
            return "", []
        templates = Shard.of(file, manifest.layout).templates(("codes", "masks", "ids"))
        rejections, deleted_rows = find_textureless_rows(templates), set(record.deleted)
        return "", [rejection for row, rejection in rejections.items() if row not in deleted_rows]

    manifest = parse_manifest(folder, read_manifest_bytes(folder), to_the_byte=True)
    results = list(parallel_map(check_file, manifest.files))
    error_messages = [message for message, _ in results if message]
    error_messages += map(describe_unlisted_shard, find_unlisted_shards(folder, manifest))
    if error_messages:
        raise CorruptGalleryError("\n".join(error_messages))
    return [rejection for _, rejections in results for rejection in rejections]
