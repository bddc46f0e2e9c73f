"""Brightfield that a converter has stored as three grey channels."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from stainops.errors import UnreadableError
from stainops.formats import faults
from stainops.formats.samples import is_brightfield
from stainops.formats.slide import Box, Slide
from stainops.stains.density import RGB

T = TypeVar("T")

_SAMPLED_SIDE = 256


def in_rgb_order(channels: Sequence[T], names: Sequence[str]) -> Sequence[T]:
    """By their names if those are colours, and otherwise as they come."""
    initials = [name[:1].lower() for name in names]
    if sorted(initials) != list("bgr"):
        return channels
    return [channels[initials.index(colour)] for colour in "rgb"]


class ChannelSlide(Slide):
    """Red, green and blue, each from a grey slide of its own. Raises `RejectedError` if they are dark."""

    def __init__(self, channels: Sequence[Slide]) -> None:
        self._channels, red = channels, channels[0]
        self.format, self.mpp, self.icc, self.tile_size = red.format, red.mpp, red.icc, red.tile_size
        self.levels = tuple(level for level in red.levels if all(level in one.levels for one in channels))
        if red.levels[0] not in self.levels:
            raise UnreadableError("a colour channel lacks the full resolution; copy all of the slide's files")
        coarsest = self.levels[-1]
        width, height = min(_SAMPLED_SIDE, coarsest.width), min(_SAMPLED_SIDE, coarsest.height)
        corners = np.linspace(0, (coarsest.width - width, coarsest.height - height), 4, dtype=int).tolist()
        samples = self.read_boxes(len(self.levels) - 1, [Box(x, y, width, height) for x, y in corners])
        if not any(map(is_brightfield, samples)):
            raise faults.fluorescence()

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        readings = [one.read_boxes(one.levels.index(self.levels[level]), boxes) for one in self._channels]
        return (np.dstack([grey[..., 0] for grey in greys]) for greys in zip(*readings, strict=True))
