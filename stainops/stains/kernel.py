"""The fused kernel: one pass from 8-bit pixels to concentrations and normalised RGB.

Each row takes three table look-ups a pixel for its optical densities, which then stay in the CPU's
first cache. Everything after that is straight-line arithmetic, which the compiler turns into SIMD.

Stain jitter of one RGB tile in a single compiled pass, as a data loader needs it.
"""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from stainops.stains.density import RGB, Matrix, density_table
from stainops.stains.formulas import FAST, HUGE, Pixel, compiler, dot, triple
from stainops.stains.gamut import Gamut, foreignness
from stainops.stains.matches import Matcher
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import with_residual

# Stored concentrations are float16 multiples of 1/256. That is within 0.002 of the exact value, and
# the zeros it leaves in the mantissa compress to nothing.
GRID = 256
PADDING_LEVEL = 12  # black, after JPEG

_EXPONENT_BIAS = 112 << 10  # float32's bias less float16's, in float16's position
_LOG2_255, _LOG2_10 = np.log2([255, 10], dtype=np.float32)

_HERE = Path(__file__).parent
compiled = compiler(
    [*(_HERE / f"{name}.py" for name in ("formulas", "gamut", "kernel")), *_HERE.glob("matches/*.py")], **FAST
)

Float32 = NDArray[np.float32]


class Kernel(NamedTuple):
    """A slide's profile in the form that compiled code takes."""

    table: Float32  # (3, 256) optical densities
    padding: int  # a pixel with no level above this is glass
    unmix: Float32  # (3, 3)
    floors: Float32  # (3,)

    @classmethod
    def of(cls, profile: StainProfile) -> Self:
        return cls(
            density_table(profile.white).astype(np.float32),
            PADDING_LEVEL if profile.padded else -1,
            np.ascontiguousarray(np.linalg.inv(with_residual(profile.matrix)), np.float32),
            np.array([profile.floor, profile.floor, -HUGE]),
        )

    def fill(
        self, matcher: Matcher, rgb: RGB, left: int, concentrations: NDArray[np.float16], normalized: RGB
    ) -> None:
        _fill(self, matcher, _rows(rgb), left, concentrations.view(np.uint16), normalized)

    def separate(self, rgb: RGB, channels: int) -> Float32:
        planes = np.empty((channels, *rgb.shape[:2]), np.float32)
        _separate(self, _rows(rgb), planes)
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
def level_of(density: np.float32) -> np.uint8:
    """255 * 10^-density, rounded and clipped. The cubic is within 0.03 of a level."""
    power = min(max(np.float32(_LOG2_255 - _LOG2_10 * density), np.float32(-2)), _LOG2_255)
    whole = np.floor(power)
    part = np.float32(power - whole)
    cubic = np.float32(0.9999252) + part * (
        np.float32(0.6958335) + part * (np.float32(0.2260672) + part * np.float32(0.0780245))
    )
    scale = np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return np.uint8(np.int32(cubic * scale + np.float32(0.5)))


def _recolour(self: Matcher, density: Pixel) -> Pixel:
    return self.recolour(density)


@overload(_recolour, jit_options=FAST | {"forceinline": True}, strict=False)
def _recolour_number(self, density):  # type: ignore[no-untyped-def]
    """Numba knows no methods, so it is given the one of the matcher's class."""
    return self.instance_class.recolour


@compiled
def _look_up(kernel: Kernel, pixels: RGB, densities: Float32) -> None:
    """Leave the optical densities of a row of pixels in (3, x) `densities`."""
    red, green, blue = densities[0], densities[1], densities[2]
    reds, greens, blues = kernel.table[0], kernel.table[1], kernel.table[2]
    for x in range(len(red)):
        at = np.uint64(3 * x)  # unsigned, or every look-up tests for a negative index
        red[x] = reds[pixels[at]]
        green[x] = greens[pixels[at + np.uint64(1)]]
        blue[x] = blues[pixels[at + np.uint64(2)]]
    if kernel.padding >= 0:
        r, g, b = reds[kernel.padding], greens[kernel.padding], blues[kernel.padding]
        for x in range(len(red)):
            scanned = np.float32((red[x] < r) | (green[x] < g) | (blue[x] < b))
            red[x], green[x], blue[x] = red[x] * scanned, green[x] * scanned, blue[x] * scanned


