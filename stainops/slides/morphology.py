"""Blocks and square windows on images and masks, several times faster than scipy.ndimage's."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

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
