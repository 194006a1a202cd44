"""Time the other things that users wait for, each beside the least that it could cost."""

import itertools
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import common
from PIL import Image

import gpusearch as gs
from gpusearch import imaging


def run(*command: object) -> None:
    subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def report(what: str, yardstick: str, *contestants: partial) -> None:
    ours, theirs = common.race(*contestants, seconds=2)
    print(f"{what:38}{ours:6.2f} s: {ours / theirs:4.1f}x {yardstick}", flush=True)


def write_and_sync(path: Path, templates: gs.Templates) -> None:
    with path.open("wb") as file:
        file.write(templates.codes.data), file.write(templates.masks.data)
        file.flush()
        os.fsync(file.fileno())


def main() -> None:
    options = common.parser(__doc__).parse_args()
    print(f"{common.hardware(options.threads)}; synthetic templates and images")
    gpusearch = partial(run, sys.executable, "-m", "gpusearch")
    report(
        "--help",
        "importing NumPy",
        partial(gpusearch, "--help"),
        partial(run, sys.executable, "-c", "import numpy"),
    )

    with tempfile.TemporaryDirectory() as scratch:
        names = (Path(scratch, str(number)) for number in itertools.count())
        for layout in options.layouts:
            with common.synthetic_gallery(layout, options.count, options.keep) as gallery:
                gs.write_templates(
                    probe := next(names).with_suffix(".h5"), common.mates(layout, options.count, 1)
                )
                search = partial(gpusearch, "identify", gallery.path, probe, "--device", "cpu")
                cat = partial(run, "cat", *gallery.path.glob("shard-*"))
                report(f"{layout}: identify in a new process", "cat", search, cat)

                shard = gallery.snapshot().shards[0].templates()

                def enroll(packed: gs.Templates = shard) -> None:
                    templates = gs.Templates.from_packed(
                        packed.codes, packed.masks, shape=packed.layout.shape
                    )
                    gs.Gallery.create(next(names), layout=templates.layout).enroll(templates)

                plain = partial(lambda packed: write_and_sync(next(names), packed), shard)
                report(
                    f"{layout}: enrol {len(shard):,} packed",
                    "writing and syncing",
                    partial(enroll),
                    plain,
                )

        (folder := next(names)).mkdir()
        for eye in range(60):
            Image.fromarray(imaging.synthetic_eye(eye).image).save(folder / f"{eye}.png")
        one, all_cores = common.race(
            partial(gs.read_templates, folder / "0.png"), partial(gs.read_templates, folder)
        )
        print(
            f"A 640x480 image: {one * 1e3:.0f} ms alone, {all_cores / 60 * 1e3:.0f} ms in a folder"
        )


if __name__ == "__main__":
    main()
