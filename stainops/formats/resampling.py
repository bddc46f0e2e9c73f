"""Reading a slide at any scale.

A scaled pixel is a weighted mean of the source pixels around it, which are called its footprint.
`read_scaled` splits each box into bands of bounded size, and filters each band vertically and then
horizontally. The weights are integers, so the sums are exact however the work is split.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops.formats.slide import Box, Slide, white_canvas
from stainops.stains.density import RGB
from stainops.stains.formulas import compiler

Filter = Literal["area", "lanczos"]
"""The resampling filter.

`lanczos` keeps detail evenly, and is for pixels that are stored or trained on.

`area` is the mean under a pixel's footprint, and enlarges linearly. It never overshoots, which suits masks.
Near a scale of 1 it blurs in stripes, as footprints go in and out of line with the source pixels.
"""

_LOBES = 3
# These scales of the weights keep the weighted sum of a column within 32 bits.
_SUBPIXELS, _MAX_SUBDIVIDED_STEP = 4096, 2048
_LANCZOS_SUM = 1 << 20

SCALE_TOLERANCE = 0.02
"""The relative difference up to which two scales count as equal. Scanners of one make differ as much."""

_PANEL_WIDTH = 32_768
"""The widest band in source pixels, so that a row of decoded tiles stays cached for the next one."""
_BAND_PIXELS = 1 << 21
_GROUP_ROWS = 16
_MAX_CACHED_SPAN = 1024
_SAME_SCALE = 1.001  # A level this much coarser than requested is still fine enough.


def snap_to_level(slide: Slide, downsample: float) -> float:
    """Return the downsample of a level within 2% of `downsample`, or else `downsample` itself.

    Reading at the scale of a level needs no resampling.
    """
    for level in slide.levels:
        if math.isclose(level.downsample, downsample, rel_tol=SCALE_TOLERANCE):
            return level.downsample
    return downsample


def scaled_size(slide: Slide, downsample: float) -> tuple[int, int]:
    """Return the (width, height) of the slide in pixels that are `downsample` level-0 pixels wide."""
    return max(round(slide.width / downsample), 1), max(round(slide.height / downsample), 1)


def source_level(slide: Slide, downsample: float) -> int:
    """Return the index of the coarsest level that is fine enough for `downsample`."""
    fine_enough = [i for i, level in enumerate(slide.levels) if level.downsample <= downsample * _SAME_SCALE]
    return max(fine_enough, default=0)


def read_scaled(
    slide: Slide, downsample: float, boxes: Sequence[Box], filter: Filter = "area"
) -> Iterator[RGB]:
    """Yield boxes of the slide at 1 / `downsample` of level 0's size, from the coarsest sufficient level.

    Boxes are in scaled pixels, and are 255 beyond `scaled_size`. A pixel's value does not depend on the box
    it is read in. Memory stays bounded at any `downsample`.
    """
    index = source_level(slide, downsample)
    level, (width, height) = slide.levels[index], scaled_size(slide, downsample)
    step = downsample / level.downsample
    # A level's size may be rounded the other way, which matters only to a box that reaches the edge.
    right, bottom = min(width, level.width), min(height, level.height)
    is_inside = all(box.x + box.width <= right and box.y + box.height <= bottom for box in boxes)
    if step == 1 and (is_inside or (width, height) == (level.width, level.height)):
        return slide.read_boxes(index, boxes)
    x_filter = _AxisFilter(filter, step, level.width, width)
    y_filter = _AxisFilter(filter, step, level.height, height)
    return _resample(slide, index, x_filter, y_filter, boxes)


class _AxisFilter(NamedTuple):
    """The mapping from source pixels to scaled pixels along one axis."""

    filter: Filter
    step: float
    """The number of source pixels per scaled pixel."""
    source_length: int
    length: int

    def clip_to_image(self, start: int, count: int) -> range:
        """Return those of the `count` scaled pixels from `start` that are inside the image."""
        return range(max(start, 0), min(start + count, self.length))

    def source_range(self, scaled: range) -> range:
        """Return the source pixels that contribute to a range of scaled pixels."""
        (start, _), (_, stop) = self._footprints(np.array([scaled[0], scaled[-1]]))
        return range(start // self._subpixels, -(-stop // self._subpixels))

    def taps(self, scaled: range) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Return the first source pixel (n,) and the weights (n, taps) for each of n scaled pixels.

        All taps are within `source_range`. Rows are padded with zeros to one length, because a loop of
        varying length is slow.
        """
        unit, numbers = self._subpixels, np.arange(scaled.start, scaled.stop)
        begins, ends = self._footprints(numbers).T[..., None]
        count = ((ends - 1) // unit - begins // unit).max() + 1
        pixels = np.minimum(begins // unit, -(-ends[-1] // unit) - count) + np.arange(count)
        weights = (np.minimum(ends, (pixels + 1) * unit) - np.maximum(begins, pixels * unit)).clip(0)
        if self._is_lanczos:
            centres = ((numbers[:, None] + 0.5) * self.step - 0.5).clip(0, self.source_length - 1)
            lobe = max(self.step, 1)
            distances = (pixels - centres) / lobe
            kernel = (weights > 0) * np.sinc(distances) * np.sinc(distances / _LOBES)
            weights = np.rint(kernel * (_LANCZOS_SUM / lobe))
        return pixels[:, 0].copy(), weights.astype(np.int32)

    @property
    def _is_lanczos(self) -> bool:
        # At a step of 1 both filters copy the source, and `area` does so faster.
        return self.filter == "lanczos" and self.step != 1

    @property
    def _subpixels(self) -> int:
        """The number of fixed-point units in one source pixel."""
        return _SUBPIXELS if self.step < _MAX_SUBDIVIDED_STEP else 1

    def _footprints(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the start and stop (n, 2) of each scaled pixel's footprint, in subpixels.

        Footprints end at the image's edge, so that no white bleeds in.
        """
        width = max(self.step, 1)
        reach = _LOBES * width - 0.5 if self._is_lanczos else width / 2
        edges = np.rint((((numbers + 0.5) * self.step)[:, None] + [-reach, reach]) * self._subpixels)
        end = self.source_length * self._subpixels
        return np.clip(edges.astype(np.int64), [0, 1], [end - 1, end])


_cached_taps = lru_cache(512)(_AxisFilter.taps)
_source_range = lru_cache(512)(_AxisFilter.source_range)


def _taps(axis: _AxisFilter, scaled: range) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return `axis.taps`. Those of a short range are cached, as they recur along a row or column of tiles."""
    is_short = len(scaled) * max(axis.step, 1) <= _MAX_CACHED_SPAN
    return _cached_taps(axis, scaled) if is_short else axis.taps(scaled)


class _Band(NamedTuple):
    """A part of an output box, with the source boxes that it is computed from.

    Only a band of a single row can have several sources, which are stacked vertically.
    """

    columns: range
    rows: range
    sources: list[Box]


def _resample(
    slide: Slide, index: int, x_filter: _AxisFilter, y_filter: _AxisFilter, boxes: Sequence[Box]
) -> Iterator[RGB]:
    plans = [list(_bands(box, x_filter, y_filter)) for box in boxes]
    sources = slide.read_boxes(index, [source for plan in plans for band in plan for source in band.sources])
    for box, plan in zip(boxes, plans, strict=True):
        pixels = white_canvas(box)
        for columns, rows, parts in plan:
            (lefts, x_weights), (tops, y_weights) = _taps(x_filter, columns), _taps(y_filter, rows)
            starts = lefts - parts[0].x
            sums = np.zeros((min(len(rows), _GROUP_ROWS), parts[0].width * 3), np.int32)
            corner = columns.start - box.x, rows.start - box.y
            for part in parts:
                source = next(sources).reshape(part.height, -1)
                _filter_band(source, tops - part.y, y_weights, starts, x_weights, sums, pixels, *corner)
        yield pixels


def _bands(box: Box, x_filter: _AxisFilter, y_filter: _AxisFilter) -> Iterator[_Band]:
    for columns in _split(x_filter.clip_to_image(box.x, box.width), _PANEL_WIDTH / x_filter.step):
        panel = _source_range(x_filter, columns)
        max_rows = _BAND_PIXELS / len(panel)
        for rows in _split(y_filter.clip_to_image(box.y, box.height), max_rows / y_filter.step):
            source_rows = _source_range(y_filter, rows)
            parts = _split(source_rows, max_rows) if len(rows) == 1 else [source_rows]
            sources = [Box(panel.start, part.start, len(panel), len(part)) for part in parts]
            yield _Band(columns, rows, sources)


def _split(pixels: range, max_length: float) -> list[range]:
    length = max(int(max_length), 1)
    return [pixels[start : start + length] for start in range(0, len(pixels), length)]


@compiler()
def _filter_band(
    source: NDArray[np.uint8],
    tops: NDArray[np.int64],
    y_weights: NDArray[np.int32],
    lefts: NDArray[np.int64],
    x_weights: NDArray[np.int32],
    sums: NDArray[np.int32],
    pixels: RGB,
    left: int,
    top: int,
) -> None:
    """Filter `source` vertically and then horizontally, and write the result to `pixels` at (left, top).

    `source` is (rows, 3 * columns). `sums` has a row as long for each output row of a group. If the only
    output row needs more rows than `source` has, its partial sums stay there for the next call.
    """
    per_width, per_height = 1 / x_weights.sum(axis=1), np.ones(3 * len(sums))
    for first in range(0, len(tops), len(sums)):
        rows = range(first, min(first + len(sums), len(tops)))
        for y in rows:
            stop, total = tops[y] + y_weights.shape[1], sums[y - first]
            for row in range(max(tops[y], 0), min(stop, len(source))):
                weight, line = y_weights[y, row - tops[y]], source[row]
                for i in range(len(total)):
                    total[i] += np.int32(weight * line[i])
            if stop > len(source):
                return
            # The excess makes an exact half round up.
            per_height[y - first :: len(sums)] = (1 + 1e-12) / y_weights[y].sum()
        levels = _filter_across(sums, lefts, x_weights, per_width, per_height)
        for y in rows:
            out = pixels[top + y, left:]
            for x in range(len(lefts)):
                for channel in range(3):
                    out[x, channel] = levels[x, np.uint64(channel * len(sums) + y - first)]
        sums[:] = 0


@compiler()
def _filter_across(
    sums: NDArray[np.int32],
    lefts: NDArray[np.int64],
    weights: NDArray[np.int32],
    per_width: NDArray[np.float64],
    per_height: NDArray[np.float64],
) -> NDArray[np.uint8]:
    """Filter a group of rows horizontally, and return the scaled result as (x, 3 * rows).

    The rows are transposed first, so that the loop over one column's values is vectorised. Its totals are
    whole numbers below 2^53, which float64 holds exactly.
    """
    rows, count = len(sums), 3 * len(sums)
    columns, totals = np.empty(sums.size, np.int32), np.empty(count)
    levels = np.empty((len(lefts), count), np.uint8)
    for i in range(sums.shape[1]):
        for row in range(rows):
            columns[np.uint64(i * rows + row)] = sums[row, i]  # Numba checks only signed indices for sign.
    for x in range(len(lefts)):
        totals[:] = 0
        for tap in range(weights.shape[1]):
            weight, start = np.float64(weights[x, tap]), np.uint64((lefts[x] + tap) * count)
            for i in range(count):
                totals[i] += weight * columns[start + np.uint64(i)]
        for i in range(count):
            levels[x, i] = np.int32(min(max(totals[i] * (per_width[x] * per_height[i]) + 0.5, 0.0), 255.0))
    return levels
