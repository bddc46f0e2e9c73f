"""A map of a slide's focus, measured once at a bounded number of places and kept for every later index."""

import hashlib
import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from stainops.errors import MissingError
from stainops.slides.masks import tissue_mask
from stainops.slides.morphology import block_max
from stainops.slides.verdict import FOCUS_MPP, sharpness
from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.layout import CHUNK, Cell
from stainops.training.grid import Grid, level_for
from stainops.training.reading import SourcePixels
from stainops.training.table import LEDGER

_LEAST_TISSUE = 0.05  # of a chunk, for its sharpness to mean something
_LEAST_SIDE = 32


def focus_file(dataset: Dataset, key: str) -> Location:
    """Outside the slide's own ledger, which a run may be erasing."""
    return dataset.root / f"{LEDGER}/focus/{dataset.ledger(key).name}"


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
    key = hashlib.sha256(repr((slide.record.fitted_version, level, cells)).encode()).digest()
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
