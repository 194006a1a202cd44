"""Commands that make synthetic data, for trying gpusearch without any eyes."""

import shlex
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gpusearch as gs
from gpusearch.cli import options, results
from gpusearch.cli.galleries import enroll, tracked
from gpusearch.cli.options import Device
from gpusearch.cli.terminal import counted, notice, progress_bar
from gpusearch.text import printable


class Length(StrEnum):
    short = "short"
    long = "long"


LengthOption = Annotated[Length, Option(help="short has 2,048 bits and long 16,384.")]


def synth(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    count: Annotated[
        int | None, Option(min=1, help="Eyes in the gallery.  [default: 10,000, or 20 as images]")
    ] = None,
    probes: Annotated[
        int | None, Option(min=1, help="Mated probes, and as many strangers.  [default: 100]")
    ] = None,
    images: Annotated[bool, Option("--images", help="Draw eye images instead of codes.")] = False,
    layout: LengthOption = Length.short,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same eyes.")] = 0,
    masks: Annotated[bool, Option(help="Hide eyelids and reflections.")] = True,
) -> None:
    """Write a synthetic gallery, mated probes and strangers."""
    count = count or (20 if images else 10_000)
    if probes and probes > count:
        notice(f"--probes is {probes:,}, but --count allows only {counted(count, 'mated probe')}.")
    probes = probes or 100
    if not images:
        with _filling(folder):
            _build(folder, gs.Population(layout, seed=seed, masked=masks), count, probes)
        print(f"Enrolled {counted(count, 'synthetic template')}.")
    elif layout is Length.short and masks:
        with _filling(folder):
            _draw(folder, count, min(probes, count), seed)
    else:
        raise gs.InputError("--layout and --no-masks are for codes, not --images")
    _suggest(folder, ".csv" if images else ".h5")


def demo(
    count: Annotated[int, Option(min=1, help="Templates in the gallery.")] = 1_000_000,
    layout: LengthOption = Length.short,
    device: options.DeviceOption = Device.auto,
    keep: Annotated[Path | None, Option(metavar="DIR", help="Leave the data here.")] = None,
) -> None:
    """Build a synthetic gallery, search it, and show the results and the speed."""
    with nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="gpusearch-") as folder:
        started = time.perf_counter()
        with _filling(path := Path(folder)):
            gallery, mates, strangers = _build(path, gs.Population(layout), count, probes=200)
        print(
            f"Enrolled {counted(count, 'synthetic template')} of {gallery.layout.bits:,} bits "
            f"in {time.perf_counter() - started:.1f} s.\n"
        )
        with gs.Searcher(gallery, device=device) as searcher:
            _show_off(searcher, mates, strangers)
        del gallery, searcher  # Windows cannot remove files that are mapped.
    if keep:
        _suggest(keep, ".h5")


def _show_off(searcher: "gs.Searcher", mates: "gs.Templates", strangers: "gs.Templates") -> None:
    sample = gs.Templates.concatenate([mates[:2], strangers[:1]])
    print("Two new samples of enrolled eyes, and a stranger:\n")
    results.print_rankings(searcher.identify(sample, k=3))

    with progress_bar("Searching") as progress:
        started = time.perf_counter()
        found = searcher.identify(gs.Templates.concatenate([mates, strangers]), progress=progress)
        seconds = time.perf_counter() - started
    latencies = []
    for probe in strangers[:9]:
        started = time.perf_counter()
        searcher.identify(probe)
        latencies.append(time.perf_counter() - started)

    mated = zip(found, mates.subjects, strict=False)
    firsts = [ranking[0] for ranking, subject in mated if ranking[0].subject == subject]
    accepted = sum(candidate.is_match for candidate in firsts)
    false_matches = sum(bool(ranking.matches) for ranking in found[len(mates) :])
    rate = len(found) * found[0].compared / seconds / 1e6
    print(
        f"\nMates:      {len(firsts)} of {len(mates)} ranked first, {accepted} accepted\n"
        f"Strangers:  {false_matches} of {len(strangers)} accepted (the aim is 1 in 1,000)\n"
        f"One probe:  {1000 * statistics.median(latencies):.1f} ms on the {found.device}\n"
        f"{len(found)} probes: {rate:,.1f} million comparisons a second, "
        f"each over {len(searcher.matcher.shifts)} shifts"
    )


def _build(
    folder: Path, population: "gs.Population", count: int, probes: int
) -> tuple["gs.Gallery", "gs.Templates", "gs.Templates"]:
    with progress_bar("Enrolling") as progress:
        batches = tracked(population.stream(count), count, progress)
        gs.Gallery.create_with(folder / "gallery", batches, layout=population.layout)
    mated = min(probes, count)
    mates = population.templates([count * index // mated for index in range(mated)], sample=1)
    strangers = population.templates(range(count, count + probes), sample=1)
    gs.write_templates(folder / "mates.h5", mates)
    gs.write_templates(folder / "strangers.h5", strangers)
    return gs.Gallery.open(folder / "gallery"), mates, strangers


def _draw(folder: Path, count: int, probes: int, seed: int) -> None:
    from gpusearch.formats.datasets import Sample, write_manifest
    from gpusearch.formats.images import write_png
    from gpusearch.imaging import synthetic_eye
    from gpusearch.parallel import parallel_map

    def draw(part: str, eye: int) -> Sample:
        sample = int(part != "enrolled")
        path = folder / part / f"eye-{eye}-{sample}.png"
        write_png(path, synthetic_eye(seed << 32 | eye, sample).image)
        return Sample(path.stem, path, f"eye-{eye}", "")

    parts = {
        "enrolled": range(count),
        "mates": range(probes),
        "strangers": range(count, count + probes),
    }
    for part, eyes in parts.items():
        (folder / part).mkdir(parents=True)
        samples = []
        with progress_bar(f"Drawing {part}") as progress:
            for sample in parallel_map(partial(draw, part), eyes):
                samples.append(sample)
                progress(len(samples) / len(eyes))
        write_manifest(folder / f"{part}.csv", samples)
    enroll(folder / "gallery", [str(folder / "enrolled.csv")], skip_failed=True)


@contextmanager
def _filling(folder: Path) -> Iterator[None]:
    """Take a new or empty folder, and leave it so unless the block succeeds."""
    from gpusearch.outputs import check_output_directory

    check_output_directory(folder)
    if any(folder.glob("*")):
        raise gs.InputError(f"{folder} is not empty; name a new folder")
    is_new = not folder.exists(follow_symlinks=False)
    try:
        yield
    except BaseException:
        for path in [folder] if is_new else list(folder.glob("*")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        raise


def _suggest(folder: Path, suffix: str) -> None:
    gallery, mates, strangers = (
        printable(shlex.quote(str(folder / name)))
        for name in ("gallery", f"mates{suffix}", f"strangers{suffix}")
    )
    print(
        f"\nTry:\n  gpusearch info {gallery}\n"
        f"  gpusearch identify {gallery} {mates} --top 1\n"
        f"  gpusearch identify {gallery} {strangers} --all-matches --format csv"
    )
