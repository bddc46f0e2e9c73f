"""Optical density, in which stains add up."""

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
