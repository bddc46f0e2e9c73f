"""A slide seen at any scale.

A scaled pixel is the mean of the source under its footprint, with part-pixels weighted by their area.
The footprint is never narrower than one source pixel, which makes enlarging a linear interpolation.
Weights are whole numbers, so the sums are exact however the work is cut up.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops.formats.slide import Box, Level, Slide
from stainops.stains.compiling import compiler
from stainops.stains.density import RGB

_SUBPIXELS = 4096  # a column's sum fits 32 bits while the footprint is under as many pixels high
_PANEL_WIDTH = 32_768  # source pixels, so that a row of decoded tiles can wait for the band below
_BAND_PIXELS = 1 << 21
_SAME_SCALE = 1.001

Edges = NDArray[np.int64]
"""(pixel, 2): where each footprint starts and stops along one axis of the source, in subpixels."""


def scaled_size(slide: Slide, downsample: float) -> tuple[int, int]:
    """The (width, height) of the slide in pixels that are `downsample` level-0 pixels wide."""
    return max(round(slide.width / downsample), 1), max(round(slide.height / downsample), 1)


def read_scaled(slide: Slide, downsample: float, boxes: Sequence[Box]) -> Iterator[RGB]:
    """Yield boxes of the slide at 1 / `downsample` of level 0's size, area-averaged from the best level.

    Boxes are in scaled pixels, and are 255 beyond `scaled_size`. A pixel's value does not depend on the box
    it is read in. Memory stays bounded at any `downsample`.
    """
    fine_enough = [i for i, level in enumerate(slide.levels) if level.downsample <= downsample * _SAME_SCALE]
    index = max(fine_enough, default=0)
    level, size = slide.levels[index], scaled_size(slide, downsample)
    if level.downsample == downsample and size == (level.width, level.height):
        return slide.read_boxes(index, boxes)
    return _resample(slide, index, _Scale(level, downsample / level.downsample, *size), boxes)


class _Band(NamedTuple):
    """A part of a box. It has several sources, one below the other, only if it is a single row."""

    target: Box
    sources: list[Box]


class _Scale(NamedTuple):
    level: Level
    step: float
    """Source pixels per scaled pixel."""
    width: int
    height: int

    @property
    def subpixels(self) -> int:
        return _SUBPIXELS if self.step < _SUBPIXELS else 1

    def edges(self, first: int, count: int, limit: int) -> Edges:
        """Footprints are cut at the image's edge, so that nothing beyond it takes part."""
        centres = (np.arange(first, first + count) + 0.5) * self.step
        reach = max(self.step, 1) / 2
        edges = np.rint((centres[:, None] + [-reach, reach]) * self.subpixels).astype(np.int64)
        return np.clip(edges, [0, 1], [limit * self.subpixels - 1, limit * self.subpixels])

    def cover(self, first: int, count: int, limit: int) -> range:
        """The source pixels under some scaled ones."""
        start, stop = self.edges(first, 1, limit)[0, 0], self.edges(first + count - 1, 1, limit)[0, 1]
        return range(start // self.subpixels, -(-stop // self.subpixels))

    def bands(self, box: Box) -> Iterator[_Band]:
        columns = range(max(box.x, 0), min(box.x + box.width, self.width))
        rows = range(max(box.y, 0), min(box.y + box.height, self.height))
        for panel in _cut(columns, _PANEL_WIDTH / self.step):
            across = self.cover(panel.start, len(panel), self.level.width)
            source_rows = _BAND_PIXELS / len(across)
            for band in _cut(rows, source_rows / self.step):
                down = self.cover(band.start, len(band), self.level.height)
                parts = _cut(down, source_rows) if len(band) == 1 else [down]
                yield _Band(_box(panel, band), [_box(across, part) for part in parts])


def _cut(whole: range, longest: float) -> list[range]:
    length = max(int(longest), 1)
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def _box(columns: range, rows: range) -> Box:
    return Box(columns.start, rows.start, len(columns), len(rows))


def _resample(slide: Slide, index: int, scale: _Scale, boxes: Sequence[Box]) -> Iterator[RGB]:
    plans = [list(scale.bands(box)) for box in boxes]
    sources = slide.read_boxes(index, [source for plan in plans for band in plan for source in band.sources])
    unit = scale.subpixels
    for box, plan in zip(boxes, plans, strict=True):
        pixels = np.full((box.height, box.width, 3), 255, np.uint8)
        for target, parts in plan:
            columns = scale.edges(target.x, target.width, scale.level.width) - parts[0].x * unit
            rows = scale.edges(target.y, target.height, scale.level.height)
            sums = np.zeros(parts[0].width * 3, np.uint32)
            for part in parts:
                source = next(sources).reshape(part.height, -1)
                corner = target.x - box.x, target.y - box.y
                _average(source, rows - part.y * unit, columns, unit, sums, pixels, *corner)
        yield pixels


@compiler()
def _average(
    source: NDArray[np.uint8],
    rows: Edges,
    columns: Edges,
    unit: int,
    sums: NDArray[np.uint32],
    pixels: RGB,
    left: int,
    top: int,
) -> None:
    """Sum down the columns, then across. `sums` carries a row that the next source has to finish."""
    firsts, shares, per_width = _taps(columns, unit, len(sums) // 3)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)  # an unsigned index is not tested for its sign
    for y in range(len(rows)):
        start, stop = rows[y]
        for row in range(max(start // unit, 0), min((stop - 1) // unit + 1, len(source))):
            weight = np.uint32(min(stop, (row + 1) * unit) - max(start, row * unit))
            line = source[row]
            for i in range(len(sums)):
                sums[i] += np.uint32(weight * line[i])
        if stop > len(source) * unit:
            return
        out = pixels[top + y, left:]
        per_height = (1 + 1e-12) / (stop - start)  # so that an exact half rounds up
        for x in range(len(columns)):
            red = green = blue = 0
            at = firsts[x] * three
            for tap in range(shares.shape[1]):
                red += shares[x, tap] * sums[at]
                green += shares[x, tap] * sums[at + one]
                blue += shares[x, tap] * sums[at + two]
                at += three
            per_area = per_width[x] * per_height
            out[x, 0] = int(red * per_area + 0.5)
            out[x, 1] = int(green * per_area + 0.5)
            out[x, 2] = int(blue * per_area + 0.5)
        sums[:] = 0


@compiler()
def _taps(
    columns: Edges, unit: int, width: int
) -> tuple[NDArray[np.uint64], NDArray[np.int64], NDArray[np.float64]]:
    """Each footprint's first source column, its shares of the columns from there on, and 1 / their sum.

    All have as many shares, some of them 0, because a loop of varying length is slow.
    """
    count = 1
    for begin, end in columns:
        count = max(count, (end - 1) // unit - begin // unit + 1)
    firsts, per_width = np.empty(len(columns), np.uint64), np.empty(len(columns))
    shares = np.empty((len(columns), count), np.int64)
    for x in range(len(columns)):
        begin, end = columns[x]
        first = min(begin // unit, width - count)
        firsts[x], per_width[x] = first, 1 / (end - begin)
        for tap in range(count):
            shares[x, tap] = max(min(end, (first + tap + 1) * unit) - max(begin, (first + tap) * unit), 0)
    return firsts, shares, per_width
