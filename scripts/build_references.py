"""Fit the built-in references, one by each method, and write them into the package.

    python scripts/build_references.py CMU-1-Small-Region.svs OS-1-detail.ome.tif TCGA-CR-7395-01A-01-TS1.svs

docs/methods.md credits these slides. The first is balanced, the second blue and the third red. Each stain's
vector comes mostly from the slides that show it best, so that nuclei stand out from the stroma.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from stainops.settings import Fitting, Method
from stainops.slides.fitting import assess, fit_crops
from stainops.slides.opening import open_slide
from stainops.slides.sampling import Crops
from stainops.stains.colour_map import ColourMap
from stainops.stains.metrics import lab_moments
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import unit
from stainops.storage import Location

OUTPUT = Path(__file__).parents[1] / "stainops" / "stains" / "references.json"
# Each slide has one weight for the hue of haematoxylin, and one for that of eosin.
SLIDES = {"balanced": (2, 2), "blue": (3, 1), "red": (1, 3)}
# All three slides are heavily stained. Their strengths are scaled down, or nuclei would be nearly black
# and lose their texture.
P99_SHARE = 0.7
STRUCTURE_SHARES = np.array([0.56, 0.43])  # of nuclei and of stroma
STRUCTURE_WEIGHTS = np.array([[1, 1], [1, 0], [1, 1]])[:, None]  # The blue slide has no pink stroma.


def blend(slides: Sequence[Crops], method: Method) -> StainProfile:
    """Return one method's reference: a weighted mean of the slides' profiles.

    Its CIELAB statistics are measured on the slides after they are normalised to that mean.
    """
    profiles = [fit_crops(crops, Fitting(method=method))[0] for crops in slides]
    weights = np.array(list(SLIDES.values()))[:, None]
    structures = np.array([profile.structures for profile in profiles])
    blended = StainProfile(
        matrix=unit((np.array([profile.matrix for profile in profiles]) * weights).sum(axis=0)),
        white=np.full(3, 255),
        p99=P99_SHARE * np.mean([profile.p99 for profile in profiles], axis=0),
        structures=STRUCTURE_SHARES
        * (structures * STRUCTURE_WEIGHTS).sum(axis=0)
        / STRUCTURE_WEIGHTS.sum(axis=0),
        method=method,
    )
    moments = [
        lab_moments(ColourMap(profile, blended).normalize(crops.native.colours(100_000)[None])[0])
        for profile, crops in zip(profiles, slides, strict=True)
    ]
    return StainProfile(**blended.model_dump(exclude_unset=True) | {"lab": np.mean(moments, axis=0)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in SLIDES:
        parser.add_argument(name, help="a slide's path or URL")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    arguments = parser.parse_args()
    entries = [Location.parse(getattr(arguments, name)).entry() for name in SLIDES]
    slides = [assess(open_slide([entry]), Fitting()).crops for entry in entries]
    lines = (
        f' "{method}": {json.dumps(blend(slides, method).model_dump(exclude_unset=True))}'
        for method in get_args(Method)
    )
    arguments.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
