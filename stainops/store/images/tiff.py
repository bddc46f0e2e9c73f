"""The writer of a slide's normalised image as one tiled JPEG pyramid, which can replace the source.

`TiffWriter` collects the tiles from the blocks' parts. `tiff_file` describes the file that it makes of them.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stainops.errors import DamagedError, StorageError
from stainops.formats.slide import Box
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.images.shards import CHECKSUM_BYTES, with_checksum
from stainops.store.images.tiff_file import QUALITY, JpegTiles, SealedTiff
from stainops.store.images.tiff_header import TileTable, header
from stainops.store.images.writer import Damage, EncodedLevels, Files, PartsWriter
from stainops.store.layout import Block, Cell, Planes

_PARTS_IN_MEMORY = 8


@dataclass(frozen=True, eq=False)
class TiffWriter(PartsWriter):
    """The writer of a slide's normalised image as a tiled BigTIFF pyramid, at a JPEG `quality`."""

    quality: int = QUALITY

    def encode(self, chunk: Planes, box: Box) -> bytes:
        return self._jpeg.encode(chunk, box.width, box.height)

    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        # The coarse chunk is kept without loss, so that a resumed run writes the same bytes.
        chunks = [with_checksum(self.pixels.compress(coarse))]
        chunks += (levels[level][cell] for level, cell in self._tiles(block))
        part = self._part(block)
        return {part.file: part.assemble({(0, slot): chunk for slot, chunk in enumerate(chunks)})}

    def coarse_chunk(self, block: Block) -> Planes:
        with self._open_part(block) as part:
            return self.pixels.decompress(*part.read([(0, 0)]))

    def finish(self) -> None:
        blocks = self.layout.all_blocks()
        self._tiff.write(self._header(self._tile_tables(blocks)), self._all_tiles(blocks))

    def update_metadata(self) -> None:
        with suppress(DamagedError):  # `stainops verify` reports that.
            self.copy_from(self.place)

    def copy_from(self, file: Location) -> None:
        """Write the tiles of another TIFF of this slide and quality as they are, under a new header."""
        entry, original = file.entry(), SealedTiff.of(file, self.record.key)
        if cause := original.find_fault():  # A new checksum over a damaged file would hide the damage.
            raise DamagedError(f"cannot read {file}: {cause}; run `stainops verify --repair`")
        start, tables = original.read_header(self.layout)

        def tiles() -> Iterator[bytes]:
            yield from original.read_from(start)
            if file.entry() != entry:
                raise StorageError(f"{file} changed while it was being copied; try again")

        self._tiff.write(self._header(tables), tiles())

    def written_chunks(self) -> dict[int, Mask]:
        if self._tiff.find_fault():
            return {}
        _, tables = self._tiff.read_header(self.layout)
        return {level: table.offsets > 0 for level, table in enumerate(tables)}

    def find_damage(self, *, quick: bool) -> list[Damage]:
        cause = self._tiff.find_fault(quick=quick)
        return [Damage(self.place, cause, self.layout.all_blocks())] if cause else []

    def is_current(self) -> bool:
        """Return whether the file exists, and was made from this record at this quality."""
        if self._tiff.find_fault(quick=True):
            return False
        return self._tiff.read_settings() == (self._jpeg.tables, self.record.mpp)

    @cached_property
    def _jpeg(self) -> JpegTiles:
        return JpegTiles(self.quality)

    @property
    def _tiff(self) -> SealedTiff:
        return SealedTiff.of(self.place, self.record.key)

    def _header(self, tables: list[TileTable]) -> bytes:
        return header(self.layout, self.record.mpp, self._jpeg.tables, tables)

    def _tiles(self, block: Block) -> list[tuple[int, Cell]]:
        """Return the (level, cell) of each tile in a block's part, in the order in which they are stored."""
        levels = self.layout.levels_of(block)
        return [(level, cell) for level in levels for cell in self.layout.chunks(block, level)]

    @property
    def _name(self) -> str:
        return "tiff"

    def _part_format(self, block: Block) -> tuple[str, tuple[int, int]]:
        # A part is one row of chunks: the block's coarse chunk, and then its tiles.
        return f"tiff/{self.quality}/{block.name}", (1, 1 + len(self._tiles(block)))

    def _all_tiles(self, blocks: list[Block]) -> Iterator[bytes]:
        """Yield the bytes that follow the header: the white tile, and then the tiles of each block."""
        yield self._jpeg.glass
        for start in range(0, len(blocks), _PARTS_IN_MEMORY):
            yield from self.workspace.each(self._read_tiles, blocks[start : start + _PARTS_IN_MEMORY])

    def _tile_tables(self, blocks: list[Block]) -> list[TileTable]:
        """Return, for each level, where `_all_tiles` puts its tiles. Unwritten ones get the white tile."""
        offset = len(self._jpeg.glass)
        shapes = (self.layout.kept_at(level).shape for level in range(self.layout.levels))
        tables = [TileTable(np.zeros(shape, np.int64), np.full(shape, offset, np.int64)) for shape in shapes]
        for block, lengths in zip(blocks, self.workspace.each(self._read_lengths, blocks), strict=True):
            for (level, cell), length in zip(self._tiles(block), lengths, strict=True):
                tables[level].offsets[cell], tables[level].lengths[cell] = offset, length
                offset += length
        return tables

    def _read_lengths(self, block: Block) -> list[int]:
        with self._open_part(block) as part:
            return (part.index[0, 1:, 1] - CHECKSUM_BYTES).tolist()

    def _read_tiles(self, block: Block) -> bytes:
        with self._open_part(block) as part:
            _, *tiles = part.read_whole((0, slot) for slot in range(part.shape[1]))
            return b"".join(tiles)
