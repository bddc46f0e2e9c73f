"""Drawing in micrometres, so that the same anatomy can be made at any resolution."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops.stains.density import Floats

Plane = NDArray[np.float32]  # (y, x)
Points = NDArray[np.complexfloating]  # x + iy, in µm
Window = tuple[slice, slice]

_TEXTURE_SIDE = 1024
_TEXTURE_MPP = 0.25
_STAMP_PIXELS = 1 << 17  # drawn at a time, to stay in the cache


def ramp(values: Floats, low: float, high: float) -> Plane:
    """0 at `low` and 1 at `high`, level beyond them."""
    return np.clip((values - low) / (high - low), 0, 1).astype(np.float32, copy=False)


@dataclass(frozen=True)
class Canvas:
    """A frame of pixels, and the random numbers that fill it."""

    width: int
    height: int
    mpp: float
    rng: np.random.Generator

    @property
    def x(self) -> Plane:
        return np.arange(self.width, dtype=np.float32)[None] * self.mpp

    @property
    def y(self) -> Plane:
        return np.arange(self.height, dtype=np.float32)[:, None] * self.mpp

    @property
    def extent(self) -> tuple[float, float]:
        return self.width * self.mpp, self.height * self.mpp

    def blank(self, value: float = 0) -> Plane:
        return np.full((self.height, self.width), value, np.float32)

    def clouds(self, scale: float) -> Plane:
        """Smooth noise of about unit variance, with features `scale` µm across."""
        width, height = (side / max(scale, self.mpp) for side in self.extent)
        knots = self.rng.standard_normal((int(height) + 4, int(width) + 4), np.float32)
        box = (1, 1, 1 + width, 1 + height)
        return np.array(
            Image.fromarray(knots).resize((self.width, self.height), Image.Resampling.BICUBIC, box)
        )

    def grain(self, along: Plane, across: Plane, length: float, thickness: float) -> Plane:
        """Fine noise of unit variance in curved coordinates, with grains `length` by `thickness` µm."""
        shifts = self.rng.integers(_TEXTURE_SIDE, size=2, dtype=np.int32)
        column, row = (
            ((coordinate / _TEXTURE_MPP).astype(np.int32) + shift) & (_TEXTURE_SIDE - 1)
            for coordinate, shift in zip((along, across), shifts, strict=True)
        )
        return _texture(length, thickness, self.mpp).take(row * _TEXTURE_SIDE + column)

    def scatter(self, spacing: float, jitter: float = 0.5) -> Points:
        """Points of a honeycomb, each moved by up to `jitter` of the spacing."""
        width, height = self.extent
        rows = np.arange(-1, height / spacing / 0.87 + 1)[:, None]
        grid = (np.arange(-1, width / spacing + 1) + rows % 2 / 2 + 0.87j * rows).ravel()
        moves = self.rng.uniform(-jitter, jitter, (2, len(grid))) + self.rng.random((2, 1)) / 2
        return spacing * (grid + moves[0] + 1j * moves[1])

    def at(self, plane: Plane, points: Points) -> Plane:
        """A plane's values at points, or at the nearest edge for those outside."""
        rows = np.clip(points.imag / self.mpp, 0, self.height - 1).astype(int)
        return plane[rows, np.clip(points.real / self.mpp, 0, self.width - 1).astype(int)]

    def around(self, centre: complex, reach: float) -> tuple[Window, Plane, Plane]:
        """The pixels within `reach` of a point, and their x and y as seen from it."""
        rows, columns = (
            slice(max(0, int((middle - reach) / self.mpp)), max(0, int((middle + reach) / self.mpp) + 1))
            for middle in (centre.imag, centre.real)
        )
        return (rows, columns), self.x[:, columns] - float(centre.real), self.y[rows] - float(centre.imag)

    def ellipses(self, centres: Points, axes: Points, widths: Floats, values: Floats) -> Plane:
        """Soft-edged ellipses, by long semi-axis (a vector) and short semi-axis. The highest value shows."""
        plane = self.blank()
        halves = np.ceil(np.abs(axes) / self.mpp + 1).astype(int)
        for half in np.unique(halves):
            steps = np.arange(-half, half + 1)
            alike = np.flatnonzero(halves == half)
            for batch in np.array_split(alike, 1 + len(alike) * len(steps) ** 2 // _STAMP_PIXELS):
                centre = centres[batch, None, None] / self.mpp
                axis = (axes[batch, None, None] / self.mpp).astype(np.complex64)
                width = (widths[batch, None, None] / self.mpp).astype(np.float32)
                columns = (np.rint(centre.real).astype(int) + steps).clip(0, self.width - 1)
                rows = (np.rint(centre.imag).astype(int) + steps[:, None]).clip(0, self.height - 1)
                x, y = (columns - centre.real).astype(np.float32), (rows - centre.imag).astype(np.float32)
                along = (x * axis.real + y * axis.imag) / np.abs(axis) ** 2
                across = (y * axis.real - x * axis.imag) / (np.abs(axis) * width)
                cover = ramp((1 - np.sqrt(along**2 + across**2)) * width, -0.7, 0.7)
                cover *= values[batch, None, None].astype(np.float32)
                np.maximum.at(plane.ravel(), (rows * self.width + columns).ravel(), cover.ravel())
        return plane


@cache
def _texture(length: float, thickness: float, mpp: float) -> Plane:
    """A square of blurred noise that tiles. It holds no detail finer than a pixel."""
    along = np.fft.rfftfreq(_TEXTURE_SIDE, _TEXTURE_MPP)[None] * max(length, 1.5 * mpp)
    across = np.fft.fftfreq(_TEXTURE_SIDE, _TEXTURE_MPP)[:, None] * max(thickness, 1.5 * mpp)
    frequency = along**2 + across**2
    noise = np.random.default_rng(0).standard_normal((_TEXTURE_SIDE, _TEXTURE_SIDE))
    texture = np.fft.irfft2(np.fft.rfft2(noise) * np.exp(-2 * frequency) / np.sqrt(0.03 + frequency))
    return ((texture - texture.mean()) / texture.std()).astype(np.float32)
