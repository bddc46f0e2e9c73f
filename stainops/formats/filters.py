"""How much each source pixel weighs in a scaled one, along one axis."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
