"""The pages of a TIFF file: their size and resolution, and how their tiles or strips are decoded.

tifffile parses a page's tags. `grid_of` turns them into a `TileGrid`, which reads pixels without tifffile's
file handle.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, RESUNIT, TIFF, TiffPage

from stainops.errors import UnreadableError
from stainops.formats import codecs, faults, limits
from stainops.formats.codecs import ColourSpace, Model, Samples
from stainops.formats.limits import MICRONS_PER_INCH, mpp_from_density
from stainops.formats.tiles import TileGrid
from stainops.storage import Entry

_RAW_STRIP_ROWS = 16

_JPEG = {COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
_JPEG_2000 = {33003, 33004, 33005, 34712}
_IMAGE_CODECS = {
    COMPRESSION.WEBP,
    COMPRESSION.WEBP_DEPRECATED,
    COMPRESSION.PNG,
    COMPRESSION.JPEGXL,
    COMPRESSION.JPEGXL_DNG,
    COMPRESSION.JPEGXR,
    COMPRESSION.JPEGXR_NDPI,
}
_BYTE_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
    COMPRESSION.ZSTD_DEPRECATED,
}

_MICRONS_PER_UNIT: dict[int, int] = {
    RESUNIT.INCH: MICRONS_PER_INCH,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1000,
    RESUNIT.MICROMETER: 1,
}
_IMAGEJ_MICRONS = re.compile(r"^unit=(micron|um|µm|\\u00B5m)", re.MULTILINE)


def grid_of(file: Entry, channels: Sequence[TiffPage], colours: ColourSpace | None = None) -> TileGrid:
    """Return the tile grid of one image. `channels` is one page, or a page each for red, green and blue.

    `colours` replaces the colour space that the page states.
    """
    page = channels[0]
    if any(other.hash != page.hash or other.jpegtables != page.jpegtables for other in channels):
        raise faults.unsupported_format("TIFF whose channels are stored in different ways")
    if page.jpegheader:
        _shrink_to_jpeg(page)
    width, height = page.imagewidth, page.imagelength
    limits.check_dimensions(width, height)
    colours = colours or _colour_space(page)
    tile_height, tile_width = _tile_shape(page)
    offsets, sizes = np.concatenate([_tile_table(channel) for channel in channels], axis=3)
    if page.compression == COMPRESSION.NONE and not page.is_tiled and tile_height > _RAW_STRIP_ROWS:
        offsets, sizes, tile_height = _split_raw_strips(page, offsets, sizes)

    samples = tile_width * tile_height * page.samplesperpixel * len(channels)
    is_plain_rgb = colours.model == "rgb" and page.bitspersample == 8 and _samples_per_tile(page) == 3
    sample_bytes = -(-page.bitspersample // 8) * (1 if is_plain_rgb else 2)
    working_bytes = 8 if page.compression in _JPEG_2000 else 0  # OpenJPEG holds two 32-bit copies.
    memory = samples * (sample_bytes + working_bytes) + 2 * int(sizes.sum(axis=2).max())
    decode = _decoder(page, tile_height)
    grid = TileGrid(file, width, height, tile_width, tile_height, offsets, sizes, decode, colours)
    limits.check_tile(tile_width, tile_height, memory)
    return grid


def size_of(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def area_of(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def sub_pages(page: TiffPage) -> list[TiffPage]:
    """Return the pages in a page's SubIFDs, which hold its lower resolutions."""
    pages = []
    for number, offset in enumerate(page.subifds or ()):
        page.parent.filehandle.seek(offset)
        pages.append(TiffPage(page.parent, index=(*page.treeindex, number)))
    return pages


def tagged_mpp(page: TiffPage) -> float | None:
    """Return µm per pixel from a page's resolution tags, or None if they are missing or implausible."""
    unit = 1 if _IMAGEJ_MICRONS.search(page.description) else _MICRONS_PER_UNIT.get(page.resolutionunit)
    x = page.tags.valueof("XResolution")
    y = page.tags.valueof("YResolution", x)
    if not (unit and isinstance(x, tuple) and isinstance(y, tuple) and x[1] and y[1]):
        return None
    return mpp_from_density(x[0] / x[1], y[0] / y[1], unit)


