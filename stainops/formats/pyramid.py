"""How the smaller images in a file line up with its largest. Files state sizes, but rarely scales."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stainops.formats.slide import Level
from stainops.formats.tile_grid import TileGrid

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
