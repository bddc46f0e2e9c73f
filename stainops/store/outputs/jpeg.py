"""Chunks of normalised RGB as the JPEG tiles of a TIFF."""

import struct

import imagecodecs
import numpy as np

from stainops.stains.compiling import compiler
from stainops.stains.density import RGB
from stainops.store.layout import CHUNK
from stainops.store.pixels import Planes

SUBSAMPLING = (2, 2)

_START, _END = b"\xff\xd8", b"\xff\xd9"
_QUANTISATION, _HUFFMAN, _FRAME, _SCAN = 0xDB, 0xC4, 0xC0, 0xDA


class JpegTiles:
    """All tiles of one quality have the same tables, which a TIFF stores once. That saves about 5%."""

    def __init__(self, quality: int) -> None:
        self._quality = quality
        white = self._stream(np.full((CHUNK, CHUNK, 3), 255, np.uint8))
        segments, at = [], len(_START)
        while white[at + 1] != _SCAN:
            start, at = at, at + 2 + struct.unpack_from(">H", white, at + 2)[0]
            segments.append(white[start:at])
        self._scan = at
        self._frame = _START + b"".join(segment for segment in segments if segment[1] == _FRAME)
        tables = b"".join(segment for segment in segments if segment[1] in (_QUANTISATION, _HUFFMAN))
        self.tables = _START + tables + _END
        self.glass = self._frame + white[at:]

    def encode(self, chunk: Planes, width: int, height: int) -> bytes:
        """A tile whose top left `width` x `height` pixels are the chunk's."""
        rgb = np.empty((CHUNK, CHUNK, 3), np.uint8)
        _interleave(chunk, rgb)
        # A flat border would ring into the last pixels of the image.
        rgb[:, width:] = rgb[:, width - 1 : width]
        rgb[height:] = rgb[height - 1]
        return self._frame + self._stream(rgb)[self._scan :]

    def _stream(self, rgb: RGB) -> bytes:
        return bytes(imagecodecs.jpeg8_encode(rgb, self._quality, subsampling=SUBSAMPLING, optimize=False))


@compiler()
def _interleave(planes: Planes, rgb: RGB) -> None:
    """Six times as fast as `np.stack`."""
    red, green, blue, samples = planes[0].ravel(), planes[1].ravel(), planes[2].ravel(), rgb.ravel()
    for pixel in range(len(red)):
        at = np.uint64(3 * pixel)  # unsigned, or every store tests for a negative index
        samples[at] = red[pixel]
        samples[at + np.uint64(1)] = green[pixel]
        samples[at + np.uint64(2)] = blue[pixel]
