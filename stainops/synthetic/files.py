"""Synthetic slides on disk, as a scanner would leave them."""

import csv
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from stainops.stains.density import RGB
from stainops.synthetic.anatomy import tissue
from stainops.synthetic.staining import CENTRES, render

_JPEG_QUALITY = 90
_MICRONS_PER_CM = 10_000


def write_slide(
    path: Path | str, rgb: RGB, *, mpp: float | None = 0.5, tile: int = 256, compression: str = "jpeg"
) -> None:
    """Write a tiled TIFF whose levels halve until one tile holds the image. "zlib" is lossless."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    levels = [Image.fromarray(rgb)]
    while max(levels[-1].size) > tile:
        levels.append(levels[-1].reduce(2))
    with tifffile.TiffWriter(path) as tiff:
        for index, level in enumerate(levels):
            per_cm = _MICRONS_PER_CM / (mpp * 2**index) if mpp else None
            tiff.write(
                np.asarray(level),
                photometric="rgb",
                tile=(tile, tile),
                compression=compression,
                compressionargs={"level": _JPEG_QUALITY} if compression == "jpeg" else None,
                resolution=(per_cm, per_cm) if per_cm else None,
                resolutionunit="centimeter" if per_cm else None,
                subfiletype=tifffile.FILETYPE.REDUCEDIMAGE if index else 0,
                metadata=None,
                maxworkers=1,
            )


def write_cohort(
    folder: Path, *, slides_per_centre: int = 3, size: tuple[int, int] = (2000, 1500), seed: int = 0
) -> Path:
    """Write `folder/<centre>/<slide>.tiff`, of (width, height) `size`, and return their cohort table.

    Normal and tumour slides alternate, and each comes from a patient of its own.
    """
    rng = np.random.default_rng(seed)
    rows = [("slide", "centre", "patient", "label")]
    for centre, staining in CENTRES.items():
        for index in range(slides_per_centre):
            name = f"{centre[-1]}{index + 1:02}"
            slide, tumour = f"{centre}/slide-{name}.tiff", index % 2 == 1
            slide_seed = int(rng.integers(1 << 32))
            concentrations = tissue(*size, seed=slide_seed, tumour=tumour)
            write_slide(folder / slide, render(concentrations, staining.another_batch(rng), seed=slide_seed))
            rows.append((slide, centre, f"patient-{name}", "tumour" if tumour else "normal"))
    table = folder / "cohort.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return table
