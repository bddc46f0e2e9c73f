"""JPEG and JPEG 2000 streams, decoded so that damage is an error and a header cannot claim all memory."""

import re
import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
import simplejpeg

from stainops.slides.formats.samples import Colours, Samples

Stream = bytes | memoryview

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE, _LOSSLESS = 0xC2, 0xC3
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
# Stray bytes between two header segments are the one "corruption" that harms no pixel.
_LOST_PIXELS = re.compile(
    r"Premature end|Corrupt JPEG data: (?!\d+ extraneous bytes before marker 0x(?!d[0-79]))"
)
_CODESTREAM = b"\xff\x4f\xff\x51"


class JpegFrame(NamedTuple):
    marker: int
    bits: int
    height: int
    width: int
    components: int
    is_subsampled: bool

    @property
    def is_progressive(self) -> bool:
        return self.marker == _PROGRESSIVE


def jpeg_frame(stream: Stream) -> JpegFrame:
    if stream[:2] != START_OF_IMAGE:
        raise ValueError("not a JPEG stream")
    at = 2
    while stream[at] != 0xFF or stream[at + 1] not in _FRAME_MARKERS:
        is_segment = stream[at] == 0xFF and stream[at + 1] not in (0x00, 0xFF)
        at += 2 + (stream[at + 2] << 8 | stream[at + 3]) if is_segment else 1
    bits, height, width, components = struct.unpack_from(">BHHB", stream, at + 4)
    sampling = set(stream[at + 11 : at + 11 + 3 * components : 3])
    return JpegFrame(stream[at + 1], bits, height, width, components, len(sampling) > 1)


def decode_jpeg(
    stream: Stream, largest: tuple[int, int], tables: bytes = b"", is_rgb: bool = False
) -> Samples:
    """Decode a stream of at most `largest` (height, width).

    `tables` is the stream that holds the tables shared by all tiles. `is_rgb` says that the container
    calls the components RGB, which holds unless the stream itself says otherwise.
    """
    frame = jpeg_frame(stream)
    _check_size(frame.height, frame.width, largest)
    is_rgb = is_rgb and frame.components == 3 and not frame.is_subsampled
    if tables or is_rgb:
        shared = tables[2 : tables.rfind(END_OF_IMAGE)]
        stream = b"".join((START_OF_IMAGE, _ADOBE_RGB if is_rgb else b"", shared, stream[2:]))
    if frame.bits == 8 and frame.marker != _LOSSLESS:
        # libjpeg only warns of damage, and makes up the rest. simplejpeg, unlike imagecodecs, tells us.
        try:
            return simplejpeg.decode_jpeg(
                stream, {1: "GRAY", 3: "RGB", 4: "CMYK"}[frame.components], strict=True
            )
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise
    _check_end(stream)
    return np.atleast_3d(imagecodecs.jpeg8_decode(stream))


def decode_jpeg2000(stream: Stream, largest: tuple[int, int], is_ycbcr: bool = False) -> Samples:
    """`is_ycbcr` says that the components are YCbCr although the stream does not, as in Aperio's 33003."""
    start = bytes(stream[:65536]).index(_CODESTREAM)
    right, bottom, left, top = struct.unpack_from(">4I", stream, start + 8)
    (components,) = struct.unpack_from(">H", stream, start + 40)
    _check_size(bottom - top, right - left, largest)
    if components > 4:
        raise ValueError("too many components")
    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(stream, planar=False, numthreads=1))
    # The codec takes subsampled components for YCbCr by itself, and a JP2 wrapper names its colours.
    is_converted = start > 0 or max(stream[start + 43 : start + 42 + 3 * components : 3]) > 1
    return Colours("ycbcr").to_rgb(samples) if is_ycbcr and not is_converted else samples


def _check_size(height: int, width: int, largest: tuple[int, int]) -> None:
    if height > largest[0] or width > largest[1]:
        raise ValueError("larger than its tile")


def _check_end(stream: Stream) -> None:
    if not bytes(stream[-64:]).rstrip(b"\0").endswith(END_OF_IMAGE):
        raise ValueError("ends early")
