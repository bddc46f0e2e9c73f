"""Fit the built-in references, one by each method, and write them into the package.

    python scripts/build_references.py CMU-1-Small-Region.svs OS-1-detail.ome.tif TCGA-CR-7395-01A-01-TS1.svs

docs/methods.md credits these slides. The first is balanced, the second blue and the third red. Each stain's
hue comes mostly from the slides that show it best, so that nuclei stand out from the stroma.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from stainops.api import fit
from stainops.settings import Method
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import unit

TARGET = Path(__file__).parents[1] / "stainops" / "stains" / "references.json"
SLIDES = {"balanced": (2, 2), "blue": (3, 1), "red": (1, 3)}  # weights in haematoxylin's hue and in eosin's
STRENGTH = 0.7  # all three are heavily stained, and at full strength nuclei lose their texture to black


def blend(profiles: Sequence[StainProfile]) -> StainProfile:
    """The weighted mean hue and the mean strength of each stain."""
    hues = [profile.matrix * weights for profile, weights in zip(profiles, SLIDES.values(), strict=True)]
    return StainProfile(
        matrix=unit(np.sum(hues, axis=0)),
        white=np.full(3, 255),
        p99=STRENGTH * np.mean([profile.p99 for profile in profiles], axis=0),
        method=profiles[0].method,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in SLIDES:
        parser.add_argument(name, help="a slide's path or URL")
    parser.add_argument("--output", type=Path, default=TARGET)
    arguments = parser.parse_args()
    slides = [getattr(arguments, name) for name in SLIDES]
    references = {
        method: blend([fit(slide, method) for slide in slides]).model_dump(exclude_defaults=True)
        for method in get_args(Method)
    }
    arguments.output.write_text(json.dumps(references, indent=1) + "\n")


if __name__ == "__main__":
    main()
