"""Drawing in micrometres, so that the same anatomy can be made at any resolution.

Glandular tissue as stain concentrations: glands or tumour nests in fibrous stroma, with fat.

Lengths are in µm. Collagen holds almost only eosin and dense chromatin almost only haematoxylin, as
every method of stain separation assumes.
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


_GLAND_SPACING = 92
_NEST_SPACING = 120
_LINING = 17  # the height of a gland's epithelium
_FAT_CELL = 48
_FAR = -60  # the depth of whatever is near no gland


class _Nuclei(NamedTuple):
    centres: Points
    axes: Points
    widths: NDArray[np.floating]
    densities: NDArray[np.floating]


class _Glands(NamedTuple):
    depth: Plane
    """How far inside a gland or nest each pixel is; negative in the stroma."""
    flow: Plane
    """Constant along a collagen fibre."""


def tissue(
    width: int, height: int, *, seed: int, mpp: float = 0.5, tumour: bool = False, glass: bool = True
) -> NDArray[np.float32]:
    """(y, x, 2) concentrations of haematoxylin and eosin. They are 0 on glass and never negative.

    A tumour has more and larger nuclei, in solid nests. With `glass` false, tissue fills the frame.
    """
    canvas = Canvas(width, height, mpp, np.random.default_rng(seed))
    inside, fatty = _section(canvas, glass)
    wobble = canvas.clouds(22)
    depth, flow = _glands(canvas, np.minimum(inside, -fatty), wobble, tumour)
    fibres = canvas.grain(canvas.x + 6 * wobble, flow + 0.8 * canvas.clouds(5), 12, 1.6)
    granules = canvas.grain(canvas.x + wobble, canvas.y - wobble, 1.2, 1.2)
    unevenness = canvas.clouds(70)

    collagen = (0.33 + 0.05 * unevenness + 0.075 * fibres + 0.03 * granules).clip(0.05)
    collagen *= 1 - 0.85 * ramp(fibres + 0.4 * (unevenness + granules), -0.7, -2.1)  # clefts
    epithelium = ramp(depth, -0.8, 0.8)
    cytoplasm = epithelium * (1 + 0.16 * granules + 0.06 * wobble).clip(0)
    if not tumour:
        cytoplasm *= ramp(depth + granules, _LINING + 1.5, _LINING - 1.5) * (1 - depth / (3 * _LINING))
    collagen *= 1 - epithelium
    haematoxylin = 0.05 * collagen + 0.22 * cytoplasm
    eosin = collagen + 0.25 * cytoplasm

    solid = ramp(inside + fibres + 3 * wobble, 0, 1.5) * (
        1 - _fat(canvas, np.minimum(fatty, inside - 5), wobble)
    )
    kinds = [
        _tumour_cells(canvas, depth) if tumour else _lining_cells(canvas, depth),
        _fibroblasts(canvas, depth, flow),
        _lymphocytes(canvas, depth, unevenness, tumour),
    ]
    centres, axes, widths, densities = map(np.concatenate, zip(*kinds, strict=True))
    kept = canvas.at(solid, centres) > 0.9
    chromatin = canvas.ellipses(centres[kept], axes[kept], widths[kept], densities[kept])
    around_nuclei = solid * (1 - ramp(chromatin, 0, 0.6))
    haematoxylin = haematoxylin * around_nuclei + chromatin * (1 - 0.2 * granules).clip(0.3)
    eosin = eosin * around_nuclei + 0.04 * chromatin
    return np.stack([haematoxylin, eosin], axis=-1)


def _section(canvas: Canvas, glass: bool) -> tuple[Plane, Plane]:
    """How far each pixel is inside the section, and inside the fat at one side of it."""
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


def _glands(canvas: Canvas, room: Plane, wobble: Plane, tumour: bool) -> _Glands:
    rng = canvas.rng
    spacing = _NEST_SPACING if tumour else _GLAND_SPACING
    depth = canvas.blank(_FAR)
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
        own = radius - distance + (6 if tumour else 3.2) * wobble[window]
        # Neighbours flatten each other, and leave a strand of stroma between them.
        depth[window] = np.minimum(np.maximum(depth[window], own), np.abs(depth[window] - own) / 2 - 3)
        flow[window] -= 0.6 * y * ramp(distance, radius + 35, radius) ** 2  # fibres part around it
    return _Glands(depth, flow)


def _fat(canvas: Canvas, fatty: Plane, wobble: Plane) -> Plane:
    """1 inside fat cells, which processing leaves empty. They press on each other as bubbles do."""
    strongest, total = canvas.blank(), canvas.blank(1)
    centres = canvas.scatter(_FAT_CELL, 0.27)
    for centre in centres[canvas.at(fatty, centres) > _FAT_CELL / 4]:
        radius = _FAT_CELL * canvas.rng.uniform(0.58, 0.72)
        window, x, y = canvas.around(centre, radius + 8)
        pressure = np.exp((radius - np.sqrt((x + wobble[window]) ** 2 + (y - wobble[window]) ** 2)) / 2)
        np.maximum(strongest[window], pressure, out=strongest[window])
        total[window] += pressure
    return ramp(strongest / total, 0.56, 0.74)


def _uphill(canvas: Canvas, plane: Plane, points: Points) -> Points:
    """The unit vector along which a plane rises fastest, at each point."""
    east, south = (canvas.at(plane, points + step) - canvas.at(plane, points - step) for step in (2, 2j))
    return np.exp(1j * np.arctan2(south, east))


def _nuclei(
    canvas: Canvas,
    centres: Points,
    heading: Points,
    length: float,
    width: float,
    density: float,
    spread: float,
) -> _Nuclei:
    """Nuclei of about these semi-axes and density, whose size varies by the share `spread`."""
    size, shape, turn, shade = canvas.rng.standard_normal((4, len(centres))).clip(-2.2, 2.2)
    scale = np.exp(spread * size)
    widths = width * scale
    lengths = np.maximum(length * scale * np.exp(0.1 * shape), widths)
    return _Nuclei(centres, lengths * heading * np.exp(0.2j * turn), widths, density * np.exp(0.15 * shade))


def _lining_cells(canvas: Canvas, depth: Plane) -> _Nuclei:
    """A row of nuclei at the base of each gland, pointing at its lumen."""
    points = canvas.scatter(5.8, 0.2)
    points = points[np.abs(canvas.at(depth, points) - 6) < 3]
    inward = _uphill(canvas, depth, points)
    points += 0.6 * inward * (5.5 - canvas.at(depth, points))
    return _nuclei(canvas, points, inward, 3.5, 2.2, 0.95, 0.1)


def _tumour_cells(canvas: Canvas, depth: Plane) -> _Nuclei:
    points = canvas.scatter(11, 0.3)
    points = points[canvas.at(depth, points) > 3]
    heading = np.exp(2j * np.pi * canvas.rng.random(len(points)))
    return _nuclei(canvas, points, heading, 4.6, 3.5, 0.88, 0.17)


def _fibroblasts(canvas: Canvas, depth: Plane, flow: Plane) -> _Nuclei:
    points = canvas.scatter(24)
    points = points[canvas.at(depth, points) < -2]
    return _nuclei(canvas, points, 1j * _uphill(canvas, flow, points), 5.2, 1.3, 0.9, 0.2)


def _lymphocytes(canvas: Canvas, depth: Plane, unevenness: Plane, tumour: bool) -> _Nuclei:
    """Small, dark and round. They gather where the collagen is loose, and more so near a tumour."""
    points = canvas.scatter(7, 0.35)
    chance = 0.015 + 0.7 * ramp(-canvas.at(unevenness, points), 0.5 if tumour else 0.9, 2.2)
    points = points[(canvas.at(depth, points) < -3) & (canvas.rng.random(len(points)) < chance)]
    return _nuclei(canvas, points, np.ones_like(points), 2.5, 2.2, 1.25, 0.1)