@compiled
def _unmix(kernel: Kernel, channel: int, densities: Float32, amounts: Float32) -> None:
    red, green, blue = densities[0], densities[1], densities[2]
    (r, g, b), floor = kernel.unmix[channel], kernel.floors[channel]
    for x in range(len(amounts)):
        amounts[x] = max(r * red[x] + g * green[x] + b * blue[x], floor)


@compiled
def _separate(kernel: Kernel, rows: RGB, planes: Float32) -> None:
    densities = np.empty((3, planes.shape[2]), np.float32)
    for y in range(len(rows)):
        _look_up(kernel, rows[y], densities)
        for channel in range(len(planes)):
            _unmix(kernel, channel, densities, planes[channel, y])


@compiled
def _fill(
    kernel: Kernel,
    matcher: Matcher,
    rows: RGB,
    left: int,
    concentrations: NDArray[np.uint16],
    normalized: RGB,
) -> None:
    width = min(rows.shape[1] // 3 - left, normalized.shape[2])
    densities, amounts = np.empty((3, width), np.float32), np.empty(width, np.float32)
    red, green, blue = densities[0], densities[1], densities[2]
    for y in range(len(rows)):
        _look_up(kernel, rows[y, 3 * left :], densities)
        for channel in range(len(concentrations)):
            _unmix(kernel, channel, densities, amounts)
            stored = concentrations[channel, y]
            for x in range(width):
                stored[x] = float16_bits(amounts[x])
        if len(normalized):
            for x in range(width):
                red[x], green[x], blue[x] = _recolour(matcher, (red[x], green[x], blue[x]))
        for channel in range(len(normalized)):
            source, levels = densities[channel], normalized[channel, y]
            for x in range(width):
                levels[x] = level_of(source[x])


_DENSITY_OF_LEVEL = np.log10(255 / np.arange(256).clip(0.25)).astype(np.float32)  # black stays black


def jittered_rgb(planes: RGB, white: Matrix, gamut: Gamut, change: Matrix) -> RGB:
    """(3, y, x) pixels, each darkened by `change` times its densities, as far as it lies within `gamut`."""
    planes = np.require(planes, np.uint8, ["C", "W"])
    result, table = np.empty_like(planes), density_table(white).astype(np.float32)
    _restain(planes, table, _DENSITY_OF_LEVEL, gamut, tuple(map(triple, change)), result)
    return result


@compiled
def _restain(
    planes: RGB, table: Float32, of_level: Float32, gamut: Gamut, change: Pixel, result: RGB
) -> None:
    width = planes.shape[2]
    densities, unchanged = np.empty((3, width), np.float32), np.empty(width, np.float32)
    red, green, blue = densities[0], densities[1], densities[2]
    for y in range(planes.shape[1]):
        for channel in range(3):
            levels, looked_up, own = planes[channel, y], densities[channel], table[channel]
            for x in range(width):
                looked_up[x] = own[levels[x]]
        for x in range(width):
            density = red[x], green[x], blue[x]
            stained = np.float32(1) - foreignness(gamut, density)
            red[x] = dot(density, change[0]) * stained
            green[x] = dot(density, change[1]) * stained
            blue[x] = dot(density, change[2]) * stained
        for channel in range(3):
            levels, added, target = planes[channel, y], densities[channel], result[channel, y]
            for x in range(width):
                unchanged[x] = of_level[levels[x]]
            for x in range(width):
                target[x] = level_of(unchanged[x] + added[x])
