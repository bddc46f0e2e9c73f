"""Synthetic glandular tissue as stain concentrations: glands or tumour nests in fibrous stroma, with fat.

`tissue` composes the parts on a `_Canvas`, which draws in µm so that the same anatomy can be made at any
resolution. Collagen holds almost only eosin and dense chromatin almost only haematoxylin, as every method of
stain separation assumes.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops.stains.density import Floats

Plane = NDArray[np.float32]  # (y, x)
Points = NDArray[np.complexfloating]  # x + iy, in µm
Window = tuple[slice, slice]

_TEXTURE_SIDE = 1024
_TEXTURE_MPP = 0.25
_STAMP_PIXELS = 1 << 17  # This many pixels are drawn at a time, to stay in the CPU cache.

_GLAND_SPACING = 92
_NEST_SPACING = 120
_LINING = 17  # the height of a gland's epithelium
_FAT_CELL = 48
_FAR_DEPTH = -60  # the depth given to pixels that are far from every gland


def tissue(
    width: int, height: int, *, seed: int, mpp: float = 0.5, tumour: bool = False, glass: bool = True
) -> NDArray[np.float32]:
    """Return the (height, width, 2) concentrations of haematoxylin and eosin in a random tissue section.

    They are 0 on glass and never negative. A tumour has more and larger nuclei, in solid nests. If `glass` is
    false, tissue fills the frame.
    """
    canvas = _Canvas(width, height, mpp, np.random.default_rng(seed))
    inside, fatty = _section(canvas, glass)
    wobble = canvas.clouds(22)
    depth, flow = _glands(canvas, np.minimum(inside, -fatty), wobble, tumour)
    fibres = canvas.grain(canvas.x + 6 * wobble, flow + 0.8 * canvas.clouds(5), 12, 1.6)
    granules = canvas.grain(canvas.x + wobble, canvas.y - wobble, 1.2, 1.2)
    unevenness = canvas.clouds(70)

    collagen = (0.33 + 0.05 * unevenness + 0.075 * fibres + 0.03 * granules).clip(0.05)
    collagen *= 1 - 0.85 * _ramp(fibres + 0.4 * (unevenness + granules), -0.7, -2.1)  # clefts
    epithelium = _ramp(depth, -0.8, 0.8)
    cytoplasm = epithelium * (1 + 0.16 * granules + 0.06 * wobble).clip(0)
    if not tumour:
        cytoplasm *= _ramp(depth + granules, _LINING + 1.5, _LINING - 1.5) * (1 - depth / (3 * _LINING))
    collagen *= 1 - epithelium
    haematoxylin = 0.05 * collagen + 0.22 * cytoplasm
    eosin = collagen + 0.25 * cytoplasm

    fat = _fat(canvas, np.minimum(fatty, inside - 5), wobble)
    solid = _ramp(inside + fibres + 3 * wobble, 0, 1.5) * (1 - fat)
    kinds = [
        _tumour_cells(canvas, depth) if tumour else _lining_cells(canvas, depth),
        _fibroblasts(canvas, depth, flow),
        _lymphocytes(canvas, depth, unevenness, tumour),
    ]
    centres, axes, widths, densities = map(np.concatenate, zip(*kinds, strict=True))
    kept = canvas.at(solid, centres) > 0.9
    chromatin = canvas.ellipses(centres[kept], axes[kept], widths[kept], densities[kept])
    around_nuclei = solid * (1 - _ramp(chromatin, 0, 0.6))
    haematoxylin = haematoxylin * around_nuclei + chromatin * (1 - 0.2 * granules).clip(0.3)
    eosin = eosin * around_nuclei + 0.04 * chromatin
    return np.stack([haematoxylin, eosin], axis=-1)


def _ramp(values: Floats, low: float, high: float) -> Plane:
    """Map `low` to 0 and `high` to 1 linearly, and clip the result to that range."""
    return np.clip((values - low) / (high - low), 0, 1).astype(np.float32, copy=False)


@dataclass(frozen=True)
class _Canvas:
    """A grid of pixels with a random generator, and drawing operations that take lengths in µm."""

    width: int
    height: int
    mpp: float
    rng: np.random.Generator

    @property
    def x(self) -> Plane:
        """The (1, width) position of each column in µm."""
        return np.arange(self.width, dtype=np.float32)[None] * self.mpp

    @property
    def y(self) -> Plane:
        """The (height, 1) position of each row in µm."""
        return np.arange(self.height, dtype=np.float32)[:, None] * self.mpp

    @property
    def extent(self) -> tuple[float, float]:
        """The width and height in µm."""
        return self.width * self.mpp, self.height * self.mpp

    def blank(self, value: float = 0) -> Plane:
        return np.full((self.height, self.width), value, np.float32)

    def clouds(self, scale: float) -> Plane:
        """Return smooth noise of about unit variance, with features `scale` µm across."""
        width, height = (side / max(scale, self.mpp) for side in self.extent)
        knots = self.rng.standard_normal((int(height) + 4, int(width) + 4), np.float32)
        box = (1, 1, 1 + width, 1 + height)
        return np.array(
            Image.fromarray(knots).resize((self.width, self.height), Image.Resampling.BICUBIC, box)
        )

    def grain(self, along: Plane, across: Plane, length: float, thickness: float) -> Plane:
        """Return fine noise of unit variance, with grains of `length` by `thickness` µm.

        `along` and `across` give each pixel's position in the curved coordinates that the grains follow.
        """
        shifts = self.rng.integers(_TEXTURE_SIDE, size=2, dtype=np.int32)
        column, row = (
            ((coordinate / _TEXTURE_MPP).astype(np.int32) + shift) & (_TEXTURE_SIDE - 1)
            for coordinate, shift in zip((along, across), shifts, strict=True)
        )
        return _texture(length, thickness, self.mpp).take(row * _TEXTURE_SIDE + column)

    def scatter(self, spacing: float, jitter: float = 0.5) -> Points:
        """Return the points of a hexagonal grid, each moved at random by up to `jitter` times `spacing`."""
        width, height = self.extent
        rows = np.arange(-1, height / spacing / 0.87 + 1)[:, None]
        grid = (np.arange(-1, width / spacing + 1) + rows % 2 / 2 + 0.87j * rows).ravel()
        moves = self.rng.uniform(-jitter, jitter, (2, len(grid))) + self.rng.random((2, 1)) / 2
        return spacing * (grid + moves[0] + 1j * moves[1])

    def at(self, plane: Plane, points: Points) -> Plane:
        """Return a plane's values at `points`. A point outside the canvas gets the nearest edge's value."""
        rows = np.clip(points.imag / self.mpp, 0, self.height - 1).astype(int)
        return plane[rows, np.clip(points.real / self.mpp, 0, self.width - 1).astype(int)]

    def around(self, centre: complex, reach: float) -> tuple[Window, Plane, Plane]:
        """Return the window of pixels within `reach` µm of `centre`, and their x and y relative to it."""
        rows, columns = (
            slice(max(0, int((middle - reach) / self.mpp)), max(0, int((middle + reach) / self.mpp) + 1))
            for middle in (centre.imag, centre.real)
        )
        return (rows, columns), self.x[:, columns] - float(centre.real), self.y[rows] - float(centre.imag)

    def ellipses(self, centres: Points, axes: Points, widths: Floats, values: Floats) -> Plane:
        """Return a plane of soft-edged ellipses. Where they overlap, the highest of their `values` shows.

        `axes` are the long semi-axes as vectors, and `widths` the lengths of the short ones.
        """
        plane = self.blank()
        halves = np.ceil(np.abs(axes) / self.mpp + 1).astype(int)
        for half in np.unique(halves):
            steps = np.arange(-half, half + 1)
            same_size = np.flatnonzero(halves == half)
            for batch in np.array_split(same_size, 1 + len(same_size) * len(steps) ** 2 // _STAMP_PIXELS):
                centre = centres[batch, None, None] / self.mpp
                axis = (axes[batch, None, None] / self.mpp).astype(np.complex64)
                width = (widths[batch, None, None] / self.mpp).astype(np.float32)
                columns = (np.rint(centre.real).astype(int) + steps).clip(0, self.width - 1)
                rows = (np.rint(centre.imag).astype(int) + steps[:, None]).clip(0, self.height - 1)
                x, y = (columns - centre.real).astype(np.float32), (rows - centre.imag).astype(np.float32)
                along = (x * axis.real + y * axis.imag) / np.abs(axis) ** 2
                across = (y * axis.real - x * axis.imag) / (np.abs(axis) * width)
                cover = _ramp((1 - np.sqrt(along**2 + across**2)) * width, -0.7, 0.7)
                cover *= values[batch, None, None].astype(np.float32)
                np.maximum.at(plane.ravel(), (rows * self.width + columns).ravel(), cover.ravel())
        return plane


@cache
def _texture(length: float, thickness: float, mpp: float) -> Plane:
    """Return a square of blurred noise that repeats seamlessly and has no detail finer than a pixel."""
    along = np.fft.rfftfreq(_TEXTURE_SIDE, _TEXTURE_MPP)[None] * max(length, 1.5 * mpp)
    across = np.fft.fftfreq(_TEXTURE_SIDE, _TEXTURE_MPP)[:, None] * max(thickness, 1.5 * mpp)
    frequency = along**2 + across**2
    noise = np.random.default_rng(0).standard_normal((_TEXTURE_SIDE, _TEXTURE_SIDE))
    texture = np.fft.irfft2(np.fft.rfft2(noise) * np.exp(-2 * frequency) / np.sqrt(0.03 + frequency))
    return ((texture - texture.mean()) / texture.std()).astype(np.float32)


class _Nuclei(NamedTuple):
    """A set of elliptical nuclei, as the arguments of `_Canvas.ellipses`."""

    centres: Points
    axes: Points
    widths: NDArray[np.floating]
    densities: NDArray[np.floating]


def _section(canvas: _Canvas, glass: bool) -> tuple[Plane, Plane]:
    """Return how many µm each pixel lies inside the section, and inside the fatty region at one side."""
    width, height = canvas.extent
    size = min(width, height) / 2
    x, y = 2 * canvas.x / width - 1, 2 * canvas.y / height - 1
    lobes = canvas.clouds(size / 2).clip(-2, 2)
    side = np.exp(2j * np.pi * canvas.rng.random())
    fatty = size * (
        0.42 - 0.07 * lobes - np.sqrt((x - 0.75 * float(side.real)) ** 2 + (y - 0.75 * float(side.imag)) ** 2)
    )
    if not glass:
        return canvas.blank(np.inf), fatty - 0.1 * size
    return size * (0.82 + 0.06 * lobes - np.sqrt(x**2 + y**2)), fatty


def _glands(canvas: _Canvas, room: Plane, wobble: Plane, tumour: bool) -> tuple[Plane, Plane]:
    """Place glands or tumour nests where `room`, the distance in µm to fat or glass, allows them.

    Returns:
        The depth of each pixel inside a gland or nest, in µm and negative in the stroma, and a field whose
        contours the collagen fibres follow.
    """
    rng = canvas.rng
    spacing = _NEST_SPACING if tumour else _GLAND_SPACING
    depth = canvas.blank(_FAR_DEPTH)
    flow = canvas.y + 42 * canvas.clouds(190) + 2.6 * wobble
    centres = canvas.scatter(spacing, 0.22)
    for centre, clearance in zip(centres, canvas.at(room, centres), strict=True):
        radius = min(spacing * rng.uniform(0.25, 0.55 if tumour else 0.47), float(clearance) * 0.8)
        if radius < _LINING:
            continue
        stretch, turn = rng.uniform(1, 1.3), rng.uniform(0, np.pi)
        cos, sin = float(np.cos(turn)), float(np.sin(turn))
        window, x, y = canvas.around(centre, stretch * (radius + 35))
        distance = np.sqrt(((x * cos + y * sin) / stretch) ** 2 + ((y * cos - x * sin) * stretch) ** 2)
        gland = radius - distance + (6 if tumour else 3.2) * wobble[window]
        # Neighbours flatten each other, and leave a strand of stroma between them.
        depth[window] = np.minimum(np.maximum(depth[window], gland), np.abs(depth[window] - gland) / 2 - 3)
        flow[window] -= 0.6 * y * _ramp(distance, radius + 35, radius) ** 2  # Fibres curve around the gland.
    return depth, flow


def _fat(canvas: _Canvas, fatty: Plane, wobble: Plane) -> Plane:
    """Return a plane that is 1 inside fat cells, which are empty and press on each other like bubbles."""
    strongest, total = canvas.blank(), canvas.blank(1)
    centres = canvas.scatter(_FAT_CELL, 0.27)
    for centre in centres[canvas.at(fatty, centres) > _FAT_CELL / 4]:
        radius = _FAT_CELL * canvas.rng.uniform(0.58, 0.72)
        window, x, y = canvas.around(centre, radius + 8)
        pressure = np.exp((radius - np.sqrt((x + wobble[window]) ** 2 + (y - wobble[window]) ** 2)) / 2)
        np.maximum(strongest[window], pressure, out=strongest[window])
        total[window] += pressure
    return _ramp(strongest / total, 0.56, 0.74)


def _gradient_direction(canvas: _Canvas, plane: Plane, points: Points) -> Points:
    """Return the unit vector along which a plane rises fastest at each point."""
    east, south = (canvas.at(plane, points + step) - canvas.at(plane, points - step) for step in (2, 2j))
    return np.exp(1j * np.arctan2(south, east))


def _nuclei(
    canvas: _Canvas,
    centres: Points,
    heading: Points,
    length: float,
    width: float,
    density: float,
    spread: float,
) -> _Nuclei:
    """Return nuclei at `centres`, with random variation around these semi-axes and this density.

    `heading` is the direction of each long axis, and `spread` the relative standard deviation of size.
    """
    size, shape, turn, shade = canvas.rng.standard_normal((4, len(centres))).clip(-2.2, 2.2)
    scale = np.exp(spread * size)
    widths = width * scale
    lengths = np.maximum(length * scale * np.exp(0.1 * shape), widths)
    return _Nuclei(centres, lengths * heading * np.exp(0.2j * turn), widths, density * np.exp(0.15 * shade))


def _lining_cells(canvas: _Canvas, depth: Plane) -> _Nuclei:
    """Return a row of nuclei along the base of each gland, pointing at its lumen."""
    points = canvas.scatter(5.8, 0.2)
    points = points[np.abs(canvas.at(depth, points) - 6) < 3]
    inward = _gradient_direction(canvas, depth, points)
    points += 0.6 * inward * (5.5 - canvas.at(depth, points))
    return _nuclei(canvas, points, inward, 3.5, 2.2, 0.95, 0.1)


def _tumour_cells(canvas: _Canvas, depth: Plane) -> _Nuclei:
    """Return large, randomly oriented nuclei that fill the tumour nests."""
    points = canvas.scatter(11, 0.3)
    points = points[canvas.at(depth, points) > 3]
    heading = np.exp(2j * np.pi * canvas.rng.random(len(points)))
    return _nuclei(canvas, points, heading, 4.6, 3.5, 0.88, 0.17)


def _fibroblasts(canvas: _Canvas, depth: Plane, flow: Plane) -> _Nuclei:
    """Return thin nuclei in the stroma, aligned with its collagen fibres."""
    points = canvas.scatter(24)
    points = points[canvas.at(depth, points) < -2]
    return _nuclei(canvas, points, 1j * _gradient_direction(canvas, flow, points), 5.2, 1.3, 0.9, 0.2)


def _lymphocytes(canvas: _Canvas, depth: Plane, unevenness: Plane, tumour: bool) -> _Nuclei:
    """Return small, dark, round nuclei, which gather in loose collagen and more so in a tumour."""
    points = canvas.scatter(7, 0.35)
    chance = 0.015 + 0.7 * _ramp(-canvas.at(unevenness, points), 0.5 if tumour else 0.9, 2.2)
    points = points[(canvas.at(depth, points) < -3) & (canvas.rng.random(len(points)) < chance)]
    return _nuclei(canvas, points, np.ones_like(points), 2.5, 2.2, 1.25, 0.1)
