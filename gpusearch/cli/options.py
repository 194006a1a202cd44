"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpusearch import files
from gpusearch.cli.terminal import counted, notice, print_rejections
from gpusearch.errors import InputError, RejectedError, Rejection
from gpusearch.memory import parse_size
from gpusearch.text import write_csv


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"
    reference = "reference"


class Rule(StrEnum):
    sqrt = "sqrt"
    raw = "raw"
    linear = "linear"
    hybrid = "hybrid"


class Norm(StrEnum):
    z = "z"
    t = "t"


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def _checked_size(size: str | None) -> str | None:
    """Checked here, to fail before hours of encoding and under the option's own name."""
    if size is not None and parse_size("--memory-limit", size) < 10**8:
        notice("The program and its libraries take about 100 MB, whatever --memory-limit says.")
    return size


GalleryPath = Annotated[Path, Argument(metavar="GALLERY", help="The gallery's folder.")]
# Strings, not paths: a default id is the path exactly as it was typed.
Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Images, template files, folders, manifests.")
]
Encoder = Annotated[
    str | None, Option(metavar="NAME", help="The encoder of files that do not reveal theirs.")
]
IdPrefix = Annotated[str, Option(metavar="TEXT", help="Put this before every id.")]
SkipFailed = Annotated[
    bool, Option("--skip-failed", help="Go on with the good inputs, and list the others.")
]
Rejects = Annotated[
    Path | None, Option(metavar="FILE", help="List the inputs at fault in this CSV file.")
]
ReportFolder = Annotated[Path, Option(metavar="DIR", help="The report's folder.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")]
DeviceOption = Annotated[
    Device, Option(help="auto takes the GPUs if they work; reference is slow, plain NumPy.")
]
FormatOption = Annotated[Format, Option("--format", help="How to print the result.")]
Score = Annotated[Rule | None, Option(help="The scoring rule.  [default: sqrt]")]
MaxShift = Annotated[
    int | None, Option(min=0, help="Columns of rotation each way.  [default: the encoder's]")
]
MinBits = Annotated[
    int | None, Option(min=1, help="The least overlap to score.  [default: a tenth of the code]")
]
Threshold = Annotated[
    float | None, Option(help="A score of at most this matches. Needs --score as well.")
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads.  [default: all cores]")]
MemoryLimit = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        callback=_checked_size,
        help="Such as 8GB, for this process and for each card. The rest is streamed.",
    ),
]
Cluster = Annotated[
    str | None, Option(metavar="ADDRESS", help="Search on this Ray cluster: HOST:PORT of its head.")
]

_INDEXES = "auto, keypoints, patches, sketch, kdtree, kdbtree, rtree or module:Class"
Index = Annotated[str | None, Option(metavar="KIND", help=f"Compare only a shortlist: {_INDEXES}.")]
Indexes = Annotated[list[str] | None, Option(metavar="KIND", help=f"Repeatable: {_INDEXES}.")]
Penetration = Annotated[
    float | None, Option(help="A shortlist's share of the gallery.  [default: 0.01]")
]

_REJECTS_HEADER = "input", "reason"


def _lists_rejects(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip() in (",".join(_REJECTS_HEADER).encode(), b"")


@contextmanager
def listing_rejections(rejects: Path | None) -> Iterator[list[Rejection]]:
    """Yield a list for skipped inputs. Reports them, or those that made the block fail."""
    skipped: list[Rejection] = []
    if rejects is None:
        yield skipped
        print_rejections("Skipped", skipped)
        return
    files.check_replaceable(rejects, overwrite=True)  # Reading a pipe would block.
    if rejects.exists() and not _lists_rejects(rejects):
        raise InputError(f"{rejects} is not a list of rejects; give --rejects another name")
    failure = None
    # Opened first, so that a bad path stops the command before it changes anything.
    with files.replacing(rejects) as temporary:
        try:
            yield skipped
        except RejectedError as error:
            failure = error
        with temporary.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, _REJECTS_HEADER, failure.rejections if failure else skipped)
    if failure:
        faults = counted(len(failure.rejections), "input")
        raise InputError(f"nothing was done; {rejects} lists the {faults} at fault")
    if skipped:
        notice(f"Skipped {counted(len(skipped), 'input')}: see {rejects}.")
