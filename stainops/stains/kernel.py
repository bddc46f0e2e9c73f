"""The compiled loops that turn 8-bit pixels into concentrations, normalised RGB or stain-jittered RGB.

Each loop makes one pass over the image, row by row. Three table look-ups per pixel give a row's optical
densities, which then stay in the CPU's L1 cache. The rest is branch-free arithmetic, which the compiler
vectorises. `ColourMap` is the interface to these loops.
"""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from stainops.stains.density import RGB, Matrix, density_table
from stainops.stains.formulas import FAST, HUGE, Pixel, compiler, dot, formula, triple
from stainops.stains.gamut import Gamut, foreignness
from stainops.stains.matches import Matcher
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import with_residual

# Stored concentrations are float16 multiples of 1/256. That is within 0.002 of the exact value, and
# the zeros it leaves in the mantissa compress to nothing.
GRID = 256
PADDING_LEVEL = 12  # JPEG compression can raise black padding to this level.

_EXPONENT_BIAS = 112 << 10  # float32's exponent bias minus float16's, in float16's bit position
_LOG2_255, _LOG2_10 = np.log2([255, 10], dtype=np.float32)
# Level 0 counts as 0.25, so that black rounds back to black.
_DENSITY_OF_LEVEL = np.log10(255 / np.arange(256).clip(0.25)).astype(np.float32)

# The compiled loops inline functions and constants from these files, so a change to any of them must
# invalidate Numba's cache. Keep whatever a formula reads inside them.
_HERE = Path(__file__).parent
compiled = compiler(
    [*(_HERE / f"{name}.py" for name in ("formulas", "gamut", "kernel")), *_HERE.glob("matches/*.py")], **FAST
)

Float32 = NDArray[np.float32]


class Kernel(NamedTuple):
    """A slide's profile as the look-up table and unmixing matrix that the compiled loops take."""

    table: Float32  # (3, 256) optical densities
    padding: int  # A pixel with no level above this counts as glass. It is -1 if the slide is not padded.
    unmix: Float32  # (3, 3) from optical densities to concentrations
    floors: Float32  # (3,) the lower bound of each concentration

    @classmethod
    def without_stains(cls, white: Matrix, padded: bool) -> Self:
        """Return a kernel that can recolour pixels, and has no concentrations to give."""
        table, padding = density_table(white).astype(np.float32), PADDING_LEVEL if padded else -1
        return cls(table, padding, np.empty((0, 3), np.float32), np.empty(0, np.float32))

    def with_stains(self, profile: StainProfile) -> Self:
        return self._replace(
            unmix=np.ascontiguousarray(np.linalg.inv(with_residual(profile.matrix)), np.float32),
            floors=np.array([profile.floor, profile.floor, -HUGE]),
        )

    def fill(
        self, matcher: Matcher, rgb: RGB, left: int, concentrations: NDArray[np.float16], normalized: RGB
    ) -> None:
        """Write the concentrations and normalised colours of `rgb`, as `ColourMap.fill` describes."""
        _fill(self, matcher, _flatten_rows(rgb), left, concentrations.view(np.uint16), normalized)

    def separate(self, rgb: RGB, channels: int) -> Float32:
        """Return the first `channels` concentrations of (y, x, 3) pixels, as (y, x, channels)."""
        planes = np.empty((channels, *rgb.shape[:2]), np.float32)
        _separate(self, _flatten_rows(rgb), planes)
        return np.stack(list(planes), axis=-1)


def jitter_rgb(planes: RGB, white: Matrix, gamut: Gamut, change: Matrix) -> RGB:
    """Return (3, y, x) pixels with their stains perturbed, in one pass that is fast enough for a loader.

    Each pixel's optical density gains the (3, 3) matrix `change` times that density. The effect fades to
    nothing for colours outside `gamut`.
    """
    planes = np.require(planes, np.uint8, ["C", "W"])
    result, table = np.empty_like(planes), density_table(white).astype(np.float32)
    _jitter(planes, table, _DENSITY_OF_LEVEL, gamut, tuple(map(triple, change)), result)
    return result


@compiled
def float16_bits(value: float) -> np.uint16:
    """Round `value` to a multiple of 1 / GRID, and return the bits of the nearest float16.

    The conversion is done by hand because Numba has no float16.
    """
    on_grid = np.float32(np.rint(np.float32(value) * np.float32(GRID)) * np.float32(1 / GRID))
    magnitude = np.int32(
        np.uint32(np.float32(abs(on_grid)).view(np.uint32) + np.uint32(0x1000)) >> np.uint32(13)
    )
    sign = np.int32(0x8000 if on_grid < 0 else 0)
    return np.uint16(sign | max(np.int32(magnitude - _EXPONENT_BIAS), np.int32(0)))


