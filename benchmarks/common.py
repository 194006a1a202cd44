"""What the benchmarks share: synthetic galleries, fair timing, and a check of what was timed."""

import argparse
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import gpusearch as gs
from gpusearch.parallel import core_count
from gpusearch.synthetic import LAYOUTS


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=1_000_000, help="templates in the gallery")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--threads", type=int, default=core_count())
    parser.add_argument("--keep", type=Path, help="a folder in which galleries are kept and reused")
    return parser


def hardware(threads: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return f"{model[1] if model else platform.processor()}, {threads} threads"


@contextmanager
def synthetic_gallery(layout: str, count: int, keep: Path | None) -> Iterator[gs.Gallery]:
    with nullcontext(keep) if keep else tempfile.TemporaryDirectory() as folder:
        eyes = gs.Population(layout)
        path = Path(folder, f"{layout}-{count}")
        gallery = gs.Gallery.create(path, layout=eyes.layout, exist_ok=True)
        if len(gallery) != count:
            gallery.enroll(eyes.stream(count))
        yield gallery


def with_kernel(gallery: gs.Gallery, threads: int, *, edge_scan: bool) -> gs.Searcher:
    """A searcher that keeps to one of the CPU's kernels."""
    from gpusearch.backends import cpu

    with mock.patch.object(cpu, "CpuBackend", partial(cpu.CpuBackend, edge_scan=edge_scan)):
        return gs.Searcher(gallery, device="cpu", threads=threads)


def mates(layout: str, count: int, probes: int) -> gs.Templates:
    """New samples of eyes from all over the gallery, the last one first."""
    eyes = [count - 1 - index * count // probes for index in range(probes)]
    return gs.Population(layout).templates(eyes, sample=1)


def race(*contestants: Callable[[], object], seconds: float = 5, rounds: int = 3) -> list[float]:
    """Median seconds of each. They take turns, so that a noisy moment hits them alike."""
    laps: list[list[float]] = [[] for _ in contestants]
    deadline = time.perf_counter() + seconds
    while len(laps[0]) < rounds or time.perf_counter() < deadline:
        for contestant, times in zip(contestants, laps, strict=True):
            started = time.perf_counter()
            contestant()
            times.append(time.perf_counter() - started)
    return [statistics.median(times) for times in laps]


def check_answers(layout: str, probes: gs.Templates, found: gs.Identification) -> None:
    """Score each candidate again with the reference, and see that no closer mate was missed."""
    eyes = gs.Population(layout)

    def enrolled(subject: str | None) -> gs.Templates:
        return eyes.templates([int(str(subject).removeprefix("eye-"))])

    for probe, ranking in zip(probes, found, strict=True):
        for candidate in ranking[:10]:
            again = gs.compare(probe, enrolled(candidate.subject))
            assert (again.score, again.shift) == (candidate.score, candidate.shift)
        mate = gs.compare(probe, enrolled(probe.subjects[0]))
        assert mate.score is not None
        assert ranking[0].score <= mate.score
