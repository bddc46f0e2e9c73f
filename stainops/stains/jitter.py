"""Stain jitter of one RGB tile in a single compiled pass, as a data loader needs it."""

import numpy as np

from stainops.stains.density import RGB, density_table
from stainops.stains.formulas import Pixel, dot, triple
from stainops.stains.gamut import Gamut, foreignness
from stainops.stains.kernel import Float32, compiled, level_of
from stainops.stains.sample import Matrix

_DENSITY_OF_LEVEL = np.log10(255 / np.arange(256).clip(0.25)).astype(np.float32)  # black stays black


def jittered_rgb(planes: RGB, white: Matrix, gamut: Gamut, change: Matrix) -> RGB:
    """(3, y, x) pixels, each darkened by `change` times its densities, as far as it lies within `gamut`."""
    planes = np.require(planes, np.uint8, ["C", "W"])
    result, table = np.empty_like(planes), density_table(white).astype(np.float32)
    _restain(planes, table, _DENSITY_OF_LEVEL, gamut, tuple(map(triple, change)), result)
    return result


@compiled
def _restain(
    planes: RGB, table: Float32, of_level: Float32, gamut: Gamut, change: Pixel, result: RGB
) -> None:
    width = planes.shape[2]
    densities, unchanged = np.empty((3, width), np.float32), np.empty(width, np.float32)
    red, green, blue = densities[0], densities[1], densities[2]
    for y in range(planes.shape[1]):
        for channel in range(3):
            levels, looked_up, own = planes[channel, y], densities[channel], table[channel]
            for x in range(width):
                looked_up[x] = own[levels[x]]
        for x in range(width):
            density = red[x], green[x], blue[x]
            stained = np.float32(1) - foreignness(gamut, density)
            red[x] = dot(density, change[0]) * stained
            green[x] = dot(density, change[1]) * stained
            blue[x] = dot(density, change[2]) * stained
        for channel in range(3):
            levels, added, target = planes[channel, y], densities[channel], result[channel, y]
            for x in range(width):
                unchanged[x] = of_level[levels[x]]
            for x in range(width):
                target[x] = level_of(unchanged[x] + added[x])
