"""The `Slide` interface that every reader implements, and the slides that are assembled in memory.

`ArraySlide` wraps one array. `MosaicSlide` lays out patches that were cut from one slide side by side, so
that they can be processed as a slide. The functions at the end help readers to assemble boxes of pixels.
"""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from stainops.stains.density import RGB, Mask

if TYPE_CHECKING:
    from PIL import Image

ICC_TREATMENT = "embedded, not applied"
"""What a slide's `icc` attribute says if its file has an ICC colour profile."""

_MAX_MOSAIC_WIDTH = 4096  # This is the width of a block, so that a task reads whole rows of patches.
_REGION_STEP = 256  # Regions start on the grid of stored chunks, so that no chunk holds parts of two.


class Box(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int


class GlassFrame(NamedTuple):
    """Where a scan lies on its glass slide."""

    centre: tuple[float, float]
    """The (x, y) of the centre of the glass, in level-0 pixels."""
    pixels_per_nanometre: tuple[float, float]


@dataclass(frozen=True)
class Level:
    """One image of a pyramid. Its pixel (x, y) starts at (x, y) * downsample of level 0."""

    width: int
    height: int
    downsample: float


class Slide(ABC):
    """A pyramid of 8-bit RGB images. It holds no open file, so it is safe across a fork."""

    levels: tuple[Level, ...]
    """The levels of the pyramid, finest first."""
    mpp: float | None
    """The µm per pixel of level 0, or None if unknown or implausible."""
    format: str
    tile_size: tuple[int, int] | None = None
    """The width and height of level 0's tiles, if it has any."""
    origin: tuple[int, int] = (0, 0)
    """The (x, y) in level 0 that QuPath's coordinates start from: OpenSlide's `bounds-x` and `bounds-y`."""
    has_scenes: bool = False
    """Whether QuPath shows this slide as several images, each with coordinates of its own."""
    glass_frame: GlassFrame | None = None
    """The position of the scan on the glass, from which Hamamatsu's annotations are measured."""
    patch_size: tuple[int, int] | None = None
    """The width and height in pixels of one patch, if the slide is a mosaic of patches."""
    patch_count: int | None = None
    patch_sizes: tuple[tuple[int, int], ...] | None = None
    """The width and height of each patch, if they are regions. `patch_size` is then the room for each."""
    icc: str | None = None
    """A note for the slide's record on how its ICC profile was treated, or None if it has no profile."""

    @property
    def width(self) -> int:
        return self.levels[0].width

    @property
    def height(self) -> int:
        return self.levels[0].height

    @abstractmethod
    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        """Yield the pixels of each box of a level, in order, as a new contiguous (height, width, 3) array.

        The tiles of all boxes are fetched together and decoded once each, so ask for many boxes at a time.
        Pixels that are outside the image, or were never scanned, are 255. Raises `UnreadableError`.
        """

    @property
    def with_half_levels(self) -> "Slide":
        """This slide with a level added wherever its codec can decode a stored level at half size."""
        return self

    def tile_digest(self) -> str | None:
        """Return a hash of every tile's offset and length, which almost any edit of the pixels changes.

        Return None if there is no table of tiles, or if it does not depend on the pixels, as when they are
        uncompressed.
        """
        return None

    def read(self, level: int, box: Box) -> RGB:
        return next(self.read_boxes(level, [box]))


class ArraySlide(Slide):
    """A slide of one level, backed by a (height, width, 3) array."""

    def __init__(self, rgb: RGB, mpp: float | None = None, format: str = "array") -> None:
        self.rgb = rgb
        self.levels = (Level(rgb.shape[1], rgb.shape[0], 1.0),)
        self.mpp = mpp
        self.format = format

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        for box in boxes:
            pixels = white_canvas(box)
            paste(self.rgb, -box.x, -box.y, pixels)
            yield pixels


@dataclass(frozen=True)
class Mosaic:
    """A layout of patches in a regular grid, each at the top left corner of its cell. The rest is white.

    Patches of one size fill their cells. Regions have `sizes` of their own, and the cells fit the largest.
    """

    count: int
    width: int
    """The width in pixels of one cell."""
    height: int
    """The height in pixels of one cell."""
    columns: int
    sizes: tuple[tuple[int, int], ...] | None = None
    """The (width, height) in pixels of each patch, if they are regions."""

    @classmethod
    def of(cls, count: int, width: int, height: int) -> Self:
        """Return a roughly square layout for `count` patches of the given size."""
        return cls(count, width, height, max(min(math.ceil(math.sqrt(count)), _MAX_MOSAIC_WIDTH // width), 1))

    @classmethod
    def of_regions(cls, sizes: Sequence[tuple[int, int]]) -> Self:
        """Return a layout for regions, given the (width, height) of each."""
        width, height = (
            math.ceil(max(sides) / _REGION_STEP) * _REGION_STEP for sides in zip(*sizes, strict=True)
        )
        return replace(cls.of(len(sizes), width, height), sizes=tuple(sizes))

    @property
    def rows(self) -> int:
        return math.ceil(self.count / self.columns)

    def box(self, number: int) -> Box:
        row, column = divmod(number, self.columns)
        size = self.sizes[number] if self.sizes else (self.width, self.height)
        return Box(column * self.width, row * self.height, *size)

    def patches_under(self, box: Box) -> list[int]:
        """Return the numbers of the patches that a box touches."""
        rows = cells_under(box.y, box.height, self.height, self.rows * self.height)
        columns = cells_under(box.x, box.width, self.width, self.columns * self.width)
        cells = [n for row in rows for column in columns if (n := row * self.columns + column) < self.count]
        return [n for n in cells if min(overlap(self.box(n), box)[2:]) > 0] if self.sizes else cells

    def stored_chunks(self, side: int) -> Mask:
        """Return a (rows, columns) mask of the chunks of `side` pixels, but for those between regions."""
        width, height = self.columns * self.width, self.rows * self.height
        stored = np.full((math.ceil(height / side), math.ceil(width / side)), not self.sizes)
        for box in map(self.box, range(self.count)) if self.sizes else ():
            rows = cells_under(box.y, box.height, side, height)
            stored[np.ix_(rows, cells_under(box.x, box.width, side, width))] = True
        return stored


PatchPart = tuple[int, Box]
"""The number of a patch, and a box of the mosaic that lies within that patch."""


class MosaicSlide(Slide):
    """A slide of one level that consists of separate patches, laid out by a `Mosaic`."""

    format = "patches"
    patch_size: tuple[int, int]
    patch_count: int

    def __init__(
        self, mosaic: Mosaic, read: Callable[[list[PatchPart]], Sequence[RGB]], mpp: float | None
    ) -> None:
        """Create the slide. `read` takes a list of parts of patches, and returns the pixels of each."""
        self.levels = (Level(mosaic.columns * mosaic.width, mosaic.rows * mosaic.height, 1.0),)
        self.mpp = mpp
        self.patch_size, self.patch_count = (mosaic.width, mosaic.height), mosaic.count
        self.patch_sizes = mosaic.sizes
        self.mosaic, self.read_parts = mosaic, read

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        numbers_by_box = [self.mosaic.patches_under(box) for box in boxes]
        last_box = {number: step for step, numbers in enumerate(numbers_by_box) for number in numbers}
        # A region may be far larger than the boxes, so only the part of it within their bounds is kept.
        bounds = _bounds(boxes)
        places = {number: overlap(self.mosaic.box(number), bounds) for number in last_box}
        cache: dict[int, RGB] = {}
        for step, (box, numbers) in enumerate(zip(boxes, numbers_by_box, strict=True)):
            missing = [number for number in numbers if number not in cache]
            cache |= zip(missing, self.read_parts([(n, places[n]) for n in missing]), strict=True)
            pixels = white_canvas(box)
            for number in numbers:
                paste(cache[number], places[number].x - box.x, places[number].y - box.y, pixels)
            cache = {number: patch for number, patch in cache.items() if last_box[number] > step}
            yield pixels


def _bounds(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that holds all of these."""
    x, y = min((box.x for box in boxes), default=0), min((box.y for box in boxes), default=0)
    right = max((box.x + box.width for box in boxes), default=0)
    return Box(x, y, right - x, max((box.y + box.height for box in boxes), default=0) - y)


def overlap(a: Box, b: Box) -> Box:
    """Return the box that two boxes share. If there is none, its width or height is not positive."""
    x, y = max(a.x, b.x), max(a.y, b.y)
    return Box(x, y, min(a.x + a.width, b.x + b.width) - x, min(a.y + a.height, b.y + b.height) - y)


def white_canvas(box: Box) -> RGB:
    """Return a white RGB array of the box's size."""
    return np.full((box.height, box.width, 3), 255, np.uint8)


def paste(image: RGB, x: int, y: int, canvas: RGB) -> None:
    """Copy `image` onto `canvas` with its top left corner at (x, y), clipping what falls outside."""
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + image.shape[1], canvas.shape[1]), min(y + image.shape[0], canvas.shape[0])
    if left < right and top < bottom:
        canvas[top:bottom, left:right] = image[top - y : bottom - y, left - x : right - x]


def cells_under(start: int, length: int, side: int, limit: int) -> range:
    """Return the indices of the grid cells that `length` pixels from `start` touch, along one axis.

    A cell is `side` pixels long, and the grid ends after `limit` pixels.
    """
    start, stop = max(start, 0), min(start + length, limit)
    return range(start // side, -(-stop // side)) if start < stop else range(0)


def encode_image(image: "Image.Image", format: str, **options: Any) -> bytes:
    """Return the bytes of an image encoded by Pillow in `format`, such as "PNG"."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
