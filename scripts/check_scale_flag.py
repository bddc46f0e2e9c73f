"""Count how often the `scale` flag is raised on real H&E, at true scales and at wrong ones.

Usage: python scripts/check_scale_flag.py DATA, the folder that STAINOPS_TEST_DATA names.
It prints the figures of docs/quality.md.
"""

import csv
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from stainops.formats.slide import ArraySlide, Slide
from stainops.slides.opening import open_slide
from stainops.slides.sampling import join_patches, sample_crops
from stainops.slides.scale import nucleus_width
from stainops.slides.survey import survey
from stainops.slides.verdict import SCALE
from stainops.storage import Location
from stainops.store.memory.scale_flags import with_scale_flags
from stainops.store.tables import SlideRow

FACTORS = (1, 2.54, 1 / 2.54, 2, 1 / 2)
# Each pattern has the scale of its files, or None if they state it.
FILES = {
    "slides/CMU*.svs": None,
    "slides/*.tiff": 0.499,
    "slides/*.ome.tif": None,
    "slides/*.dcm": None,
    "whole/he_*.tif": None,
    "whole/he_*.jpg": 0.5,
    "pigment/*": 0.5,
}
PATCHES = {"patches": 0.25, "camelyon": 0.97}


def main(data: Path) -> None:
    groups, seconds = defaultdict(list), []
    for group, centre, slide in real_slides(data):
        true_mpp, rows = slide.mpp, []
        for factor in FACTORS:
            slide.mpp = true_mpp * factor  # The stated scale shapes the masks, and so the crops.
            surveyed = survey(slide)
            crops = sample_crops(slide, surveyed, surveyed.tissue, seed=0)
            start = time.process_time()
            width = nucleus_width(crops.native, slide.mpp)
            seconds.append(time.process_time() - start)
            rows.append(
                SlideRow.model_construct(centre=centre, mpp=slide.mpp, nucleus_width=width, has_output=True)
            )
        groups[group].append(rows)
    for group, slides in groups.items():
        report(group, slides)
    print(f"The median measurement takes {1000 * statistics.median(seconds):.0f} CPU ms.")


def report(group: str, slides: Sequence[Sequence[SlideRow]]) -> None:
    """Print the flags of slides that have a row for each of `FACTORS`. One slide at a time is made wrong."""
    true = [rows[0] for rows in slides]
    widths = sorted(row.nucleus_width * row.mpp for row in true if row.nucleus_width)
    span = f", at {widths[0]:.1f} to {widths[-1]:.1f} µm" if widths else ""
    print(f"{group}: {len(widths)} of {len(slides)} measured{span}")
    alone, in_centre = Counter(), Counter()
    for number, rows in enumerate(slides):
        for factor, row in zip(FACTORS, rows, strict=True):
            alone[factor] += SCALE in with_scale_flags([row])[0].flags
            in_centre[factor] += (
                SCALE in with_scale_flags([row, *true[:number], *true[number + 1 :]])[0].flags
            )
    for factor in FACTORS:
        print(
            f"  scale times {factor:.2f}: {alone[factor]} flagged alone, {in_centre[factor]} in their centre"
        )


def real_slides(data: Path) -> Iterator[tuple[str, str, Slide]]:
    """Yield the group, centre and opened slide of each H&E image whose scale is known."""
    for pattern, mpp in FILES.items():
        for path in sorted(data.glob(pattern)):
            yield "slides and windows", "", open_slide([Location.parse(path).entry()], mpp)
    for path in sorted(data.glob("centres/*/*")):
        crop = Image.open(path).convert("RGB")
        for factor in (1, 2, 4, 8):
            mpp = 0.25 * factor
            yield f"TCGA crops at {mpp:g} µm", "", ArraySlide(np.array(crop.reduce(factor)), mpp)
    for folder, mpp in PATCHES.items():
        patches = defaultdict(list)
        with (data / folder / "patches.csv").open() as table:
            for row in csv.DictReader(table):
                patch = np.array(Image.open(data / folder / row["patch"]).convert("RGB"))
                patches[row["centre"], row["slide"]].append(patch)
        for (centre, _), images in patches.items():
            yield folder, centre, join_patches(images, mpp, seed=0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