@compiled
def float16_value(bits: np.uint16) -> np.float32:
    """Return the number that a float16's bits encode. This is the inverse of `float16_bits`."""
    shifted = np.uint32((np.uint32(bits & 0x8000) << 16) | (np.uint32(bits & 0x7FFF) << 13))
    return np.uint32(shifted).view(np.float32) * np.float32(2.0**112)


def _flatten_rows(rgb: RGB) -> NDArray[np.uint8]:
    """Return (y, x, 3) pixels as a contiguous, writable (y, 3x) array, so that Numba compiles only once."""
    rows = np.ascontiguousarray(rgb, np.uint8).reshape(rgb.shape[0], 3 * rgb.shape[1])
    return rows if rows.flags.writeable else rows.copy()


@compiled
def _level_of(density: np.float32) -> np.uint8:
    """Return the 8-bit level 255 * 10^-density, by a cubic approximation that is within 0.03 of a level."""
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
def _recolour_compiled(self, density):  # type: ignore[no-untyped-def]
    """Give Numba the `recolour` function of the matcher's class, as compiled code cannot call methods."""
    return self.instance_class.recolour


@compiled
def _aligned_rows(rows: int, width: int) -> Float32:
    """Return an empty (rows, width) array that starts on a cache line, so that no vector straddles two."""
    spare = np.empty(rows * width + 16, np.float32)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + rows * width].reshape(rows, width)


@formula
def _look_up(kernel: Kernel, rows: RGB, y: int, left: int, densities: Float32) -> None:
    """Write the optical densities of row `y`, from column `left` on, into the (3, x) array `densities`.

    It indexes the arrays without slicing them, because each slice costs Numba an atomic reference count.
    """
    table, padding = kernel.table, kernel.padding
    for x in range(densities.shape[1]):
        offset = np.uint64(3 * (left + x))  # An unsigned index spares Numba its test for negative ones.
        densities[0, x] = table[0, rows[y, offset]]
        densities[1, x] = table[1, rows[y, offset + np.uint64(1)]]
        densities[2, x] = table[2, rows[y, offset + np.uint64(2)]]
    if padding >= 0:
        r, g, b = table[0, padding], table[1, padding], table[2, padding]
        for x in range(densities.shape[1]):
            red, green, blue = densities[0, x], densities[1, x], densities[2, x]
            scanned = np.float32((red < r) | (green < g) | (blue < b))
            densities[0, x], densities[1, x], densities[2, x] = red * scanned, green * scanned, blue * scanned


@formula
def _unmix(kernel: Kernel, channel: int, densities: Float32, amounts: Float32) -> None:
    """Write one concentration channel of a row of (3, x) `densities` into `amounts`."""
    red, green, blue = densities[0], densities[1], densities[2]
    (r, g, b), floor = kernel.unmix[channel], kernel.floors[channel]
    for x in range(len(amounts)):
        amounts[x] = max(r * red[x] + g * green[x] + b * blue[x], floor)


@compiled
def _separate(kernel: Kernel, rows: RGB, planes: Float32) -> None:
    densities = np.empty((3, planes.shape[2]), np.float32)
    for y in range(len(rows)):
        _look_up(kernel, rows, y, 0, densities)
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
    densities, amounts = _aligned_rows(3, width), _aligned_rows(1, width)[0]
    red, green, blue = densities[0], densities[1], densities[2]
    for y in range(len(rows)):
        _look_up(kernel, rows, y, left, densities)
        for channel in range(len(concentrations)):
            _unmix(kernel, channel, densities, amounts)
            stored = concentrations[channel, y]
            for x in range(width):
                stored[x] = float16_bits(amounts[x])
        if len(normalized):
            for x in range(width):
                red[x], green[x], blue[x] = _recolour(matcher, (red[x], green[x], blue[x]))
        for channel in range(len(normalized)):
            channel_densities, levels = densities[channel], normalized[channel, y]
            for x in range(width):
                levels[x] = _level_of(channel_densities[x])


@compiled
def _jitter(
    planes: RGB, table: Float32, density_of_level: Float32, gamut: Gamut, change: Pixel, result: RGB
) -> None:
    width = planes.shape[2]
    densities, unchanged = np.empty((3, width), np.float32), np.empty(width, np.float32)
    red, green, blue = densities[0], densities[1], densities[2]
    for y in range(planes.shape[1]):
        for channel in range(3):
            levels, looked_up, channel_table = planes[channel, y], densities[channel], table[channel]
            for x in range(width):
                looked_up[x] = channel_table[levels[x]]
        for x in range(width):
            density = red[x], green[x], blue[x]
            stained = np.float32(1) - foreignness(gamut, density)
            red[x] = dot(density, change[0]) * stained
            green[x] = dot(density, change[1]) * stained
            blue[x] = dot(density, change[2]) * stained
        for channel in range(3):
            levels, added, target = planes[channel, y], densities[channel], result[channel, y]
            for x in range(width):
                unchanged[x] = density_of_level[levels[x]]
            for x in range(width):
                target[x] = _level_of(unchanged[x] + added[x])
