"""One pyramid level from the level above it: the mean of each 2 x 2 pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.stains.kernel import compiled, float16_bits, float16_value

Planes = NDArray[Any]  # (c, y, x): float16 concentrations or uint8 RGB


def halve_into(source: Planes, width: int, height: int, target: Planes, left: int, top: int) -> None:
    """Halve the top left `width` x `height` pixels of `source` into `target` at (left, top).

    A last odd row or column is averaged with itself, so that the image's edge does not fade.
    """
    if source.dtype == np.uint8:
        _halve_levels(source, width, height, target, left, top)
    else:
        _halve_concentrations(source.view(np.uint16), width, height, target.view(np.uint16), left, top)


def halve(planes: Planes) -> Planes:
    channels, height, width = planes.shape
    halved = np.empty((channels, (height + 1) // 2, (width + 1) // 2), planes.dtype)
    halve_into(np.ascontiguousarray(planes), width, height, halved, 0, 0)
    return halved


@compiled
def _mean_level(total: int) -> np.uint8:
    # Ties go to the even side: rounding them all up would brighten every level a little more.
    return np.uint8(np.uint16(np.uint16(total) + 1 + (np.uint16(total) >> 2 & 1)) >> 2)


@compiled
def _halve_levels(source: Planes, width: int, height: int, target: Planes, left: int, top: int) -> None:
    totals = np.empty(width + 1, np.uint16)
    for channel in range(len(source)):
        for y in range(0, height, 2):
            upper, lower = source[channel, y], source[channel, min(y + 1, height - 1)]
            for x in range(width):
                totals[x] = upper[x] + lower[x]
            totals[width] = totals[width - 1]
            row = target[channel, top + y // 2, left:]
            for x in range((width + 1) // 2):
                row[x] = _mean_level(totals[2 * x] + totals[2 * x + 1])


@compiled
def _halve_concentrations(
    source: Planes, width: int, height: int, target: Planes, left: int, top: int
) -> None:
    totals = np.empty(width + 1, np.float32)
    for channel in range(len(source)):
        for y in range(0, height, 2):
            upper, lower = source[channel, y], source[channel, min(y + 1, height - 1)]
            for x in range(width):
                totals[x] = float16_value(upper[x]) + float16_value(lower[x])
            totals[width] = totals[width - 1]
            row = target[channel, top + y // 2, left:]
            for x in range((width + 1) // 2):
                row[x] = float16_bits((totals[2 * x] + totals[2 * x + 1]) * np.float32(0.25))
