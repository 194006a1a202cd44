"""One eye under two names: finding it in a gallery, and keeping it out of one."""

from gpusearch.duplicates.results import DuplicateGroup, DuplicatePair, Duplicates
from gpusearch.duplicates.screen import DuplicateScreen
from gpusearch.duplicates.sweep import find_duplicates

__all__ = ["DuplicateGroup", "DuplicatePair", "DuplicateScreen", "Duplicates", "find_duplicates"]
