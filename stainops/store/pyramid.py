"""Derive the levels of one block of one image, chunk by chunk, while each chunk is still in the cache."""

from collections.abc import Callable

from stainops.store.halving import Planes, halve_into
from stainops.store.layout import CHUNK, Block, Cell, Layout
from stainops.store.pixels import Pixels


class BlockPyramid:
    """Takes the chunks of a block's first level in reading order, and emits those of all its levels."""

    def __init__(
        self, layout: Layout, block: Block, pixels: Pixels, emit: Callable[[int, Cell, Planes], None]
    ) -> None:
        self._layout = layout
        self._pixels = pixels
        self._emit = emit
        self._levels = layout.levels_of(block)
        # For each level, the row of chunks that the level above it is still filling in.
        self._open: dict[int, dict[Cell, Planes]] = {level + 1: {} for level in self._levels}

    def add(self, cell: Cell, chunk: Planes) -> None:
        """`chunk` is whole, and glass beyond the image's edge. It is not kept, so it can be reused."""
        self._add(self._levels.start, cell, chunk)

    def finish(self) -> Planes:
        """Emit what is left, and return the block's coarse chunk. The last level has none to speak of."""
        for level in self._levels[1:]:
            self._close_row(level)
        return next(iter(self._open[self._levels.stop].values()), self._pixels.blank(1, 1))

    def _add(self, level: int, cell: Cell, chunk: Planes) -> None:
        self._emit(level, cell, chunk)
        if level + 1 == self._layout.levels:
            return
        (row, lower), (column, right) = divmod(cell[0], 2), divmod(cell[1], 2)
        parents = self._open[level + 1]
        if parents and next(iter(parents))[0] != row:
            self._close_row(level + 1)
        if (row, column) not in parents:
            parents[row, column] = self._pixels.blank()
        box = self._layout.box(level, cell)
        halve_into(chunk, box.width, box.height, parents[row, column], right * CHUNK // 2, lower * CHUNK // 2)

    def _close_row(self, level: int) -> None:
        for cell in sorted(self._open[level]):
            self._add(level, cell, self._open[level].pop(cell))
