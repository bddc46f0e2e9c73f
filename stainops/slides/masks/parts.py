"""The connected parts of a mask, and their selection by size, shape and place.

A part is a 4-connected component unless stated otherwise, and sizes are in pixels. Parts are held as runs of
pixels along rows, which are far fewer than the pixels themselves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Floats, Mask
from stainops.stains.formulas import compiler

Integers = NDArray[np.intp]


class Parts:
    """The parts of a (y, x) mask, numbered from 0. With `diagonal`, pixels that share a corner are joined."""

    def __init__(self, mask: Mask, *, diagonal: bool = False) -> None:
        self._shape = mask.shape
        self._runs, self.count = _find_runs(np.require(mask, bool, ["C", "W"]), int(diagonal))

    @property
    def areas(self) -> Integers:
        _, starts, stops, parts = self._runs.T
        return np.bincount(parts, stops - starts, self.count).astype(np.intp)

    @property
    def lengths(self) -> Floats:
        """The diagonal of each part's bounding box."""
        return _diagonals(self._runs, self.count)

    def areas_in(self, mask: Mask) -> Integers:
        return _overlaps(self._runs, self.count, np.require(mask, bool, ["C", "W"]))

    def paint(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a plane in which each part has its own one of `values`, and the rest is zero or False."""
        plane = np.zeros(self._shape, values.dtype)
        _paint(self._runs, values, plane)
        return plane


def propagate(region: Mask, seeds: Mask) -> Mask:
    """Return `seeds` together with the parts of `region` that touch them."""
    return parts_overlapping(region | seeds, seeds, share=0)


def parts_overlapping(mask: Mask, inside: Mask, share: float) -> Mask:
    """Return the parts of `mask` that have more than `share` of their area in the mask `inside`."""
    if not (inside := inside & mask).any():
        return inside
    parts = Parts(mask)
    return parts.paint(parts.areas_in(inside) > share * parts.areas)


def large_parts(mask: Mask, area: float) -> Mask:
    """Return the 8-connected parts of a mask that have more than `area` pixels."""
    parts = Parts(mask, diagonal=True)
    return parts.paint(parts.areas > area)


def long_parts(mask: Mask, length: float, min_aspect: float = 1) -> Mask:
    """Return the parts of a mask that are at least `length` long, and `min_aspect` times as long as wide.

    A part's length is the diagonal of its bounding box, and its width is its area over that length.
    """
    if not mask.any():
        return mask
    parts = Parts(mask)
    lengths = parts.lengths
    return parts.paint((lengths >= length) & (lengths**2 >= min_aspect * parts.areas))


def straight_parts(mask: Mask, max_bend: float) -> Mask:
    """Return the parts of a mask whose SD across their main axis is under `max_bend` of that along it."""
    parts = Parts(mask)
    pixels = (np.nonzero(parts.paint(np.arange(parts.count) == part)) for part in range(parts.count))
    spreads = (np.linalg.eigvalsh(np.cov(each)) for each in pixels)
    return parts.paint(np.array([across < max_bend**2 * along for across, along in spreads], bool))


def border_parts(mask: Mask) -> Mask:
    """Return the parts of a mask that touch the image's border."""
    return parts_overlapping(mask, _border(mask), share=0)


def small_holes(mask: Mask, max_area: float) -> Mask:
    """Return the holes of up to `max_area` pixels that a mask fully encloses."""
    parts = Parts(~mask)
    return parts.paint((parts.areas <= max_area) & (parts.areas_in(_border(mask)) == 0))


def _border(mask: Mask) -> Mask:
    border = np.ones_like(mask)
    border[1:-1, 1:-1] = False
    return border


@compiler()
def _find_runs(mask: Mask, reach: int) -> tuple[Integers, int]:
    """Return the (row, start, stop, part) of each run, and the number of parts.

    Runs in neighbouring rows are joined if they overlap once one is lengthened by `reach` at both ends.
    """
    height, width = mask.shape
    counts = np.empty(height, np.intp)
    for y in range(height):
        starts = np.int32(mask[y, 0])
        for x in range(width - 1):
            starts = np.int32(starts + (mask[y, x + 1] > mask[y, x]))
        counts[y] = starts
    count = counts.sum()
    runs, edges = np.empty((count, 4), np.intp), np.empty(width + 2, np.intp)
    parents, above, run = (
        runs[:, 3],
        0,
        0,
    )  # Until the end, a run holds an earlier run of its part, or itself.
    for y in range(height):
        found, before, first = 0, False, run
        for x in range(width if counts[y] else 0):
            edges[np.uint64(found)] = x
            found, before = found + (mask[y, x] != before), mask[y, x]
        edges[found] = width
        for edge in range(0, found, 2):
            runs[run, 0], runs[run, 1], runs[run, 2], parents[run] = y, edges[edge], edges[edge + 1], run
            while above < first and runs[above, 2] + reach <= runs[run, 1]:
                above += 1
            for other in range(above, first):
                if runs[other, 1] >= runs[run, 2] + reach:
                    break
                root, own = other, parents[run]
                while parents[root] != root:
                    root = parents[root]
                parents[root] = parents[own] = parents[other] = parents[run] = min(root, own)
            run += 1
        above = first
    parts = 0
    for run in range(count):
        is_first = parents[run] == run
        parents[run] = parts if is_first else parents[parents[run]]
        parts += is_first
    return runs, parts


@compiler()
def _diagonals(runs: Integers, count: int) -> Floats:
    top, left = np.full(count, np.inf), np.full(count, np.inf)
    bottom, right = np.zeros(count), np.zeros(count)
    for run in range(len(runs)):
        y, part = runs[run, 0], runs[run, 3]
        top[part], left[part] = min(top[part], y), min(left[part], runs[run, 1])
        bottom[part], right[part] = y + 1, max(right[part], runs[run, 2])
    return np.hypot(bottom - top, right - left)


@compiler()
def _overlaps(runs: Integers, count: int, mask: Mask) -> Integers:
    areas = np.zeros(count, np.intp)
    for run in range(len(runs)):
        y, area = runs[run, 0], 0
        for x in range(runs[run, 1], runs[run, 2]):
            area += mask[y, np.uint64(x)]
        areas[runs[run, 3]] += area
    return areas


@compiler()
def _paint(runs: Integers, values: NDArray[Any], plane: NDArray[Any]) -> None:
    for run in range(len(runs)):
        y, value = runs[run, 0], values[runs[run, 3]]
        if value != 0:
            for x in range(runs[run, 1], runs[run, 2]):
                plane[y, np.uint64(x)] = value
