"""Chunks of normalised RGB as the JPEG tiles of a TIFF.

A TIFF pyramid that stainops wrote: its header, its tiles, a seal, and the CRC-32C of header and tiles.

The normalised image as one tiled JPEG pyramid, which can stand in for the source.

A file has one writer, so each block leaves its tiles in a *part*, and `finish` only copies bytes.
Before the parts' tiles comes one white tile, which serves for all glass.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, cast

import google_crc32c
import imagecodecs
import numpy as np
import tifffile

from stainops.errors import DamagedError, MissingError
from stainops.formats.header_file import HeaderFile
from stainops.formats.slide import Box
from stainops.stains.density import RGB, Mask
from stainops.stains.formulas import compiler
from stainops.storage import Entry, Location
from stainops.store.images.shards import CHECKSUM_BYTES, FOREIGN, SEAL_BYTES, Shard, seal_of, with_checksum
from stainops.store.images.tiff_header import SUBSAMPLING, TileTable, header
from stainops.store.images.writer import Damage, EncodedLevels, Files, Writer
from stainops.store.layout import CHUNK, Block, Cell, Layout, Planes

_START, _END = b"\xff\xd8", b"\xff\xd9"
_QUANTISATION, _HUFFMAN, _FRAME, _SCAN = 0xDB, 0xC4, 0xC0, 0xDA


class JpegTiles:
    """All tiles of one quality have the same tables, which a TIFF stores once. That saves about 5%."""

    def __init__(self, quality: int) -> None:
        self._quality = quality
        white = self._stream(np.full((CHUNK, CHUNK, 3), 255, np.uint8))
        segments, at = [], len(_START)
        while white[at + 1] != _SCAN:
            start, at = at, at + 2 + struct.unpack_from(">H", white, at + 2)[0]
            segments.append(white[start:at])
        self._scan = at
        self._frame = _START + b"".join(segment for segment in segments if segment[1] == _FRAME)
        tables = b"".join(segment for segment in segments if segment[1] in (_QUANTISATION, _HUFFMAN))
        self.tables = _START + tables + _END
        self.glass = self._frame + white[at:]

    def encode(self, chunk: Planes, width: int, height: int) -> bytes:
        """A tile whose top left `width` x `height` pixels are the chunk's."""
        rgb = np.empty((CHUNK, CHUNK, 3), np.uint8)
        _interleave(chunk, rgb)
        # A flat border would ring into the last pixels of the image.
        rgb[:, width:] = rgb[:, width - 1 : width]
        rgb[height:] = rgb[height - 1]
        return self._frame + self._stream(rgb)[self._scan :]

    def _stream(self, rgb: RGB) -> bytes:
        return bytes(imagecodecs.jpeg8_encode(rgb, self._quality, subsampling=SUBSAMPLING, optimize=False))


@compiler()
def _interleave(planes: Planes, rgb: RGB) -> None:
    """Six times as fast as `np.stack`."""
    red, green, blue, samples = planes[0].ravel(), planes[1].ravel(), planes[2].ravel(), rgb.ravel()
    for pixel in range(len(red)):
        at = np.uint64(3 * pixel)  # unsigned, or every store tests for a negative index
        samples[at] = red[pixel]
        samples[at + np.uint64(1)] = green[pixel]
        samples[at + np.uint64(2)] = blue[pixel]


_TRAILER_BYTES = SEAL_BYTES + CHECKSUM_BYTES
_READ_BYTES = 32 << 20


@dataclass(frozen=True)
class SealedTiff:
    file: Location
    seal: bytes

    def write(self, header: bytes, tiles: Iterable[bytes]) -> None:
        """In flat memory. The file appears whole or not at all."""

        def sealed() -> Iterator[bytes]:
            checksum = 0
            for stretch in itertools.chain([header], tiles):
                checksum = google_crc32c.extend(checksum, stretch)
                yield stretch
            yield self.seal + checksum.to_bytes(CHECKSUM_BYTES, "little")

        self.file.write_stream(sealed())

    def fault(self, *, quick: bool = False) -> str | None:
        """Why the file is not as it was written. If `quick`, only its end is read."""
        try:
            trailer = self.file.read_tail(_TRAILER_BYTES)
        except MissingError:
            return "it is missing"
        if not trailer.startswith(self.seal):
            return FOREIGN
        if quick:
            return None
        checksum = 0
        for stretch in self.read_from(0):
            checksum = google_crc32c.extend(checksum, stretch)
        return None if checksum == int.from_bytes(trailer[SEAL_BYTES:], "little") else "its checksum is wrong"

    def read_from(self, offset: int) -> Iterator[bytes]:
        """Up to the seal."""
        end = self._entry().size - _TRAILER_BYTES
        for start in range(offset, end, _READ_BYTES):
            yield self.file.read_range(start, min(start + _READ_BYTES, end))

    def read_header(self, layout: Layout) -> tuple[int, list[TileTable]]:
        """Its length, and the tables that it was made from."""
        with tifffile.TiffFile(cast(IO[bytes], HeaderFile(self._entry()))) as tiff:
            pages = [page.aspage() for page in tiff.pages]
            end = max(tag.valueoffset + tag.valuebytecount for page in pages for tag in page.tags)
            length = end + end % 2
            shapes = (layout.kept_at(level).shape for level in range(layout.levels))
            return length, [
                TileTable(
                    np.reshape(page.dataoffsets, shape) - length, np.reshape(page.databytecounts, shape)
                )
                for page, shape in zip(pages, shapes, strict=True)
            ]

    def _entry(self) -> Entry:
        if (entry := self.file.entry()) is None:
            raise MissingError(f"{self.file} does not exist")
        return entry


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
