"""The writer of a slide's normalised image as one tiled JPEG pyramid, which can replace the source.

The file holds a header (see `tiff_header`), the tiles, a seal, and the CRC-32C of the header and tiles. The
first tile is white, and every position that holds only glass points to it.

`TiffWriter` collects the tiles from the blocks' parts, `_JpegTiles` compresses them, and `_SealedTiff` writes
and checks the file.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, cast

import google_crc32c
import imagecodecs
import numpy as np
import tifffile

from stainops.errors import MissingError
from stainops.formats.header_file import HeaderFile
from stainops.formats.slide import Box
from stainops.stains.density import RGB, Mask
from stainops.stains.formulas import compiler
from stainops.storage import Entry, Location
from stainops.store.images.shards import CHECKSUM_BYTES, SEAL_BYTES, WRONG_SEAL, seal_of, with_checksum
from stainops.store.images.tiff_header import SUBSAMPLING, TileTable, header
from stainops.store.images.writer import Damage, EncodedLevels, Files, PartsWriter
from stainops.store.layout import CHUNK, Block, Cell, Layout, Planes

QUALITY = 80
_PARTS_IN_MEMORY = 8
_READ_BYTES = 32 << 20
_TRAILER_BYTES = SEAL_BYTES + CHECKSUM_BYTES

# These are the JPEG markers for the start and end of an image, and for the kinds of segment.
_START, _END = b"\xff\xd8", b"\xff\xd9"
_QUANTISATION, _HUFFMAN, _FRAME, _SCAN = 0xDB, 0xC4, 0xC0, 0xDA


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
        if not self._tiff.find_fault():  # A new checksum over a damaged file would hide the damage.
            start, tables = self._tiff.read_header(self.layout)
            self._tiff.write(self._header(tables), self._tiff.read_from(start))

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
        length, tables = self._tiff.read_header(self.layout)
        return self.place.read_range(0, length) == self._header(tables)

    @cached_property
    def _jpeg(self) -> "_JpegTiles":
        return _JpegTiles(self.quality)

    @property
    def _tiff(self) -> "_SealedTiff":
        return _SealedTiff(self.place, seal_of(self.record.key, "tiff"))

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


@dataclass(frozen=True)
class _SealedTiff:
    """A TIFF file that ends with a seal, which ties it to its slide, and a checksum."""

    file: Location
    seal: bytes

    def write(self, header: bytes, tiles: Iterable[bytes]) -> None:
        """Stream the file to storage in constant memory. It appears complete or not at all."""

        def sealed() -> Iterator[bytes]:
            checksum = 0
            for piece in itertools.chain([header], tiles):
                checksum = google_crc32c.extend(checksum, piece)
                yield piece
            yield self.seal + checksum.to_bytes(CHECKSUM_BYTES, "little")

        self.file.write_stream(sealed())

    def find_fault(self, *, quick: bool = False) -> str | None:
        """Return what is wrong with the file, or None if it is intact. If `quick`, only check its seal."""
        try:
            trailer = self.file.read_tail(_TRAILER_BYTES)
        except MissingError:
            return "it is missing"
        if not trailer.startswith(self.seal):
            return WRONG_SEAL
        if quick:
            return None
        checksum = 0
        for piece in self.read_from(0):
            checksum = google_crc32c.extend(checksum, piece)
        return None if checksum == int.from_bytes(trailer[SEAL_BYTES:], "little") else "its checksum is wrong"

    def read_from(self, offset: int) -> Iterator[bytes]:
        """Yield the file's bytes in pieces, from `offset` up to the seal."""
        end = self._entry().size - _TRAILER_BYTES
        for start in range(offset, end, _READ_BYTES):
            yield self.file.read_range(start, min(start + _READ_BYTES, end))

    def read_header(self, layout: Layout) -> tuple[int, list[TileTable]]:
        """Return the length of the header in bytes, and the tile table of each level."""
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


class _JpegTiles:
    """An encoder of chunks as JPEG tiles that leave out their quantisation and Huffman tables.

    All tiles of one quality have the same `tables`, which a TIFF stores once. That saves about 5%.
    """

    def __init__(self, quality: int) -> None:
        self._quality = quality
        white = self._stream(np.full((CHUNK, CHUNK, 3), 255, np.uint8))
        segments, position = [], len(_START)
        while white[position + 1] != _SCAN:
            start, position = position, position + 2 + struct.unpack_from(">H", white, position + 2)[0]
            segments.append(white[start:position])
        self._scan = position
        self._frame = _START + b"".join(segment for segment in segments if segment[1] == _FRAME)
        tables = b"".join(segment for segment in segments if segment[1] in (_QUANTISATION, _HUFFMAN))
        self.tables = _START + tables + _END
        self.glass = self._frame + white[position:]

    def encode(self, chunk: Planes, width: int, height: int) -> bytes:
        """Compress a (3, y, x) chunk, of which the top left `width` x `height` pixels are in the image."""
        rgb = np.empty((CHUNK, CHUNK, 3), np.uint8)
        _interleave(chunk, rgb)
        # The edge is repeated, because a flat border would cause ringing in the last pixels of the image.
        rgb[:, width:] = rgb[:, width - 1 : width]
        rgb[height:] = rgb[height - 1]
        return self._frame + self._stream(rgb)[self._scan :]

    def _stream(self, rgb: RGB) -> bytes:
        return bytes(imagecodecs.jpeg8_encode(rgb, self._quality, subsampling=SUBSAMPLING, optimize=False))


@compiler()
def _interleave(planes: Planes, rgb: RGB) -> None:
    """Copy (3, y, x) planes into a (y, x, 3) array, six times as fast as `np.stack`."""
    red, green, blue, samples = planes[0].ravel(), planes[1].ravel(), planes[2].ravel(), rgb.ravel()
    for pixel in range(len(red)):
        position = np.uint64(3 * pixel)  # A signed index would be tested for sign at every store.
        samples[position] = red[pixel]
        samples[position + np.uint64(1)] = green[pixel]
        samples[position + np.uint64(2)] = blue[pixel]
