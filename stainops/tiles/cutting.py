"""Choose and score one slide's tiles. The index and the `Preprocessor` both do it here.

The tiles of a dataset of whole slides: a grid over each, at one scale for all.

A map of a slide's focus, measured once at a bounded number of places and kept for every later index.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import ndimage

from stainops.digests import digest
from stainops.errors import MissingError, some
from stainops.formats.resampling import NEAR_ENOUGH
from stainops.notices import notify
from stainops.slides.masks.morphology import block_max
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.verdict import FOCUS_MPP, sharpness
from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels, SourcePixels
from stainops.store.layout import CHUNK, Cell
from stainops.store.masks import MaskFractions, read_masks
from stainops.store.tables import SlideRow
from stainops.tiles.grid import Grid, common_scale, level_for
from stainops.tiles.index import SCHEMA, within
from stainops.tiles.options import TileOptions, Tiling
from stainops.tiles.targets import Target

_DECIMALS = 3  # of a score: more would only make the file larger


def cut(
    slide: SourcePixels, shares: MaskFractions, tiling: Tiling, focus_file: Location | None = None
) -> tuple[pa.Table, int]:
    """The x, y and scores of the tiles, row by row, and their span."""
    grid = Grid.of(slide.layout, slide.record.mpp, tiling)
    tissue, excluded = (grid.means(plane).round(_DECIMALS) for plane in (shares.section, shares.excluded))
    rows, columns = chosen = np.nonzero((tissue.clip(0) >= np.float32(tiling.min_tissue)) & (excluded <= 0))
    planes = {
        "tissue": shares.section,
        "pen": shares.ink,
        "folds": shares.folds,
        "artefacts": shares.artefacts,
        "fat": shares.fat,
        "faint": (shares.section - shares.tissue - shares.fat - (shares.artefacts - shares.ink)).clip(0),
    }
    scores = {name: score(grid.means(plane)[chosen]) for name, plane in planes.items()}
    samples = tiling.focus_samples if len(rows) else 0
    scores["sharpness"] = score(tile_sharpness(slide, shares.section, grid, samples, focus_file)[chosen])
    return pa.table({"x": grid.xs[columns], "y": grid.ys[rows], **scores}).filter(within(tiling)), grid.span


def score(values: Floats) -> pa.Array:
    """NaN becomes null."""
    return pa.array(values.clip(0, 1).round(_DECIMALS), from_pandas=True)


class SlideCutter:
    schema = SCHEMA
    examples: Sequence[SlideRow] = ()

    def __init__(self, dataset: Dataset, rows: Sequence[SlideRow], options: TileOptions) -> None:
        """`rows` are the usable slides."""
        self._dataset, self._asked = dataset, options
        self.options = options.replace(mpp=options.mpp or _scale(rows))
        """As they apply."""

    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        """The columns that differ between a slide's tiles, and their span."""
        key, tiling = slide.record.key, self.options if slide.record.mpp else self._asked
        return cut(
            slide, read_masks(self._dataset.ledger.slide(key)), tiling, self._dataset.ledger.focus(key)
        )


def _scale(rows: Sequence[SlideRow]) -> float | None:
    if not (scales := [row.mpp for row in rows if row.mpp]):
        return None
    scale = common_scale(scales)
    if any(abs(own / scale - 1) > NEAR_ENOUGH for own in scales):
        notify(
            f"the slides range from {min(scales):.3g} to {max(scales):.3g} µm a pixel, so all tiles are cut "
            f"at {scale:.3g}; give --mpp for another scale"
        )
    if unknown := [row.slide_id for row in rows if not row.mpp]:
        notify(
            f"{len(unknown)} slides ({some(unknown)}) are of unknown scale, and are cut as they are; "
            "give their mpp in the table of `stainops run`"
        )
    return scale


_LEAST_TISSUE = 0.05  # of a chunk, for its sharpness to mean something
_LEAST_SIDE = 32


def tile_sharpness(
    slide: SourcePixels, tissue: Floats, grid: Grid, samples: int, kept: Location | None
) -> NDArray[np.float32]:
    """(rows, columns) sharpness of the tissue under each tile; NaN if nothing was measured."""
    mpp = slide.record.mpp
    level = level_for(math.sqrt(2) * FOCUS_MPP / mpp, slide.layout) if mpp else 0
    cell = CHUNK << level
    rows, columns = slide.layout.kept_at(level).shape
    chunks = Grid(np.arange(columns) * cell, np.arange(rows) * cell, cell, grid.width, grid.height)
    weights = chunks.means(tissue).clip(0)
    focus = _focus_map(slide, level, _spread_out(weights, samples), kept)
    if np.isnan(focus).all():
        return np.full((len(grid.ys), len(grid.xs)), np.nan, np.float32)
    nearest = ndimage.distance_transform_edt(np.isnan(focus), return_distances=False, return_indices=True)
    weights += 1e-3  # so that a tile of glass takes its neighbours' value
    return grid.means(focus[tuple(nearest)] * weights, cell) / grid.means(weights, cell)


def _spread_out(tissue: Floats, samples: int) -> list[Cell]:
    """Every chunk with tissue or, if they are too many, the fullest of each square of chunks."""
    if not samples:
        return []
    side = 1
    while np.count_nonzero(block_max(tissue, side) >= _LEAST_TISSUE) > samples:
        side += 1
    cells = []
    for top, left in side * np.argwhere(block_max(tissue, side) >= _LEAST_TISSUE):
        square = tissue[top : top + side, left : left + side]
        row, column = np.unravel_index(square.argmax(), square.shape)
        cells.append((int(top + row), int(left + column)))
    return cells


def _focus_map(slide: SourcePixels, level: int, cells: list[Cell], kept: Location | None) -> Floats:
    """The sharpness of these chunks, and NaN for the others."""
    focus = np.full(slide.layout.kept_at(level).shape, np.nan, np.float32)
    if not cells:
        return focus
    key = bytes.fromhex(digest((slide.record.fitted_version, level, cells), "sha256"))
    with suppress(MissingError, ValueError):
        if kept and (content := kept.read()).startswith(key):
            focus[tuple(np.transpose(cells))] = np.frombuffer(content[-4 * len(cells) :], "<f4")
            return focus

    def measure(cell: Cell) -> float:
        rgb = slide.read("normalized", level, slide.layout.box(level, cell)).transpose(1, 2, 0)
        return sharpness(rgb, tissue_mask(rgb, 255)) if min(rgb.shape[:2]) >= _LEAST_SIDE else math.nan

    measured = np.array(slide.each("normalized", measure, cells), np.float32)
    focus[tuple(np.transpose(cells))] = measured
    if kept:
        kept.write(key, measured.astype("<f4").tobytes())  # np.load is not safe in threads on Python 3.11
    return focus
