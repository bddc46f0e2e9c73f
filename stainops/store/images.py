"""Read the pixels of a finished slide: from its shards, or computed afresh from its source."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import get_args

import numpy as np

from stainops.errors import DamagedError, MissingError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Slide
from stainops.stains.colour_map import ColourMap
from stainops.storage import Location
from stainops.store.layout import CHUNK, Block, Cell, Layout
from stainops.store.pixels import ImageName, Pixels, Planes
from stainops.store.records import Plan, Record
from stainops.store.shards import Shard, seal_of

Chunks = dict[ImageName, Planes]  # the same chunk of each image


class StoredImage:
    """One zarr image of one slide. Unlike a plain zarr reader, it knows a lost shard from unwritten glass."""

    def __init__(self, folder: Location, record: Record, layout: Layout, pixels: Pixels) -> None:
        """`folder` is the slide's."""
        self.layout = layout
        self.pixels = pixels
        self._folder = folder
        self._record = record
        self._shards: dict[tuple[Block, int], Shard] = {}

    def shard(self, block: Block, level: int) -> Shard:
        if (block, level) not in self._shards:
            key = f"{self.pixels.name}/{block.shard_key(level)}"
            seal = seal_of(self._record.key, key) if self._record.format_version > 1 else b""
            self._shards[block, level] = Shard(self._folder / key, self.layout.shard_shape(level), seal)
        return self._shards[block, level]

    def read(self, level: int, box: Box) -> Planes:
        """(c, y, x) pixels of a level. What lies outside the image is glass."""
        planes = self.pixels.blank(box.width, box.height)
        by_block = defaultdict(list)
        for cell in kept_chunks(self.layout, level, box):
            by_block[self.layout.block_of(level, cell)].append(cell)
        for block, cells in by_block.items():
            for cell, chunk in zip(cells, self._chunks(self.shard(block, level), cells), strict=True):
                paste_chunk(chunk, cell, planes, box)
        return planes

    def _chunks(self, shard: Shard, cells: Sequence[Cell]) -> Iterator[Planes]:
        try:
            yield from map(self.pixels.decompress, shard.read(cells))
        except (DamagedError, MissingError) as error:
            cause = "it is missing" if isinstance(error, MissingError) else error
            raise DamagedError(f"cannot read {shard.file}: {cause}; run `stainops verify --repair`") from None


def stored_images(folder: Location, plan: Plan) -> dict[ImageName, StoredImage]:
    """The images that a slide has in its `folder`, without loss."""
    layout, stains = plan.layout(), plan.profile.matrix.shape[1]
    return {
        name: StoredImage(folder, plan.record, layout, Pixels.of(name, stains))
        for name in get_args(ImageName)
        if name in plan.record.outputs
    }


def transformed_chunks(
    slide: Slide,
    record: Record,
    colour_map: ColourMap,
    layout: Layout,
    cells: Sequence[Cell],
    images: Collection[Pixels],
) -> Iterator[tuple[Cell, Chunks]]:
    """Level 0's chunks, given in reading order, from the source. The arrays are reused at each step."""
    chunks = {pixels.name: pixels.blank() for pixels in images}
    concentrations = chunks.get("concentrations", np.empty((0, CHUNK, CHUNK), np.float16))
    normalized = chunks.get("normalized", np.empty((0, CHUNK, CHUNK), np.uint8))
    runs = _runs(cells)
    boxes = [layout.box(0, run[0], len(run)) for run in runs]
    for run, rgb in zip(runs, read_scaled(slide, record.downsample, boxes, record.filter), strict=True):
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
