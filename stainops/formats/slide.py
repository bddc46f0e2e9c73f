"""What every slide format looks like to the rest of stainops.

Images in memory: as a slide, pasted on one another, and as the bytes of a file.

Patches that were cut from one slide, laid side by side so that they are a slide again.
"""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from stainops.stains.density import RGB


class Box(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Level:
    """One image of a pyramid. Its pixel (x, y) starts at (x, y) * downsample of level 0."""

    width: int
    height: int
    downsample: float


class Slide(ABC):
    """A pyramid of 8-bit RGB images. It holds no open file, so it is safe across a fork."""

    levels: tuple[Level, ...]
    """Finest first."""
    mpp: float | None
    """µm per pixel of level 0, or None if unknown or implausible."""
    format: str
    tile_size: tuple[int, int] | None = None
    """The width and height of level 0's tiles, if it has any."""
    origin: tuple[int, int] = (0, 0)
    """Where QuPath counts from, in pixels of level 0: OpenSlide's `bounds-x` and `bounds-y`."""
    patch_size: tuple[int, int] | None = None
    """The width and height of each, if the image is separate patches side by side."""
    patch_count: int | None = None
    icc: str | None = None
    """What was done about an embedded ICC profile, for the record; None if there is none."""

    @property
    def width(self) -> int:
        return self.levels[0].width

    @property
    def height(self) -> int:
        return self.levels[0].height

    @abstractmethod
    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        """Yield the pixels of each box of a level, in order, as a new contiguous array.

        The tiles of all boxes are fetched together and decoded once each, so ask for many at a time.
        What lies outside the image, or was never scanned, is 255. Raises `UnreadableError`.
        """

    def tile_digest(self) -> str | None:
        """A digest of where every tile lies and how long it is, which all but any edit of the pixels changes.

        None if there is no such table, or if it says nothing of the pixels, as when they are uncompressed.
        """
        return None

    def read(self, level: int, box: Box) -> RGB:
        return next(self.read_boxes(level, [box]))


class ArraySlide(Slide):
    def __init__(self, rgb: RGB, mpp: float | None = None, format: str = "array") -> None:
        self.rgb = rgb
        self.levels = (Level(rgb.shape[1], rgb.shape[0], 1.0),)
        self.mpp = mpp
        self.format = format

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        for box in boxes:
            pixels = glass(box)
            paste(self.rgb, -box.x, -box.y, pixels)
            yield pixels


def paste(image: RGB, x: int, y: int, canvas: RGB) -> None:
    """Copy whatever part of `image`, with its corner at (x, y), falls on `canvas`."""
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + image.shape[1], canvas.shape[1]), min(y + image.shape[0], canvas.shape[0])
    if left < right and top < bottom:
        canvas[top:bottom, left:right] = image[top - y : bottom - y, left - x : right - x]


def glass(box: Box) -> RGB:
    """White pixels, to paste on."""
    return np.full((box.height, box.width, 3), 255, np.uint8)


def image_file(image: Image.Image, format: str, **options: Any) -> bytes:
    """The content of the file that Pillow would save."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


MAX_WIDTH = 4096  # of a block, so that a task reads whole rows of patches


@dataclass(frozen=True)
class Mosaic:
    """Where each patch lies: in reading order, with no gaps. What is left of the last row is white."""

    count: int
    width: int
    """Of a patch, as is the height."""
    height: int
    columns: int

    @classmethod
    def of(cls, count: int, width: int, height: int) -> Self:
        return cls(count, width, height, max(min(math.ceil(math.sqrt(count)), MAX_WIDTH // width), 1))

    @property
    def rows(self) -> int:
        return math.ceil(self.count / self.columns)

    def box(self, number: int) -> Box:
        row, column = divmod(number, self.columns)
        return Box(column * self.width, row * self.height, self.width, self.height)

    def under(self, box: Box) -> list[int]:
        """The numbers of the patches that a box touches."""
        rows = _touched(box.y, box.height, self.height, self.rows)
        columns = _touched(box.x, box.width, self.width, self.columns)
        return [n for row in rows for column in columns if (n := row * self.columns + column) < self.count]


class MosaicSlide(Slide):
    format = "patches"
    patch_size: tuple[int, int]
    patch_count: int

    def __init__(self, mosaic: Mosaic, read: Callable[[list[int]], Sequence[RGB]], mpp: float | None) -> None:
        """`read` gives the patches with these numbers."""
        self.levels = (Level(mosaic.columns * mosaic.width, mosaic.rows * mosaic.height, 1.0),)
        self.mpp = mpp
        self.patch_size, self.patch_count = (mosaic.width, mosaic.height), mosaic.count
        self.read_patches = read
        self._mosaic = mosaic

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        needs = [self._mosaic.under(box) for box in boxes]
        last_need = {number: step for step, numbers in enumerate(needs) for number in numbers}
        held: dict[int, RGB] = {}
        for step, (box, numbers) in enumerate(zip(boxes, needs, strict=True)):
            new = [number for number in numbers if number not in held]
            held |= zip(new, self.read_patches(new), strict=True)
            pixels = glass(box)
            for number in numbers:
                place = self._mosaic.box(number)
                paste(held[number], place.x - box.x, place.y - box.y, pixels)
            held = {number: patch for number, patch in held.items() if last_need[number] > step}
            yield pixels


def _touched(start: int, length: int, side: int, count: int) -> range:
    return range(max(start // side, 0), min((start + length - 1) // side + 1, count))
