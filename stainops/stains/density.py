"""Conversion between 8-bit pixels and optical density, in which stains add up linearly.

`Sample` and `Estimate` are the input and the output of every stain separation method.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

RGB = NDArray[np.uint8]  # (y, x, 3)
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating]
Matrix = NDArray[np.float64]  # (3, n): rows are R, G, B, and columns are stains


def density_table(white: ArrayLike) -> NDArray[np.float64]:
    """Return a (3, 256) table of the base-10 optical density of each 8-bit level of R, G and B.

    `white` is the colour of the glass. Levels brighter than it have density 0.
    """
    levels = np.maximum(np.arange(256), 1)
    return np.maximum(np.log10(np.full(3, white)[:, None] / levels), 0)


def optical_density(rgb: RGB, white: ArrayLike = 255) -> NDArray[np.float32]:
    """Return the (..., 3) optical densities of (..., 3) pixels, relative to glass of colour `white`."""
    density = np.empty(rgb.shape, np.float32)
    for channel, table in enumerate(density_table(white).astype(np.float32)):
        density[..., channel] = table.take(rgb[..., channel])
    return density


def transmitted_rgb(density: Floats) -> RGB:
    """Return the 8-bit pixels that (..., 3) optical densities produce on pure white glass."""
    return np.rint(255 * 10 ** -np.maximum(density, 0)).astype(np.uint8)


@dataclass(frozen=True)
class Sample:
    """Equally sized crops of one slide, with their tissue masks and the colour of the glass."""

    rgb: RGB  # (crop, y, x, 3)
    tissue: Mask  # (crop, y, x): the pixels to use
    white: NDArray[np.float64]  # (3,): the colour of the glass

    @classmethod
    def whole(cls, rgb: RGB, white: ArrayLike = 255) -> Self:
        """Return a sample of one (y, x, 3) image in which every pixel counts as tissue."""
        return cls(rgb[None], np.ones((1, *rgb.shape[:2]), bool), np.full(3, white, float))

    def subset(self, crops: Mask | NDArray[np.intp]) -> Self:
        """Return a sample of the crops that a boolean mask or an array of indices selects."""
        return type(self)(self.rgb[crops], self.tissue[crops], self.white)

    @cached_property
    def density(self) -> NDArray[np.float32]:
        """The (crop, y, x, 3) optical densities of all pixels, including those that are not tissue."""
        return optical_density(self.rgb, self.white)

    def colours(self, limit: int | None = None) -> RGB:
        """Return the (n, 3) tissue pixels, subsampled evenly to at most `limit`."""
        indices = np.flatnonzero(self.tissue)
        if limit is not None and len(indices) > limit:
            indices = indices.take(np.linspace(0, len(indices) - 1, limit).astype(np.intp))
        return self.rgb.reshape(-1, 3).take(indices, axis=0)

    def densities(self, limit: int | None = None) -> NDArray[np.float64]:
        """Return the (n, 3) optical densities of the tissue pixels, subsampled evenly to at most `limit`."""
        return optical_density(self.colours(limit), self.white).astype(np.float64)


@dataclass(frozen=True)
class Estimate:
    """A method's result: a (3, 2) stain matrix, not yet validated, and whether its solver converged."""

    matrix: Matrix
    iterations: int = 0
    converged: bool = True
