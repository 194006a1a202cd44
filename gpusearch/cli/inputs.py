"""Commands that prepare inputs: template files and manifests."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import gpusearch as gs
from gpusearch import files
from gpusearch.cli import options
from gpusearch.cli.conflicts import reject_dependent_options
from gpusearch.cli.terminal import counted, notice, progress_bar, say

_SPLIT_NAMES = "gallery", "mates", "strangers"


def encode(
    inputs: options.Inputs,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The template file: .h5 or .npz.")
    ] = None,
    preview: Annotated[
        Path | None, Option(metavar="DIR", help="Draw what was found in each image, here.")
    ] = None,
    encoder: options.Encoder = None,
    id_prefix: options.IdPrefix = "",
    skip_failed: options.SkipFailed = False,
    rejects: options.Rejects = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Turn eye images into one template file, which is an input to any command."""
    from gpusearch.formats import accepted

    if not out and not preview:
        raise gs.InputError("give --out FILE.h5, --preview DIR or both")
    with options.listing_rejections(rejects) as skipped, progress_bar("Encoding") as progress:
        stream = gs.stream_templates(
            inputs, encoder=encoder, id_prefix=id_prefix, previews=preview, progress=progress
        )
        batches = accepted(stream, skipped=skipped if skip_failed else None)
        if out:
            count = gs.write_templates(out, batches, overwrite=overwrite)
        else:
            count = sum(map(len, batches))
    if preview and not any(preview.iterdir()):
        notice("No preview was drawn: only eye images have one, and no input is an eye image.")
    elif not out:
        say(f"Drew previews in {preview}.")
    if out:
        say(f"Wrote {counted(count, 'template')} to {out}.")


def manifest(
    context: Context,
    folder: Annotated[Path, Argument(help="A CASIA, IITD, MMU or Notre Dame set, or any other.")],
    pattern: Annotated[
        str | None, Option(help="Where paths hold the labels, such as '{subject}/{eye}/*'.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The manifest.  [default: FOLDER/manifest.csv]")
    ] = None,
    split: Annotated[
        bool,
        Option("--split", help="Also write gallery.csv, mates.csv and strangers.csv beside it."),
    ] = False,
    strangers: Annotated[
        float, Option(min=0, max=1, help="The share of subjects that --split holds out.")
    ] = 0.25,
    seed: Annotated[int, Option(help="Chooses those subjects.")] = 0,
    skip_failed: options.SkipFailed = False,
    rejects: options.Rejects = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Label a data set from its paths, and split it into gallery, mates and strangers."""
    from gpusearch.formats import datasets
    from gpusearch.outputs import check_outputs

    if not split:
        reject_dependent_options(context, ["strangers", "seed"], "--split")
    out = out or folder / "manifest.csv"
    split_paths = {name: out.with_name(f"{name}.csv") for name in _SPLIT_NAMES if split}
    if out.suffix.lower() != ".csv" or out in split_paths.values():
        raise gs.InputError(f"--out needs a name like manifest.csv, not {out}")
    table_paths = {"--out": out} | {f"--split's {name}": path for name, path in split_paths.items()}
    check_outputs(table_paths | ({"--rejects": rejects} if rejects else {}))
    for path in table_paths.values():
        files.check_replaceable(path, overwrite=overwrite)

    with options.listing_rejections(rejects) as skipped:
        samples, rejections = datasets.label(folder, pattern)
        if rejections and not (skip_failed and samples):
            raise gs.RejectedError(rejections)
        skipped += rejections
    parts = datasets.split(samples, strangers=strangers, seed=seed) if split else {}
    tables = {out: samples} | {split_paths[name]: part for name, part in parts.items()}
    for path, part in tables.items():
        datasets.write_manifest(path, part)
        subjects = counted(len({sample.subject for sample in part}), "subject")
        say(f"Wrote {path}: {counted(len(part), 'file')} of {subjects}.")
