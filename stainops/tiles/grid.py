"""The grid of tiles over a slide: its scale, its positions, and the mean of a coarse map under each tile."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stainops.digests import digest
from stainops.errors import UnreadableError
from stainops.formats.resampling import SCALE_TOLERANCE
from stainops.stains.density import Floats
from stainops.store.layout import Layout
from stainops.tiles.options import Tiling

_MAX_ENLARGEMENT = 4
_MAX_POSITIONS = 10_000_000
_OUTLIER_RATIO = 2.5  # A slide this many times coarser than the median must not set the scale of the others.
_SAME_MAGNIFICATION_RATIO = 1.25  # Scales within this ratio count as one magnification, such as 20x.

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular grid of square tiles over a slide. All lengths are in pixels of the stored level 0.

    Attributes:
        xs: The left edge of each column of tiles.
        ys: The top edge of each row of tiles.
        span: The side of a tile.
        width: The width of the slide.
        height: The height of the slide.
    """

    xs: Integers
    ys: Integers
    span: int
    width: int
    height: int

    @classmethod
    def over(cls, layout: Layout, mpp: float | None, tiling: Tiling) -> Self:
        """Return the grid that `tiling` asks for, on a slide of `mpp` µm per pixel.

        Every tile is wholly inside the slide, and on whole pixels of the level that it is read from.
        """
        scale = _downsample(mpp, tiling.mpp)
        unit = 2 ** level_for(scale, layout)
        side = max(round(tiling.size * scale / unit), 1)
        step = max((tiling.stride or tiling.size) * side / tiling.size, 1)
        counts = [max(int((n // unit - side) // step) + 1, 0) for n in (layout.width, layout.height)]
        if math.prod(counts) > _MAX_POSITIONS:
            raise UnreadableError(f"it would have over {_MAX_POSITIONS:,} tiles; give a longer --stride")
        xs, ys = (np.rint(np.arange(count) * step).astype(np.int64) * unit for count in counts)
        return cls(xs, ys, side * unit, layout.width, layout.height)

    def means(self, plane: Floats, cell: float | None = None) -> NDArray[np.float32]:
        """Return the mean of a coarse map under each tile, as a (rows, columns) array.

        `cell` is the side of the map's pixels, in level-0 pixels. Without it, the map is taken to cover the
        slide exactly.
        """
        down = _vertical_means(plane, self.ys, self.span, cell or self.height / plane.shape[0])
        return _vertical_means(down.T, self.xs, self.span, cell or self.width / plane.shape[1]).T


@dataclass(frozen=True, eq=False)
class TilePositions:
    """The positions and size of some tiles of one slide."""

    xy: NDArray[np.int32]
    """The (n, 2) top left corners, in pixels of the stored level 0."""
    span: int
    """The side of a tile, in pixels of the stored level 0."""
    size: int
    """The side in pixels to which a tile is resized."""

    @classmethod
    def from_table(cls, tiles: pa.Table, span: int, size: int) -> Self:
        return cls(np.column_stack([tiles["x"], tiles["y"]]).astype(np.int32), span, size)

    def digest(self, key: str) -> str:
        """Return a hash of these tiles and the slide's key. Its name, label and split do not affect it."""
        return digest(f"{key}/{self.span}/{self.size}/".encode() + self.xy.tobytes(), "sha256")[:32]


def common_scale(scales: Sequence[float]) -> float:
    """Return one scale for the tiles of all slides, in µm per pixel, given each slide's scale.

    It is the median scale of the coarsest magnification, ignoring outliers. A finer one would enlarge some
    slides' tiles, and a model could recognise their scanner by the blur.
    """
    limit = _OUTLIER_RATIO * statistics.median_high(scales)
    coarsest = max(scale for scale in scales if scale <= limit)
    return statistics.median_high(s for s in scales if coarsest / _SAME_MAGNIFICATION_RATIO <= s <= coarsest)


def cuts_alike(slide_mpp: float, size: int, first: float | None, second: float | None) -> bool:
    """Return whether two scales of tiles, in µm per pixel, give a slide tiles of the same span."""

    def span(tile_mpp: float | None) -> int | None:
        try:
            return round(size * _downsample(slide_mpp, tile_mpp))
        except UnreadableError:
            return None

    return span(first) == span(second)


def level_for(scale: float, layout: Layout) -> int:
    """Return the coarsest pyramid level whose pixels are at most `scale` times as wide as level 0's."""
    return min(max(math.floor(math.log2(scale)), 0), layout.levels - 1)


def _downsample(slide_mpp: float | None, tile_mpp: float | None) -> float:
    """Return the width of a tile's pixel in level-0 pixels, rounded to a power of two if it is near one."""
    if tile_mpp is None:
        return 1
    if slide_mpp is None:
        raise UnreadableError("its resolution is unknown; give its mpp in the table of `stainops run`")
    if slide_mpp > _MAX_ENLARGEMENT * tile_mpp:
        raise UnreadableError(
            f"its scale, {slide_mpp:.3g} µm a pixel, is over {_MAX_ENLARGEMENT} times coarser than --mpp"
        )
    nearest = 2.0 ** round(math.log2(tile_mpp / slide_mpp))
    return nearest if abs(slide_mpp * nearest / tile_mpp - 1) <= SCALE_TOLERANCE else tile_mpp / slide_mpp


def _vertical_means(plane: Floats, starts: Integers, span: int, cell: float) -> NDArray[np.float32]:
    """Return each column's mean over `span` level-0 pixels down from each start, as (starts, columns).

    A row of `plane` is `cell` level-0 pixels high. A row that is partly covered counts in proportion.
    """
    running = np.cumsum(plane, axis=0, dtype=np.float64)

    def total_above(edges: Integers) -> Floats:
        row = np.minimum(edges / cell, len(plane) - 1).astype(np.intp)
        return running[row] - plane[row] * (row + 1 - edges / cell)[:, None]

    return ((total_above(starts + span) - total_above(starts)) * (cell / span)).astype(np.float32)
