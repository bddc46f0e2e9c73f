"""One image of a TIFF file, as a grid of tiles.

How the tiles or strips of a TIFF image are decoded.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from stainops.errors import UnreadableError
from stainops.formats import codecs, faults, limits
from stainops.formats.codecs import ColourSpace, Model, Samples
from stainops.formats.tiles import TileGrid
from stainops.storage import Entry

_RAW_STRIP_ROWS = 16


def grid_of(file: Entry, channels: Sequence[TiffPage]) -> TileGrid:
    """`channels` is one page, or a page each for red, green and blue."""
    page = channels[0]
    if any(other.hash != page.hash or other.jpegtables != page.jpegtables for other in channels):
        raise faults.not_read("TIFF whose channels are stored in different ways")
    if page.jpegheader:
        _shrink_to_jpeg(page)
    width, height = page.imagewidth, page.imagelength
    limits.check_dimensions(width, height)
    colours = _colours(page)
    tile_height, tile_width = tile_shape(page)
    offsets, sizes = np.concatenate([_tile_table(channel) for channel in channels], axis=3)
    if page.compression == COMPRESSION.NONE and not page.is_tiled and tile_height > _RAW_STRIP_ROWS:
        offsets, sizes, tile_height = _cut_raw_strips(page, offsets, sizes)

    samples = tile_width * tile_height * page.samplesperpixel * len(channels)
    is_plain_rgb = colours.model == "rgb" and page.bitspersample == 8 and samples_per_tile(page) == 3
    sample_bytes = -(-page.bitspersample // 8) * (1 if is_plain_rgb else 2)
    working_bytes = 8 if page.compression in JPEG_2000 else 0  # OpenJPEG holds 32-bit samples, twice
    memory = samples * (sample_bytes + working_bytes) + 2 * int(sizes.sum(axis=2).max())
    grid = TileGrid(
        file, width, height, tile_width, tile_height, offsets, sizes, decoder_of(page, tile_height), colours
    )
    limits.check_tile(tile_width, tile_height, memory)
    return grid


def _shrink_to_jpeg(page: TiffPage) -> None:
    """An NDPI level's JPEG may be a pixel smaller than its tags say, and so have fewer tiles."""
    for less_x, less_y in itertools.product((0, 1), repeat=2):
        width, height = page.imagewidth - less_x, page.imagelength - less_y
        if math.ceil(width / page.tilewidth) * math.ceil(height / page.tilelength) == len(page.dataoffsets):
            page.imagewidth, page.imagelength = width, height
            return


def _tile_table(page: TiffPage) -> NDArray[np.int64]:
    """Offsets and sizes, as (2, row, column, plane)."""
    if page.imagedepth > 1:
        raise faults.not_read("volumetric TIFF")
    tile_height, tile_width = tile_shape(page)
    planes = page.samplesperpixel // samples_per_tile(page)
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


