"""How much memory there is, and how users name an amount of it."""

import math
import re
from collections.abc import Iterator
from numbers import Real
from pathlib import Path

from gpusearch.errors import InputError

_ROOT = Path("/")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?))?(B?)")


def parse_size(name: str, size: int | str) -> int:
    """Bytes, from their number or from text such as 8GB, 1.5 GiB or 500M."""
    if isinstance(size, Real) and not isinstance(size, bool) and 1 <= size < math.inf:
        return int(size)
    if isinstance(size, str) and (found := _SIZE.fullmatch(size.strip().upper())):
        number, prefix, is_binary, unit = found.groups()
        count = int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " "))
        if count >= (1 if prefix or unit else 10_000):  # A bare 8 or 4096 was not meant as bytes.
            return count
    raise InputError(f"{name} must be a size with its unit, such as 8GB or 500MB, not {size!r:.40}")


def total_bytes() -> int | None:
    """The machine's memory, or its container's if that is less. Only Linux tells."""
    if not (machine := _figures("proc/meminfo")):
        return None
    return min([machine["MemTotal"] << 10, *(limit for limit, _ in _containers())])


def spare_bytes() -> int:
    """What a search may take for speed alone: half of any container and of the machine stays free.

    Only Linux tells. Elsewhere there is none to spare.
    """
    if not (machine := _figures("proc/meminfo")):
        return 0
    spare = (machine.get("MemAvailable", 0) - machine["MemTotal"] // 2) << 10
    return max(min([spare, *(limit // 2 - used for limit, used in _containers())]), 0)


def _containers() -> Iterator[tuple[int, int]]:
    """Each limit that a control group sets on this process, and what that group has allocated."""
    for controllers, path in re.findall(r"^\d+:(.*?):/(.*)", _text("proc/self/cgroup"), re.M):
        if controllers and "memory" not in controllers.split(","):
            continue
        for group in Path(path), *Path(path).parents:
            folder = Path("sys/fs/cgroup", controllers, group)
            used = _figures(folder / "memory.stat")
            for name in "memory.max", "memory.high", "memory.limit_in_bytes":  # The last is v1's.
                if (limit := _text(folder / name).strip()).isdecimal():
                    yield int(limit), used.get("anon", used.get("total_rss", 0))


def _figures(path: Path | str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _text(path), re.M)}


def _text(path: Path | str) -> str:
    try:
        return (_ROOT / path).read_text()
    except OSError:
        return ""
