"""Measure where a slide is in focus, on a limited number of its chunks, and cache the result.

Decoding the source is most of the cost. A quick search therefore reads only a part of each chunk, which lies
in one of the scanner's tiles. It begins with few chunks, and adds more where their sharpness changes. A full
search reads whole chunks, evenly over the tissue.

`FocusMap` measures one slide, and `measure_focus` has an engine fill the caches of many.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from stainops.digests import digest
from stainops.engine import open_engine
from stainops.errors import MissingError, StainopsError
from stainops.formats.slide import Box
from stainops.notices import Counting
from stainops.settings import Computing
from stainops.slides.masks.morphology import block_max
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.verdict import FOCUS_MPP, sharpness
from stainops.stains.density import Floats
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.images.reading import ReadableImage, SlidePixels, SourcePixels
from stainops.store.layout import CHUNK, Cell, Planes
from stainops.store.masks import read_masks
from stainops.tiles.grid import Grid, level_for
from stainops.tiles.options import Tiling

_MIN_TISSUE = 0.05  # Sharpness means nothing in a sample with a smaller share of tissue.
_MIN_SIDE = 32
_FIRST_SHARE = 0.3  # A quick search begins with at most this share of its samples.
_BLUR_STEP = 0.25  # Neighbouring samples that differ by more may have the border of a blur between them.
_SAMPLES_WITHOUT_ENGINE = 4096  # Measuring this many takes no longer than starting Ray.

_SCANNER_TILES = (240, 256)  # The side of almost any scanner's tiles is a multiple of one of these.
_SCANNER_LEVEL_RATIO = 4
_FILTER_REACH = 3  # A resampled pixel depends on the source up to this many of its own widths away.
_WINDOW_STEP, _MIN_WINDOW = 32, 64


class FocusMap:
    """The sharpness of one slide's chunks.

    Args:
        slide: The slide, whose normalised pixels are measured.
        tissue: The share of tissue, as a coarse map that covers the slide.
        tiling: The options that give the number of samples and the kind of search.
        cache_file: A file that keeps the measurements for the next time.
    """

    def __init__(
        self, slide: SourcePixels, tissue: Floats, tiling: Tiling, cache_file: Location | None = None
    ) -> None:
        mpp, layout = slide.record.mpp, slide.layout
        self._slide, self._cache_file, self._is_quick = slide, cache_file, tiling.focus_search == "quick"
        self._level = level_for(math.sqrt(2) * FOCUS_MPP / mpp, layout) if mpp else 0
        self._cell_side = side = CHUNK << self._level
        rows, columns = layout.kept_at(self._level).shape
        chunks = Grid(np.arange(columns) * side, np.arange(rows) * side, side, layout.width, layout.height)
        self._tissue = chunks.means(tissue).clip(0)
        self._first, self._spacing = self._cells, _ = _choose_chunks(self._tissue, tiling.focus_samples)
        if self._is_quick:
            count = math.ceil(_FIRST_SHARE * tiling.focus_samples)
            self._first, self._spacing = _choose_chunks(self._tissue, count)
            self._cells = list(dict.fromkeys(self._first + self._cells))
        self._max_samples = tiling.focus_samples

    def samples_left(self) -> int:
        """Return the least number of samples that have yet to be read, which is 0 once they are cached."""
        return len(self._first) if self._read_cache() is None else 0

    def chunks(self) -> Floats:
        """Return the sharpness of each chunk, as (rows, columns). It is NaN where nothing was measured."""
        focus = np.full(self._tissue.shape, np.nan, np.float32)
        if not self._cells:
            return focus
        if (cached := self._read_cache()) is not None:
            focus[_indices(self._cells)] = cached
            return focus
        self._measure(self._first, focus)
        self._measure(self._near_borders(focus), focus)
        if self._cache_file:
            # The cache holds raw bytes, because np.load is not thread-safe on Python 3.11.
            values = focus[_indices(self._cells)].astype("<f4").tobytes()
            self._cache_file.write(self._cache_key(self._image), values)
        return focus

    def under(self, grid: Grid) -> NDArray[np.float32]:
        """Return the sharpness of the tissue under each tile, as (rows, columns); NaN if none is known."""
        if np.isnan(focus := self.chunks()).all():
            return np.full((len(grid.ys), len(grid.xs)), np.nan, np.float32)
        weights = self._tissue + 1e-3  # A tile with no tissue then takes its neighbours' value, not 0 / 0.
        total = grid.means(_fill_from_nearest(focus) * weights, self._cell_side)
        return total / grid.means(weights, self._cell_side)

    @property
    def _image(self) -> ReadableImage:
        return "tiff" if self._slide.has_only_tiff else "normalized"

    def _cache_key(self, image: ReadableImage) -> bytes:
        variants = ["quick"] * self._is_quick + ["tiff"] * (image == "tiff")
        version = self._slide.record.fitted_version
        return bytes.fromhex(digest((version, self._level, self._cells, *variants), "sha256"))

    def _read_cache(self) -> Floats | None:
        # JPEG changes the sharpness a little, so the TIFF's values serve only while there is no source.
        keys = self._cache_key("normalized"), self._cache_key(self._image)
        with suppress(MissingError, ValueError):
            if self._cache_file and (content := self._cache_file.read()).startswith(keys):
                return np.frombuffer(content[len(keys[0]) :], "<f4").reshape(len(self._cells))
        return None

    def _near_borders(self, focus: Floats) -> list[Cell]:
        """Return the chunks still to be measured: those between samples that differ much."""
        if not (others := self._cells[len(self._first) :]) or np.isnan(focus).all():
            return []
        filled, side = _fill_from_nearest(focus), self._spacing // 2 * 2 + 1
        spread = ndimage.morphological_gradient(filled, size=side)
        chosen = sorted((cell for cell in others if spread[cell] > _BLUR_STEP), key=lambda c: -spread[c])
        return sorted(chosen[: self._max_samples - len(self._first)])

    def _measure(self, cells: Sequence[Cell], focus: Floats) -> None:
        """Set the sharpness of `cells` in `focus`."""
        slide, level = self._slide, self._level
        boxes = [slide.layout.box(level, cell) for cell in cells]
        if self._is_quick:
            boxes = [_within_one_tile(box, slide.record.downsample * 2**level) for box in boxes]

        def measure(planes: Planes) -> float:
            rgb = planes.transpose(1, 2, 0)
            mask = tissue_mask(rgb, 255)
            misses_tissue = self._is_quick and mask.mean() < _MIN_TISSUE
            return math.nan if misses_tissue or min(mask.shape) < _MIN_SIDE else sharpness(rgb, mask)

        if cells:
            focus[_indices(cells)] = slide.map_boxes(measure, self._image, level, boxes)


def measure_focus(
    dataset: Dataset,
    slide_ids: Sequence[str],
    tiling: Tiling,
    computing: Computing,
    progress: Counting | None,
) -> None:
    """Measure and cache the sharpness of the slides on an engine, if there is enough work to start one.

    Whatever is left, including any slide that fails here, is measured or reported when the slide is cut.
    """
    if computing.engine == "inline" or len(slide_ids) * tiling.focus_samples <= _SAMPLES_WITHOUT_ENGINE:
        return
    left = concurrently(partial(_samples_left, dataset, tiling), slide_ids)
    if sum(left) <= _SAMPLES_WITHOUT_ENGINE:
        return
    waiting = list(itertools.compress(slide_ids, left))
    done = len(slide_ids) - len(waiting)
    with open_engine(computing, remote=not dataset.root.is_local) as engine:
        for finished in engine.map(engine.actors(_measurer, dataset.root.url, tiling), waiting):
            done += len(finished)
            if progress:
                progress(done, len(slide_ids))


def _measurer(dest: str, tiling: Tiling) -> Callable[[str], None]:
    dataset = Dataset.open(dest)

    def measure(slide_id: str) -> None:
        _focus_map(dataset, SlidePixels(dataset, slide_id), tiling).chunks()

    return measure


def _samples_left(dataset: Dataset, tiling: Tiling, slide_id: str) -> int:
    """Return how many samples a slide needs, or 0 if it cannot be read."""
    with suppress(StainopsError):
        slide = SlidePixels(dataset, slide_id)
        if left := _focus_map(dataset, slide, tiling).samples_left():
            if slide.needs_source("normalized") and not slide.has_only_tiff:
                slide.record.unchanged_source()
            return left
    return 0


def _focus_map(dataset: Dataset, slide: SlidePixels, tiling: Tiling) -> FocusMap:
    key, ledger = slide.record.key, dataset.ledger
    return FocusMap(slide, read_masks(ledger.slide(key)).section, tiling, ledger.focus(key))


def _choose_chunks(tissue: Floats, samples: int) -> tuple[list[Cell], int]:
    """Return the (row, column) of at most `samples` chunks, and their spacing, given each chunk's tissue.

    Every chunk with tissue is chosen if there are few enough. Otherwise the chunks are grouped into squares,
    and the one with the most tissue is chosen from each.
    """
    if not samples:
        return [], 1
    side = 1
    while np.count_nonzero(block_max(tissue, side) >= _MIN_TISSUE) > samples:
        side += 1
    cells = []
    for top, left in side * np.argwhere(block_max(tissue, side) >= _MIN_TISSUE):
        square = tissue[top : top + side, left : left + side]
        row, column = np.unravel_index(square.argmax(), square.shape)
        cells.append((int(top + row), int(left + column)))
    return cells, side


def _within_one_tile(chunk: Box, downsample: float) -> Box:
    """Return a large part of a chunk that probably lies in one tile of the source.

    It does not depend on the source's real tiles, so that a slide scores the same whether its pixels are
    stored or computed. `downsample` is the width of the chunk's pixels in level-0 pixels of the source.
    """
    while downsample >= _SCANNER_LEVEL_RATIO:
        downsample /= _SCANNER_LEVEL_RATIO
    x, width = _window(chunk.x, chunk.width, downsample)
    y, height = _window(chunk.y, chunk.height, downsample)
    return Box(x, y, width, height)


@lru_cache(4096)
def _window(start: int, length: int, step: float) -> tuple[int, int]:
    """Return the start and length of the longest part of a span among those that cross the fewest tiles."""
    reach = 0 if step == 1 else _FILTER_REACH * max(step, 1)

    def cost(window: tuple[int, int]) -> tuple[float, int]:
        first, last = window[0] * step - reach, sum(window) * step + reach - 1
        return sum(last // side - max(first, 0) // side for side in _SCANNER_TILES), -window[1]

    edges = range(start, start + length + 1, _WINDOW_STEP)
    windows = [(a, b - a) for a, b in itertools.combinations(edges, 2) if b - a >= _MIN_WINDOW]
    return min(windows, key=cost, default=(start, length))


def _fill_from_nearest(focus: Floats) -> Floats:
    nearest = ndimage.distance_transform_edt(np.isnan(focus), return_distances=False, return_indices=True)
    return focus[tuple(nearest)]


def _indices(cells: Sequence[Cell]) -> tuple[NDArray[np.intp], ...]:
    return tuple(np.transpose(cells))
