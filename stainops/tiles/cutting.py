"""Cut whole slides into tiles, and score each tile.

`Cutter` is the interface that the indexer uses, and `SlideCutter` implements it for whole slides. The work is
done by `cut_slide`, which the `Preprocessor` calls too, so a new slide gets the tiles that it would have had
in the index.

All scores but sharpness come from the slide's masks. Sharpness needs pixels, so it is measured on a limited
number of chunks and cached for later indexes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import ndimage

from stainops.digests import digest
from stainops.errors import MissingError, counted
from stainops.formats.resampling import SCALE_TOLERANCE
from stainops.notices import notify
from stainops.slides.masks.morphology import block_max
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.verdict import FOCUS_MPP, sharpness
from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.reading import ReadableImage, SlidePixels, SourcePixels
from stainops.store.layout import CHUNK, Cell
from stainops.store.masks import MaskFractions, read_masks
from stainops.store.tables import SlideRow
from stainops.tiles.grid import Grid, common_scale, level_for
from stainops.tiles.index import SCHEMA
from stainops.tiles.options import TileOptions, Tiling
from stainops.tiles.targets import Target

_DECIMALS = 3  # Scores are rounded, because more digits would only make the file larger.
_MIN_CHUNK_TISSUE = 0.05  # Sharpness means nothing in a chunk with a smaller share of tissue.
_MIN_CHUNK_SIDE = 32


class Cutter(ABC):
    """The interface through which the indexer gets each slide's tiles, whatever the kind of dataset.

    A cutter is built from the dataset, its usable slides and the user's options.
    """

    options: TileOptions
    """The options in effect, including the size and scale that the cutter chose."""
    schema: pa.Schema = SCHEMA
    """The columns of the index."""
    target_variants: Sequence[SlideRow] = ()
    """Copies of a slide's row, one for each target value that its tiles have independently of the slide.

    They help to tell the kind of the target and to balance the splits.
    """

    @abstractmethod
    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        """Return a slide's tiles, and their side in level-0 pixels. Several threads may call this at once.

        The table has only those columns of the index that vary from tile to tile. The indexer applies
        the limits on their scores.
        """


class SlideCutter(Cutter):
    """The cutter for a dataset of whole slides. It lays a grid over each slide, at one scale for all."""

    def __init__(self, dataset: Dataset, usable: Sequence[SlideRow], options: TileOptions) -> None:
        self._ledger, self._requested = dataset.ledger, options
        self.options = options.replace(mpp=options.mpp or _choose_scale(usable))

    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        # A slide of unknown scale is cut at its stored resolution, unless the user asked for a scale.
        tiling = self.options if slide.record.mpp else self._requested
        key = slide.record.key
        return cut_slide(slide, read_masks(self._ledger.slide(key)), tiling, self._ledger.focus(key))


def cut_slide(
    slide: SourcePixels, masks: MaskFractions, tiling: Tiling, focus_cache: Location | None = None
) -> tuple[pa.Table, int]:
    """Return a slide's tiles that have enough tissue for `tiling`, and their side in level-0 pixels.

    The table has each tile's x, y and scores, in reading order. Tiles that touch a region excluded in review
    are left out, and the caller applies the other limits. `focus_cache` is a file that keeps the measured
    sharpness for the next call.
    """
    grid = Grid.over(slide.layout, slide.record.mpp, tiling)
    tissue, excluded = (grid.means(plane).round(_DECIMALS) for plane in (masks.section, masks.excluded))
    rows, columns = chosen = np.nonzero((tissue.clip(0) >= np.float32(tiling.min_tissue)) & (excluded <= 0))
    planes = {
        "tissue": masks.section,
        "pen": masks.ink,
        "folds": masks.folds,
        "artefacts": masks.artefacts,
        "fat": masks.fat,
        "faint": (masks.section - masks.tissue - masks.fat - (masks.artefacts - masks.ink)).clip(0),
    }
    scores = {name: score_column(grid.means(plane)[chosen]) for name, plane in planes.items()}
    samples = tiling.focus_samples if len(rows) else 0
    focus = _tile_sharpness(slide, masks.section, grid, samples, focus_cache)
    scores["sharpness"] = score_column(focus[chosen])
    tiles = pa.table({"x": grid.xs[columns], "y": grid.ys[rows], **scores})
    return tiles, grid.span


def score_column(values: Floats) -> pa.Array:
    """Return scores as a column of the index: clipped to [0, 1] and rounded, with null for NaN."""
    return pa.array(values.clip(0, 1).round(_DECIMALS), from_pandas=True)


def _choose_scale(rows: Sequence[SlideRow]) -> float | None:
    """Return the µm per pixel at which to cut all slides, or None if no slide's scale is known."""
    if not (scales := [row.mpp for row in rows if row.mpp]):
        return None
    scale = common_scale(scales)
    if any(abs(mpp / scale - 1) > SCALE_TOLERANCE for mpp in scales):
        notify(
            f"the slides range from {min(scales):.3g} to {max(scales):.3g} µm a pixel, so all tiles are cut "
            f"at {scale:.3g}; give --mpp for another scale"
        )
    if unknown := [row.slide_id for row in rows if not row.mpp]:
        notify(
            f"{counted(unknown, 'slides')} are of unknown scale, and are cut as they are; "
            "give their mpp in the table of `stainops run`"
        )
    return scale


