"""Blocks and square windows on images and masks, several times faster than scipy.ndimage's.

The connected parts of a mask, chosen by their size, their shape or what they hold.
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
    """The mean of each block of an 8-bit image or a float32 plane. The last blocks may be partial."""
    return image if side == 1 else np.asarray(Image.fromarray(image).reduce(side))


def block_share(mask: Mask, side: int) -> Floats:
    """How much of each block is in the mask."""
    return block_mean(mask.view(np.uint8) * np.uint8(255), side) / np.float32(255)


def block_max(plane: NDArray[T], side: int) -> NDArray[T]:
    """The maximum of each block; of a mask, whether the block touches it."""
    for _ in range(2):
        rows = plane[::side].copy()
        for offset in range(1, side):
            others = plane[offset::side]
            np.maximum(rows[: len(others)], others, out=rows[: len(others)])
        plane = rows.T
    return plane


def enlarge(blocks: NDArray[T], side: int, shape: tuple[int, ...]) -> NDArray[T]:
    """Give each pixel of an image of `shape` the value of its block."""
    return blocks.repeat(side, axis=1)[:, : shape[1]].repeat(side, axis=0)[: shape[0]]


def smooth(plane: Floats) -> Floats:
    """The mean of each pixel and its eight neighbours."""
    padded = np.pad(plane, 1, mode="edge")
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9


def share_nearby(mask: Mask, radius: int) -> Floats:
    """How much of the square within `radius` of each pixel is in the mask."""
    levels = Image.fromarray(mask.view(np.uint8) * np.uint8(255)).filter(ImageFilter.BoxBlur(radius))
    return np.asarray(levels) / np.float32(255)


def dilate(plane: NDArray[T], radius: int) -> NDArray[T]:
    """The maximum within `radius` pixels."""
    return _spread(np.maximum, plane, radius)


def erode(plane: NDArray[T], radius: int) -> NDArray[T]:
    """The minimum within `radius` pixels. The image's border does not erode."""
    return _spread(np.minimum, plane, radius)


def opened(plane: NDArray[T], radius: int) -> NDArray[T]:
    """The plane without its peaks that are narrower than 2 * `radius` + 1 pixels."""
    return dilate(erode(plane, radius), radius)


def closed(plane: NDArray[T], radius: int) -> NDArray[T]:
    """The plane without its gaps that are narrower than 2 * `radius` + 1 pixels."""
    return erode(dilate(plane, radius), radius)


def bridged(mask: Mask, radius: int) -> Mask:
    """`closed` as if empty space lay all round, so that nothing is joined to the border."""
    height, width = mask.shape
    return closed(np.pad(mask, radius), radius)[radius : radius + height, radius : radius + width]


def _spread(pick: np.ufunc, plane: NDArray[T], radius: int) -> NDArray[T]:
    plane = plane.copy()
    for lines in (plane, plane.T):
        reach = 0
        while reach < radius:  # Each pass doubles the window.
            step = min(reach + 1, radius - reach)
            pick(lines[step:], lines[:-step], out=lines[step:])
            pick(lines[:-step], lines[step:], out=lines[:-step])
            reach += step
    return plane


def connected(region: Mask, seeds: Mask) -> Mask:
    """`seeds`, and the parts of `region` that they reach."""
    return holding(region | seeds, seeds, share=0)


def holding(mask: Mask, inside: Mask, share: float) -> Mask:
    """The parts of which more than `share` lies `inside`."""
    if not (inside := inside & mask).any():
        return inside
    parts, count = ndimage.label(mask)
    held = np.bincount(parts[inside], minlength=count + 1)
    return (held > (share and share * np.bincount(parts[mask])))[parts]


def larger_than(mask: Mask, pixels: float) -> Mask:
    parts, _ = ndimage.label(mask, np.ones((3, 3)))
    return (np.bincount(parts[mask], minlength=1) > pixels)[parts]


def long(mask: Mask, length: float, slender: float = 1) -> Mask:
    """The parts that are at least `length` pixels long, and `slender` times as long as they are wide."""
    if not mask.any():
        return mask
    parts, _ = ndimage.label(mask)
    boxes = ndimage.find_objects(parts)
    lengths = np.array([0, *(math.hypot(y.stop - y.start, x.stop - x.start) for y, x in boxes)])
    return ((lengths >= length) & (lengths**2 >= slender * np.bincount(parts[mask])))[parts]


def straight(mask: Mask, bend: float) -> Mask:
    """The parts that spread across their axis by less than `bend` of their spread along it."""
    parts, count = ndimage.label(mask)
    spreads = [np.linalg.eigvalsh(np.cov(np.nonzero(parts == part))) for part in range(1, count + 1)]
    return np.array([False, *(across < bend**2 * along for across, along in spreads)])[parts]


def is_rectilinear(mask: Mask) -> bool:
    """Whether the mask's outline is mostly level or upright, with few corners."""
    level = mask[1:] ^ mask[:-1]
    corners = np.count_nonzero(level[:, 1:] ^ level[:, :-1])
    outline = np.count_nonzero(level) + np.count_nonzero(mask[:, 1:] ^ mask[:, :-1])
    return bool(corners <= 0.2 * outline)


def at_border(mask: Mask) -> Mask:
    """The parts that reach the image's border."""
    border = mask.copy()
    border[1:-1, 1:-1] = False
    return connected(mask, border)


def holes(mask: Mask, pixels: float) -> Mask:
    """What the mask encloses, in pieces of up to `pixels`."""
    parts, _ = ndimage.label(~mask)
    small = np.bincount(parts.ravel()) <= pixels
    small[np.concatenate([[0], parts[0], parts[-1], parts[:, 0], parts[:, -1]])] = False
    return small[parts]
