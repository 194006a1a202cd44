"""Commands that measure searches."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import gpusearch as gs
from gpusearch.cli import options, subjects
from gpusearch.cli.conflicts import reject_dependent_options
from gpusearch.cli.options import Device
from gpusearch.cli.searches import read_probes
from gpusearch.cli.terminal import notice, print_table, progress_bar, say


def evaluate(
    context: Context,
    gallery: options.GalleryPath,
    probes: options.Inputs,
    by: subjects.EvaluateBy = subjects.By.template,
    index: options.Indexes = None,
    shortlists: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Repeatable: a CSV file of probe,id[,score or distance]."),
    ] = None,
    penetration: Annotated[
        list[float] | None,
        Option(help="Repeatable: a shortlist's share of the gallery.  [default: up to five]"),
    ] = None,
    max_bin_miss: Annotated[
        float, Option(min=0, max=1, help="Name the fastest setting within this bin-miss rate.")
    ] = 0.01,
    top: Annotated[int, Option(min=1, help="The last rank of the CMC curve.")] = 10,
    out: options.ReportFolder = Path("evaluation"),
    enroll_rejects: Annotated[
        Path | None,
        Option(metavar="FILE", help="What `enroll --rejects` wrote, or the encoded file enrolled."),
    ] = None,
    accuracy: Annotated[
        bool, Option(help="Study all pairs: error rates, distributions, worst cases and aging.")
    ] = True,
    impostor_scores: Annotated[
        int, Option(min=0, help="The most that the score files hold; more are sampled.")
    ] = 1_000_000,
    seed: Annotated[int, Option(min=0, help="Draws that sample, and the bootstrap.")] = 0,
    score: options.Score = None,
    max_shift: options.MaxShift = None,
    min_bits: options.MinBits = None,
    device: options.DeviceOption = Device.auto,
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    cluster: options.Cluster = None,
    encoder: options.Encoder = None,
    id_prefix: options.IdPrefix = "",
    skip_failed: options.SkipFailed = False,
    rejects: options.Rejects = None,
) -> None:
    """Measure accuracy, and any indexes, on labelled probes, and write a report."""
    from gpusearch.evaluation import output, wording
    from gpusearch.evaluation.accuracy.failures import read_rejects
    from gpusearch.evaluation.sections import headline
    from gpusearch.indexes.listed import ListedIndex
    from gpusearch.reports.folders import REPORT

    opened = gs.Gallery.open(gallery)
    read = partial(read_probes, probes, opened.layout, encoder, id_prefix, skip_failed, rejects)
    if by is subjects.By.subject:
        subjects.evaluate(context, opened, read, out)
        return
    if not accuracy:
        reject_dependent_options(
            context, ["impostor_scores", "seed", "enroll_rejects"], "--accuracy"
        )
    if not (index or shortlists):
        reject_dependent_options(context, ["max_bin_miss"], "--index or --shortlists")
    output.check_folder(out)  # Encoding images may be the longest part.
    unenrolled = read_rejects(enroll_rejects) if enroll_rejects else None
    indexes: list[str | gs.Index] = [*(index or []), *map(ListedIndex, shortlists or [])]
    templates, skipped = read()

    with progress_bar("Evaluating") as progress:
        evaluation = gs.evaluate(
            opened,
            templates,
            indexes,
            penetrations=penetration,
            max_bin_miss=max_bin_miss,
            ranks=top,
            out=out,
            failed=skipped,
            failed_enrolments=unenrolled,
            accuracy=accuracy,
            impostor_scores=impostor_scores,
            seed=seed,
            device=device,
            score=score,
            max_shift=max_shift,
            min_bits=min_bits,
            threads=threads,
            memory_limit=memory_limit,
            cluster=cluster,
            progress=progress,
        )
    tables = [headline.table(evaluation.accuracy)] if evaluation.accuracy else []
    for table in *tables, wording.settings_table(evaluation), wording.methods_table(evaluation):
        print_table(*table, left=table.header[:1])
        print()
    say(f"Probes: {wording.probe_counts(evaluation)}.")
    for line in *headline.caveats(evaluation), wording.verdict(evaluation):
        say(line)
    notice(f"Wrote {out / REPORT}, with its figures as JSON and CSV beside it.")
