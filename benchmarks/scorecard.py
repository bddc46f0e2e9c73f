"""Score every method and match, and their peers, on real images. docs/methods.md defines the measures.

    STAINOPS_TEST_DATA=FOLDER python -m benchmarks.scorecard [--reference IMAGE|NAME] [ROW ...]

The torchstain rows need the `peers` dependency group. The tiatoolbox rows are printed only when named.
"""

import argparse
import json
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage

import stainops
from benchmarks import peers
from benchmarks.peers import Fitter, Mapping
from stainops.settings import BUILT_IN, REFERENCES, Match, Method
from stainops.stains.density import RGB, Floats, Mask, optical_density
from stainops.stains.metrics import colour_distance, grey_correlation, lab, nmi, speckle, spread
from stainops.stains.vectors import RUIFROK, angle, with_residual

TISSUE_BELOW = 220
SCANNER_SIDE, SCANNER_BLUR = 236, 4
BLOCK, MOSAIC = 100, 5
MIDDLE = np.s_[400:600, 400:600]
STRIDE = 31  # a mean over so few of a million pixels is as good
SPECK_WINDOW, SPECK_DEPTH, SCANNED_DEPTH = 7, 45, 20
PIGMENTS = np.array([[130, 85, 45], [35, 33, 33], [170, 165, 60]], np.uint8)  # brown, black, yellow-green

FITS: dict[str, dict[str, Any]] = {method: {"method": method} for method in get_args(Method)} | {
    "sg-l1-ruifrok-prior": {"prior": "ruifrok"},
    "sg-l1-largest": {"region": "largest"},
}
VARIANTS = {match: {"match": match} for match in ("tones", "structures", "reinhard")} | {
    f"p99-{name}": fitting | {"match": "p99"} for name, fitting in FITS.items()
}
PEERS: dict[str, Callable[[RGB], Fitter]] = {
    "none": lambda target: lambda image: np.copy,
    "torchstain-macenko": peers.torchstain_macenko,
    "torchstain-reinhard": peers.torchstain_reinhard,
    "tiatoolbox-macenko": partial(peers.tiatoolbox, "macenko"),
    "tiatoolbox-ruifrok": partial(peers.tiatoolbox, "ruifrok"),
}


class Score(NamedTuple):
    """Spread, nuclei, scanner, drift and speckle are shares of contrast, since a pale output shrinks them."""

    contrast: float
    nmi_cv: float
    spread: float
    nuclei: float
    scanner: float
    drift: float
    speckle: float
    structure: float
    transfer: float
    pigment: float
    lightness: float
    specks: float


class Crop(NamedTuple):
    """What is measured on one normalised crop."""

    nmi: float
    colour: Floats
    nuclei: Floats
    contrast: float
    drift: float
    speckle: float
    structure: float
    pigment: float
    specks: float
    classes: tuple[Floats, Floats]
    """The optical densities of its nuclei, and of its other pixels."""


def read(path: Path) -> RGB:
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def score(fit: Fitter, data: Path) -> Score:
    paths = sorted(data.glob("centres/*/*"))
    crops = [_crop(fit, read(path), read(data / f"nuclei/{path.stem}.png")[..., 0] > 0) for path in paths]
    every = Crop(*zip(*crops, strict=True))
    fields = [read(path)[:SCANNER_SIDE, :SCANNER_SIDE].copy() for path in sorted(data.glob("scanners/*"))]
    blurred = [ndimage.gaussian_filter(lab(fit(f)(f)), SCANNER_BLUR, axes=(0, 1)) for f in fields]
    contrast = np.mean(every.contrast)
    return Score(
        contrast=contrast,
        nmi_cv=np.std(every.nmi) / np.mean(every.nmi),
        spread=spread(every.colour) / contrast,
        nuclei=spread(every.nuclei) / contrast,
        scanner=np.mean([colour_distance(*pair) for pair in combinations(blurred, 2)]) / contrast,
        drift=np.mean(every.drift) / contrast,
        speckle=np.mean(every.speckle) / contrast,
        structure=min(every.structure),
        transfer=_transfer(every.classes),
        pigment=max(every.pigment),
        lightness=np.mean(every.nuclei, axis=0)[0],
        specks=max(every.specks),
    )


