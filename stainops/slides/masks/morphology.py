"""Block reductions, morphology with square windows, and the selection of a mask's connected parts.

The block and window functions are several times faster than those of scipy.ndimage and scikit-image. A plane
is any (y, x) array, and a mask is a boolean one. A part is a 4-connected component unless stated otherwise.
Sizes are in pixels.
"""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

from stainops.stains.density import Floats, Mask

T = TypeVar("T", bound=np.generic)


def block_mean(image: NDArray[T], side: int) -> NDArray[T]:
    """Return the mean of each `side` x `side` block of a uint8 image or a float32 plane.

    The blocks of the last row and column may be partial.
    """
    return image if side == 1 else np.asarray(Image.fromarray(image).reduce(side))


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
    return blocks.repeat(side, axis=1)[:, : shape[1]].repeat(side, axis=0)[: shape[0]]


def smooth(plane: Floats) -> Floats:
    """Return the mean of each pixel and its eight neighbours."""
    padded = np.pad(plane, 1, mode="edge")
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9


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


def propagate(region: Mask, seeds: Mask) -> Mask:
    """Return `seeds` together with the parts of `region` that touch them."""
    return parts_overlapping(region | seeds, seeds, share=0)


def parts_overlapping(mask: Mask, inside: Mask, share: float) -> Mask:
    """Return the parts of `mask` that have more than `share` of their area in the mask `inside`."""
    if not (inside := inside & mask).any():
        return inside
    parts, count = ndimage.label(mask)
    overlaps = np.bincount(parts[inside], minlength=count + 1)
    return (overlaps > (share and share * np.bincount(parts[mask])))[parts]


def large_parts(mask: Mask, area: float) -> Mask:
    """Return the 8-connected parts of a mask that have more than `area` pixels."""
    parts, _ = ndimage.label(mask, np.ones((3, 3)))
    return (np.bincount(parts[mask], minlength=1) > area)[parts]


def long_parts(mask: Mask, length: float, min_aspect: float = 1) -> Mask:
    """Return the parts of a mask that are at least `length` long, and `min_aspect` times as long as wide.

    A part's length is the diagonal of its bounding box, and its width is its area over that length.
    """
    if not mask.any():
        return mask
    parts, _ = ndimage.label(mask)
    boxes = ndimage.find_objects(parts)
    lengths = np.array([0, *(math.hypot(y.stop - y.start, x.stop - x.start) for y, x in boxes)])
    return ((lengths >= length) & (lengths**2 >= min_aspect * np.bincount(parts[mask])))[parts]


def straight_parts(mask: Mask, max_bend: float) -> Mask:
    """Return the parts of a mask whose SD across their main axis is under `max_bend` of that along it."""
    parts, count = ndimage.label(mask)
    spreads = [np.linalg.eigvalsh(np.cov(np.nonzero(parts == part))) for part in range(1, count + 1)]
    return np.array([False, *(across < max_bend**2 * along for across, along in spreads)])[parts]


def border_parts(mask: Mask) -> Mask:
    """Return the parts of a mask that touch the image's border."""
    border = mask.copy()
    border[1:-1, 1:-1] = False
    return propagate(mask, border)


def small_holes(mask: Mask, max_area: float) -> Mask:
    """Return the holes of up to `max_area` pixels that a mask fully encloses."""
    parts, _ = ndimage.label(~mask)
    small = np.bincount(parts.ravel()) <= max_area
    small[np.concatenate([[0], parts[0], parts[-1], parts[:, 0], parts[:, -1]])] = False
    return small[parts]


def is_rectilinear(mask: Mask) -> bool:
    """Return whether a mask's outline is mostly horizontal or vertical, with few corners."""
    horizontal = mask[1:] ^ mask[:-1]
    corners = np.count_nonzero(horizontal[:, 1:] ^ horizontal[:, :-1])
    outline = np.count_nonzero(horizontal) + np.count_nonzero(mask[:, 1:] ^ mask[:, :-1])
    return bool(corners <= 0.2 * outline)


def _window_extreme(extreme: np.ufunc, plane: NDArray[T], radius: int) -> NDArray[T]:
    """Apply `np.maximum` or `np.minimum` over the square within `radius` of each pixel."""
    plane = plane.copy()
    for lines in (plane, plane.T):
        reach = 0
        while reach < radius:  # Each pass doubles the window.
            step = min(reach + 1, radius - reach)
            extreme(lines[step:], lines[:-step], out=lines[step:])
            extreme(lines[:-step], lines[step:], out=lines[:-step])
            reach += step
    return plane
