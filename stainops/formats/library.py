"""Slides that another library reads, from a local disk.

Slides whose tiles OpenSlide stitches: MIRAX, Hamamatsu VMS and VMU, Ventana BIF and Trestle.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
from openslide import OpenSlide
from PIL import Image

from stainops.errors import StainopsError, UnreadableError
from stainops.formats import limits
from stainops.formats.codecs import ICC_TREATMENT
from stainops.formats.limits import plausible_mpp
from stainops.formats.slide import Box, Level, Slide, glass, paste
from stainops.formats.staging import StagedFiles
from stainops.stains.density import RGB

_CELL = 512
_HELD_CELLS = 80  # 63 MB: a row of them across the widest box that resampling asks for
_OPEN_READERS = 4


class Reader(Protocol):
    """A library's open slide."""

    levels: tuple[Level, ...]
    mpp: float | None
    origin: tuple[int, int]
    icc: str | None

    def read(self, level: int, box: Box) -> RGB:
        """A new array, for a box within the level."""


Open = Callable[[Path], Reader]


class LibrarySlide(Slide):
    """The open reader belongs to the process, so the slide itself can cross a fork."""

    def __init__(self, format: str, files: StagedFiles, open: Open) -> None:
        self.format, self._files, self._open = format, files, open
        with self._reader() as reader:
            self.levels, self.mpp = reader.levels, reader.mpp
            self.origin, self.icc = reader.origin, reader.icc
        limits.check_dimensions(self.width, self.height)

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        read = lru_cache(_HELD_CELLS if level else 0)(partial(self._read, level))
        for box in boxes:
            parts = self._parts(level, box)
            if level == 0 and parts == [box]:
                yield read(box)
                continue
            pixels = glass(box)
            for part in parts:
                paste(read(part), part.x - box.x, part.y - box.y, pixels)
            yield pixels

    def _parts(self, level: int, box: Box) -> list[Box]:
        """A coarse level is read in fixed cells, as a library's pixels there vary with the box's corner."""

        def spans(start: int, length: int, limit: int) -> list[tuple[int, int]]:
            start, stop = max(start, 0), min(start + length, limit)
            if level == 0 or start >= stop:
                return [(start, stop - start)] * (start < stop)
            return [(at, min(_CELL, limit - at)) for at in range(start - start % _CELL, stop, _CELL)]

        size = self.levels[level]
        rows, columns = spans(box.y, box.height, size.height), spans(box.x, box.width, size.width)
        return [Box(x, y, width, height) for (y, height), (x, width) in itertools.product(rows, columns)]

    def _read(self, level: int, box: Box) -> RGB:
        with self._reader() as reader:
            return reader.read(level, box)

    @contextmanager
    def _reader(self) -> Iterator[Reader]:
        with self._files.path() as path:
            try:
                yield _opened(self._open, path, path.lstat().st_ctime_ns, os.getpid())
            except (StainopsError, MemoryError):
                raise
            except Exception:  # noqa: BLE001 - a library's own message may quote patient data from the file
                _opened.cache_clear()  # OpenSlide never recovers from an error
                raise UnreadableError(
                    f"the slide is damaged, or is a kind of {self.format} that stainops cannot read; "
                    "copy it again, or convert it to OME-TIFF or DICOM WSI"
                ) from None


@lru_cache(_OPEN_READERS)
def _opened(open: Open, path: Path, changed: int, process: int) -> Reader:
    """A file that was staged anew needs a new reader, and so does a forked process."""
    return open(path)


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