def specks(before: RGB, after: RGB, nuclei: Mask) -> float:
    """How many in 10,000 pixels of nuclei are much darker than their neighbours, and were not in the scan."""
    scan, output = before.mean(axis=2), after.mean(axis=2)
    # A median is slow, so it is taken only where the brightest neighbour allows a speck.
    possible = nuclei & (ndimage.maximum_filter(output, SPECK_WINDOW) - output > SPECK_DEPTH)

    def depth(grey: Floats) -> Floats:
        windows = sliding_window_view(np.pad(grey, SPECK_WINDOW // 2, "symmetric"), (SPECK_WINDOW,) * 2)
        return np.median(windows[possible].reshape(-1, SPECK_WINDOW**2), axis=1) - grey[possible]

    return 1e4 * np.sum((depth(output) > SPECK_DEPTH) & (depth(scan) <= SCANNED_DEPTH)) / nuclei.sum()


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


def ours(target: RGB | str, match: Match | None = None, **fitting: Any) -> Fitter:
    """To the look of `target`, which is an image or the name of a built-in reference."""
    reference = target if isinstance(target, str) else stainops.fit(target, **fitting)
    return lambda image: partial(
        stainops.normalize, profile=stainops.fit(image, **fitting), reference=reference, match=match
    )


def row(name: str, data: Path, target: RGB | str) -> str:
    fit = PEERS[name](target) if name in PEERS else ours(target, **VARIANTS[name])
    contrast, *shares, pigment, lightness, worst = score(fit, data)
    fitting = FITS.get(name.removeprefix("p99-"))
    wssb = f"{wssb_angle(data, **fitting):.1f}°" if fitting else ""
    cells = [name, f"{contrast:.1f}", *(f"{share:.3f}" for share in shares), f"{pigment:.0f}°"]
    cells += [f"{lightness:.0f}", f"{worst:.0f}", wssb]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*PEERS, *VARIANTS]
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(names))
    parser.add_argument(
        "--reference", default="reference/macenko_example1.tif", help="a name, or within FOLDER"
    )
    arguments = parser.parse_args()
    rows = arguments.rows or [name for name in names if not name.startswith("tiatoolbox")]
    if unknown := set(rows) - set(names):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if not (data := os.environ.get("STAINOPS_TEST_DATA")):
        parser.error("set STAINOPS_TEST_DATA to the folder of real images")
    is_built_in = arguments.reference in (BUILT_IN, *REFERENCES)
    target = arguments.reference if is_built_in else read(Path(data, arguments.reference))
    if is_built_in and set(rows) & set(PEERS) - {"none"}:
        parser.error("other libraries need an image as their reference; name rows of ours")
    logging.getLogger("stainops").setLevel(logging.ERROR)  # flags would bury the table
    print(f"| | {' | '.join(Score._fields)} | WSSB |\n" + "|---" * (len(Score._fields) + 2) + "|")
    for name in rows:
        print(row(name, Path(data), target), flush=True)


def _crop(fit: Fitter, image: RGB, nuclei: Mask) -> Crop:
    normalize = fit(image)
    before, nuclear = image.reshape(-1, 3)[::STRIDE], nuclei.ravel()[::STRIDE]
    after, tissue = normalize(before[None].copy())[0], _tissue(before)
    colours, densities = lab(after), optical_density(after)
    nucleus, other = colours[nuclear].mean(axis=0), colours[tissue & ~nuclear].mean(axis=0)
    return Crop(
        nmi=nmi(after[tissue]),
        colour=colours[tissue].mean(axis=0),
        nuclei=nucleus,
        contrast=colour_distance(nucleus, other),
        drift=colour_distance(*(lab(fit(mosaic)(before[None, tissue])) for mosaic in mosaics(image))),
        speckle=speckle(normalize(image[MIDDLE].copy()), _tissue(image[MIDDLE])),
        structure=grey_correlation(before[tissue], after[tissue]),
        pigment=_pigment_turn(normalize),
        specks=specks(image, normalize(image), nuclei),
        classes=(densities[nuclear], densities[~nuclear]),
    )


def _pigment_turn(normalize: Mapping) -> float:
    before, after = (optical_density(rgb).T for rgb in (PIGMENTS, normalize(PIGMENTS[None].copy())[0]))
    return float(angle(before, after).max())


def _transfer(crops: Sequence[tuple[Floats, Floats]]) -> float:
    """The balanced accuracy of Fisher's discriminant for nuclei, from each crop to each other."""

    def discriminant(nuclei: Floats, others: Floats) -> tuple[Floats, float]:
        means = nuclei.mean(axis=0), others.mean(axis=0)
        weights = np.linalg.solve(np.cov(nuclei.T) + np.cov(others.T), means[0] - means[1])
        return weights.astype(np.float32), weights @ sum(means) / 2

    pairs = permutations([(discriminant(*crop), crop) for crop in crops], 2)
    hits = [
        (np.mean(nuclei @ weights > limit), np.mean(others @ weights <= limit))
        for ((weights, limit), _), (_, (nuclei, others)) in pairs
    ]
    return float(np.mean(hits))


def _tissue(image: RGB) -> Mask:
    return image @ np.ones(3, np.float32) < 3 * TISSUE_BELOW


if __name__ == "__main__":
    main()
