"""Resizing of one tile, with exactly the pixels that Pillow gives.

Pillow takes a millisecond for a tile of 224 px, which is nearly as long as decoding it. So 8-bit tiles go
through a compiled loop with Pillow's fixed-point weights, which filters whole rows at a time.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops.formats.resampling import Filter
from stainops.stains.formulas import compiler

# Pillow widens a filter when it shrinks an image, so even the bilinear one does not alias.
_PILLOW_FILTERS = {"area": Image.Resampling.BILINEAR, "lanczos": Image.Resampling.LANCZOS}
_RADII = {"area": 1, "lanczos": 3}
_BITS = 22  # The weights of a pixel add up to 2 to this power.


def resize(planes: NDArray[Any], size: int, filter: Filter) -> NDArray[Any]:
    """Return square (c, y, x) planes of uint8 or float32 at `size` pixels square."""
    if planes.dtype != np.uint8:
        return np.array([Image.fromarray(p).resize((size, size), _PILLOW_FILTERS[filter]) for p in planes])
    for _ in range(2):  # The first pass filters what were the columns, and the second the rows.
        planes = _filter_columns(planes, *_taps(planes.shape[2], size, filter))
    return planes


@lru_cache(64)
def _taps(length: int, size: int, filter: Filter) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return the (size, 2) range of source pixels, and their (size, taps) weights, for each new pixel."""
    width = max(length / size, 1)
    reach = _RADII[filter] * width
    centres = (np.arange(size) + 0.5) * (length / size)
    ranges = np.column_stack([centres - reach + 0.5, centres + reach + 0.5]).astype(np.int64).clip(0, length)
    weights = np.zeros((size, 2 * math.ceil(reach) + 1))
    for row, centre, (start, stop) in zip(weights, centres, ranges, strict=True):
        distances = (np.arange(start, stop) - centre + 0.5) * (1 / width)
        kernel = 1 - abs(distances) if filter == "area" else np.sinc(distances) * np.sinc(distances / 3)
        kernel *= abs(distances) < _RADII[filter]
        row[: stop - start] = kernel / kernel.cumsum()[-1]
    return ranges, (weights * (1 << _BITS) + np.copysign(0.5, weights)).astype(np.int32)


@compiler()
def _filter_columns(
    planes: NDArray[np.uint8], ranges: NDArray[np.int64], weights: NDArray[np.int32]
) -> NDArray[np.uint8]:
    """Filter (c, y, x) planes along x, and return them transposed, as (c, new x, y)."""
    channels, height, width = planes.shape
    result = np.empty((channels, len(ranges), height), np.uint8)
    columns, sums = np.empty((width, height), np.uint8), np.empty(height, np.int32)
    for channel in range(channels):
        for y in range(height):
            for x in range(width):
                columns[x, y] = planes[channel, y, x]
        for new in range(len(ranges)):
            sums[:] = 1 << (_BITS - 1)
            for x in range(ranges[new, 0], ranges[new, 1]):
                weight, column = weights[new, x - ranges[new, 0]], columns[x]
                for y in range(height):
                    sums[y] += np.int32(weight * column[y])
            out = result[channel, new]
            for y in range(height):
                out[y] = min(max(np.int32(sums[y] >> _BITS), np.int32(0)), np.int32(255))
    return result