def _cut_raw_strips(
    page: TiffPage, offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """Uncompressed strips can be read from any row, so even one strip for the whole image is no burden."""
    strip_rows, height = page.rowsperstrip, page.imagelength
    rows = next(n for n in range(_RAW_STRIP_ROWS, 0, -1) if len(offsets) == 1 or strip_rows % n == 0)
    row_bytes = -(-page.imagewidth * samples_per_tile(page) * page.bitspersample // 8)
    tops = np.arange(0, height, rows)
    skipped = (tops % strip_rows * row_bytes)[:, None, None]
    wanted = (np.minimum(rows, height - tops) * row_bytes)[:, None, None]
    offsets, sizes = offsets[tops // strip_rows], sizes[tops // strip_rows]
    if ((sizes > 0) & (sizes < skipped + wanted)).any():
        raise faults.damaged("its strips are too short for the size that its header claims")
    return offsets + skipped, np.where(sizes > 0, wanted, 0), rows


def _colours(page: TiffPage) -> ColourSpace:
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
    if colours.model == "ycbcr" and page.compression not in BYTE_CODECS and samples_per_tile(page) > 1:
        colours = replace(colours, model="rgb")  # the codec converts
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        return replace(colours, alpha="premultiplied")
    if page.extrasamples[:1] == (EXTRASAMPLE.UNASSALPHA,):
        return replace(colours, alpha="straight")
    return colours


_JPEG = {COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
JPEG_2000 = {33003, 33004, 33005, 34712}
_PICTURE_CODECS = {
    COMPRESSION.WEBP,
    COMPRESSION.WEBP_DEPRECATED,
    COMPRESSION.PNG,
    COMPRESSION.JPEGXL,
    COMPRESSION.JPEGXL_DNG,
    COMPRESSION.JPEGXR,
    COMPRESSION.JPEGXR_NDPI,
}
BYTE_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
    COMPRESSION.ZSTD_DEPRECATED,
}


def tile_shape(page: TiffPage) -> tuple[int, int]:
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)


def samples_per_tile(page: TiffPage) -> int:
    return page.samplesperpixel if page.planarconfig == PLANARCONFIG.CONTIG else 1


def decoder_of(page: TiffPage, tile_height: int) -> Callable[[memoryview], Samples]:
    """The decoder must not refer to the page, which holds its tile table as Python integers."""
    shape = (tile_height, tile_shape(page)[1])
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    if page.compression in _JPEG:
        if page.jpegheader:
            return partial(_decode_restart_interval, header=page.jpegheader, shape=shape)
        if page.is_ndpi:
            return partial(_decode_whole_level, shape=shape)
        # Some writers round the last strip, or the only one, up to whole JPEG blocks.
        largest = (shape[0] + 15, shape[1] + 15)
        return partial(
            codecs.decode_jpeg, largest=largest, tables=page.jpegtables or b"", is_rgb=not is_ycbcr
        )
    if page.compression in JPEG_2000:
        is_ycbcr |= page.compression == COMPRESSION.APERIO_JP2000_YCBC
        is_colour = samples_per_tile(page) > 1
        return partial(codecs.decode_jpeg2000, largest=shape, is_ycbcr=is_ycbcr and is_colour)
    if page.compression in _PICTURE_CODECS:
        decompress = TIFF.DECOMPRESSORS[page.compression]
        most = shape[0] * shape[1] * 4 * -(-page.bitspersample // 8)  # a stream that claims more fails
        return lambda stream: np.atleast_3d(decompress(stream, out=bytearray(most)))
    if page.compression not in BYTE_CODECS:
        raise faults.not_read(f"TIFF with {getattr(page.compression, 'name', 'unknown')} compression")
    if (is_ycbcr and page.subsampling != (1, 1)) or page.fillorder != 1:
        raise faults.not_read("TIFF with subsampled raw YCbCr or reversed bits")
    assert page.dtype is not None
    return _ByteDecoder(
        page.compression,
        page.predictor,
        page.dtype.newbyteorder(page.parent.byteorder),
        page.bitspersample,
        (*shape, samples_per_tile(page)),
    )


def _decode_restart_interval(stream: memoryview, header: bytes, shape: tuple[int, int]) -> Samples:
    """An NDPI level is one JPEG, too large to decode. Its tiles are the runs between restart markers."""
    if stream[-2] != 0xFF or not 0xD0 <= stream[-1] <= 0xD9:
        raise ValueError("no restart marker where the table has one")
    return codecs.decode_jpeg(b"".join((header, stream[:-2], codecs.END_OF_IMAGE)), shape)


def _decode_whole_level(stream: memoryview, shape: tuple[int, int]) -> Samples:
    """A small NDPI level. If its JPEG is a pixel short, the last row or column is repeated."""
    samples = codecs.decode_jpeg(stream, (shape[0] + 15, shape[1] + 15))
    return np.pad(samples, ((0, 1), (0, 1), (0, 0)), "edge")


@dataclass(frozen=True)
class _ByteDecoder:
    """For the codecs that know nothing of images."""

    compression: int
    predictor: int
    dtype: np.dtype[np.generic]
    bits: int
    shape: tuple[int, int, int]

    def __call__(self, stream: memoryview) -> Samples:
        height, width, samples = self.shape
        row_bytes = -(-width * samples * self.bits // 8)
        if self.compression != COMPRESSION.NONE:
            stream = memoryview(
                TIFF.DECOMPRESSORS[self.compression](stream, out=bytearray(height * row_bytes))
            )
        stream = stream[: min(len(stream) // row_bytes, height) * row_bytes]
        if self.bits in (8, 16):
            flat = np.frombuffer(stream, self.dtype)
        else:
            flat = imagecodecs.packints_decode(bytes(stream), self.dtype, self.bits, runlen=width * samples)
        tile = flat.reshape(-1, width, samples).astype(self.dtype.newbyteorder("="), copy=False)
        if self.predictor == 1:
            return tile
        return TIFF.UNPREDICTORS[self.predictor](tile, axis=-2, out=tile if tile.flags.writeable else None)
