"""The bytes of a slide's TIFF, and the way back from them to pixels.

The file holds a header (see `tiff_header`), the tiles, a seal, and the CRC-32C of the header and tiles. The
first tile is white, and every position that holds only glass points to it.

`JpegTiles` compresses the tiles, `SealedTiff` writes and checks the file, and `TiffImage` reads its pixels.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Self, cast

import google_crc32c
import imagecodecs
import numpy as np
import tifffile

from stainops.errors import DamagedError, MissingError
from stainops.formats.codecs import decode_jpeg
from stainops.formats.header_file import HeaderFile
from stainops.formats.slide import Box, Level
from stainops.formats.tiff.pages import grid_of, size_of
from stainops.formats.tiles import Pyramid, TiledSlide
from stainops.stains.density import RGB
from stainops.stains.formulas import compiler
from stainops.storage import Entry, Location
from stainops.store.images.shards import CHECKSUM_BYTES, SEAL_BYTES, WRONG_SEAL, seal_of
from stainops.store.images.tiff_header import SUBSAMPLING, TileTable
from stainops.store.layout import CHUNK, Layout, Planes, chunk_grid

QUALITY = 80
_READ_BYTES = 32 << 20
_TRAILER_BYTES = SEAL_BYTES + CHECKSUM_BYTES

# These are the JPEG markers for the start and end of an image, and for the kinds of segment.
_START, _END = b"\xff\xd8", b"\xff\xd9"
_QUANTISATION, _HUFFMAN, _FRAME, _SCAN = 0xDB, 0xC4, 0xC0, 0xDA


class TiffImage:
    """A reader of the pixels in one version of a slide's TIFF. It holds no open file."""

    def __init__(self, places: Sequence[Location], key: str) -> None:
        """Open the first file at `places` that has the seal of the slide with this key.

        Raises `DamagedError` if there is none.
        """
        fault = f"cannot read {places[0]}: it is missing"
        for entry in filter(None, map(Location.entry, places)):
            if not (cause := SealedTiff.of(entry.location, key).find_fault(quick=True)):
                self._entry, self._slide = entry, _open_pyramid(entry)
                return
            fault = f"cannot read {entry.location}: {cause}"
        raise DamagedError(f"{fault}; run `stainops verify --repair`")

    @property
    def file(self) -> Location:
        return self._entry.location

    def has_changed(self) -> bool:
        """Return whether the file has been moved, deleted or written since it was opened."""
        return self.file.entry() != self._entry

    def read(self, level: int, box: Box) -> Planes:
        """Return the (3, y, x) pixels in a box of a level.

        The TIFF's level may be a pixel smaller than the layout's. Its last row and column are then repeated.
        """
        stored = self._slide.levels[level]
        x, y = min(box.x, stored.width - 1), min(box.y, stored.height - 1)
        width, height = min(box.width, stored.width - x), min(box.height, stored.height - y)
        planes = self._slide.read(level, Box(x, y, width, height)).transpose(2, 0, 1)
        if (width, height) != (box.width, box.height):
            planes = np.pad(planes, [(0, 0), (0, box.height - height), (0, box.width - width)], "edge")
        return np.ascontiguousarray(planes)


@dataclass(frozen=True)
class SealedTiff:
    """A TIFF file that ends with a seal, which ties it to its slide, and a checksum."""

    file: Location
    seal: bytes

    @classmethod
    def of(cls, file: Location, key: str) -> Self:
        """Return the TIFF at `file` of the slide with this key."""
        return cls(file, seal_of(key, "tiff"))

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
        """Return the length of the header in bytes, and the tile table of each level of the layout.

        A row or column of tiles that the file's level is too small to have is filled with zeros.
        """
        with _open_pages(self._entry()) as pages:
            end = max(tag.valueoffset + tag.valuebytecount for page in pages for tag in page.tags)
            length, tables = end + end % 2, []
            for level, page in enumerate(pages):
                rows, columns = shape = chunk_grid(*size_of(page))
                offsets, lengths = np.zeros((2, *layout.kept_at(level).shape), np.int64)
                offsets[:rows, :columns] = np.reshape(page.dataoffsets, shape) - length
                lengths[:rows, :columns] = np.reshape(page.databytecounts, shape)
                tables.append(TileTable(offsets, lengths))
            return length, tables

    def read_settings(self) -> tuple[bytes | None, float | None]:
        """Return the file's JPEG tables, which stand for its quality, and its µm per pixel."""
        with _open_pages(self._entry()) as (first, *_):
            pixels = tifffile.xml2dict(first.description)["OME"]["Image"]["Pixels"]
            return first.jpegtables, pixels.get("PhysicalSizeX")

    def _entry(self) -> Entry:
        if (entry := self.file.entry()) is None:
            raise MissingError(f"{self.file} does not exist")
        return entry


class JpegTiles:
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
        if min(width, height) < CHUNK:
            # The edge is repeated, because a flat border would cause ringing in the image's last pixels.
            rgb[:, width:] = rgb[:, width - 1 : width]
            rgb[height:] = rgb[height - 1]
        return self._frame + self._stream(rgb)[self._scan :]

    def decode(self, tile: bytes) -> Planes:
        """Return the (3, y, x) chunk that a reader of the TIFF gets from a compressed tile."""
        rgb = decode_jpeg(memoryview(tile), (CHUNK, CHUNK), tables=self.tables, is_rgb=False)
        return rgb.transpose(2, 0, 1)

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


@contextmanager
def _open_pages(entry: Entry) -> Iterator[list[tifffile.TiffPage]]:
    """Yield the directories of a TIFF's main chain, of which each is a level."""
    file = HeaderFile(entry)
    with file.translate_errors(), tifffile.TiffFile(cast(IO[bytes], file)) as tiff:
        yield [page.aspage() for page in tiff.pages]


def _open_pyramid(entry: Entry) -> TiledSlide:
    """Open one of our own TIFFs, whose downsamples are known and need not be inferred from its sizes."""
    with _open_pages(entry) as pages:
        levels: Pyramid = [
            (Level(*size_of(page), 2**number), [grid_of(entry, [page])]) for number, page in enumerate(pages)
        ]
    return TiledSlide("OME-TIFF", levels, mpp=None, has_icc=False)
