"""Assembly of a file's images into a pyramid.

Files state the size of each image but rarely its scale, and some writers pad their levels, so the downsample
must often be inferred. DICOM has the same problem and uses this module too, so it imports no TIFF library.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stainops.formats.slide import Level
from stainops.formats.tiles import Pyramid, TileGrid


def build_pyramid(images: Sequence[Sequence[TileGrid]], spacings: Sequence[float] = ()) -> Pyramid:
    """Return a pyramid of the first image and those of the others that are complete reductions of it.

    An image is one grid, or several of one size if its tiles are spread over files. `spacings` are the widths
    of the images' pixels, in any one unit, if the file states them.
    """
    base = images[0][0]
    has_spacings = len(spacings) == len(images) and all(spacings)
    others = [(image, spacings[i] / spacings[0] if has_spacings else 0) for i, image in enumerate(images)][1:]
    pyramid = [_as_level(images[0], base, 1.0)]
    for image, ratio in sorted(others, key=lambda other: (-other[0][0].width * other[0][0].height, other[1])):
        finer = pyramid[-1][0]
        is_stated = round(ratio) > finer.downsample and _fits_ratio(image[0], base, ratio)
        if downsample := float(round(ratio)) if is_stated else _infer_downsample(image[0], base, finer):
            pyramid.append(_as_level(image, base, downsample))
    return _drop_incomplete_levels(pyramid)


def is_scaled_down(size: tuple[int, int], full: tuple[int, int]) -> bool:
    """Return whether a (width, height) is smaller than `full` and has its aspect ratio, to within a pixel."""
    return sum(size) < sum(full) and abs(full[0] * sum(size) / sum(full) - size[0]) <= 1


def _fits_ratio(grid: TileGrid, base: TileGrid, ratio: float) -> bool:
    """Return whether `ratio` is near an integer that fits the grid's size, to a pixel or with padding."""
    factor = round(ratio)
    max_padding = 2 * max(grid.tile_width, grid.tile_height) if _is_tile_aligned(grid) else 1
    excess = grid.width - base.width // factor, grid.height - base.height // factor
    return min(excess) >= -1 and max(excess) <= max_padding and math.isclose(ratio, factor, rel_tol=0.02)


def _infer_downsample(grid: TileGrid, base: TileGrid, finer: Level) -> float | None:
    """Return a grid's downsample judging by its size, or None if it is no reduction of the `finer` level."""
    width, height = grid.width, grid.height
    ratio = max(finer.width, finer.height) / max(width, height)
    # A writer that reduces by an integer factor rounds the size up or down, but the scale is still exact.
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if factor > 1 and abs(finer.width / factor - width) < 1 and abs(finer.height / factor - height) < 1:
            return finer.downsample * factor
    if _is_tile_aligned(base) and _is_tile_aligned(grid) and width + height < base.width + base.height:
        half = finer.width // 2, finer.height // 2
        if 0 <= width - half[0] <= grid.tile_width and 0 <= height - half[1] <= grid.tile_height:
            return finer.downsample * 2
    downsample = (base.width + base.height) / (width + height)
    return downsample if ratio > 1 and is_scaled_down((width, height), (base.width, base.height)) else None


def _is_tile_aligned(grid: TileGrid) -> bool:
    """Return whether a grid's size is a whole number of tiles, as in Philips files and their conversions."""
    is_strip = grid.tile_width == grid.width and grid.tile_width != grid.tile_height
    return not is_strip and grid.width % grid.tile_width == 0 and grid.height % grid.tile_height == 0


def _as_level(
    image: Sequence[TileGrid], base: TileGrid, downsample: float
) -> tuple[Level, Sequence[TileGrid]]:
    """Return an image as a pyramid level, with any padding trimmed off."""

    def side(stored: int, full: int) -> int:
        return stored if stored < full / downsample + 1 else max(int(full / downsample), 1)

    width, height = side(image[0].width, base.width), side(image[0].height, base.height)
    return Level(width, height, downsample), [replace(grid, width=width, height=height) for grid in image]


def _drop_incomplete_levels(pyramid: Pyramid) -> Pyramid:
    """Return the pyramid without the levels that lack a tile where level 0 has one.

    Aperio's encoder has been seen to write such levels. Tissue in the gap would be mistaken for glass, and
    never be written.
    """
    base = pyramid[0][1]
    rows, columns = np.nonzero(_stored_tiles(base))
    x, y = (columns + 0.5) * base[0].tile_width, (rows + 0.5) * base[0].tile_height

    def is_complete(level: Level, image: Sequence[TileGrid]) -> bool:
        present = _stored_tiles(image)
        if present.all():
            return True
        row = np.minimum(y / level.downsample, level.height - 1) // image[0].tile_height
        column = np.minimum(x / level.downsample, level.width - 1) // image[0].tile_width
        return bool(present[row.astype(int), column.astype(int)].all())

    return [pyramid[0], *(level for level in pyramid[1:] if is_complete(*level))]


def _stored_tiles(image: Sequence[TileGrid]) -> NDArray[np.bool_]:
    """Return a (rows, columns) mask of the tiles that any of an image's grids holds."""
    return np.any([grid.sizes.any(axis=2) for grid in image], axis=0)
