"""Read the pixels of a finished slide: from its shards, or computed afresh from its source."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stainops.errors import DamagedError, MissingError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Slide
from stainops.settings import Output
from stainops.stains.colour_map import ColourMap
from stainops.storage import Location
from stainops.store import shards
from stainops.store.halving import Planes
from stainops.store.layout import CHUNK, Block, Cell, Layout
from stainops.store.shards import Pixels


class StoredImage:
    """One image of one slide. Unlike a plain zarr reader, it knows a lost shard from unwritten glass."""

    def __init__(self, folder: Location, layout: Layout, pixels: Pixels) -> None:
        self.folder = folder / pixels.name
        self.layout = layout
        self.pixels = pixels
        self._indexes: dict[str, NDArray[np.uint64]] = {}

    def read(self, level: int, box: Box) -> Planes:
        """(c, y, x) pixels of a level. What lies outside the image is glass."""
        planes = self.pixels.blank(box.width, box.height)
        by_block = defaultdict(list)
        for cell in kept_chunks(self.layout, level, box):
            by_block[self.layout.block_of(level, cell)].append(cell)
        for block, cells in by_block.items():
            for cell, chunk in zip(cells, self._chunks(block, level, cells), strict=True):
                paste_chunk(chunk, cell, planes, box)
        return planes

    def _chunks(self, block: Block, level: int, cells: Sequence[Cell]) -> Iterator[Planes]:
        key = block.shard_key(level)
        shard = self.folder / key
        try:
            if key not in self._indexes:
                shape = self.layout.shard_shape(level)
                self._indexes[key] = shards.read_index(shard.read_range(0, shards.index_size(shape)), shape)
            ranges = [shards.byte_range(self._indexes[key], cell) for cell in cells]
            yield from map(self.pixels.decode, shard.read_ranges(ranges))
        except (DamagedError, MissingError) as error:
            cause = "it is missing" if isinstance(error, MissingError) else error
            raise DamagedError(f"cannot read {shard}: {cause}; run `stainops verify --repair`") from None


def transformed_chunks(
    slide: Slide,
    downsample: float,
    colour_map: ColourMap,
    layout: Layout,
    cells: Sequence[Cell],
    images: Sequence[Pixels],
) -> Iterator[tuple[Cell, dict[Output, Planes]]]:
    """Level 0's chunks, given in reading order, from the source. The arrays are reused at each step."""
    chunks = {pixels.name: pixels.blank() for pixels in images}
    concentrations = chunks.get("concentrations", np.empty((0, CHUNK, CHUNK), np.float16))
    normalized = chunks.get("normalized", np.empty((0, CHUNK, CHUNK), np.uint8))
    runs = _runs(cells)
    boxes = [layout.box(0, run[0], len(run)) for run in runs]
    for run, rgb in zip(runs, read_scaled(slide, downsample, boxes), strict=True):
        for left, cell in zip(range(0, rgb.shape[1], CHUNK), run, strict=True):
            if min(rgb.shape[0], rgb.shape[1] - left) < CHUNK:
                for pixels in images:
                    chunks[pixels.name].fill(pixels.glass)
            colour_map.fill(rgb, left, concentrations, normalized)
            yield cell, chunks


def kept_chunks(layout: Layout, level: int, box: Box) -> list[Cell]:
    """The written chunks that a box of a level touches, in reading order."""
    kept = layout.kept_at(level)
    rows = range(max(box.y // CHUNK, 0), min((box.y + box.height - 1) // CHUNK + 1, kept.shape[0]))
    columns = range(max(box.x // CHUNK, 0), min((box.x + box.width - 1) // CHUNK + 1, kept.shape[1]))
    return [cell for cell in itertools.product(rows, columns) if kept[cell]]


def paste_chunk(chunk: Planes, cell: Cell, planes: Planes, box: Box) -> None:
    """Copy the part of a chunk that lies in `box` to `planes`, which holds that box."""
    y, x = cell[0] * CHUNK - box.y, cell[1] * CHUNK - box.x
    target = planes[:, max(y, 0) : y + CHUNK, max(x, 0) : x + CHUNK]
    target[:] = chunk[:, max(-y, 0) :, max(-x, 0) :][:, : target.shape[1], : target.shape[2]]


def _runs(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Neighbours along a row, which are read as one box."""
    runs: list[list[Cell]] = []
    for row, column in cells:
        if not runs or runs[-1][-1] != (row, column - 1):
            runs.append([])
        runs[-1].append((row, column))
    return runs
