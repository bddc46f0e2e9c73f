"""Slides whose tiles OpenSlide stitches: MIRAX, Hamamatsu VMS and VMU, Ventana BIF and Trestle."""

from pathlib import Path

import numpy as np
from openslide import OpenSlide
from PIL import Image

from stainops.formats import limits
from stainops.formats.resolution import plausible_mpp
from stainops.formats.samples import ICC_TREATMENT
from stainops.formats.slide import Box, Level
from stainops.stains.density import RGB


class OpenSlideReader:
    def __init__(self, path: Path) -> None:
        self._slide = slide = OpenSlide(path)
        scales = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        self.levels = tuple(Level(*size, downsample) for size, downsample in scales)
        self.mpp = plausible_mpp(*(slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy"))
        self.origin = self._whole("bounds-x"), self._whole("bounds-y")
        self.icc = ICC_TREATMENT if self._whole("icc-size") else None
        width, height = self._whole("level[0].tile-width"), self._whole("level[0].tile-height")
        limits.check_tile(width, height, 4 * width * height)

    def read(self, level: int, box: Box) -> RGB:
        scale = self.levels[level].downsample
        region = self._slide.read_region((round(box.x * scale), round(box.y * scale)), level, box[2:])
        glass = Image.new("RGB", region.size, "white")
        glass.paste(region, mask=region)
        return np.array(glass)

    def _whole(self, name: str) -> int:
        return int(self._slide.properties.get(f"openslide.{name}", 0))
