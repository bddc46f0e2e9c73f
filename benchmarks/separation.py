"""How near each method comes to the known truth of synthetic slides, and what fits and matches cost.

python -m benchmarks.separation [accuracy] [cost]
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import imagecodecs
import numpy as np

import stainops
from benchmarks import slides
from benchmarks.scorecard import FITS
from stainops.settings import Match
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Floats, Matrix, Sample, transmitted_rgb
from stainops.stains.methods import sg
from stainops.stains.metrics import psnr, qssim, relative_square_error
from stainops.stains.vectors import RUIFROK, angle
from stainops.synthetic import CENTRES, render, tissue

SIDE, MPP = 600, 0.5
MIDDLE = np.s_[200:400, 200:400]  # QSSIM is slow
# Noise in levels, JPEG quality, and the factors on haematoxylin and eosin.
CONDITIONS = {
    "clean": (1.5, None, (1, 1)),
    "noise 6": (6, None, (1, 1)),
    "JPEG 50": (1.5, 50, (1, 1)),
    "H × 0.3": (1.5, None, (0.3, 1)),
    "E × 0.3": (1.5, None, (1, 0.3)),
}
SLIDE_SIDES = (10_000, 100_000)
SOLVER_ITERATIONS = 5


def cases(condition: str) -> Iterator[tuple[RGB, Matrix, Floats]]:
    """An image from each synthetic centre, with its true vectors and concentrations."""
    noise, quality, factors = CONDITIONS[condition]
    for seed, usual in enumerate(CENTRES.values()):
        staining = replace(usual, noise=noise, strength=usual.strength * factors)
        amounts = tissue(SIDE, SIDE, seed=seed, tumour=seed % 2 == 1)
        rgb = render(amounts, staining, seed=seed)
        if quality:
            rgb = imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(rgb, quality, subsampling="420"))
        yield rgb, staining.matrix, amounts * staining.strength


def accuracy() -> None:
    """Mean degrees under each condition, then rSE, PSNR and QSSIM of single-stain images over all."""
    images = {condition: list(cases(condition)) for condition in CONDITIONS}
    print(
        f"| Method | {' | '.join(CONDITIONS)} | rSE | PSNR | QSSIM |\n" + "|---" * (len(CONDITIONS) + 4) + "|"
    )
    for name, fitting in FITS.items():
        errors = np.array([[_errors(*case, **fitting) for case in group] for group in images.values()])
        degrees = " | ".join(f"{value:.1f}°" for value in errors[..., 0].mean(axis=1))
        _, rse, decibels, likeness = errors.mean(axis=(0, 1))
        print(f"| {name} | {degrees} | {rse:.4f} | {decibels:.1f} | {likeness:.3f} |", flush=True)


def cost() -> None:
    """CPU seconds, the least of three runs."""
    print("| Work | CPU s |\n|---|---|")
    crop = slides.crops()[0]
    for name, p in (("SG-L1", 1), ("SG-log", sg.LOG)):
        seconds = _cpu_seconds(partial(_solve, crop, p)) / (crop.shape[0] * crop.shape[1] / 1e6)
        print(f"| {name}, {SOLVER_ITERATIONS} iterations, per megapixel | {seconds:.2f} |")
    profile = stainops.fit(crop)
    concentrations, normalized = np.empty((2, *crop.shape[:2]), np.float16), np.moveaxis(crop, -1, 0).copy()
    for match in get_args(Match):
        fill = partial(ColourMap(profile, profile, match).fill, crop, 0, concentrations, normalized)
        seconds = _cpu_seconds(fill) / crop[..., 0].size * 1e9
        print(f"| Both outputs by `{match}`, per gigapixel | {seconds:.1f} |")
    print(f"| Default fit, {len(crop):,} px image | {_cpu_seconds(partial(stainops.fit, crop)):.2f} |")
    with tempfile.TemporaryDirectory() as folder:
        for side in SLIDE_SIDES:
            path = Path(folder, "slide.tiff")
            slides.write_mosaic(path, side, tissue_share=min(0.5, (10_000 / side) ** 2 * 4))
            print(
                f"| Default fit, {side:,} px JPEG pyramid | {_cpu_seconds(partial(stainops.fit, path)):.2f} |"
            )


def _errors(rgb: RGB, matrix: Matrix, amounts: Floats, **fitting: str) -> list[float]:
    profile = stainops.fit(rgb, mpp=MPP, **fitting)
    truths = (transmitted_rgb(amounts[..., stain, None] * matrix[:, stain]) for stain in range(2))
    pairs = list(zip(stainops.single_stains(rgb, profile), truths, strict=True))
    return [
        angle(profile.matrix, matrix).mean(),
        relative_square_error(profile.matrix, matrix),
        np.mean([psnr(*pair) for pair in pairs]),
        np.mean([qssim(found[MIDDLE], truth[MIDDLE]) for found, truth in pairs]),
    ]


def _solve(rgb: RGB, p: float) -> None:
    posterior = sg.Posterior(Sample.whole(rgb), RUIFROK, p)
    for _ in range(SOLVER_ITERATIONS):
        posterior.iterate()


def _cpu_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    logging.getLogger("stainops").setLevel(logging.ERROR)  # flags would bury the tables
    sections = {"accuracy": accuracy, "cost": cost}
    for section in sys.argv[1:] or sections:
        sections[section]()
        print()
