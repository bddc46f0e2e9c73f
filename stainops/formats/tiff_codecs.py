"""How the tiles or strips of a TIFF image are decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from stainops.formats import codecs, faults
from stainops.formats.samples import Samples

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
