"""The fused kernel: one pass from 8-bit pixels to concentrations and normalised RGB.

Each row takes three table look-ups a pixel for its optical densities, which then stay in the CPU's
first cache. Everything after that is straight-line arithmetic, which the compiler turns into SIMD.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops.stains.compiling import compiler
from stainops.stains.density import RGB

# Stored concentrations are float16 multiples of 1/256. That is within 0.002 of the exact value, and
# the zeros it leaves in the mantissa compress to nothing.
GRID = 256

_EXPONENT_BIAS = 112 << 10  # float32's bias less float16's, in float16's position
_LOG2_255 = np.float32(math.log2(255))

compiled = compiler(error_model="numpy", fastmath={"contract", "nnan", "nsz"})

Float32 = NDArray[np.float32]


class Kernel(NamedTuple):
    """A `ColourMap` in the form that compiled code takes."""

    table: Float32  # (3, 256)
    unmix: Float32  # (3, 3)
    exponents: Float32  # (3, 3): from concentrations to log2 of the light that passes
    floor: np.float32

    def fill(self, rgb: RGB, left: int, concentrations: NDArray[np.float16], normalized: RGB) -> None:
        """Transform `rgb`, from column `left` on, into the top left corners of two (c, y, x) arrays.

        An array with no channels is skipped.
        """
        _fill(_rows(rgb), left, *self, concentrations.view(np.uint16), normalized)

    def separate(self, rgb: RGB, channels: int) -> Float32:
        planes = np.empty((channels, *rgb.shape[:2]), np.float32)
        _separate(_rows(rgb), self.table, self.unmix, self.floor, planes)
        return np.stack(list(planes), axis=-1)


def _rows(rgb: RGB) -> NDArray[np.uint8]:
    """(y, 3x), always of one array type, so that the kernel is compiled once."""
    return np.require(rgb, np.uint8, ["C", "W"]).reshape(rgb.shape[0], 3 * rgb.shape[1])


@compiled
def float16_bits(value: float) -> np.uint16:
    """The float16 nearest to the multiple of 1 / GRID that is nearest to `value`. Numba has no float16."""
    on_grid = np.float32(np.rint(np.float32(value) * np.float32(GRID)) * np.float32(1 / GRID))
    magnitude = np.int32((np.float32(abs(on_grid)).view(np.int32) + 0x1000) >> 13)
    sign = np.int32(0x8000 if on_grid < 0 else 0)
    return np.uint16(sign | max(np.int32(magnitude - _EXPONENT_BIAS), np.int32(0)))


@compiled
def float16_value(bits: np.uint16) -> np.float32:
    """The inverse of `float16_bits`."""
    shifted = np.uint32((np.uint32(bits & 0x8000) << 16) | (np.uint32(bits & 0x7FFF) << 13))
    return np.uint32(shifted).view(np.float32) * np.float32(2.0**112)


@compiled
def _level(exponent: np.float32) -> np.uint8:
    """255 * 2^exponent, rounded and clipped. The cubic is within 0.03 of a level."""
    power = min(max(np.float32(exponent + _LOG2_255), np.float32(-2)), _LOG2_255)
    whole = np.floor(power)
    part = np.float32(power - whole)
    cubic = np.float32(0.9999252) + part * (
        np.float32(0.6958335) + part * (np.float32(0.2260672) + part * np.float32(0.0780245))
    )
    scale = np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return np.uint8(np.int32(cubic * scale + np.float32(0.5)))


@compiled
def _unmix_row(pixels: RGB, table: Float32, unmix: Float32, floor: np.float32, scratch: Float32) -> None:
    """Leave the three concentrations of a row of pixels in `scratch`."""
    first, second, third = scratch[0], scratch[1], scratch[2]
    red, green, blue = table[0], table[1], table[2]
    for x in range(len(first)):
        at = np.uint64(3 * x)  # unsigned, or every look-up tests for a negative index
        first[x] = red[pixels[at]]
        second[x] = green[pixels[at + np.uint64(1)]]
        third[x] = blue[pixels[at + np.uint64(2)]]
    hr, hg, hb, er, eg, eb, rr, rg, rb = unmix.ravel()
    for x in range(len(first)):
        r, g, b = first[x], second[x], third[x]
        first[x] = max(hr * r + hg * g + hb * b, floor)
        second[x] = max(er * r + eg * g + eb * b, floor)
        third[x] = rr * r + rg * g + rb * b


@compiled
def _separate(rows: RGB, table: Float32, unmix: Float32, floor: np.float32, planes: Float32) -> None:
    scratch = np.empty((3, planes.shape[2]), np.float32)
    for y in range(len(rows)):
        _unmix_row(rows[y], table, unmix, floor, scratch)
        for channel in range(len(planes)):
            source, target = scratch[channel], planes[channel, y]
            for x in range(len(source)):
                target[x] = source[x]


@compiled
def _fill(
    rows: RGB,
    left: int,
    table: Float32,
    unmix: Float32,
    exponents: Float32,
    floor: np.float32,
    concentrations: NDArray[np.uint16],
    normalized: RGB,
) -> None:
    width = min(rows.shape[1] // 3 - left, normalized.shape[2])
    scratch = np.empty((3, width), np.float32)
    haematoxylin, eosin, residual = scratch[0], scratch[1], scratch[2]
    for y in range(len(rows)):
        _unmix_row(rows[y, 3 * left :], table, unmix, floor, scratch)
        for channel in range(len(concentrations)):
            source, stored = scratch[channel], concentrations[channel, y]
            for x in range(width):
                stored[x] = float16_bits(source[x])
        for channel in range(len(normalized)):
            h, e, r = exponents[channel, 0], exponents[channel, 1], exponents[channel, 2]
            levels = normalized[channel, y]
            for x in range(width):
                levels[x] = _level(h * haematoxylin[x] + e * eosin[x] + r * residual[x])
