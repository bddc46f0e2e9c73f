"""Synthetic slides: concentrations rendered in a laboratory's colours, and written as a scanner would.

`render` colours the output of `anatomy.tissue` with a `Staining`, and `write_slide` and `write_cohort` save
such images. `restain` imitates stains other than H&E, to train and test the stain check.
"""

import csv
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from stainops.stains.density import RGB, Floats, optical_density
from stainops.synthetic.anatomy import tissue

_BAND_PIXELS = 1 << 16  # This many pixels are rendered at a time, to stay in the CPU cache.

_JPEG_QUALITY = 90
_MICRONS_PER_CM = 10_000

_HE = np.array([[0.6, 0.74, 0.3], [0.17, 0.86, 0.48]])  # rows are haematoxylin and eosin
_GLASS_LEVEL = 243

# Each other stain has three RGB densities: one replaces haematoxylin, one replaces eosin, and the last
# replaces eosin where the tissue is positive for the stain.
RESTAINS = {
    "trichrome": ([0.5, 0.65, 0.5], [0.15, 0.8, 0.55], [0.85, 0.55, 0.17]),
    "red chromogen": ([0.6, 0.62, 0.3], [0.14, 0.14, 0.07], [0.3, 1.2, 0.95]),
    "DAB": ([0.6, 0.62, 0.3], [0.14, 0.14, 0.07], [0.4, 0.85, 1.15]),
}


@dataclass(frozen=True, eq=False)
class Staining:
    """The true colour parameters of a synthetic slide."""

    matrix: NDArray[np.float64]
    """The (3, 2) stain matrix. Rows are R, G, B; columns are haematoxylin and eosin, scaled to length 1."""
    strength: NDArray[np.float64]
    """The (2,) factors by which the concentrations are multiplied."""
    white: NDArray[np.float64]
    """The (3,) colour of the glass."""
    noise: float = 1.5
    """The standard deviation of the sensor's noise, in 8-bit levels."""

    def __post_init__(self) -> None:
        unit = self.matrix / np.linalg.norm(self.matrix, axis=0)
        for name, value in {"matrix": unit, "strength": self.strength, "white": self.white}.items():
            array = np.array(value, dtype=np.float64)
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    def another_batch(self, rng: np.random.Generator) -> Self:
        """Return this staining as on another day: vectors move by about 1°, and strengths by about 8%."""
        return replace(
            self,
            matrix=np.abs(self.matrix + rng.normal(0, 0.012, (3, 2))),
            strength=self.strength * rng.lognormal(0, 0.08, 2),
            white=np.minimum(self.white + rng.normal(0, 1), 255),
        )


def _laboratory(h: list[float], e: list[float], strength: list[float], white: list[float]) -> Staining:
    return Staining(np.column_stack([h, e]), np.array(strength), np.array(white))


CENTRES = {
    # In order, these are balanced, heavy in red eosin, blue and cold, and pale on a warm scanner.
    "centre-a": _laboratory([0.60, 0.73, 0.33], [0.18, 0.88, 0.44], [1.00, 1.00], [244, 243, 245]),
    "centre-b": _laboratory([0.53, 0.74, 0.41], [0.16, 0.82, 0.55], [1.10, 1.75], [240, 238, 238]),
    "centre-c": _laboratory([0.67, 0.68, 0.30], [0.27, 0.88, 0.39], [1.35, 0.75], [236, 239, 242]),
    "centre-d": _laboratory([0.54, 0.75, 0.38], [0.14, 0.86, 0.49], [0.62, 0.65], [247, 244, 240]),
}


def render(concentrations: Floats, staining: Staining, *, seed: int = 0) -> RGB:
    """Return the (y, x, 3) scan of (y, x, 2) concentrations c.

    Each pixel is white * 10^-(matrix @ (strength * c)), plus noise.
    """
    rng = np.random.default_rng(seed)
    absorption = (-np.log(10) * staining.matrix * staining.strength).T.astype(np.float32)
    white = staining.white.astype(np.float32)
    rgb = np.empty((*concentrations.shape[:2], 3), np.uint8)
    rows = max(1, _BAND_PIXELS // rgb.shape[1])
    for top in range(0, len(rgb), rows):
        light = white * np.exp(concentrations[top : top + rows] @ absorption)
        light += np.float32(staining.noise) * rng.standard_normal(light.shape, np.float32)
        rgb[top : top + rows] = np.rint(light).clip(0, 255)
    return rgb


def write_slide(
    path: Path | str, rgb: RGB, *, mpp: float | None = 0.5, tile: int = 256, compression: str = "jpeg"
) -> None:
    """Write a tiled, pyramidal TIFF whose levels halve until the image fits in one tile.

    `compression` is "jpeg", or "zlib" for a lossless file. If `mpp` is None, the file has no resolution.
    """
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


def write_cohort(folder: Path, *, slides_per_centre: int = 3, size: tuple[int, int] = (2000, 1500)) -> Path:
    """Write slides as `folder/<centre>/<slide>.tiff`, and return the path of their cohort table.

    `size` is (width, height). Normal and tumour slides alternate, and each has a different patient.
    """
    rng = np.random.default_rng(0)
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


def restain(rgb: RGB, stain: str, *, seed: int = 0) -> RGB:
    """Repaint (y, x, 3) H&E pixels as if the tissue had been stained with `stain`, a key of `RESTAINS`.

    Random areas, about a third of the tissue, are positive for the stain.
    """
    rng = np.random.default_rng(seed)
    amounts = (optical_density(rgb, _GLASS_LEVEL) @ np.linalg.pinv(_HE)).clip(0)
    haematoxylin, eosin = np.split(amounts, 2, axis=-1)
    clouds = ndimage.gaussian_filter(rng.standard_normal(rgb.shape[:2]), 4)[..., None]
    uptake = (clouds / clouds.std() + rng.uniform(-0.3, 0.4)).clip(0, 1)
    nuclear, plain, positive = np.array(RESTAINS[stain]) * rng.lognormal(0, 0.08, (3, 3))
    density = haematoxylin * nuclear + eosin * ((1 - uptake) * plain + uptake * positive)
    return np.rint(_GLASS_LEVEL * 10**-density).astype(np.uint8)
