"""From the samples that a codec gives to 8-bit RGB.

JPEG and JPEG 2000 streams, decoded so that damage is an error and a header cannot claim all memory.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from stainops.errors import UnreadableError
from stainops.stains.density import RGB

Samples = NDArray[Any]
"""Unsigned integers, (y, x, sample)."""
Model = Literal["rgb", "ycbcr", "cmyk", "palette"]

ICC_TREATMENT = "embedded, not applied"

_CAMERA_DEPTHS = (8, 10, 12, 14, 16)
_BRIGHT, _BRIGHT_SHARE = 100, 0.1
_BAND_PIXELS = 1 << 19
_NEUTRAL_YCBCR = np.array([0, 128, 128], np.float32)
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


@dataclass(frozen=True, eq=False)
class ColourSpace:
    """What an image's samples mean."""

    model: Model = "rgb"
    bits: int = 8
    """Those in use, which may be fewer than are stored."""
    alpha: Literal["straight", "premultiplied"] | None = None
    palette: NDArray[np.uint8] | None = None

    def describes(self, samples: Samples) -> bool:
        least = {"palette": 1, "cmyk": 4}.get(self.model, 3)
        is_deep_enough = self.model == "palette" or samples.itemsize * 8 >= self.bits
        return samples.shape[2] >= least and samples.dtype.kind == "u" and is_deep_enough

    def to_rgb(self, samples: Samples) -> RGB:
        if self.model == "rgb" and samples.dtype == np.uint8 and samples.shape[2] == 3:
            return samples
        rgb = np.empty((*samples.shape[:2], 3), np.uint8)
        rows = max(_BAND_PIXELS // samples.shape[1], 1)
        for top in range(0, len(samples), rows):  # in bands, as the temporaries are several times larger
            rgb[top : top + rows] = self._convert(samples[top : top + rows])
        return rgb

    def _convert(self, samples: Samples) -> Samples:
        if self.palette is not None:
            return self.palette[samples[..., 0]]
        count = 4 if self.model == "cmyk" else 3
        colour = samples[..., :count] >> (self.bits - 8)
        if colour.max() > 255:
            raise UnreadableError(
                f"most of the image uses {self.bits} of its 16 bits but a part uses more, "
                "so its white is unknown; save it with 8 bits"
            )
        if self.model == "ycbcr":
            colour = np.rint((colour - _NEUTRAL_YCBCR) @ _FROM_YCBCR).clip(0, 255)
        elif self.model == "cmyk":
            light = 255 - colour.astype(np.uint16)
            colour = (light[..., :3] * light[..., 3:] + 127) // 255
        if self.alpha is None or samples.shape[2] == count:  # WebP drops an alpha that is all opaque
            return colour
        opacity = np.minimum(samples[..., count : count + 1] >> (self.bits - 8), 255).astype(np.uint16)
        if opacity.min() == 255:
            return colour
        if self.alpha == "straight":
            colour = (colour * opacity + 127) // 255
        return np.minimum(colour + (255 - opacity), 255)


def bits_in_use(brightest: int) -> int:
    """The depth of the camera behind 16-bit samples. Brightfield always has pixels near full scale."""
    return next(bits for bits in _CAMERA_DEPTHS if brightest < 1 << bits)


def is_brightfield(rgb: RGB) -> bool:
    """Whether some pixels are bright in all three channels at once. In fluorescence next to none are."""
    return bool(np.mean(rgb[::4, ::4].min(axis=2) > _BRIGHT) > _BRIGHT_SHARE)


Stream = bytes | memoryview

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LOSSLESS_FRAME, _START_OF_SCAN = 0xC3, 0xDA
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_OUTPUTS = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_DAMAGE = ("Corrupt JPEG data", "Premature end")
_CODESTREAM, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"


def decode_jpeg(
    stream: Stream, largest: tuple[int, int], tables: bytes = b"", is_rgb: bool = False
) -> Samples:
    """Decode a stream of at most `largest` (height, width).

    `tables` is the stream that holds the tables shared by all tiles. `is_rgb` says that the container
    calls the components RGB, which holds unless the stream itself says otherwise.
    """
    *segments, scan = _jpeg_parts(stream)
    frame = next(segment for segment in segments if segment[1] in _FRAMES)
    bits, height, width, components = struct.unpack_from(">BHHB", frame, 4)
    _check_size(height, width, largest)
    is_subsampled = len(set(frame[11::3])) > 1
    colours = _ADOBE_RGB if is_rgb and components == 3 and not is_subsampled else b""
    complete = b"".join((START_OF_IMAGE, colours, tables[2 : tables.rfind(END_OF_IMAGE)], *segments, scan))
    if bits == 8 and frame[1] != _LOSSLESS_FRAME:
        # libjpeg only warns of damage, and makes up the rest. simplejpeg passes the warning on.
        try:
            return simplejpeg.decode_jpeg(complete, _OUTPUTS[components], strict=True)
        except ValueError as error:
            if any(words in str(error) for words in _DAMAGE):
                raise
    # What remains is valid but rare, such as 12 bits or an odd subsampling.
    if not _has_end(scan):
        raise ValueError("ends early")
    return np.atleast_3d(imagecodecs.jpeg8_decode(complete))


def is_whole_jpeg(stream: Stream) -> bool:
    *_, scan = _jpeg_parts(stream)
    return _has_end(scan)


def _jpeg_parts(stream: Stream) -> Iterator[Stream]:
    """The segments of the header, without the harmless stray bytes between them, and then all the rest."""
    if stream[:2] != START_OF_IMAGE:
        raise ValueError("not a JPEG stream")
    at = 2
    while True:
        marker = stream[at + 1]
        if stream[at] != 0xFF or marker in (0x00, 0xFF):
            at += 1
        elif marker == _START_OF_SCAN:
            yield stream[at:]
            return
        else:
            start, at = at, at + 2 + (stream[at + 2] << 8 | stream[at + 3])
            yield stream[start:at]


def decode_jpeg2000(stream: Stream, largest: tuple[int, int], is_ycbcr: bool = False) -> Samples:
    """`is_ycbcr` says that the components are YCbCr although the stream does not, as in Aperio's 33003."""
    stream = bytes(stream)
    start = stream.index(_CODESTREAM)
    right, bottom, left, top = struct.unpack_from(">4I", stream, start + 8)
    (components,) = struct.unpack_from(">H", stream, start + 40)
    _check_size(bottom - top, right - left, largest)
    if components > 4 or not _has_end(stream):
        raise ValueError("not a whole colour image")
    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(stream, planar=False, numthreads=1))
    # The codec takes subsampled components for YCbCr by itself, and a JP2 wrapper names its colours.
    is_converted = start > 0 or max(stream[start + 43 : start + 42 + 3 * components : 3]) > 1
    return ColourSpace("ycbcr").to_rgb(samples) if is_ycbcr and not is_converted else samples


def has_colour_transform(stream: Stream) -> bool:
    """Whether a JPEG 2000 stream says that its components are YCbCr, which its decoder then converts."""
    stream = bytes(stream)
    at = stream.index(_CODESTREAM) + 2
    while stream[at : at + 2] != _CODING_STYLE:
        at += 2 + struct.unpack_from(">H", stream, at + 2)[0]
    return bool(stream[at + 8])


def _check_size(height: int, width: int, largest: tuple[int, int]) -> None:
    if height > largest[0] or width > largest[1]:
        raise ValueError("larger than its tile")


def _has_end(stream: Stream) -> bool:
    """Both kinds of stream close with the same marker, which compressed data cannot hold."""
    return bytes(stream).rfind(END_OF_IMAGE) >= 0
