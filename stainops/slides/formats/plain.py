"""PNG and JPEG images, as slides of one level and one tile."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from stainops.slides.formats import codecs, faults, limits
from stainops.slides.formats.header_file import HeaderFile
from stainops.slides.formats.resolution import mpp_from_density
from stainops.slides.formats.samples import ICC_TREATMENT, Colours, Samples, bits_in_use
from stainops.slides.formats.tiles import TiledSlide, TileGrid
from stainops.slides.slide import Box, Level

_PNG_DEPTH_OFFSET = 24
_PNG_END = b"IEND"
_TRAILER = 1 << 20  # what an editor or a camera may have added after the image
_MIRRORED, _UPSIDE_DOWN, _TRANSPOSED = {2, 3, 6, 7}, {3, 4, 7, 8}, {5, 6, 7, 8}


def open_png(file: HeaderFile) -> TiledSlide:
    if _PNG_END not in file.at(max(file.size - 12, 0), 12) + b"" and _PNG_END not in file.at(
        max(file.size - _TRAILER, 0), _TRAILER
    ):
        raise faults.truncated()
    file.seek(0)
    header = PngImagePlugin.PngImageFile(file)  # type: ignore[arg-type]
    is_deep = file.at(_PNG_DEPTH_OFFSET, 1)[0] == 16
    has_alpha = header.has_transparency_data
    pixel_bytes = (3 + has_alpha) * (1 + is_deep) + 3 * (has_alpha or is_deep)
    return _open(file, header, "PNG", _decode_png, pixel_bytes)


def _decode_png(stream: memoryview) -> Samples:
    samples = imagecodecs.png_decode(stream)
    bits = bits_in_use(int(samples[..., :3].max())) if samples.itemsize > 1 else 8
    return Colours(bits=bits, alpha="straight").to_rgb(samples)


def open_jpeg(file: HeaderFile) -> TiledSlide:
    file.seek(0)
    header = JpegImagePlugin.JpegImageFile(file)  # type: ignore[arg-type]
    is_cmyk = header.mode == "CMYK"
    pixel_bytes = (7 if is_cmyk else 3) + (2 * len(header.mode) if "progressive" in header.info else 0)
    decode = partial(_decode_jpeg, shape=(header.height, header.width))
    return _open(file, header, "JPEG", decode, pixel_bytes)


def _decode_jpeg(stream: memoryview, shape: tuple[int, int]) -> Samples:
    samples = codecs.decode_jpeg(stream, shape)
    if samples.shape[2] == 3:
        return samples
    return Colours("cmyk").to_rgb(np.invert(samples, out=samples))  # JPEG holds CMYK as Adobe does: inverted


def _open(
    file: HeaderFile,
    header: ImageFile.ImageFile,
    format: str,
    decode: Callable[[memoryview], Samples],
    pixel_bytes: int,
) -> TiledSlide:
    width, height = header.size
    limits.check_dimensions(width, height)
    limits.check_piece(width, height, file.size + width * height * pixel_bytes)
    if Image.getmodebase(header.mode) == "L":
        raise faults.greyscale()
    exif = Image.Exif()
    exif.load(header.info.get("exif", b""))
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    if orientation in _TRANSPOSED:
        width, height = height, width

    def decode_upright(stream: memoryview) -> Samples:
        rgb = decode(stream)
        rgb = rgb.swapaxes(0, 1) if orientation in _TRANSPOSED else rgb
        return rgb[:: -1 if orientation in _UPSIDE_DOWN else 1, :: -1 if orientation in _MIRRORED else 1]

    offsets, sizes = np.zeros((1, 1, 1), np.int64), np.full((1, 1, 1), file.size)
    grid = TileGrid(file.entry, width, height, width, height, offsets, sizes, decode_upright, Colours())
    mpp = mpp_from_density(*map(float, header.info.get("dpi", (0, 0))))
    icc = ICC_TREATMENT if header.info.get("icc_profile") else None
    slide = TiledSlide(format, [(Level(width, height, 1.0), [grid])], mpp, icc)
    slide.read(0, Box(0, 0, 1, 1))  # only decoding shows that the file is whole; the pixels are kept
    return slide
