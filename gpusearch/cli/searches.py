"""Commands that compare irises."""

import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import gpusearch as gs
from gpusearch.cli import options, results, subjects
from gpusearch.cli.options import Device, Format
from gpusearch.cli.terminal import counted, notice, progress_bar


class Method(StrEnum):
    code = "code"
    sift = "sift"
    fsift = "fsift"


def identify(
    context: Context,
    gallery: options.GalleryPath,
    probes: options.Inputs,
    by: subjects.RankBy = subjects.By.template,
    fusion: subjects.Fusion = None,
    top: Annotated[
        int | None, Option(min=1, help="Candidates for each probe.  [default: 10]")
    ] = None,
    all_matches: Annotated[
        bool, Option("--all-matches", help="List every match, however many, and nothing else.")
    ] = False,
    fpir: Annotated[
        float | None, Option(help="How often a stranger may get any match.  [default: 0.001]")
    ] = None,
    threshold: options.Threshold = None,
    index: options.Index = None,
    shortlists: Annotated[
        Path | None, Option(metavar="FILE", help="Take shortlists from a CSV file of probe,id.")
    ] = None,
    penetration: options.Penetration = None,
    score: options.Score = None,
    norm: Annotated[
        options.Norm | None,
        Option(help="Score in deviations from the template's (z) or the probe's (t) impostors."),
    ] = None,
    max_shift: options.MaxShift = None,
    min_bits: options.MinBits = None,
    device: options.DeviceOption = Device.auto,
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    cluster: options.Cluster = None,
    output: options.FormatOption = Format.table,
    encoder: options.Encoder = None,
    id_prefix: options.IdPrefix = "",
    skip_failed: options.SkipFailed = False,
    rejects: options.Rejects = None,
) -> None:
    """Find each probe's closest templates or subjects in a gallery, and say which of them match."""
    from gpusearch.formats.failures import list_offered_ids
    from gpusearch.indexes.listed import ListedIndex
    from gpusearch.search.decisions import check_decision

    check_decision("--fpir", fpir, threshold, score)
    if all_matches and top is not None:
        raise gs.InputError("give either --top or --all-matches, not both")
    if index and shortlists:
        raise gs.InputError("give either --index or --shortlists, not both")
    opened = gs.Gallery.open(gallery)
    read = partial(read_probes, probes, opened.layout, encoder, id_prefix, skip_failed, rejects)
    k = None if all_matches else top or 10
    if by is subjects.By.subject:
        subjects.identify(context, opened, read, k=k)
        return
    if fusion is not None:
        raise gs.InputError("--fusion joins a subject's eyes; give --by subject too")
    listed_index = ListedIndex(shortlists) if shortlists else None
    templates, skipped = read()
    if listed_index:
        listed_index.check_probe_ids(list_offered_ids(templates, skipped))

    searcher = gs.Searcher(
        opened,
        device=device,
        score=score,
        max_shift=max_shift,
        min_bits=min_bits,
        threads=threads,
        memory_limit=memory_limit,
        cluster=cluster,
    )
    with searcher, progress_bar("Searching") as progress:
        started = time.perf_counter()
        found = searcher.identify(
            templates,
            k=k,
            fpir=fpir,
            threshold=threshold,
            index=listed_index or index,
            penetration=1 if shortlists and penetration is None else penetration,
            norm=norm and norm.value,
            progress=progress,
        )
        seconds = time.perf_counter() - started
    results.print_identification(found, output)
    compared = sum(ranking.compared for ranking in found) / len(found)
    share = f", {compared / len(opened):.2%} of them compared" if compared < len(opened) else ""
    matched = sum(bool(ranking.matches) for ranking in found)
    notice(
        f"{matched:,} of {counted(len(found), 'probe')} matched among "
        f"{counted(len(opened), 'template')}{share}, in {seconds:.2f} s on the {found.device}."
    )


def verify(
    a: Annotated[str, Argument(help="An image, or a file with one template.")],
    b: Annotated[str, Argument(help="Another.")],
    matcher: Annotated[
        Method, Option(help="The iris code, or Mehrotra's keypoints, which need two images.")
    ] = Method.code,
    fmr: Annotated[
        float | None, Option(help="How often a stranger may match.  [default: 1e-6]")
    ] = None,
    threshold: options.Threshold = None,
    gallery: Annotated[
        Path | None,
        Option(help="Take the threshold from this gallery's model, not the encoder's prior."),
    ] = None,
    score: options.Score = None,
    max_shift: options.MaxShift = None,
    min_bits: options.MinBits = None,
    output: options.FormatOption = Format.table,
    encoder: options.Encoder = None,
) -> None:
    """Compare two irises."""
    if matcher is not Method.code:
        code_options = fmr, threshold, gallery, score, max_shift, min_bits, encoder
        if any(value is not None for value in code_options):
            raise gs.InputError(f"--matcher {matcher} takes no option but --format")
        _verify_keypoints(a, b, matcher, output)
        return
    if gallery is not None and threshold is not None:
        raise gs.InputError("give either --gallery or --threshold, not both")
    both = gs.read_templates([a, b], encoder=encoder)
    if len(both) != 2:
        raise gs.InputError(f"{a} and {b} hold {len(both):,} templates, not one each; try identify")
    first, second = both
    matcher_options: dict[str, Any] = {"score": score, "max_shift": max_shift, "min_bits": min_bits}
    if gallery is None:
        result = gs.compare(first, second, fmr=fmr, threshold=threshold, **matcher_options)
    else:
        with gs.Searcher(gallery, device="cpu", **matcher_options) as searcher:
            result = gs.compare(first, second, fmr=fmr, searcher=searcher)
    results.print_comparison(a, b, result, output)
    if not result.comparable:
        notice("Not comparable: at every shift, too few bits are usable in both.")


def read_probes(
    inputs: list[str],
    layout: "gs.Layout",
    encoder: str | None,
    id_prefix: str,
    skip_failed: bool,
    rejects: Path | None,
) -> tuple["gs.Templates", list[gs.Rejection]]:
    """Return the probes, which carry their encoded files' failures, and the skipped inputs."""
    from gpusearch.formats import accepted
    from gpusearch.formats.failures import concatenate_batches

    with options.listing_rejections(rejects) as skipped, progress_bar("Reading") as progress:
        stream = gs.stream_templates(
            inputs, encoder=encoder, id_prefix=id_prefix, progress=progress
        )
        batches = accepted(stream, layout=layout, skipped=skipped if skip_failed else None)
        return concatenate_batches(list(batches)), skipped


def _verify_keypoints(a: str, b: str, matcher: str, output: Format) -> None:
    from gpusearch import imaging

    images = []
    for path in a, b:
        try:
            images.append(imaging.read_image(path, allow_preview=False))
            imaging.segment(images[-1])  # So that a failure names its file.
        except gs.InputError as error:
            raise gs.RejectedError([gs.Rejection(path, str(error))]) from error
    result = imaging.match_keypoints(*images, matcher=str(matcher))
    record = {"a": a, "b": b, **vars(result), "match": result.is_match, "device": "cpu"}
    results.print_record(record, output)
