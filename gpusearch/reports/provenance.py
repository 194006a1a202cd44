"""What a report records of its run, so that it can be repeated."""

import datetime
import platform
from importlib import metadata

import gpusearch

_LIBRARIES = "numpy", "numba", "scipy", "faiss-cpu", "cupy-cuda12x", "cupy-cuda13x"


def versions() -> dict[str, str]:
    found = {name: d.version for name in _LIBRARIES for d in metadata.distributions(name=name)}
    return {"gpusearch": gpusearch.__version__, "python": platform.python_version(), **found}


def system() -> str:
    return f"{platform.system()} {platform.machine()}"


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
