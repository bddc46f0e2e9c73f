"""How the smaller images in a file line up with its largest. Files state their sizes, but rarely their scales."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stainops.slides.formats.tiles import TileGrid
from stainops.slides.slide import Level

Pyramid = list[tuple[Level, Sequence[TileGrid]]]


def stack(grids: Sequence[TileGrid]) -> Pyramid:
    """The largest grid and those that are reductions of it. Any other shows something else, and is left out."""
    base, *others = sorted(grids, key=lambda grid: -grid.width * grid.height)
    pyramid: Pyramid = [(Level(base.width, base.height, 1.0), [base])]
    for grid in others:
        if level := _level_of(grid, pyramid[0][0], pyramid[-1][0]):
            pyramid.append((level, [replace(grid, width=level.width, height=level.height)]))
    return pyramid


def _level_of(grid: TileGrid, base: Level, finer: Level) -> Level | None:
    width, height = grid.width, grid.height
    ratio = max(finer.width, finer.height) / max(width, height)
    # A writer that reduces by a whole factor drops or keeps the part-pixel at the edge: the scale is exact.
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if factor > 1 and abs(finer.width / factor - width) < 1 and abs(finer.height / factor - height) < 1:
            return Level(width, height, finer.downsample * factor)
    # Philips pads each level to whole tiles.
    if width % grid.tile_width == 0 and height % grid.tile_height == 0:
        for downsample in (finer.downsample * 2, finer.downsample * 4):
            true_width, true_height = base.width / downsample, base.height / downsample
            if -1 < width - true_width < grid.tile_width and -1 < height - true_height < grid.tile_height:
                return Level(max(int(true_width), 1), max(int(true_height), 1), downsample)
    downsample = (base.width + base.height) / (width + height)
    is_in_proportion = abs(base.width / downsample - width) <= 1
    return Level(width, height, downsample) if is_in_proportion and downsample > finer.downsample else None
