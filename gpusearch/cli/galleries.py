"""Commands that build a gallery and look after it."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import gpusearch as gs
from gpusearch.cli import options
from gpusearch.cli.duplicates import duplicate_screen
from gpusearch.cli.options import Device, Format
from gpusearch.cli.terminal import counted, notice, progress_bar, say
from gpusearch.text import write_csv

if TYPE_CHECKING:
    from gpusearch.templates import Stream


def enroll(
    gallery: options.GalleryPath,
    inputs: options.Inputs,
    encoder: options.Encoder = None,
    id_prefix: options.IdPrefix = "",
    min_bits: Annotated[
        int | None,
        Option(
            min=0,
            help="Minimum number of usable bits. 0 also accepts codes with no iris texture.  "
            "[default: a tenth of the code]",
        ),
    ] = None,
    skip_failed: options.SkipFailed = False,
    rejects: options.Rejects = None,
    reject_duplicates: Annotated[
        bool,
        Option(
            "--reject-duplicates",
            help="Refuse a template that matches another subject's, enrolled or among the inputs. "
            "The options below are for this check.",
        ),
    ] = False,
    false_alarm: Annotated[
        float | None,
        Option(help="The chance that clean inputs have any refused.  [default: 0.001]"),
    ] = None,
    threshold: options.Threshold = None,
    score: options.Score = None,
    max_shift: options.MaxShift = None,
    device: options.DeviceOption = Device.auto,
    threads: options.Threads = None,
) -> None:
    """Add images or templates to a gallery, made if need be. Takes all inputs or none."""
    matching: dict[str, Any] = {
        "false_alarm": false_alarm,
        "threshold": threshold,
        "score": score,
        "max_shift": max_shift,
        "device": None if device is Device.auto else device,
        "threads": threads,
    }
    given = {name: value for name, value in matching.items() if value is not None}
    if given and not reject_duplicates:
        option = next(iter(given)).replace("_", "-")
        raise gs.InputError(f"--{option} is for the duplicate check; add --reject-duplicates")
    # The bar for reading makes way for the screen's.
    with options.listing_rejections(rejects) as skipped, ExitStack() as reading:
        screen = duplicate_screen(given, reading.close) if reject_duplicates else None
        progress = reading.enter_context(progress_bar("Enrolling"))
        stream = gs.stream_templates(
            inputs, encoder=encoder, id_prefix=id_prefix, progress=progress
        )
        if rejects:
            stream = _collect_stored_failures(stream, skipped)
        # The first template gives a new gallery its layout.
        is_new = not gs.Gallery.exists(gallery)
        layout, items = (
            _first_layout(stream) if is_new else (gs.Gallery.open(gallery).layout, stream)
        )
        outcome = gs.Gallery.create_with(
            gallery, items, layout=layout, skip_failed=skip_failed, min_bits=min_bits, screen=screen
        )
        if not outcome.added + outcome.unchanged:
            raise gs.RejectedError(outcome.rejected)
        skipped += outcome.rejected
    repeats = f" and found {outcome.unchanged:,} already there" if outcome.unchanged else ""
    added = counted(outcome.added, "template")
    say(f"Enrolled {added}{repeats}. {gallery} holds {len(gs.Gallery.open(gallery)):,}.")


def _collect_stored_failures(
    stream: "Stream", failures: list[gs.Rejection]
) -> Iterator["gs.Templates | gs.Rejection"]:
    """Yield `stream`, and add its encoded files' failures to `failures`: they failed to enrol."""
    from gpusearch.formats.failures import get_failures

    for item in stream:
        if isinstance(item, gs.Templates):
            failures.extend(get_failures(item))
        yield item


def _first_layout(stream: "Stream") -> tuple["gs.Layout", "Stream"]:
    """Return a new gallery's layout, and the stream. Chance must not decide between two layouts."""
    items, head = iter(stream), list[gs.Rejection]()
    for first in items:
        if isinstance(first, gs.Templates):
            break
        head.append(first)
    else:
        raise gs.RejectedError(head)

    def checked() -> "Stream":
        faults, is_mixed = head, False
        yield from head
        yield first
        for item in items:
            if isinstance(item, gs.Templates) and (problem := first.layout.mismatch(item.layout)):
                item, is_mixed = gs.Rejection(item.name, f"unlike {first.name}, {problem}"), True
            if isinstance(item, gs.Rejection):
                faults.append(item)
            yield item
        if is_mixed:
            raise gs.RejectedError(faults)

    return first.layout, checked()


