"""PNG and JPEG images, as slides of one level and one tile."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from stainops.formats import codecs, faults, limits
from stainops.formats.codecs import ICC_TREATMENT, ColourSpace, Samples, bits_in_use
from stainops.formats.header_file import HeaderFile
from stainops.formats.limits import mpp_from_density
from stainops.formats.recognition import JPEG, PNG
from stainops.formats.slide import Box, Level
from stainops.formats.tiles import TiledSlide, TileGrid

_PNG_COLOUR, _PNG_ALPHA = 2, 4  # bits of the colour type
_MICRONS_PER_METRE = 1e6
_TRAILER = 1 << 20  # what a program may have added after the end of the image
# EXIF orientations, by what sets the image upright: first the transposition, then the flips.
_TRANSPOSED, _MIRRORED, _UPSIDE_DOWN = {5, 6, 7, 8}, {2, 3, 6, 7}, {3, 4, 7, 8}


@dataclass(frozen=True)
class _Header:
    width: int
    height: int
    is_grey: bool
    memory: int
    """The bytes that decoding takes."""
    mpp: float | None
    has_icc: bool
    exif: bytes


def open_png(file: HeaderFile) -> TiledSlide:
    chunks = _png_chunks(file)
    width, height, bits, colour_type = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    has_alpha, is_deep = bool(colour_type & _PNG_ALPHA) or b"tRNS" in chunks, bits == 16
    x, y, is_per_metre = struct.unpack(">IIB", chunks.get(b"pHYs", bytes(9)))
    header = _Header(
        width,
        height,
        is_grey=not colour_type & _PNG_COLOUR,
        memory=file.size + width * height * ((3 + has_alpha) * (1 + is_deep) + 3 * (has_alpha or is_deep)),
        mpp=mpp_from_density(x, y, _MICRONS_PER_METRE) if is_per_metre else None,
        has_icc=b"iCCP" in chunks,
        exif=chunks.get(b"eXIf", b""),
    )
    return _open(file, PNG, header, _decode_png)


def _png_chunks(file: HeaderFile) -> dict[bytes, bytes]:
    """Those ahead of the pixels. Pillow would refuse an ICC profile as large as a scanner's."""
    chunks: dict[bytes, bytes] = {}
    at = 8
    while True:
        size, name = struct.unpack(">I4s", file.exactly(at, 8))
        if name == b"IDAT":
            return chunks
        if not name.isalpha():
            raise ValueError("not a chunk")
        chunks[name] = file.exactly(at + 8, size) if name in (b"IHDR", b"pHYs", b"eXIf") else b""
        at += size + 12


def _decode_png(stream: memoryview) -> Samples:
    if b"IEND" not in bytes(stream[-_TRAILER:]):
        raise faults.truncated()
    samples = imagecodecs.png_decode(stream)  # type: ignore[arg-type]
    bits = bits_in_use(int(samples[..., :3].max())) if samples.itemsize > 1 else 8
    return ColourSpace(bits=bits, alpha="straight").to_rgb(samples)


def open_jpeg(file: HeaderFile) -> TiledSlide:
    image = JpegImagePlugin.JpegImageFile(file)  # type: ignore[arg-type]
    coefficient_bytes = 2 * len(image.mode) if "progressive" in image.info else 0
    x, y = image.info.get("dpi", (0, 0))
    header = _Header(
        *image.size,
        is_grey=image.mode == "L",
        memory=2 * file.size
        + image.width * image.height * ((7 if image.mode == "CMYK" else 3) + coefficient_bytes),
        mpp=mpp_from_density(float(x), float(y)),
        has_icc=bool(image.info.get("icc_profile")),
        exif=image.info.get("exif", b""),
    )
    return _open(file, JPEG, header, partial(_decode_jpeg, shape=(image.height, image.width)))


def _decode_jpeg(stream: memoryview, shape: tuple[int, int]) -> Samples:
    if not codecs.is_whole_jpeg(stream):
        raise faults.truncated()
    samples = codecs.decode_jpeg(stream, shape)
    if samples.shape[2] == 3:
        return samples
    return ColourSpace("cmyk").to_rgb(
        np.invert(samples, out=samples)
    )  # JPEG holds CMYK as Adobe does: inverted


def _orientation(exif: bytes) -> int:
    tags = Image.Exif()
    with suppress(SyntaxError, struct.error, ValueError):  # a viewer shows such an image as it is stored
        tags.load(exif)
    return tags.get(ExifTags.Base.Orientation, 1)


def _open(
    file: HeaderFile, format: str, header: _Header, decode: Callable[[memoryview], Samples]
) -> TiledSlide:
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
    icc = ICC_TREATMENT if header.has_icc else None
    slide = TiledSlide(format, [(Level(width, height, 1.0), [grid])], header.mpp, icc)
    slide.read(0, Box(0, 0, 1, 1))  # only decoding shows that the file is whole; the pixels are kept
    return slide
