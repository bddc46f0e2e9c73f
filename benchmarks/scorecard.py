"""Score every method, and its peers, on real images. docs/methods.md defines the measures.

    STAINOPS_TEST_DATA=FOLDER python -m benchmarks.scorecard [ROW ...]

The torchstain rows need the `peers` dependency group. The tiatoolbox rows are printed only when named.
"""

import argparse
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image
from scipy import ndimage

import stainops
from benchmarks import peers
from benchmarks.peers import Fitter
from stainops.settings import Method
from stainops.stains.density import RGB, Floats, Mask, optical_density
from stainops.stains.metrics import angle, lab, nmi
from stainops.stains.vectors import RUIFROK, with_residual

TISSUE_BELOW = 220
SCANNER_SIDE, SCANNER_BLUR = 236, 4
BLOCK, MOSAIC = 100, 5
STRIDE = 9  # a mean over every ninth pixel is as good

VARIANTS: dict[str, dict[str, Any]] = {method: {"method": method} for method in get_args(Method)} | {
    "sg-l1-ruifrok-prior": {"prior": "ruifrok"},
    "sg-l1-largest": {"region": "largest"},
}
PEERS: dict[str, Callable[[RGB], Fitter]] = {
    "none": lambda target: lambda image: np.copy,
    "torchstain-macenko": peers.torchstain_macenko,
    "torchstain-reinhard": peers.torchstain_reinhard,
    "tiatoolbox-macenko": partial(peers.tiatoolbox, "macenko"),
    "tiatoolbox-ruifrok": partial(peers.tiatoolbox, "ruifrok"),
}


@dataclass(frozen=True)
class Score:
    nmi_cv: float
    spread: float
    scanner: float
    drift: float
    structure: float


def read(path: Path) -> RGB:
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def score(fit: Fitter, data: Path) -> Score:
    nmis, means, drifts, structures = [], [], [], []
    for path in sorted(data.glob("centres/*/*")):
        image = read(path)
        before = image[_tissue(image)]
        after = fit(image)(before[None])[0]
        nmis.append(nmi(after))
        means.append(lab(after[::STRIDE]).mean(axis=0))
        structures.append(np.corrcoef(before.mean(axis=1), after.mean(axis=1))[0, 1])
        rich, poor = (lab(fit(mosaic)(before[None, ::STRIDE])[0]) for mosaic in mosaics(image))
        drifts.append(_distance(rich, poor))
    fields = [read(path)[:SCANNER_SIDE, :SCANNER_SIDE].copy() for path in sorted(data.glob("scanners/*"))]
    blurred = [ndimage.gaussian_filter(lab(fit(f)(f)), (SCANNER_BLUR, SCANNER_BLUR, 0)) for f in fields]
    return Score(
        nmi_cv=float(np.std(nmis) / np.mean(nmis)),
        spread=_distance(np.array(means), np.mean(means, axis=0)),
        scanner=float(np.mean([_distance(*pair) for pair in combinations(blurred, 2)])),
        drift=float(np.mean(drifts)),
        structure=float(min(structures)),
    )


def wssb_angle(data: Path, **fitting: Any) -> float:
    """The mean angle to the pathologists' vectors."""
    cases = json.loads((data / "wssb" / "stain_vectors.json").read_text())["cases"]
    angles = [
        angle(
            stainops.fit(read(data / "wssb" / name), **fitting).matrix,
            np.column_stack([truth["haematoxylin"], truth["eosin"]]),
        )
        for name, truth in cases.items()
    ]
    return float(np.mean(angles))


def mosaics(image: RGB) -> tuple[RGB, RGB]:
    """One of the image's blocks that are richest in haematoxylin, and one of the poorest."""
    corners = np.ndindex(image.shape[0] // BLOCK, image.shape[1] // BLOCK)
    blocks = [image[y * BLOCK : (y + 1) * BLOCK, x * BLOCK : (x + 1) * BLOCK] for y, x in corners]
    blocks = [block for block in blocks if _tissue(block).mean() > 0.5]
    unmix = np.linalg.inv(with_residual(RUIFROK))[0]
    blocks.sort(key=lambda block: (optical_density(block) @ unmix).mean())
    rich, poor = (
        np.vstack([np.hstack(chosen[row * MOSAIC : (row + 1) * MOSAIC]) for row in range(MOSAIC)])
        for chosen in (blocks[-(MOSAIC**2) :], blocks[: MOSAIC**2])
    )
    return rich, poor


def ours(target: RGB, **fitting: Any) -> Fitter:
    reference = stainops.fit(target, **fitting)
    return lambda image: partial(
        stainops.normalize, profile=stainops.fit(image, **fitting), reference=reference
    )


def row(name: str, data: Path) -> str:
    target = read(data / "reference" / "macenko_example1.tif")
    found = score(PEERS[name](target) if name in PEERS else ours(target, **VARIANTS[name]), data)
    wssb = "" if name in PEERS else f"{wssb_angle(data, **VARIANTS[name]):.1f}°"
    return (
        f"| {name} | {found.nmi_cv:.3f} | {found.spread:.2f} | {found.scanner:.2f} | {found.drift:.2f} "
        f"| {found.structure:.3f} | {wssb} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*PEERS, *VARIANTS]
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(names))
    rows = parser.parse_args().rows or [name for name in names if not name.startswith("tiatoolbox")]
    if unknown := set(rows) - set(names):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if not (data := os.environ.get("STAINOPS_TEST_DATA")):
        parser.error("set STAINOPS_TEST_DATA to the folder of real images")
    logging.getLogger("stainops").setLevel(logging.ERROR)  # flags would bury the table
    print("| Method | NMI CV | spread | scanner | drift | structure | WSSB angle |\n" + "|---" * 7 + "|")
    for name in rows:
        print(row(name, Path(data)), flush=True)


def _tissue(image: RGB) -> Mask:
    return image @ np.ones(3, np.float32) < 3 * TISSUE_BELOW


def _distance(first: Floats, second: Floats) -> float:
    return float(np.linalg.norm(first - second, axis=-1).mean())


if __name__ == "__main__":
    main()