def info(gallery: options.GalleryPath, output: options.FormatOption = Format.table) -> None:
    """Show a gallery's size and layout, and its indexes and calibration."""
    facts = vars(gs.Gallery.open(gallery).info()).copy()
    calibrated_on = facts.pop("calibrated_on")  # It goes last, so that no CSV column moves.
    facts |= facts.pop("layout").to_dict() | {"calibrated_on": calibrated_on}
    if output is Format.json:
        print(json.dumps(facts, indent=2))
        return
    facts["shape"] = "x".join(map(str, facts["shape"]))
    facts["indexes"] = " ".join(facts["indexes"]) or "none"
    if output is Format.csv:
        write_csv(sys.stdout, list(facts), [facts.values()])
        return
    del facts["calibrated_on"]
    facts["calibration"] = f"of {counted(calibrated_on, 'template')}" if calibrated_on else "none"
    for name, value in facts.items():
        text = f"{value:,}" if isinstance(value, int) else value
        say(f"{name.replace('_', ' '):16}{text}")


def delete(
    gallery: options.GalleryPath,
    ids: Annotated[list[str], Argument(metavar="ID...", help="The templates' ids.")],
) -> None:
    """Remove templates from every later search. Their bits stay on disk until compact."""
    count = gs.Gallery.open(gallery).delete(ids)
    say(f"Deleted {counted(count, 'template')}. Run compact to erase the bits.")


def index(
    gallery: options.GalleryPath,
    kind: Annotated[
        str,
        Option(
            help="keypoints, patches, sketch, kdtree, kdbtree or rtree, with any settings as "
            "KIND:NAME=VALUE,... auto is keypoints if the gallery has them, else patches."
        ),
    ] = "auto",
    drop: Annotated[bool, Option("--drop", help="Remove the index of this kind instead.")] = False,
) -> None:
    """Build an index, or build it again, and keep it in the gallery."""
    if drop:
        if kind == "auto":
            raise gs.InputError("name the index to drop, with --kind")
        gs.Gallery.open(gallery).drop_index(kind)
        say(f"Removed the {kind} index.")
        return
    with gs.Searcher(gallery, device="cpu") as searcher, progress_bar("Indexing") as progress:
        kind = searcher.build_index(kind, progress=progress)
    record = searcher.gallery.snapshot().manifest.indexes[kind]
    say(
        f"Built the {kind} index in {record.build_seconds:.1f} s: "
        f"{record.size / record.templates:,.0f} bytes a template."
    )


def compact(gallery: options.GalleryPath) -> None:
    """Erase deleted templates from the gallery's files, and merge small shards."""
    opened = gs.Gallery.open(gallery)
    before = opened.snapshot().manifest
    say(f"Erased {counted(opened.compact(), 'deleted template')}.")
    after = opened.snapshot().manifest
    if before.calibration and not after.calibration:
        notice("The calibration had seen a deleted template, and is gone; calibrate again.")
    # Each is a commit of its own, so that erasing never waits for a build.
    waiting = {kind: before.indexes[kind] for kind in sorted(before.indexes.keys() - after.indexes)}
    try:
        for kind, record in list(waiting.items()):
            try:
                index(gallery, record.spec)
            except gs.InputError as error:  # Nothing is left to index.
                notice(f"The {kind} index is gone: {error}")
            del waiting[kind]
    finally:
        for kind, record in waiting.items():
            notice(f"The {kind} index is gone; {record.remedy(gallery)}")


def check(gallery: options.GalleryPath) -> None:
    """Verify every byte of a gallery against its checksums, and list codes with no texture."""
    opened = gs.Gallery.open(gallery)
    textureless_templates = opened.check()
    say(f"{gallery} is intact: {counted(len(opened), 'template')}.")
    for rejection in textureless_templates:
        notice(f"Warning: {rejection}")
    if textureless_templates:
        template_count = counted(len(textureless_templates), "template")
        notice(f"Found {template_count} with no iris texture; remove each with `gpusearch delete`.")


def export(
    gallery: options.GalleryPath,
    out: Annotated[
        Path,
        Option(
            metavar="FILE", help="An .h5 or .npz file; for open-iris codes also .json, .ndjson."
        ),
    ],
    overwrite: options.Overwrite = False,
) -> None:
    """Write a gallery's templates and labels to one file."""
    opened = gs.Gallery.open(gallery)
    with progress_bar("Exporting") as progress:
        batches = tracked(opened.batches(), len(opened), progress)
        count = gs.write_templates(out, batches, overwrite=overwrite)
    say(f"Wrote {counted(count, 'template')} to {out}.")


def tracked(
    batches: Iterator["gs.Templates"], total: int, progress: Callable[[float], None]
) -> Iterator["gs.Templates"]:
    done = 0
    for batch in batches:
        yield batch
        progress((done := done + len(batch)) / max(total, 1))
