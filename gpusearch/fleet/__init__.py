"""Many devices that answer as one: who holds which rows, and what is streamed for lack of room."""

from gpusearch.fleet.fleet import Fleet
from gpusearch.fleet.local import open_fleet
from gpusearch.fleet.query import Query
from gpusearch.fleet.source import Source

__all__ = ["Fleet", "Query", "Source", "open_fleet"]
