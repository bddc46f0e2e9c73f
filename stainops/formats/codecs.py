"""Decoding of JPEG and JPEG 2000 streams, and conversion of decoded samples to 8-bit RGB.

The decoders treat damage as an error, and check a stream's size first so that it cannot exhaust memory. They
return `Samples`, which a `ColourSpace` converts. Both codecs can decode at half size for less work.
"""

import inspect
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from stainops.errors import UnreadableError
from stainops.stains.density import RGB

Samples = NDArray[Any]
"""A decoded image of unsigned integers, with shape (height, width, samples per pixel)."""
Model = Literal["rgb", "ycbcr", "cmyk", "palette"]

_CAMERA_DEPTHS = (8, 10, 12, 14, 16)
_BRIGHT, _BRIGHT_SHARE = 100, 0.1  # In brightfield, over this share of pixels is above this value.
_BAND_PIXELS = 1 << 19
_NEUTRAL_YCBCR = np.array([0, 128, 128], np.float32)
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)

Stream = bytes | memoryview
Decoder = Callable[[memoryview], Samples]

_START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LOSSLESS_FRAME, _START_OF_SCAN = 0xC3, 0xDA
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_MIN_SCALED_SIDE = 8  # Below this, a smaller scale than a half may round to the same size, and be chosen.
_OUTPUT_MODES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_DAMAGE_WARNINGS = ("Corrupt JPEG data", "Premature end")
_CODESTREAM, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"
_START_OF_TILE, _START_OF_DATA = b"\xff\x90", b"\xff\x93"
_SIZE, _QUANTIZATION, _COMMENT = b"\xff\x51", (b"\xff\x5c", b"\xff\x5d"), b"\xff\x64"
_HAS_PRECINCTS = 1
_BY_LAYER, _BY_RESOLUTION = 0, (1, 2)  # These are the progression orders LRCP, and RLCP and RPCL.

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class ColourSpace:
    """The meaning of an image's samples: their colour model, bit depth and alpha."""

    model: Model = "rgb"
    bits: int = 8
    """The number of bits in use per sample, which may be fewer than are stored."""
    alpha: Literal["straight", "premultiplied"] | None = None
    palette: NDArray[np.uint8] | None = None

    def matches(self, samples: Samples) -> bool:
        """Return whether `samples` has enough channels, and a suitable dtype, for this colour space."""
        min_samples = {"palette": 1, "cmyk": 4}.get(self.model, 3)
        is_deep_enough = self.model == "palette" or samples.itemsize * 8 >= self.bits
        return samples.shape[2] >= min_samples and samples.dtype.kind == "u" and is_deep_enough

    def to_rgb(self, samples: Samples) -> RGB:
        """Return the samples as 8-bit RGB, composited on white. 8-bit RGB input is not copied."""
        if self.model == "rgb" and samples.dtype == np.uint8 and samples.shape[2] == 3:
            return samples
        rgb = np.empty((*samples.shape[:2], 3), np.uint8)
        rows = max(_BAND_PIXELS // samples.shape[1], 1)
        for top in range(0, len(samples), rows):  # Bands bound the memory of the larger temporary arrays.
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
        if self.alpha is None or samples.shape[2] == count:  # WebP omits a fully opaque alpha channel.
            return colour
        opacity = np.minimum(samples[..., count : count + 1] >> (self.bits - 8), 255).astype(np.uint16)
        if opacity.min() == 255:
            return colour
        if self.alpha == "straight":
            colour = (colour * opacity + 127) // 255
        return np.minimum(colour + (255 - opacity), 255)


def at_half_size(decode: Decoder) -> Decoder | None:
    """Return a decoder of the same streams at half size, or None if `decode` has no argument `half`."""
    return partial(decode, half=True) if "half" in inspect.signature(decode).parameters else None


def bits_in_use(brightest: int) -> int:
    """Return the bit depth of the camera, given the brightest of some samples that are stored as 16 bits.

    This works because a brightfield image always has pixels near full scale.
    """
    return next(bits for bits in _CAMERA_DEPTHS if brightest < 1 << bits)


def is_brightfield(rgb: RGB) -> bool:
    """Return whether enough pixels are bright in all three channels. In fluorescence almost none are."""
    return bool(np.mean(rgb[::4, ::4].min(axis=2) > _BRIGHT) > _BRIGHT_SHARE)


def in_rgb_order(channels: Sequence[_T], names: Sequence[str]) -> Sequence[_T]:
    """Return the channels in RGB order if their names are those colours, and otherwise unchanged."""
    initials = [name[:1].lower() for name in names]
    if sorted(initials) != list("bgr"):
        return channels
    return [channels[initials.index(colour)] for colour in "rgb"]


def decode_jpeg(
    stream: Stream, max_shape: tuple[int, int], tables: bytes = b"", is_rgb: bool = False, half: bool = False
) -> Samples:
    """Decode a JPEG stream whose (height, width) is at most `max_shape`.

    `tables` is the stream that holds the tables shared by all tiles. `is_rgb` means that the container
    declares the components to be RGB; the stream's own markers take precedence. `half` gives the mean of
    each 2 x 2 pixels, which libjpeg computes from the coefficients.
    """
    *segments, scan = _jpeg_segments(stream)
    frame = next(segment for segment in segments if segment[1] in _FRAME_MARKERS)
    bits, height, width, components = struct.unpack_from(">BHHB", frame, 4)
    _check_size(height, width, max_shape)
    is_subsampled = len(set(frame[11::3])) > 1
    colours = _ADOBE_RGB if is_rgb and components == 3 and not is_subsampled else b""
    complete = b"".join((_START_OF_IMAGE, colours, tables[2 : tables.rfind(END_OF_IMAGE)], *segments, scan))
    if bits == 8 and frame[1] != _LOSSLESS_FRAME:
        # On damaged data libjpeg only warns, and invents pixels. simplejpeg raises the warning.
        try:
            if not half or min(height, width) < _MIN_SCALED_SIDE:
                samples = simplejpeg.decode_jpeg(complete, _OUTPUT_MODES[components], strict=True)
                return _halved(samples) if half else samples
            size = {"min_height": -(-height // 2), "min_width": -(-width // 2)}
            return simplejpeg.decode_jpeg(complete, _OUTPUT_MODES[components], strict=True, **size)
        except ValueError as error:
            if any(words in str(error) for words in _DAMAGE_WARNINGS):
                raise
    # imagecodecs decodes the rare but valid variants, such as 12 bits or an unusual subsampling.
    if not _has_end_marker(scan):
        raise ValueError("ends early")
    samples = np.atleast_3d(imagecodecs.jpeg8_decode(complete))
    return _halved(samples) if half else samples


def is_complete_jpeg(stream: Stream) -> bool:
    *_, scan = _jpeg_segments(stream)
    return _has_end_marker(scan)


def decode_jpeg2000(
    stream: Stream, max_shape: tuple[int, int], is_ycbcr: bool = False, half: bool = False
) -> Samples:
    """Decode a JPEG 2000 stream whose (height, width) is at most `max_shape`.

    `is_ycbcr` means that the components are YCbCr although the stream does not declare it, as in Aperio's
    compression 33003. `half` gives the stream's own image of half the size, whose pixels are centred on the
    even rows and columns. A stream that is not laid out for that is decoded whole and averaged.
    """
    stream = bytes(stream)
    start = stream.index(_CODESTREAM)
    right, bottom, left, top = struct.unpack_from(">4I", stream, start + 8)
    (components,) = struct.unpack_from(">H", stream, start + 40)
    _check_size(bottom - top, right - left, max_shape)
    if components > 4 or not _has_end_marker(stream):
        raise ValueError("not a whole colour image")
    reduced = _without_finest_resolution(stream, start) if half else None
    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(reduced or stream, planar=False, numthreads=1))
    if half and not reduced:
        samples = _halved(samples)
    # The codec has already converted YCbCr if it is subsampled, or if a JP2 wrapper declares it.
    is_converted = start > 0 or max(stream[start + 43 : start + 42 + 3 * components : 3]) > 1
    return ColourSpace("ycbcr").to_rgb(samples) if is_ycbcr and not is_converted else samples


def has_colour_transform(stream: Stream) -> bool:
    """Return whether a JPEG 2000 stream declares YCbCr components, which its decoder then converts."""
    stream = bytes(stream)
    return bool(stream[dict(_jpeg2000_markers(stream))[_CODING_STYLE] + 8])


def _jpeg2000_markers(stream: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each marker of a JPEG 2000 stream's headers with its offset, up to the first compressed data."""
    offset = stream.index(_CODESTREAM) + 2
    while (marker := stream[offset : offset + 2]) != _START_OF_DATA:
        yield marker, offset
        offset += 2 + struct.unpack_from(">H", stream, offset + 2)[0]


def _without_finest_resolution(stream: bytes, start: int) -> bytes | None:
    """Return a JPEG 2000 stream whose header declares half the size and one wavelet level fewer.

    The decoder then stops before the finest level, which is most of the work. That needs a stream of one
    tile in one part, with one coding style, whose finest level comes last. For any other, return None.

    imagecodecs has no option to reduce. Pillow has, but it holds the GIL, and hides damage in a program that
    sets `LOAD_TRUNCATED_IMAGES`.
    """
    markers = dict(_jpeg2000_markers(stream))
    style, tile = markers[_CODING_STYLE], markers[_START_OF_TILE]
    width, height, left, top, tile_width, tile_height = struct.unpack_from(">6I", stream, start + 8)
    flags, order, layers, _, levels = struct.unpack_from(">BBHBB", stream, style + 4)
    if not (
        markers.keys() <= {_SIZE, _CODING_STYLE, *_QUANTIZATION, _COMMENT, _START_OF_TILE}
        and (left, top) == (0, 0)
        and width <= tile_width
        and height <= tile_height
        and stream.count(_START_OF_TILE, tile) == 1
        and (order in _BY_RESOLUTION or (order, layers) == (_BY_LAYER, 1))
        and levels
        and not flags & _HAS_PRECINCTS
    ):
        return None
    reduced, width, height = bytearray(stream), -(-width // 2), -(-height // 2)
    struct.pack_into(">6I", reduced, start + 8, width, height, 0, 0, width, height)
    reduced[style + 9] = levels - 1
    if start:  # A JP2 wrapper repeats the size.
        struct.pack_into(">2I", reduced, stream.index(b"ihdr") + 4, height, width)
    return bytes(reduced)


def _halved(samples: Samples) -> Samples:
    """Return the mean of each 2 x 2 pixels. A last odd row or column is averaged with itself."""
    even = np.pad(samples, ((0, len(samples) % 2), (0, samples.shape[1] % 2), (0, 0)), "edge")
    rows = even[::2].astype(np.float32) + even[1::2]
    return np.rint((rows[:, ::2] + rows[:, 1::2]) / 4).astype(samples.dtype)


def _jpeg_segments(stream: Stream) -> Iterator[Stream]:
    """Yield each segment of a JPEG header, skipping stray bytes, and then the rest of the stream."""
    if stream[:2] != _START_OF_IMAGE:
        raise ValueError("not a JPEG stream")
    offset = 2
    while True:
        marker = stream[offset + 1]
        if stream[offset] != 0xFF or marker in (0x00, 0xFF):
            offset += 1
        elif marker == _START_OF_SCAN:
            yield stream[offset:]
            return
        else:
            start, offset = offset, offset + 2 + (stream[offset + 2] << 8 | stream[offset + 3])
            yield stream[start:offset]


def _check_size(height: int, width: int, max_shape: tuple[int, int]) -> None:
    if height > max_shape[0] or width > max_shape[1]:
        raise ValueError("larger than its tile")


def _has_end_marker(stream: Stream) -> bool:
    """Return whether a JPEG or JPEG 2000 stream has its end marker, which cannot occur in compressed data."""
    return bytes(stream).rfind(END_OF_IMAGE) >= 0
