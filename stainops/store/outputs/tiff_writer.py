"""The normalised image as one tiled JPEG pyramid, which can stand in for the source.

A file has one writer, so each block leaves its tiles in a *part*, and `finish` only copies bytes.
Before the parts' tiles comes one white tile, which serves for all glass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stainops.errors import DamagedError, MissingError
from stainops.formats.slide import Box
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.layout import Block, Cell
from stainops.store.outputs.jpeg import JpegTiles
from stainops.store.outputs.tiff_file import SealedTiff
from stainops.store.outputs.tiff_header import TileTable, header
from stainops.store.outputs.writer import Damage, EncodedLevels, Files, Writer
from stainops.store.pixels import Planes
from stainops.store.shards import CHECKSUM_BYTES, Shard, seal_of, with_checksum

QUALITY = 80

_PARTS_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class TiffWriter(Writer):
    quality: int = QUALITY

    @property
    def workspace(self) -> Location:
        return self.scratch / "tiff"

    def files(self, block: Block) -> list[Location]:
        return [self.workspace / block.name]

    def encode(self, chunk: Planes, box: Box) -> bytes:
        return self._jpeg.encode(chunk, box.width, box.height)

    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        # The coarse chunk is kept without loss, so that a resumed run writes the same bytes.
        chunks = [with_checksum(self.pixels.compress(coarse))]
        chunks += (levels[level][cell] for level, cell in self._tiles(block))
        part = self._part(block)
        return {part.file: part.assemble({(0, slot): chunk for slot, chunk in enumerate(chunks)})}

    def coarse_chunk(self, block: Block) -> Planes:
        with self._reading(block) as part:
            return self.pixels.decompress(*part.read([(0, 0)]))

    def finish(self) -> None:
        blocks = self.layout.all_blocks()
        self._tiff.write(self._header(self._tile_tables(blocks)), self._all_tiles(blocks))

    def redescribe(self) -> None:
        if not self._tiff.fault():  # a new checksum would hide the damage
            start, tables = self._tiff.read_header(self.layout)
            self._tiff.write(self._header(tables), self._tiff.read_from(start))

    def written_chunks(self) -> dict[int, Mask]:
        if self._tiff.fault():
            return {}
        _, tables = self._tiff.read_header(self.layout)
        return {level: table.offsets > 0 for level, table in enumerate(tables)}

    def find_damage(self, *, quick: bool) -> list[Damage]:
        cause = self._tiff.fault(quick=quick)
        return [Damage(self.place, cause, self.layout.all_blocks())] if cause else []

    def is_current(self) -> bool:
        """Whether the file is there, and was made from this record at this quality."""
        if self._tiff.fault(quick=True):
            return False
        length, tables = self._tiff.read_header(self.layout)
        return self.place.read_range(0, length) == self._header(tables)

    @cached_property
    def _jpeg(self) -> JpegTiles:
        return JpegTiles(self.quality)

    @property
    def _tiff(self) -> SealedTiff:
        return SealedTiff(self.place, seal_of(self.record.key, "tiff"))

    def _header(self, tables: list[TileTable]) -> bytes:
        return header(self.layout, self.record.mpp, self._jpeg.tables, tables)

    def _tiles(self, block: Block) -> list[tuple[int, Cell]]:
        """The level and cell of each tile in a block's part."""
        levels = self.layout.levels_of(block)
        return [(level, cell) for level in levels for cell in self.layout.chunks(block, level)]

    def _part(self, block: Block) -> Shard:
        """One row of chunks: the block's coarse chunk, and then its tiles."""
        seal = seal_of(self.record.key, f"tiff/{self.quality}/{block.name}")
        return Shard(self.workspace / block.name, (1, 1 + len(self._tiles(block))), seal)

    @contextmanager
    def _reading(self, block: Block) -> Iterator[Shard]:
        part = self._part(block)
        try:
            yield part
        except (DamagedError, MissingError):
            part.file.delete()  # so that the next try writes it again
            raise DamagedError(
                "a part of its TIFF was damaged while it was being written; run again"
            ) from None

    def _all_tiles(self, blocks: list[Block]) -> Iterator[bytes]:
        yield self._jpeg.glass
        for start in range(0, len(blocks), _PARTS_AT_ONCE):
            yield from self.workspace.each(self._read_tiles, blocks[start : start + _PARTS_AT_ONCE])

    def _tile_tables(self, blocks: list[Block]) -> list[TileTable]:
        offset = len(self._jpeg.glass)
        shapes = (self.layout.kept_at(level).shape for level in range(self.layout.levels))
        tables = [TileTable(np.zeros(shape, np.int64), np.full(shape, offset, np.int64)) for shape in shapes]
        for block, lengths in zip(blocks, self.workspace.each(self._read_lengths, blocks), strict=True):
            for (level, cell), length in zip(self._tiles(block), lengths, strict=True):
                tables[level].offsets[cell], tables[level].lengths[cell] = offset, length
                offset += length
        return tables

    def _read_lengths(self, block: Block) -> list[int]:
        with self._reading(block) as part:
            return (part.index[0, 1:, 1] - CHECKSUM_BYTES).tolist()

    def _read_tiles(self, block: Block) -> bytes:
        with self._reading(block) as part:
            _, *tiles = part.read_whole((0, slot) for slot in range(part.shape[1]))
            return b"".join(tiles)
