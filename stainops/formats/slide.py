"""What every slide format looks like to the rest of stainops."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