def _tile_shape(page: TiffPage) -> tuple[int, int]:
    """Return the (height, width) of a page's tiles or strips."""
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)


def _samples_per_tile(page: TiffPage) -> int:
    return page.samplesperpixel if page.planarconfig == PLANARCONFIG.CONTIG else 1


def _shrink_to_jpeg(page: TiffPage) -> None:
    """Correct the size of an NDPI page in place if its JPEG is a pixel smaller, and so has fewer tiles."""
    for less_x, less_y in itertools.product((0, 1), repeat=2):
        width, height = page.imagewidth - less_x, page.imagelength - less_y
        if math.ceil(width / page.tilewidth) * math.ceil(height / page.tilelength) == len(page.dataoffsets):
            page.imagewidth, page.imagelength = width, height
            return


def _tile_table(page: TiffPage) -> NDArray[np.int64]:
    """Return the byte offsets and lengths of a page's tiles, with shape (2, rows, columns, planes)."""
    if page.imagedepth > 1:
        raise faults.unsupported_format("volumetric TIFF")
    tile_height, tile_width = _tile_shape(page)
    planes = page.samplesperpixel // _samples_per_tile(page)
    rows, columns = -(-page.imagelength // tile_height), -(-page.imagewidth // tile_width)
    limits.check_tile_count(planes * rows * columns)
    if not len(page.dataoffsets) == len(page.databytecounts) == planes * rows * columns:
        raise faults.damaged(
            f"its header claims {page.imagewidth:,} x {page.imagelength:,} pixels, "
            "which its number of tiles does not match"
        )
    table = np.array([page.dataoffsets, page.databytecounts], np.int64)
    table[1, table[0] == 0] = 0
    return table.reshape(2, planes, rows, columns).transpose(0, 2, 3, 1)


def _split_raw_strips(
    page: TiffPage, offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """Split uncompressed strips into short ones, and return their offsets, lengths and height.

    Uncompressed data can be read from any row, so even an image in a single strip need not be read whole.
    """
    strip_rows, height = page.rowsperstrip, page.imagelength
    rows = next(n for n in range(_RAW_STRIP_ROWS, 0, -1) if len(offsets) == 1 or strip_rows % n == 0)
    row_bytes = -(-page.imagewidth * _samples_per_tile(page) * page.bitspersample // 8)
    tops = np.arange(0, height, rows)
    skipped = (tops % strip_rows * row_bytes)[:, None, None]
    wanted = (np.minimum(rows, height - tops) * row_bytes)[:, None, None]
    offsets, sizes = offsets[tops // strip_rows], sizes[tops // strip_rows]
    if ((sizes > 0) & (sizes < skipped + wanted)).any():
        raise faults.damaged("its strips are too short for the size that its header claims")
    return offsets + skipped, np.where(sizes > 0, wanted, 0), rows


def _colour_space(page: TiffPage) -> ColourSpace:
    if page.dtype is None or page.dtype.kind != "u" or page.dtype.itemsize > 2:
        raise UnreadableError("the pixels are not whole numbers of 8 to 16 bits; save the image as 8-bit RGB")
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return ColourSpace("palette", palette=palette.astype(np.uint8))
    models: dict[int, Model] = {
        PHOTOMETRIC.RGB: "rgb",
        PHOTOMETRIC.MINISBLACK: "rgb",
        PHOTOMETRIC.YCBCR: "ycbcr",
        PHOTOMETRIC.SEPARATED: "cmyk",
    }
    if page.photometric not in models or page.bitspersample < 8:
        raise UnreadableError(
            "the colours are not RGB, YCbCr, CMYK or a palette; save the image as 8-bit RGB"
        )
    colours = ColourSpace(models[page.photometric], page.bitspersample)
    if colours.model == "ycbcr" and page.compression not in _BYTE_CODECS and _samples_per_tile(page) > 1:
        colours = replace(colours, model="rgb")  # The codec converts to RGB.
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        return replace(colours, alpha="premultiplied")
    if page.extrasamples[:1] == (EXTRASAMPLE.UNASSALPHA,):
        return replace(colours, alpha="straight")
    return colours


def _decoder(page: TiffPage, tile_height: int) -> Callable[[memoryview], Samples]:
    """Return a function that decodes one of the page's tiles.

    The function must not keep a reference to the page, whose table of tiles takes much memory as Python
    integers.
    """
    shape = (tile_height, _tile_shape(page)[1])
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    if page.compression in _JPEG:
        if page.jpegheader:
            return partial(_decode_restart_interval, header=page.jpegheader, shape=shape)
        # Some writers round the last strip, or the only one, up to whole JPEG blocks.
        max_shape = (shape[0] + 15, shape[1] + 15)
        if page.is_ndpi:
            return partial(_decode_whole_level, max_shape=max_shape)
        tables = page.jpegtables or b""
        return partial(codecs.decode_jpeg, max_shape=max_shape, tables=tables, is_rgb=not is_ycbcr)
    if page.compression in _JPEG_2000:
        is_ycbcr |= page.compression == COMPRESSION.APERIO_JP2000_YCBC
        is_colour = _samples_per_tile(page) > 1
        return partial(codecs.decode_jpeg2000, max_shape=shape, is_ycbcr=is_ycbcr and is_colour)
    if page.compression in _IMAGE_CODECS:
        decompress = TIFF.DECOMPRESSORS[page.compression]
        max_bytes = shape[0] * shape[1] * 4 * -(-page.bitspersample // 8)  # A larger image fails to decode.
        return lambda stream: np.atleast_3d(decompress(stream, out=bytearray(max_bytes)))
    if page.compression not in _BYTE_CODECS:
        raise faults.unsupported_format(
            f"TIFF with {getattr(page.compression, 'name', 'unknown')} compression"
        )
    if (is_ycbcr and page.subsampling != (1, 1)) or page.fillorder != 1:
        raise faults.unsupported_format("TIFF with subsampled raw YCbCr or reversed bits")
    assert page.dtype is not None
    return _ByteDecoder(
        page.compression,
        page.predictor,
        page.dtype.newbyteorder(page.parent.byteorder),
        page.bitspersample,
        (*shape, _samples_per_tile(page)),
    )


def _decode_restart_interval(
    stream: memoryview, header: bytes, shape: tuple[int, int], half: bool = False
) -> Samples:
    """Decode one tile of an NDPI level.

    The level is a single JPEG that is too large to decode, so the runs between its restart markers serve as
    tiles.
    """
    if stream[-2] != 0xFF or not 0xD0 <= stream[-1] <= 0xD9:
        raise ValueError("no restart marker where the table has one")
    return codecs.decode_jpeg(b"".join((header, stream[:-2], codecs.END_OF_IMAGE)), shape, half=half)


def _decode_whole_level(stream: memoryview, max_shape: tuple[int, int]) -> Samples:
    """Decode a small NDPI level, repeating the last row and column in case its JPEG is a pixel short."""
    return np.pad(codecs.decode_jpeg(stream, max_shape), ((0, 1), (0, 1), (0, 0)), "edge")


@dataclass(frozen=True)
class _ByteDecoder:
    """A tile decoder for general-purpose compression, such as LZW or Deflate, and for uncompressed data."""

    compression: int
    predictor: int
    dtype: np.dtype[np.generic]
    bits: int
    shape: tuple[int, int, int]

    def __call__(self, stream: memoryview) -> Samples:
        height, width, samples = self.shape
        row_bytes = -(-width * samples * self.bits // 8)
        if self.compression != COMPRESSION.NONE:
            decompress = TIFF.DECOMPRESSORS[self.compression]
            stream = memoryview(decompress(stream, out=bytearray(height * row_bytes)))
        stream = stream[: min(len(stream) // row_bytes, height) * row_bytes]
        if self.bits == 8 * self.dtype.itemsize:
            flat = np.frombuffer(stream, self.dtype)
        else:
            flat = imagecodecs.packints_decode(bytes(stream), self.dtype, self.bits, runlen=width * samples)
        tile = flat.reshape(-1, width, samples).astype(self.dtype.newbyteorder("="), copy=False)
        if self.predictor == 1:
            return tile
        return TIFF.UNPREDICTORS[self.predictor](tile, axis=-2, out=tile if tile.flags.writeable else None)
