"""Patches that were cut from one slide, laid side by side so that they are a slide again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from stainops.formats.memory import glass, paste
from stainops.formats.slide import Box, Level, Slide
from stainops.stains.density import RGB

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
