"""Enrolled templates on the disk: immutable shards, and a manifest that commits them."""

from gpusearch.gallery.enrolment import Enrolment
from gpusearch.gallery.gallery import Gallery
from gpusearch.gallery.info import GalleryInfo
from gpusearch.gallery.snapshot import Snapshot

__all__ = ["Enrolment", "Gallery", "GalleryInfo", "Snapshot"]
