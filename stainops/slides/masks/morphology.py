"""Block reductions, and morphology with square windows.

The block and window functions are several times faster than those of scipy.ndimage and scikit-image. A plane
is any (y, x) array, and a mask is a boolean one. Sizes are in pixels.
"""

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
    if image.ndim == 2:
        return np.asarray(Image.fromarray(image).reduce(side))
    return _colour_means(_plain(image).reshape(len(image), -1), side)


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
    return _window_extreme(plane, radius, largest=True)


def erode(plane: NDArray[T], radius: int) -> NDArray[T]:
    """Return the minimum of the square within `radius` of each pixel. The image's border does not erode."""
    return _window_extreme(plane, radius, largest=False)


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


def _window_extreme(plane: NDArray[T], radius: int, largest: bool) -> NDArray[T]:
    """Return the largest or the smallest value of the square within `radius` of each pixel."""
    if plane.dtype != np.bool_:
        return _square_extremes(_plain(plane), radius, largest)
    if not plane.any():
        return plane.copy()
    return _square_extremes(_plain(plane).view(np.uint8), radius, largest).view(plane.dtype)


@compiler()
def _square_extremes(plane: NDArray[Any], radius: int, largest: bool) -> NDArray[Any]:
    height, width = plane.shape
    result, line = np.empty_like(plane), np.empty(width + 2 * radius, plane.dtype)
    middle = line[radius:]
    for y in range(height):
        for x in range(width):
            middle[x] = plane[y, x]
        for other in range(max(y - radius, 0), min(y + radius + 1, height)):
            for x in range(width):
                middle[x] = max(middle[x], plane[other, x]) if largest else min(middle[x], plane[other, x])
        for x in range(radius):
            line[x], middle[width + x] = middle[0], middle[width - 1]
        for x in range(width):
            result[y, x] = line[x]
        for offset in range(1, 2 * radius + 1):
            for x in range(width):
                value = line[np.uint64(x + offset)]  # An unsigned index lets the loop vectorise.
                result[y, x] = max(result[y, x], value) if largest else min(result[y, x], value)
    return result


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
def _colour_means(rows: NDArray[Any], side: int) -> NDArray[Any]:
    """Return the (y, x, 3) block means of (y, 3x) pixels, rounded as Pillow rounds those of a plane."""
    height, width = len(rows), rows.shape[1] // 3
    result = np.empty((-(-height // side), -(-width // side), 3), np.uint8)
    sums = np.empty(3 * width, np.uint32)
    for y in range(len(result)):
        top, bottom = y * side, min((y + 1) * side, height)
        sums[:] = 0
        for row in range(top, bottom):
            for x in range(3 * width):
                sums[x] += rows[row, x]
        for x in range(result.shape[1]):
            left, right = x * side, min((x + 1) * side, width)
            count = (bottom - top) * (right - left)
            red = green = blue = count // 2
            for column in range(left, right):
                red += sums[np.uint64(3 * column)]
                green += sums[np.uint64(3 * column + 1)]
                blue += sums[np.uint64(3 * column + 2)]
            scale = np.int64(np.float32(1 << 24) / np.float32(count))
            result[y, x, 0] = red * scale >> 24
            result[y, x, 1] = green * scale >> 24
            result[y, x, 2] = blue * scale >> 24
    return result
