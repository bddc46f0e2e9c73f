"""Where a slide's tiles lie, and the mean of a coarse map under each."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stainops.errors import UnreadableError
from stainops.formats.resampling import NEAR_ENOUGH
from stainops.stains.density import Floats
from stainops.store.layout import Layout
from stainops.tiles.options import Tiling

MAX_TILE_ENLARGEMENT = 4
MAX_POSITIONS = 10_000_000

_USUAL_RANGE = 2.5  # times the median scale: beyond it a slide is an outlier, and drags no others along
_ONE_MAGNIFICATION = 1.25

Integers = NDArray[np.int64]


def common_scale(scales: Sequence[float]) -> float:
    """The coarsest magnification among the slides, as an enlarged tile's blur gives its scanner away."""
    limit = _USUAL_RANGE * statistics.median_high(scales)
    coarsest = max(scale for scale in scales if scale <= limit)
    return statistics.median_high(s for s in scales if coarsest / _ONE_MAGNIFICATION <= s <= coarsest)


def level_for(scale: float, layout: Layout) -> int:
    """The coarsest level that is fine enough for pixels `scale` times as wide as level 0's."""
    return min(max(math.floor(math.log2(scale)), 0), layout.levels - 1)


@dataclass(frozen=True, eq=False)
class Grid:
    """Tiles that lie wholly in the slide, each on whole pixels of the level that it is read from.

    All lengths are in pixels of the stored level 0.
    """

    xs: Integers
    ys: Integers
    span: int
    width: int
    height: int

    @classmethod
    def of(cls, layout: Layout, mpp: float | None, options: Tiling) -> Self:
        scale = _scale(mpp, options.mpp)
        unit = 2 ** level_for(scale, layout)
        side = max(round(options.size * scale / unit), 1)
        step = max((options.stride or options.size) * side / options.size, 1)
        counts = [max(int((n // unit - side) // step) + 1, 0) for n in (layout.width, layout.height)]
        if math.prod(counts) > MAX_POSITIONS:
            raise UnreadableError(f"it would have over {MAX_POSITIONS:,} tiles; give a longer --stride")
        xs, ys = (np.rint(np.arange(count) * step).astype(np.int64) * unit for count in counts)
        return cls(xs, ys, side * unit, layout.width, layout.height)

    def means(self, plane: Floats, cell: float | None = None) -> NDArray[np.float32]:
        """(rows, columns) means of a map whose cells are `cell` wide, or else span the slide exactly."""
        down = _means_down(plane, self.ys, self.span, cell or self.height / plane.shape[0])
        return _means_down(down.T, self.xs, self.span, cell or self.width / plane.shape[1]).T


def _scale(stored: float | None, wanted: float | None) -> float:
    if wanted is None:
        return 1
    if stored is None:
        raise UnreadableError("its resolution is unknown; give its mpp")
    if stored > MAX_TILE_ENLARGEMENT * wanted:
        raise UnreadableError(f"its {stored:.3g} µm are over {MAX_TILE_ENLARGEMENT} times coarser than --mpp")
    nearest = 2.0 ** round(math.log2(wanted / stored))
    return nearest if abs(stored * nearest / wanted - 1) <= NEAR_ENOUGH else wanted / stored


def _means_down(plane: Floats, starts: Integers, span: int, cell: float) -> NDArray[np.float32]:
    """A row that is partly covered counts in proportion."""
    running = np.cumsum(plane, axis=0, dtype=np.float64)

    def total_above(edges: Integers) -> Floats:
        row = np.minimum(edges / cell, len(plane) - 1).astype(np.intp)
        return running[row] - plane[row] * (row + 1 - edges / cell)[:, None]

    return ((total_above(starts + span) - total_above(starts)) * (cell / span)).astype(np.float32)
