"""One image of a TIFF file, as a grid of tiles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from stainops.errors import UnreadableError
from stainops.formats import faults, limits
from stainops.formats.samples import ColourSpace, Model
from stainops.formats.tiff_codecs import BYTE_CODECS, JPEG_2000, decoder_of, samples_per_tile, tile_shape
from stainops.formats.tile_grid import TileGrid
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