def _tile_sharpness(
    slide: SourcePixels, tissue: Floats, grid: Grid, samples: int, cache_file: Location | None
) -> NDArray[np.float32]:
    """Return the sharpness of the tissue under each tile, as (rows, columns); NaN if nothing was measured.

    At most `samples` chunks are measured, and every other chunk takes the value of the nearest of them.
    """
    mpp = slide.record.mpp
    level = level_for(math.sqrt(2) * FOCUS_MPP / mpp, slide.layout) if mpp else 0
    cell = CHUNK << level
    rows, columns = slide.layout.kept_at(level).shape
    chunks = Grid(np.arange(columns) * cell, np.arange(rows) * cell, cell, grid.width, grid.height)
    weights = chunks.means(tissue).clip(0)
    focus = _focus_map(slide, level, _choose_chunks(weights, samples), cache_file)
    if np.isnan(focus).all():
        return np.full((len(grid.ys), len(grid.xs)), np.nan, np.float32)
    nearest = ndimage.distance_transform_edt(np.isnan(focus), return_distances=False, return_indices=True)
    weights += 1e-3  # A tile with no tissue then takes its neighbours' value, instead of 0 / 0.
    return grid.means(focus[tuple(nearest)] * weights, cell) / grid.means(weights, cell)


def _choose_chunks(tissue: Floats, samples: int) -> list[Cell]:
    """Return the (row, column) of at most `samples` chunks to measure, given each chunk's share of tissue.

    Every chunk with tissue is chosen if there are few enough. Otherwise the chunks are grouped into squares,
    and the one with the most tissue is chosen from each.
    """
    if not samples:
        return []
    side = 1
    while np.count_nonzero(block_max(tissue, side) >= _MIN_CHUNK_TISSUE) > samples:
        side += 1
    cells = []
    for top, left in side * np.argwhere(block_max(tissue, side) >= _MIN_CHUNK_TISSUE):
        square = tissue[top : top + side, left : left + side]
        row, column = np.unravel_index(square.argmax(), square.shape)
        cells.append((int(top + row), int(left + column)))
    return cells


def _focus_map(slide: SourcePixels, level: int, cells: list[Cell], cache_file: Location | None) -> Floats:
    """Return the sharpness of each chunk of a level: measured or cached for `cells`, and NaN elsewhere."""
    focus = np.full(slide.layout.kept_at(level).shape, np.nan, np.float32)
    if not cells:
        return focus
    image: ReadableImage = "tiff" if slide.has_only_tiff else "normalized"
    # JPEG changes the sharpness a little, so the TIFF's values serve only while there is no source.
    inputs = slide.record.fitted_version, level, cells
    exact_key = bytes.fromhex(digest(inputs, "sha256"))
    cache_key = bytes.fromhex(digest((*inputs, image), "sha256")) if slide.has_only_tiff else exact_key
    with suppress(MissingError, ValueError):
        if cache_file and (content := cache_file.read()).startswith((exact_key, cache_key)):
            focus[tuple(np.transpose(cells))] = np.frombuffer(content[-4 * len(cells) :], "<f4")
            return focus

    def measure(cell: Cell) -> float:
        rgb = slide.read(image, level, slide.layout.box(level, cell)).transpose(1, 2, 0)
        return sharpness(rgb, tissue_mask(rgb, 255)) if min(rgb.shape[:2]) >= _MIN_CHUNK_SIDE else math.nan

    measured = np.array(slide.each(image, measure, cells), np.float32)
    focus[tuple(np.transpose(cells))] = measured
    if cache_file:
        # The cache holds raw bytes, because np.load is not thread-safe on Python 3.11.
        cache_file.write(cache_key, measured.astype("<f4").tobytes())
    return focus
