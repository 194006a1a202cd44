"""A gallery in a few figures."""

from dataclasses import dataclass

from gpusearch.gallery.manifest import VERSION
from gpusearch.gallery.snapshot import Snapshot
from gpusearch.layout import Layout


@dataclass(frozen=True)
class GalleryInfo:
    layout: Layout
    templates: int
    deleted: int  # Hidden, but not yet erased by `compact`.
    shards: int
    bytes: int  # Of the shards.
    indexes: tuple[str, ...]
    generation: int
    format_version: int
    calibrated_on: int | None = None  # How many templates there were, if a calibration is stored.


def describe(snapshot: Snapshot) -> GalleryInfo:
    manifest = snapshot.manifest
    return GalleryInfo(
        layout=manifest.layout,
        templates=len(snapshot),
        deleted=len(snapshot.deleted),
        shards=len(snapshot.shards),
        bytes=sum(record.size for record in manifest.shards),
        indexes=tuple(manifest.indexes),
        generation=manifest.generation,
        format_version=VERSION,
        calibrated_on=manifest.calibration.templates if manifest.calibration else None,
    )
