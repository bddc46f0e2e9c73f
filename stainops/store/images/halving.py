"""Compute each level of a pyramid from the next finer one, as the mean of each 2 x 2 pixels."""

from collections.abc import Callable

import numpy as np

from stainops.formats.slide import Box
from stainops.stains.kernel import compiled, float16_bits, float16_value
from stainops.store.layout import CHUNK, Block, Cell, Layout, PixelFormat, Planes

Emit = Callable[[int, Cell, Planes, Box], None]


class BlockPyramid:
    """A builder of the pyramid levels of one block, which passes each finished chunk to `emit`.

    It takes the chunks of the block's first level in row-major order, and halves each at once, while it is
    still in the CPU cache. `emit` is called with the level, the cell, the chunk and the part of it
    that lies inside the image.
    """

    def __init__(self, layout: Layout, block: Block, pixels: PixelFormat, emit: Emit) -> None:
        self._layout = layout
        self._pixels = pixels
        self._emit = emit
        self._levels = layout.levels_of(block)
        # Each level has one row of chunks that the next finer level is still filling in.
        self._open_rows: dict[int, dict[Cell, Planes]] = {level + 1: {} for level in self._levels}

    def add(self, cell: Cell, chunk: Planes) -> None:
        """Add a full-sized chunk, padded with glass beyond the image's edge. The caller may then reuse it."""
        self._add(self._levels.start, cell, chunk)

    def finish(self) -> Planes:
        """Emit the remaining chunks, and return the block's coarse chunk: a placeholder for the top block."""
        for level in self._levels[1:]:
            self._close_row(level)
        return next(iter(self._open_rows[self._levels.stop].values()), self._pixels.blank(1, 1))

    def _add(self, level: int, cell: Cell, chunk: Planes) -> None:
        box = self._layout.box(level, cell)
        self._emit(level, cell, chunk, box)
        if level + 1 == self._layout.levels:
            return
        (row, lower), (column, right) = divmod(cell[0], 2), divmod(cell[1], 2)
        parents = self._open_rows[level + 1]
        if parents and next(iter(parents))[0] != row:
            self._close_row(level + 1)
        if (row, column) not in parents:
            parents[row, column] = self._pixels.blank()
        halve_into(chunk, box.width, box.height, parents[row, column], right * CHUNK // 2, lower * CHUNK // 2)

    def _close_row(self, level: int) -> None:
        for cell in sorted(self._open_rows[level]):
            self._add(level, cell, self._open_rows[level].pop(cell))


def halve_into(source: Planes, width: int, height: int, target: Planes, left: int, top: int) -> None:
    """Halve the top left `width` x `height` pixels of `source` into `target` at (left, top).

    A last odd row or column is averaged with itself, so that the image's edge does not fade.
    """
    if source.dtype == np.uint8:
        _halve_uint8(source, width, height, target, left, top)
    else:
        _halve_float16(source.view(np.uint16), width, height, target.view(np.uint16), left, top)


def halve(planes: Planes) -> Planes:
    """Return (c, y, x) planes at half their width and height, rounded up."""
    channels, height, width = planes.shape
    halved = np.empty((channels, (height + 1) // 2, (width + 1) // 2), planes.dtype)
    halve_into(np.ascontiguousarray(planes), width, height, halved, 0, 0)
    return halved


@compiled
def _mean_of_four(total: int) -> np.uint8:
    # Ties are rounded to even, because rounding them all up would brighten every level a little more.
    return np.uint8(np.uint16(np.uint16(total) + 1 + (np.uint16(total) >> 2 & 1)) >> 2)


@compiled
def _halve_uint8(source: Planes, width: int, height: int, target: Planes, left: int, top: int) -> None:
    totals = np.empty(width + 1, np.uint16)
    for channel in range(len(source)):
        for y in range(0, height, 2):
            upper, lower = source[channel, y], source[channel, min(y + 1, height - 1)]
            for x in range(width):
                totals[x] = upper[x] + lower[x]
            totals[width] = totals[width - 1]
            row = target[channel, top + y // 2, left:]
            for x in range((width + 1) // 2):
                row[x] = _mean_of_four(totals[2 * x] + totals[2 * x + 1])


@compiled
def _halve_float16(source: Planes, width: int, height: int, target: Planes, left: int, top: int) -> None:
    totals = np.empty(width + 1, np.float32)
    for channel in range(len(source)):
        for y in range(0, height, 2):
            upper, lower = source[channel, y], source[channel, min(y + 1, height - 1)]
            for x in range(width):
                totals[x] = float16_value(upper[x]) + float16_value(lower[x])
            totals[width] = totals[width - 1]
            row = target[channel, top + y // 2, left:]
            for x in range((width + 1) // 2):
                row[x] = float16_bits((totals[2 * x] + totals[2 * x + 1]) * np.float32(0.25))
