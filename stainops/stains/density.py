"""Optical density, in which stains add up.

What every method is given, and what it gives back.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

RGB = NDArray[np.uint8]  # (y, x, 3)
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating]

LEGIBLE = np.float32(1.2)  # a denser channel has under 16 levels, and so is mostly noise


def density_table(white: ArrayLike) -> NDArray[np.float64]:
    """(3, 256): the base-10 optical density of every 8-bit level of R, G and B. It is never negative."""
    levels = np.maximum(np.arange(256), 1)
    return np.maximum(np.log10(np.broadcast_to(white, 3)[:, None] / levels), 0)


def optical_density(rgb: RGB, white: ArrayLike = 255) -> NDArray[np.float32]:
    """(..., 3) optical densities of (..., 3) pixels, against glass of colour `white`."""
    density = np.empty(rgb.shape, np.float32)
    for channel, table in enumerate(density_table(white).astype(np.float32)):
        density[..., channel] = table.take(rgb[..., channel])
    return density


def transmitted(density: Floats) -> RGB:
    """The 8-bit pixels that (..., 3) optical densities give on pure white."""
    return np.rint(255 * 10 ** -np.maximum(density, 0)).astype(np.uint8)


Matrix = NDArray[np.float64]  # (3, n): rows are R, G, B, and columns are stains


@dataclass(frozen=True)
class Sample:
    """Equally large patches of one slide. A single image is a sample of one patch."""

    rgb: RGB  # (patch, y, x, 3)
    tissue: Mask  # (patch, y, x): the pixels that count
    white: NDArray[np.float64]  # (3,)

    @classmethod
    def whole(cls, rgb: RGB, white: ArrayLike = 255) -> Self:
        """Every pixel of one (y, x, 3) image."""
        return cls(rgb[None], np.ones((1, *rgb.shape[:2]), bool), np.full(3, white, float))

    def subset(self, patches: Mask | NDArray[np.intp]) -> Self:
        return type(self)(self.rgb[patches], self.tissue[patches], self.white)

    @cached_property
    def density(self) -> NDArray[np.float32]:
        """(patch, y, x, 3) optical densities, of tissue or not."""
        return optical_density(self.rgb, self.white)

    def colours(self, limit: int | None = None) -> RGB:
        """(n, 3) tissue pixels, evenly thinned to at most `limit`."""
        where = np.flatnonzero(self.tissue)
        if limit is not None and len(where) > limit:
            where = where[np.linspace(0, len(where) - 1, limit).astype(np.intp)]
        return self.rgb.reshape(-1, 3).take(where, axis=0)

    def densities(self, limit: int | None = None) -> NDArray[np.float64]:
        """(n, 3) optical densities of `colours`."""
        return optical_density(self.colours(limit), self.white).astype(np.float64)


@dataclass(frozen=True)
class Estimate:
    """Two stain vectors, not yet validated, and how the search for them ended."""

    matrix: Matrix
    iterations: int = 0
    converged: bool = True
