"""Copy the images of a manifest, blurred or as a sensor with other optics would have taken them.

The copies show real eyes. Keep them as private as the originals.
"""

import argparse
import csv
from pathlib import Path

import cv2
import numpy as np

from gpusearch.formats.datasets import Sample, write_manifest
from gpusearch.imaging import read_image
from gpusearch.parallel import parallel_map


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path, help="a new folder, which gets its own manifest.csv")
    parser.add_argument("--blur", type=float, help="a Gaussian's standard deviation, in pixels")
    parser.add_argument("--scale", type=float, help="enlarge, and pad off-centre by up to a half")
    options = parser.parse_args()
    with options.manifest.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    options.out.mkdir(mode=0o700)

    def copy(number: int) -> Sample:
        row, path = rows[number], options.out / f"{number}.bmp"
        image = read_image(options.manifest.parent / row["path"])
        if options.blur:
            image = cv2.GaussianBlur(image, (0, 0), options.blur)
        if options.scale:
            image = cv2.resize(image, None, fx=options.scale, fy=options.scale)
            spare = np.array(image.shape) // 2
            before = np.random.default_rng(number).integers(spare)
            image = np.pad(image, np.stack([before, spare - before], axis=1), mode="edge")
        cv2.imwrite(str(path), image)
        return Sample(row.get("id") or row["path"], path, row["subject"], row.get("eye", ""))

    write_manifest(options.out / "manifest.csv", list(parallel_map(copy, range(len(rows)))))


if __name__ == "__main__":
    main()
