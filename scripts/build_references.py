"""Fit the built-in references, one by each method, and write them into the package.

    python scripts/build_references.py CMU-1-Small-Region.svs OS-1-detail.ome.tif TCGA-CR-7395-01A-01-TS1.svs

docs/methods.md credits these slides. One is dark, one blue and one red; their mean looks like everyday H&E.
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
STRENGTH = 0.7  # all three are heavily stained, and at full strength nuclei lose their texture to black


def blend(profiles: Sequence[StainProfile]) -> StainProfile:
    """The mean hue and the mean strength of each stain."""
    return StainProfile(
        matrix=unit(np.mean([profile.matrix for profile in profiles], axis=0)),
        white=np.full(3, 255),
        p99=STRENGTH * np.mean([profile.p99 for profile in profiles], axis=0),
        method=profiles[0].method,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slides", nargs="+", help="paths or URLs")
    parser.add_argument("--output", type=Path, default=TARGET)
    arguments = parser.parse_args()
    references = {
        method: blend([fit(slide, method) for slide in arguments.slides]).model_dump(exclude_defaults=True)
        for method in get_args(Method)
    }
    arguments.output.write_text(json.dumps(references, indent=1) + "\n")


if __name__ == "__main__":
    main()
