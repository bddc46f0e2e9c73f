"""Block reductions, and morphology with square windows.

The block and window functions are several times faster than those of scipy.ndimage and scikit-image. A plane
is any (y, x) array, and a mask is a boolean one. Sizes are in pixels.
"""

import math
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from stainops.stains.density import Floats, Mask
from stainops.stains.formulas import compiler

T = TypeVar("T", bound=np.generic)


def block_mean(image: NDArray[T], side: int) -> NDArray[T]:
    """Return the mean of each `side` x `side` block of a uint8 RGB image, or of a uint8 or float32 plane.

    The blocks of the last row and column may be partial.
    """
    if side == 1:
        return image
    channels = math.prod(image.shape[2:])
    means = _block_means(_plain(image).reshape(len(image), -1), side, channels, image.dtype == np.uint8)
    return means.reshape(len(means), -1, *image.shape[2:])


def block_share(mask: Mask, side: int) -> Floats:
    """Return the share of each `side` x `side` block that is in the mask, from 0 to 1."""
    return block_mean(mask.view(np.uint8) * np.uint8(255), side) / np.float32(255)


def block_max(plane: NDArray[T], side: int) -> NDArray[T]:
    """Return the maximum of each `side` x `side` block. For a mask, that is whether the block touches it."""
    for _ in range(2):
        rows = plane[::side].copy()
        for offset in range(1, side):
            others = plane[offset::side]
            np.maximum(rows[: len(others)], others, out=rows[: len(others)])
        plane = rows.T
    return plane


def enlarge(blocks: NDArray[T], side: int, shape: tuple[int, ...]) -> NDArray[T]:
    """Return a plane of `shape` in which each value of `blocks` fills a `side` x `side` block."""
    if side == 1:
        return blocks[: shape[0], : shape[1]].copy()
    return blocks.repeat(side, axis=1)[:, : shape[1]].repeat(side, axis=0)[: shape[0]]


def smooth(plane: Floats) -> Floats:
    """Return the mean of each pixel and its eight neighbours."""
    return _neighbourhood_means(_plain(plane))


def share_nearby(mask: Mask, radius: int) -> Floats:
    """Return the share of the square within `radius` of each pixel that is in the mask."""
    levels = Image.fromarray(mask.view(np.uint8) * np.uint8(255)).filter(ImageFilter.BoxBlur(radius))
    return np.asarray(levels) / np.float32(255)


def dilate(plane: NDArray[T], radius: int) -> NDArray[T]:
    """Return the maximum of the square within `radius` of each pixel."""
    return _window_extreme(np.maximum, plane, radius)


def erode(plane: NDArray[T], radius: int) -> NDArray[T]:
    """Return the minimum of the square within `radius` of each pixel. The image's border does not erode."""
    return _window_extreme(np.minimum, plane, radius)


def opening(plane: NDArray[T], radius: int) -> NDArray[T]:
    """Remove the peaks of a plane that are narrower than 2 * `radius` + 1 pixels."""
    return dilate(erode(plane, radius), radius)


def closing(plane: NDArray[T], radius: int) -> NDArray[T]:
    """Fill the gaps in a plane that are narrower than 2 * `radius` + 1 pixels."""
    return erode(dilate(plane, radius), radius)


def padded_closing(mask: Mask, radius: int) -> Mask:
    """Close a mask as if empty space surrounded it, so that nothing is joined to the image's border."""
    height, width = mask.shape
    return closing(np.pad(mask, radius), radius)[radius : radius + height, radius : radius + width]


def is_rectilinear(mask: Mask) -> bool:
    """Return whether a mask's outline is mostly horizontal or vertical, with few corners."""
    horizontal = mask[1:] ^ mask[:-1]
    corners = np.count_nonzero(horizontal[:, 1:] ^ horizontal[:, :-1])
    outline = np.count_nonzero(horizontal) + np.count_nonzero(mask[:, 1:] ^ mask[:, :-1])
    return bool(corners <= 0.2 * outline)


def _plain(array: NDArray[T]) -> NDArray[T]:
    """Return a contiguous, writable array, so that Numba compiles a loop only once for each type."""
    return array if array.flags.carray else array.copy()


def _window_extreme(extreme: np.ufunc, plane: NDArray[T], radius: int) -> NDArray[T]:
    """Apply `np.maximum` or `np.minimum` over the square within `radius` of each pixel."""
    if plane.dtype == np.bool_ and not plane.any():
        return plane.copy()
    (height, width), side = plane.shape, 2 * radius + 1
    # Within a frame, the rows can lie end to end, and each pass is one vectorised call.
    framed = np.empty((height + side, width + side), plane.dtype)
    framed.fill(_neutral(extreme, plane.dtype))
    framed[radius : radius + height, radius : radius + width] = plane
    values = framed.ravel()
    for stride in (1, width + side):
        window = 1
        while window < side:  # Each pass doubles the window.
            step = min(window, side - window)
            values = extreme(values[: -step * stride], values[step * stride :])
            window += step
    return values[: height * (width + side)].reshape(height, -1)[:, :width].copy()


@cache
def _neutral(extreme: np.ufunc, dtype: np.dtype[Any]) -> float:
    """Return the value of a type that never wins under `np.maximum` or `np.minimum`."""
    if dtype == np.bool_:
        return extreme is np.minimum
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return float(limits.max) if extreme is np.minimum else float(limits.min)


@compiler(error_model="numpy")
def _neighbourhood_means(plane: Floats) -> Floats:
    height, width = plane.shape
    result, sums = np.empty_like(plane), np.empty(width + 2, plane.dtype)
    for y in range(height):
        above, below = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            sums[x + 1] = plane[above, x] + plane[y, x] + plane[below, x]
        sums[0], sums[width + 1] = sums[1], sums[width]
        for x in range(width):
            result[y, x] = (sums[x] + sums[x + 1] + sums[x + 2]) / np.float32(9)
    return result


@compiler(error_model="numpy")
def _block_means(rows: NDArray[Any], side: int, channels: int, is_8_bit: bool) -> NDArray[Any]:
    """Return the block means of rows whose pixels have `channels` values each, as rows of the same kind."""
    height, length = rows.shape
    columns = -(-length // (side * channels))
    result = np.empty((-(-height // side), columns * channels), rows.dtype)
    sums, windows = np.zeros(length + side * channels, np.float32), np.empty(length, np.float32)
    # A sum is computed at every pixel, which vectorises, and is then picked at the start of each block.
    starts = np.array([(i // channels) * side * channels + i % channels for i in range(columns * channels)])
    widths = np.array([min(side, (length - 1 - i) // channels + 1) for i in starts], np.float32)
    picked = np.empty(len(starts), np.float32)
    for y in range(len(result)):
        top, bottom = y * side, min((y + 1) * side, height)
        sums[:], windows[:] = 0, 0
        for row in range(top, bottom):
            for x in range(length):
                sums[x] += rows[row, x]
        for offset in range(0, side * channels, channels):
            for x in range(length):
                windows[x] += sums[np.uint64(x + offset)]
        for x in range(len(starts)):
            picked[x] = windows[np.uint64(starts[x])]
        for x in range(len(starts)):
            count = widths[x] * np.float32(bottom - top)
            if is_8_bit:  # This is Pillow's rounding, with which the masks' thresholds were chosen.
                total = np.uint32(picked[x]) + (np.uint32(count) >> np.uint32(1))
                result[y, x] = np.uint32(total * np.uint32(np.float32(1 << 24) / count)) >> np.uint32(24)
            else:
                result[y, x] = picked[x] / count
    return result
