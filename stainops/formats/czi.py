"""The reader for Zeiss CZI, which uses Zeiss's own pylibCZIrw."""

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
# A pyramid's block covers its scene's bounding box, and its blank part must not hide another scene.
_OPTIONS = czi.ReaderOptions(enable_mask_awareness=True)
_WORKING_BYTES = 18  # A 48-bit pixel is held three times: stored, decoded and composed.
_MIN_SIDES_FOR_FACTOR = 256  # Below this width plus height, rounding hides a block's downsample.
_SAMPLED_BLOCKS, _SAMPLED_SIDE = 16, 512


class CziReader:
    """A reader for `LibrarySlide` that shows all scenes of a CZI file at their positions on the slide."""

    origin = (0, 0)
    icc: str | None = None

    def __init__(self, path: Path) -> None:
        self._file = file = czi.CziReader(str(path), cache_options=_CACHE, reader_options=_OPTIONS)
        extents, kind = file.total_bounding_box, file.get_channel_pixel_type(0)
        if extents["C"][1] > 1:
            raise faults.fluorescence()
        if kind not in ("Bgr24", "Bgr48"):
            raise (
                faults.greyscale()
                if kind.startswith("Gray")
                else faults.unsupported_format("floating-point CZI")
            )
        self._plane = {"Z": extents["Z"][1] // 2}
        self._x, self._y, width, height = file.total_bounding_rectangle_no_pyramid
        try:
            self.has_scenes = len(file.scenes_bounding_rectangle) > 1
        except ValueError:  # The scenes are numbered with gaps, as when some of several were exported.
            self.has_scenes = True
        by_factor = self._blocks_by_factor()
        self.levels = tuple(
            Level(max(width // factor, 1), max(height // factor, 1), float(factor))
            for factor in sorted(by_factor)
        )
        self._colours = ColourSpace(bits=8 if kind == "Bgr24" else self._bit_depth(by_factor[1]))
        self._white = ((1 << self._colours.bits) - 1) / (255 if kind == "Bgr24" else 65535)
        scaling = fromstring(file.raw_metadata).iterfind(".//Scaling/Items/Distance")
        microns = {axis.get("Id"): float(axis.findtext("Value", "0")) * 1e6 for axis in scaling}
        self.mpp = plausible_mpp(microns.get("X"), microns.get("Y"))

    def read(self, level: int, box: Box) -> RGB:
        factor = int(self.levels[level].downsample)
        x, y, width, height = (side * factor for side in box)
        margin = factor // 2  # libCZI rounds the size of its result down.
        area = Box(self._x + x, self._y + y, width + margin, height + margin)
        return _bgr_to_rgb(self._colours.to_rgb(self._samples(area, factor, self._white)))

    def _samples(self, area: Box, factor: int, background: float) -> Samples:
        return self._file.read(area, self._plane, zoom=1 / factor, background_pixel=(background,) * 3)

    def _blocks_by_factor(self) -> dict[int, list[Box]]:
        """Return the areas of the file's subblocks in full-resolution pixels, grouped by downsample."""
        blocks: list[tuple[Box, int, int]] = []

        def collect(_: int, block: Any) -> bool:
            area, stored = block.logicalRect, block.physicalSize
            blocks.append((Box(area.x, area.y, area.w, area.h), stored.w, stored.h))
            return len(blocks) <= limits.MAX_TILES

        self._file.enumerate_subblocks(collect)
        limits.check_tile_count(len(blocks))
        by_factor = defaultdict(list)
        for area, width, height in blocks:
            limits.check_tile(width, height, width * height * _WORKING_BYTES)
            if area[2:] == (width, height) or width + height >= _MIN_SIDES_FOR_FACTOR:
                by_factor[round((area.width + area.height) / (width + height))].append(area)
        return by_factor

    def _bit_depth(self, blocks: list[Box]) -> int:
        """Estimate the bits in use from a few blocks, since a camera's 12 or 14 bits are stored as 16."""
        sampled = blocks[:: -(-len(blocks) // _SAMPLED_BLOCKS)]
        corners = (Box(block.x, block.y, _SAMPLED_SIDE, _SAMPLED_SIDE) for block in sampled)
        return bits_in_use(max(int(self._samples(corner, 1, 0).max()) for corner in corners))


def _bgr_to_rgb(bgr: RGB) -> RGB:
    rgb = np.empty_like(bgr, order="C")
    for channel in range(3):  # This is several times faster than copying a reversed view.
        rgb[..., channel] = bgr[..., 2 - channel]
    return rgb
