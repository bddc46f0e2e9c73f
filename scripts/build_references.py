"""Make the built-in references, one for each method, and write them into the package.

    python scripts/build_references.py

A look is stated as the optical densities of its nuclei and stroma. A synthetic slide is given that look, and
each method is fitted to it, for the stain vectors and statistics that the other matches need.

The `pale` reference is not made here. Datasets hold it, so its numbers must stay as they are.
"""

import argparse
import json
from pathlib import Path
from typing import get_args

import numpy as np

import stainops
from stainops.settings import Method
from stainops.stains.density import RGB, Matrix
from stainops.stains.matches.tones import assumed_tones
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import unit
from stainops.synthetic import CENTRES, render, tissue

OUTPUT = Path(__file__).parents[1] / "stainops" / "stains" / "references"
LOOKS = {  # the R, G and B densities of nuclei, and of stroma
    "classic": ([0.37, 0.53, 0.25], [0.05, 0.32, 0.165]),
    "deep": ([0.47, 0.68, 0.32], [0.07, 0.43, 0.23]),
}
MPP = 0.5


def slide_with_look(structures: Matrix) -> RGB:
    """Return a synthetic slide whose nuclei and stroma have the (3, 2) densities `structures`."""
    scan = render(tissue(1536, 1536, seed=0, mpp=MPP), CENTRES["centre-a"])
    look = StainProfile(matrix=unit(structures), white=[255] * 3, p99=[1, 1], structures=structures)
    return stainops.normalize(scan, stainops.fit(scan, mpp=MPP), look)


def references(structures: Matrix) -> dict[Method, StainProfile]:
    """Return each method's reference for a look."""
    slide = slide_with_look(structures)
    stated = {"white": [255] * 3, "structures": structures, "tones": assumed_tones(structures).round(4)}
    fits = {method: stainops.fit(slide, method, mpp=MPP) for method in get_args(Method)}
    return {
        method: StainProfile(matrix=fit.matrix, p99=fit.p99, lab=fit.lab, method=method, **stated)
        for method, fit in fits.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=OUTPUT, help="the folder to write to")
    folder = parser.parse_args().output
    for name, densities in LOOKS.items():
        lines = (
            f' "{method}": {json.dumps(profile.model_dump(exclude_unset=True))}'
            for method, profile in references(np.array(densities).T).items()
        )
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
