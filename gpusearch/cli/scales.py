"""The command `scale`."""

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import gpusearch as gs
from gpusearch.cli import options
from gpusearch.cli.searches import read_probes
from gpusearch.cli.terminal import counted, notice, print_table, say
from gpusearch.cli.trials import Length

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9}
_THOUSANDS = re.compile(r"\d(,\d{3})+")  # As a list, it would begin with a size below 10.
_COMMA_ERROR = "commas set values apart, so write 10,000 as 10000 or 10k"


def scale(
    gallery: Annotated[
        Path | None,
        Argument(metavar="GALLERY", help="Take nested subsets of this, not synthetic eyes."),
    ] = None,
    probes: Annotated[
        list[str] | None, Argument(metavar="PROBE", help="Its labelled mates and strangers.")
    ] = None,
    out: options.ReportFolder = Path("scale"),
    size: Annotated[
        list[str] | None,
        Option(
            metavar="N,...",
            help="Gallery sizes.  [default: 10k,100k,1M; or 1%, 10% and all of GALLERY]",
        ),
    ] = None,
    device: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="auto, cpu or gpu.  [default: auto]")
    ] = None,
    index: options.Indexes = None,
    penetration: Annotated[
        list[str] | None,
        Option(metavar="P,...", help="A shortlist's share of the gallery.  [default: 0.01]"),
    ] = None,
    batch: Annotated[
        list[str] | None, Option(metavar="N,...", help="Probes in one search.  [default: 1,32]")
    ] = None,
    max_shift: Annotated[
        list[str] | None,
        Option(metavar="N,...", help="Columns of rotation each way.  [default: the encoder's]"),
    ] = None,
    fpir: Annotated[float, Option(help="The rate that thresholds are set for.")] = 0.001,
    seconds: Annotated[float, Option(help="About how long each timing lasts.")] = 10,
    layout: Annotated[Length | None, Option(help="Of synthetic eyes.  [default: short]")] = None,
    seed: Annotated[int | None, Option(min=0, help="Of synthetic eyes.  [default: 0]")] = None,
    mates: Annotated[
        int | None,
        Option(min=1, help="Synthetic mated probes, and as many strangers.  [default: 1,000]"),
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Leave the synthetic gallery in DIR.")] = False,
    score: options.Score = None,
    min_bits: options.MinBits = None,
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    cluster: options.Cluster = None,
    encoder: options.Encoder = None,
    id_prefix: options.IdPrefix = "",
    skip_failed: options.SkipFailed = False,
    rejects: options.Rejects = None,
) -> None:
    """Measure speed, memory and errors as a gallery grows, and write a report. It resumes."""
    from gpusearch.outputs import is_within
    from gpusearch.reports.folders import REPORT
    from gpusearch.scaling import wording
    from gpusearch.scaling.journal import Journal

    if any(map(_THOUSANDS.fullmatch, size or ())):
        raise BadParameter(_COMMA_ERROR, param_hint="--size")
    sizes, batches = _listed("--size", size, _count), _listed("--batch", batch, _count)
    devices = _listed("--device", device, options.Device)
    shares = _listed("--penetration", penetration, float)
    shifts = _listed("--max-shift", max_shift, int)
    Journal(out)  # Refuses a folder in use. Encoding images may be the longest part.
    if rejects and is_within(rejects, out):
        raise gs.InputError(f"--rejects {rejects} is inside --out {out}; give it another path")
    templates, skipped = None, list[gs.Rejection]()
    if gallery and probes:
        enrolled = gs.Gallery.open(gallery).layout
        templates, skipped = read_probes(probes, enrolled, encoder, id_prefix, skip_failed, rejects)
    elif encoder or id_prefix or skip_failed or rejects:
        raise gs.InputError(
            "--encoder, --id-prefix, --skip-failed and --rejects are for reading probes; "
            "give a GALLERY and its PROBE files, or leave them out"
        )

    result = gs.scale(
        out,
        gallery=gallery,
        probes=templates,
        sizes=sizes,
        devices=devices,
        indexes=index or (),
        penetrations=shares,
        batches=batches,
        max_shifts=shifts,
        layout=layout,
        seed=seed,
        mates=mates,
        fpir=fpir,
        seconds=seconds,
        score=score,
        min_bits=min_bits,
        threads=threads,
        memory_limit=memory_limit,
        cluster=cluster,
        keep=keep,
        failed=skipped,
    )
    for table, note in wording.tables(result).values():
        print_table(*table, left=table.header[:1])
        say(note)
        print()
    for line in *wording.caveats(result), *wording.verdicts(result):
        say(line)
    notice(f"Wrote {out / REPORT}, with its figures as JSON, CSV and SVG beside it.")
    if result.failures:
        raise gs.InputError(
            f"{counted(len(result.failures), 'trial')} failed; the same command tries them again"
        )


def _listed[Value](
    option: str, given: list[str] | None, parse: Callable[[str], Value]
) -> list[Value] | None:
    """The values of an option that may be repeated, and may list several with commas."""
    values = []
    for item in ",".join(given).split(",") if given else ():
        try:
            values.append(parse(item.strip()))
        except (ValueError, ArithmeticError):
            raise BadParameter(f"{item!r} is not one of its values", param_hint=option) from None
    return values or None


def _count(text: str) -> int:
    """Such as 500, 10k, 2.5M or 1e6."""
    if re.fullmatch(r"0\d\d", text):
        raise BadParameter(_COMMA_ERROR)
    multiple = _MULTIPLES.get(text[-1:].lower())
    count = Decimal(text[:-1]) * multiple if multiple else Decimal(text)
    if count % 1:
        raise ValueError
    return int(count)
