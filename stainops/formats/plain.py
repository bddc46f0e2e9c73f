"""The readers for PNG and JPEG images, which become slides of one level and one tile."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from stainops.formats import codecs, faults, limits
from stainops.formats.codecs import ColourSpace, Samples, bits_in_use
from stainops.formats.header_file import HeaderFile
from stainops.formats.limits import mpp_from_density
from stainops.formats.recognition import JPEG, PNG
from stainops.formats.slide import Level
from stainops.formats.tiles import TiledSlide, TileGrid

_PNG_COLOUR, _PNG_ALPHA = 2, 4  # These are bit flags in the colour type.
_MICRONS_PER_METRE = 1e6
_MAX_TRAILER_BYTES = 1 << 20  # Some programs append data after the end of the image.
# These EXIF orientations need a transposition, and then a flip on either axis, to set the image upright.
_TRANSPOSED, _MIRRORED, _UPSIDE_DOWN = {5, 6, 7, 8}, {2, 3, 6, 7}, {3, 4, 7, 8}


@dataclass(frozen=True)
class _Header:
    """The properties of a PNG or JPEG image that are known before it is decoded."""

    width: int
    height: int
    is_grey: bool
    memory: int
    """The bytes of memory needed to decode the image."""
    mpp: float | None
    has_icc: bool
    exif: bytes


def open_png(file: HeaderFile) -> TiledSlide:
    chunks = _png_chunks(file)
    width, height, bits, colour_type = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    has_alpha, is_16_bit = bool(colour_type & _PNG_ALPHA) or b"tRNS" in chunks, bits == 16
    x, y, is_per_metre = struct.unpack(">IIB", chunks.get(b"pHYs", bytes(9)))
    pixel_bytes = (3 + has_alpha) * (1 + is_16_bit) + 3 * (has_alpha or is_16_bit)
    header = _Header(
        width,
        height,
        is_grey=not colour_type & _PNG_COLOUR,
        memory=file.size + width * height * pixel_bytes,
        mpp=mpp_from_density(x, y, _MICRONS_PER_METRE) if is_per_metre else None,
        has_icc=b"iCCP" in chunks,
        exif=chunks.get(b"eXIf", b""),
    )
    return _single_tile_slide(file, PNG, header, _decode_png)


def open_jpeg(file: HeaderFile) -> TiledSlide:
    image = JpegImagePlugin.JpegImageFile(file)  # type: ignore[arg-type]
    coefficient_bytes = 2 * len(image.mode) if "progressive" in image.info else 0
    pixel_bytes = (7 if image.mode == "CMYK" else 3) + coefficient_bytes
    x, y = image.info.get("dpi", (0, 0))
    header = _Header(
        *image.size,
        is_grey=image.mode == "L",
        memory=2 * file.size + image.width * image.height * pixel_bytes,
        mpp=mpp_from_density(float(x), float(y)),
        has_icc=bool(image.info.get("icc_profile")),
        exif=image.info.get("exif", b""),
    )
    return _single_tile_slide(file, JPEG, header, partial(_decode_jpeg, shape=(image.height, image.width)))


def _single_tile_slide(
    file: HeaderFile, format: str, header: _Header, decode: Callable[[memoryview], Samples]
) -> TiledSlide:
    """Check the header, and return the image as a slide that is upright according to its EXIF orientation."""
    width, height = header.width, header.height
    limits.check_dimensions(width, height)
    limits.check_tile(width, height, header.memory)
    if header.is_grey:
        raise faults.greyscale()
    orientation = _orientation(header.exif)
    if orientation in _TRANSPOSED:
        width, height = height, width

    def decode_upright(stream: memoryview) -> Samples:
        rgb = decode(stream)
        rgb = rgb.swapaxes(0, 1) if orientation in _TRANSPOSED else rgb
        return rgb[:: -1 if orientation in _UPSIDE_DOWN else 1, :: -1 if orientation in _MIRRORED else 1]

    offsets, sizes = np.zeros((1, 1, 1), np.int64), np.full((1, 1, 1), file.size)
    grid = TileGrid(file.entry, width, height, width, height, offsets, sizes, decode_upright, ColourSpace())
    return TiledSlide(format, [(Level(width, height, 1.0), [grid])], header.mpp, header.has_icc)


def _png_chunks(file: HeaderFile) -> dict[bytes, bytes]:
    """Return the chunks that precede the pixel data, by name. Chunks whose content is not needed are empty.

    Pillow is not used because it refuses an ICC profile as large as a scanner's.
    """
    chunks: dict[bytes, bytes] = {}
    offset = 8
    while True:
        size, name = struct.unpack(">I4s", file.read_exactly(offset, 8))
        if name == b"IDAT":
            return chunks
        if not name.isalpha():
            raise ValueError("not a chunk")
        chunks[name] = file.read_exactly(offset + 8, size) if name in (b"IHDR", b"pHYs", b"eXIf") else b""
        offset += size + 12


def _decode_png(stream: memoryview) -> Samples:
    if b"IEND" not in bytes(stream[-_MAX_TRAILER_BYTES:]):
        raise faults.truncated()
    samples = imagecodecs.png_decode(stream)  # type: ignore[arg-type]
    bits = bits_in_use(int(samples[..., :3].max())) if samples.itemsize > 1 else 8
    return ColourSpace(bits=bits, alpha="straight").to_rgb(samples)


def _decode_jpeg(stream: memoryview, shape: tuple[int, int]) -> Samples:
    if not codecs.is_complete_jpeg(stream):
        raise faults.truncated()
    samples = codecs.decode_jpeg(stream, shape)
    if samples.shape[2] == 3:
        return samples
    # JPEG stores CMYK inverted, following Adobe.
    return ColourSpace("cmyk").to_rgb(np.invert(samples, out=samples))


def _orientation(exif: bytes) -> int:
    tags = Image.Exif()
    with suppress(SyntaxError, struct.error, ValueError):  # Viewers ignore damaged EXIF too.
        tags.load(exif)
    return tags.get(ExifTags.Base.Orientation, 1)
