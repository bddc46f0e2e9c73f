"""Build the shards of one block of one image, chunk by chunk, while each chunk is still in the cache."""

from stainops.store import shards
from stainops.store.halving import Planes, halve_into
from stainops.store.layout import CHUNK, Block, Cell, Layout
from stainops.store.shards import Encoded, Pixels


class BlockPyramid:
    """Takes the chunks of a block's first level in reading order, and derives its other levels."""

    def __init__(self, layout: Layout, block: Block, pixels: Pixels) -> None:
        self._layout = layout
        self._block = block
        self._pixels = pixels
        self._levels = layout.levels_of(block)
        self._encoded: dict[int, dict[Cell, Encoded]] = {level: {} for level in self._levels}
        # For each level, the row of chunks that the level above it is still filling in.
        self._open: dict[int, dict[Cell, Planes]] = {level + 1: {} for level in self._levels}

    def add(self, cell: Cell, chunk: Planes) -> None:
        """`chunk` is whole, and glass beyond the image's edge. It is not kept, so it can be reused."""
        self._add(self._levels.start, cell, chunk)

    def finish(self) -> tuple[dict[str, list[bytes]], Planes | None]:
        """The parts of each shard by key, and the block's chunk of the next tier if there is one."""
        for level in self._levels[1:]:
            self._close_row(level)
        assembled = {
            f"{self._pixels.name}/{self._block.shard_key(level)}": shards.assemble(
                chunks, self._layout.shard_shape(level)
            )
            for level, chunks in self._encoded.items()
        }
        return assembled, next(iter(self._open[self._levels.stop].values()), None)

    def _add(self, level: int, cell: Cell, chunk: Planes) -> None:
        self._encoded[level][cell] = self._pixels.encode(chunk)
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
