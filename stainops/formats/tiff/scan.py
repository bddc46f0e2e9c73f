"""What a vendor's conventions say about a TIFF file: which of its pages are the slide, and at what scale.

How the smaller images in a file line up with its largest. Files state sizes, but rarely scales.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from tifffile import RESUNIT, TiffPage

from stainops.formats.limits import MICRONS_PER_INCH, mpp_from_density
from stainops.formats.slide import Level
from stainops.formats.tiles import TileGrid

Channels = Sequence[TiffPage]
"""The pages of one image: a single one, or one for each channel."""

ASSOCIATED = r"label|macro|overview|thumbnail"
"""What vendors call the pictures that come with a scan. The first three can show a patient's name."""

_MICRONS_PER_UNIT: dict[int, int] = {
    RESUNIT.INCH: MICRONS_PER_INCH,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1000,
    RESUNIT.MICROMETER: 1,
}
_IMAGEJ_MICRONS = re.compile(r"^unit=(micron|um|µm|\\u00B5m)", re.MULTILINE)
_REGION_SHARE = 1 / 4  # an unnamed image with less of the largest one's area is taken for a label


@dataclass(frozen=True)
class ScanRegion:
    """One scanned rectangle."""

    images: Sequence[Channels]
    """The full image first, then whatever may be reductions of it."""
    x: float = 0
    y: float = 0
    """Its place on the slide, in pixels of level 0."""


@dataclass(frozen=True)
class Scan:
    format: str
    regions: Sequence[ScanRegion]
    mpp: float | None
    spacings: Sequence[float] = ()
    """The width of each image's pixels, in any unit, where the file states them."""
    size: tuple[int, int] | None = None
    """Of the slide, where regions are placed on it."""


def one_region(pages: Sequence[TiffPage]) -> list[ScanRegion]:
    return [ScanRegion([[page] for page in pages])]


def size_of(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def area_of(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def is_comparable(page: TiffPage, largest: TiffPage) -> bool:
    """Whether a page looks like another scan, which must not be dropped in silence."""
    return page.is_tiled == largest.is_tiled and area_of(page) >= _REGION_SHARE * area_of(largest)


def sub_pages(page: TiffPage) -> list[TiffPage]:
    """The reductions that hang beneath a page."""
    pages = []
    for number, offset in enumerate(page.subifds or ()):
        page.parent.filehandle.seek(offset)
        pages.append(TiffPage(page.parent, index=(*page.treeindex, number)))
    return pages


def tagged_mpp(page: TiffPage) -> float | None:
    """From the resolution tags."""
    unit = 1 if _IMAGEJ_MICRONS.search(page.description) else _MICRONS_PER_UNIT.get(page.resolutionunit)
    x = page.tags.valueof("XResolution")
    y = page.tags.valueof("YResolution", x)
    if not (unit and isinstance(x, tuple) and isinstance(y, tuple) and x[1] and y[1]):
        return None
    return mpp_from_density(x[0] / x[1], y[0] / y[1], unit)


Pyramid = list[tuple[Level, Sequence[TileGrid]]]


def stack(images: Sequence[Sequence[TileGrid]], spacings: Sequence[float] = ()) -> Pyramid:
    """The first image, and those of the others that are reductions of it.

    An image is one grid, or several of one size if its tiles are spread over files. `spacings` are the
    widths of the images' pixels, where the file states them.
    """
    base = images[0][0]
    is_known = len(spacings) == len(images) and all(spacings)
    others = [(image, spacings[i] / spacings[0] if is_known else 0) for i, image in enumerate(images)][1:]
    pyramid = [_reduced(images[0], base, 1.0)]
    for image, ratio in sorted(others, key=lambda other: (-other[0][0].width * other[0][0].height, other[1])):
        finer = pyramid[-1][0]
        is_stated = round(ratio) > finer.downsample and _bears_out(image[0], base, ratio)
        if downsample := float(round(ratio)) if is_stated else _downsample(image[0], base, finer):
            pyramid.append(_reduced(image, base, downsample))
    return pyramid


def _bears_out(grid: TileGrid, base: TileGrid, ratio: float) -> bool:
    """Whether a level's size fits the whole factor that it states: to a pixel, or padded to whole tiles."""
    factor = round(ratio)
    spare = 2 * max(grid.tile_width, grid.tile_height) if _is_whole_tiles(grid) else 1
    excess = grid.width - base.width // factor, grid.height - base.height // factor
    return min(excess) >= -1 and max(excess) <= spare and math.isclose(ratio, factor, rel_tol=0.02)


def _reduced(
    image: Sequence[TileGrid], base: TileGrid, downsample: float
) -> tuple[Level, Sequence[TileGrid]]:
    """An image as a level, less any padding."""

    def side(stored: int, full: int) -> int:
        return stored if stored < full / downsample + 1 else max(int(full / downsample), 1)

    width, height = side(image[0].width, base.width), side(image[0].height, base.height)
    return Level(width, height, downsample), [replace(grid, width=width, height=height) for grid in image]


def without_holes(pyramid: Pyramid) -> Pyramid:
    """Leave out a level that lacks a tile where level 0 has one, as Aperio's encoder has been seen to write.

    Tissue there would pass for glass, and never be written.
    """
    base = pyramid[0][1]
    rows, columns = np.nonzero(_present(base))
    x, y = (columns + 0.5) * base[0].tile_width, (rows + 0.5) * base[0].tile_height

    def is_whole(level: Level, image: Sequence[TileGrid]) -> bool:
        present = _present(image)
        if present.all():
            return True
        row = np.minimum(y / level.downsample, level.height - 1) // image[0].tile_height
        column = np.minimum(x / level.downsample, level.width - 1) // image[0].tile_width
        return bool(present[row.astype(int), column.astype(int)].all())

    return [pyramid[0], *(level for level in pyramid[1:] if is_whole(*level))]


def _present(image: Sequence[TileGrid]) -> NDArray[np.bool_]:
    return np.any([grid.sizes.any(axis=2) for grid in image], axis=0)


def in_proportion(size: tuple[int, int], full: tuple[int, int]) -> bool:
    """Whether a (width, height) is smaller than another and has its shape, to within a pixel."""
    return sum(size) < sum(full) and abs(full[0] * sum(size) / sum(full) - size[0]) <= 1


def _downsample(grid: TileGrid, base: TileGrid, finer: Level) -> float | None:
    width, height = grid.width, grid.height
    ratio = max(finer.width, finer.height) / max(width, height)
    # A writer that reduces by a whole factor drops or keeps the part-pixel at the edge: the scale is exact.
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if factor > 1 and abs(finer.width / factor - width) < 1 and abs(finer.height / factor - height) < 1:
            return finer.downsample * factor
    if _is_whole_tiles(base) and _is_whole_tiles(grid) and width + height < base.width + base.height:
        half = finer.width // 2, finer.height // 2
        if 0 <= width - half[0] <= grid.tile_width and 0 <= height - half[1] <= grid.tile_height:
            return finer.downsample * 2
    downsample = (base.width + base.height) / (width + height)
    return downsample if ratio > 1 and in_proportion((width, height), (base.width, base.height)) else None


def _is_whole_tiles(grid: TileGrid) -> bool:
    """As Philips pads its levels, and converters of its files after it."""
    is_strip = grid.tile_width == grid.width and grid.tile_width != grid.tile_height
    return not is_strip and grid.width % grid.tile_width == 0 and grid.height % grid.tile_height == 0
