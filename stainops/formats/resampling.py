"""How much each source pixel weighs in a scaled one, along one axis.

A slide seen at any scale.

A scaled pixel is a weighted mean of the source around it. Weights are whole numbers, so the sums are
exact however the work is cut up.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops.formats.slide import Box, Slide, glass
from stainops.stains.density import RGB
from stainops.stains.formulas import compiler

Filter = Literal["area", "lanczos"]
"""`lanczos` keeps detail evenly, and is for pixels that are stored or trained on.

`area` is the mean under a pixel's footprint, and enlarges linearly. It never overshoots, which suits masks.
Near a step of 1 it blurs in bands, as footprints drift on and off the source's pixels.
"""

_LOBES = 3
# Both leave room in 32 bits for the weighted sum of a column.
_SUBPIXELS, _MOST_SUBDIVIDED = 4096, 2048
_LANCZOS_SUM = 1 << 20


class AxisFilter(NamedTuple):
    filter: Filter
    step: float
    """Source pixels per scaled pixel."""
    source_length: int
    length: int

    def inside(self, start: int, count: int) -> range:
        """Those of some scaled pixels that lie in the image."""
        return range(max(start, 0), min(start + count, self.length))

    def cover(self, scaled: range) -> range:
        """The source pixels that weigh in some scaled ones."""
        (start, _), (_, stop) = self._footprints(np.array([scaled[0], scaled[-1]]))
        return range(start // self._unit, -(-stop // self._unit))

    def taps(self, scaled: range) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Each scaled pixel's first source pixel, and the weights of those from there on, within `cover`.

        All have as many weights, some of them 0, because a loop of varying length is slow.
        """
        unit, numbers = self._unit, np.arange(scaled.start, scaled.stop)
        begins, ends = self._footprints(numbers).T[..., None]
        count = ((ends - 1) // unit - begins // unit).max() + 1
        pixels = np.minimum(begins // unit, -(-ends[-1] // unit) - count) + np.arange(count)
        weights = (np.minimum(ends, (pixels + 1) * unit) - np.maximum(begins, pixels * unit)).clip(0)
        if self._is_lanczos:
            centres = ((numbers[:, None] + 0.5) * self.step - 0.5).clip(0, self.source_length - 1)
            lobe = max(self.step, 1)
            away = (pixels - centres) / lobe
            weights = np.rint((weights > 0) * np.sinc(away) * np.sinc(away / _LOBES) * (_LANCZOS_SUM / lobe))
        return pixels[:, 0].copy(), weights.astype(np.int32)

    @property
    def _is_lanczos(self) -> bool:
        return self.filter == "lanczos" and self.step != 1  # where both filters copy, and `area` is faster

    @property
    def _unit(self) -> int:
        return _SUBPIXELS if self.step < _MOST_SUBDIVIDED else 1

    def _footprints(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """(pixel, 2): starts and stops, in subpixels. They end at the image's edge, so no white bleeds in."""
        width = max(self.step, 1)
        reach = _LOBES * width - 0.5 if self._is_lanczos else width / 2
        edges = np.rint((((numbers + 0.5) * self.step)[:, None] + [-reach, reach]) * self._unit)
        end = self.source_length * self._unit
        return np.clip(edges.astype(np.int64), [0, 1], [end - 1, end])


NEAR_ENOUGH = 0.02
"""Scales that differ by no more than this share count as one. Scanners of one make differ as much."""

_PANEL_WIDTH = 32_768  # source pixels, so that a row of decoded tiles can wait for the band below
_BAND_PIXELS = 1 << 21
_SAME_SCALE = 1.001


def snapped(slide: Slide, downsample: float) -> float:
    """The downsample of a level that is near enough to need no resampling, or else `downsample` itself."""
    scales = (level.downsample for level in slide.levels)
    return next(
        (scale for scale in scales if math.isclose(scale, downsample, rel_tol=NEAR_ENOUGH)), downsample
    )


def scaled_size(slide: Slide, downsample: float) -> tuple[int, int]:
    """The (width, height) of the slide in pixels that are `downsample` level-0 pixels wide."""
    return max(round(slide.width / downsample), 1), max(round(slide.height / downsample), 1)


def read_scaled(
    slide: Slide, downsample: float, boxes: Sequence[Box], filter: Filter = "area"
) -> Iterator[RGB]:
    """Yield boxes of the slide at 1 / `downsample` of level 0's size, from the coarsest level that will do.

    Boxes are in scaled pixels, and are 255 beyond `scaled_size`. A pixel's value does not depend on the box
    it is read in. Memory stays bounded at any `downsample`.
    """
    fine_enough = [i for i, level in enumerate(slide.levels) if level.downsample <= downsample * _SAME_SCALE]
    index = max(fine_enough, default=0)
    level, (width, height) = slide.levels[index], scaled_size(slide, downsample)
    step = downsample / level.downsample
    if step == 1 and (width, height) == (level.width, level.height):
        return slide.read_boxes(index, boxes)
    across, down = (
        AxisFilter(filter, step, level.width, width),
        AxisFilter(filter, step, level.height, height),
    )
    return _resample(slide, index, across, down, boxes)


class _Band(NamedTuple):
    """A part of a box. It has several sources, one below the other, only if it is a single row."""

    columns: range
    rows: range
    sources: list[Box]


def _bands(box: Box, across: AxisFilter, down: AxisFilter) -> Iterator[_Band]:
    for columns in _cut(across.inside(box.x, box.width), _PANEL_WIDTH / across.step):
        panel = across.cover(columns)
        source_rows = _BAND_PIXELS / len(panel)
        for rows in _cut(down.inside(box.y, box.height), source_rows / down.step):
            parts = _cut(down.cover(rows), source_rows) if len(rows) == 1 else [down.cover(rows)]
            yield _Band(
                columns, rows, [Box(panel.start, part.start, len(panel), len(part)) for part in parts]
            )


def _cut(whole: range, longest: float) -> list[range]:
    length = max(int(longest), 1)
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def _resample(
    slide: Slide, index: int, across: AxisFilter, down: AxisFilter, boxes: Sequence[Box]
) -> Iterator[RGB]:
    plans = [list(_bands(box, across, down)) for box in boxes]
    sources = slide.read_boxes(index, [source for plan in plans for band in plan for source in band.sources])
    for box, plan in zip(boxes, plans, strict=True):
        pixels = glass(box)
        for columns, rows, parts in plan:
            (lefts, x_weights), (tops, y_weights) = across.taps(columns), down.taps(rows)
            # An unsigned index is not tested for its sign.
            starts = ((lefts - parts[0].x) * 3).astype(np.uint64)
            sums = np.zeros(parts[0].width * 3, np.int32)
            corner = columns.start - box.x, rows.start - box.y
            for part in parts:
                source = next(sources).reshape(part.height, -1)
                _weigh(source, tops - part.y, y_weights, starts, x_weights, sums, pixels, *corner)
        yield pixels


@compiler()
def _weigh(
    source: NDArray[np.uint8],
    tops: NDArray[np.int64],
    y_weights: NDArray[np.int32],
    starts: NDArray[np.uint64],
    x_weights: NDArray[np.int32],
    sums: NDArray[np.int32],
    pixels: RGB,
    left: int,
    top: int,
) -> None:
    """Sum down the columns, then across. `sums` carries a row that the next source has to finish."""
    per_width = np.repeat(1 / x_weights.sum(axis=1), 3)
    totals = np.empty((len(starts), 3))
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for y in range(len(tops)):
        stop = tops[y] + y_weights.shape[1]
        for row in range(max(tops[y], 0), min(stop, len(source))):
            weight, line = y_weights[y, row - tops[y]], source[row]
            for i in range(len(sums)):
                sums[i] += np.int32(weight * line[i])
        if stop > len(source):
            return
        for x in range(len(starts)):
            red = green = blue = 0
            at = starts[x]
            for tap in range(x_weights.shape[1]):
                red += x_weights[x, tap] * sums[at]
                green += x_weights[x, tap] * sums[at + one]
                blue += x_weights[x, tap] * sums[at + two]
                at += three
            totals[x, 0], totals[x, 1], totals[x, 2] = red, green, blue
        per_height = (1 + 1e-12) / y_weights[y].sum()  # so that an exact half rounds up
        out, flat = pixels[top + y].reshape(-1)[3 * left :], totals.reshape(-1)
        for i in range(len(flat)):  # a loop of its own, which is vectorised
            out[i] = np.int32(min(max(flat[i] * (per_width[i] * per_height) + 0.5, 0.0), 255.0))
        sums[:] = 0
