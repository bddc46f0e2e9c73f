"""Zeiss CZI, through Zeiss's own pylibCZIrw. Scenes lie at their places on the glass."""

from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import fromstring

import numpy as np
from pylibCZIrw import czi

from stainops.formats import faults, limits
from stainops.formats.codecs import ColourSpace, Samples, bits_in_use
from stainops.formats.limits import plausible_mpp
from stainops.formats.slide import Box, Level
from stainops.stains.density import RGB

_CACHE = czi.CacheOptions(czi.CacheType.Standard, max_memory_usage=96 << 20)
_WORKING_BYTES = 18  # a pixel of 16 bits: stored, decoded and composed
_TELLING_SIDES = 256  # the rounded size of a smaller block does not tell its factor
_SAMPLED_BLOCKS, _SAMPLED_SIDE = 16, 512


class CziReader:
    origin = (0, 0)
    icc: str | None = None

    def __init__(self, path: Path) -> None:
        self._file = file = czi.CziReader(str(path), cache_options=_CACHE)
        extents, kind = file.total_bounding_box, file.get_channel_pixel_type(0)
        if extents["C"][1] > 1:
            raise faults.fluorescence()
        if kind not in ("Bgr24", "Bgr48"):
            raise faults.greyscale() if kind.startswith("Gray") else faults.not_read("floating-point CZI")
        self._plane = {"Z": extents["Z"][1] // 2}
        self._x, self._y, width, height = file.total_bounding_rectangle_no_pyramid
        layers = self._layers()
        self.levels = tuple(
            Level(max(width // factor, 1), max(height // factor, 1), float(factor))
            for factor in sorted(layers)
        )
        self._colours = ColourSpace(bits=8 if kind == "Bgr24" else self._depth(layers[1]))
        self._white = ((1 << self._colours.bits) - 1) / (255 if kind == "Bgr24" else 65535)
        scaling = fromstring(file.raw_metadata).iterfind(".//Scaling/Items/Distance")
        microns = {axis.get("Id"): float(axis.findtext("Value", "0")) * 1e6 for axis in scaling}
        self.mpp = plausible_mpp(microns.get("X"), microns.get("Y"))

    def read(self, level: int, box: Box) -> RGB:
        factor = int(self.levels[level].downsample)
        x, y, width, height = (side * factor for side in box)
        spare = factor // 2  # libCZI rounds the size of its answer down
        area = Box(self._x + x, self._y + y, width + spare, height + spare)
        return _swapped(self._colours.to_rgb(self._samples(area, factor, self._white)))

    def _samples(self, area: Box, factor: int, background: float) -> Samples:
        return self._file.read(area, self._plane, zoom=1 / factor, background_pixel=(background,) * 3)

    def _layers(self) -> dict[int, list[Box]]:
        """Where the blocks of each reduction lie."""
        blocks: list[tuple[Box, int, int]] = []

        def note(_: int, block: Any) -> bool:
            area, stored = block.logicalRect, block.physicalSize
            blocks.append((Box(area.x, area.y, area.w, area.h), stored.w, stored.h))
            return len(blocks) <= limits.MAX_TILES

        self._file.enumerate_subblocks(note)
        limits.check_tile_count(len(blocks))
        layers = defaultdict(list)
        for area, width, height in blocks:
            limits.check_tile(width, height, width * height * _WORKING_BYTES)
            if area[2:] == (width, height) or width + height >= _TELLING_SIDES:
                layers[round((area.width + area.height) / (width + height))].append(area)
        return layers

    def _depth(self, blocks: list[Box]) -> int:
        """A camera's 12 or 14 bits are stored as 16."""
        spread = blocks[:: -(-len(blocks) // _SAMPLED_BLOCKS)]
        corners = (Box(block.x, block.y, _SAMPLED_SIDE, _SAMPLED_SIDE) for block in spread)
        return bits_in_use(max(int(self._samples(corner, 1, 0).max()) for corner in corners))


def _swapped(bgr: RGB) -> RGB:
    rgb = np.empty_like(bgr, order="C")
    for channel in range(3):  # several times faster than copying a reversed view
        rgb[..., channel] = bgr[..., 2 - channel]
    return rgb
