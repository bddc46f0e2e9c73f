"""Slides that a third-party library reads from a local disk.

`LibrarySlide` adapts such a reader to the `Slide` interface. `OpenSlideReader` is the reader for formats
whose tiles must be stitched: MIRAX, Hamamatsu VMS and VMU, Ventana BIF and Trestle. Zeiss's is in `czi`.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from stainops.errors import StainopsError, UnreadableError
from stainops.formats import limits
from stainops.formats.limits import plausible_mpp
from stainops.formats.slide import ICC_TREATMENT, Box, Level, Slide, cells_under, paste, white_canvas
from stainops.formats.staging import StagedFiles
from stainops.stains.density import RGB

_CELL_SIDE = 512
_CACHED_CELLS = 80  # These take 63 MB, and span the widest box that resampling asks for.
_OPEN_READERS = 4


class _Reader(Protocol):
    """A slide that a third-party library has opened. Its attributes are those of `Slide`."""

    levels: tuple[Level, ...]
    mpp: float | None
    origin: tuple[int, int]
    has_scenes: bool
    icc: str | None

    def read(self, level: int, box: Box) -> RGB:
        """Return a new array with the pixels of a box, which must be inside the level."""


_OpenReader = Callable[[Path], _Reader]


class LibrarySlide(Slide):
    """A slide whose pixels a third-party library reads from staged files.

    Open readers are cached per process and not on the slide, so the slide is safe across a fork.
    """

    def __init__(self, format: str, files: StagedFiles, open: _OpenReader) -> None:
        self.format, self._files, self._open = format, files, open
        with self._reader() as reader:
            self.levels, self.mpp = reader.levels, reader.mpp
            self.origin, self.has_scenes, self.icc = reader.origin, reader.has_scenes, reader.icc
        limits.check_dimensions(self.width, self.height)

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        read = lru_cache(_CACHED_CELLS if level else 0)(partial(self._read, level))
        for box in boxes:
            parts = self._parts(level, box)
            if level == 0 and parts == [box]:
                yield read(box)
                continue
            pixels = white_canvas(box)
            for part in parts:
                paste(read(part), part.x - box.x, part.y - box.y, pixels)
            yield pixels

    def _parts(self, level: int, box: Box) -> list[Box]:
        """Return the boxes to ask the library for in order to fill `box`, clipped to the level.

        Levels other than 0 are read on a fixed grid, because a library's pixels there vary with the corner of
        the box.
        """

        def spans(start: int, length: int, limit: int) -> list[tuple[int, int]]:
            if level == 0:
                pixels = cells_under(start, length, 1, limit)
                return [(pixels.start, len(pixels))] if pixels else []
            cells = cells_under(start, length, _CELL_SIDE, limit)
            return [(cell * _CELL_SIDE, min(_CELL_SIDE, limit - cell * _CELL_SIDE)) for cell in cells]

        size = self.levels[level]
        rows, columns = spans(box.y, box.height, size.height), spans(box.x, box.width, size.width)
        return [Box(x, y, width, height) for (y, height), (x, width) in itertools.product(rows, columns)]

    def _read(self, level: int, box: Box) -> RGB:
        with self._reader() as reader:
            return reader.read(level, box)

    @contextmanager
    def _reader(self) -> Iterator[_Reader]:
        """Stage the files and yield an open reader, turning the library's errors into `UnreadableError`."""
        with self._files.path() as path:
            try:
                yield _cached_reader(self._open, path, path.lstat().st_ctime_ns, os.getpid())
            except (StainopsError, MemoryError, ImportError):
                raise
            except Exception:  # noqa: BLE001 - a library's own message may quote patient data from the file
                _cached_reader.cache_clear()  # OpenSlide never recovers from an error.
                raise UnreadableError(
                    f"the slide is damaged, or is a kind of {self.format} that stainops cannot read; "
                    "copy it again, or convert it to OME-TIFF or DICOM WSI"
                ) from None


class OpenSlideReader:
    """A reader for `LibrarySlide` that uses OpenSlide, and composites transparent pixels on white."""

    has_scenes = False

    def __init__(self, path: Path) -> None:
        from openslide import OpenSlide  # Most slides do not need it, and it is slow to load.

        self._slide = slide = OpenSlide(path)
        scales = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        self.levels = tuple(Level(*size, downsample) for size, downsample in scales)
        self.mpp = plausible_mpp(*(slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy"))
        self.origin = self._integer_property("bounds-x"), self._integer_property("bounds-y")
        self.icc = ICC_TREATMENT if self._integer_property("icc-size") else None
        width, height = (
            self._integer_property("level[0].tile-width"),
            self._integer_property("level[0].tile-height"),
        )
        limits.check_tile(width, height, 4 * width * height)

    def read(self, level: int, box: Box) -> RGB:
        scale = self.levels[level].downsample
        region = self._slide.read_region((round(box.x * scale), round(box.y * scale)), level, box[2:])
        canvas = Image.new("RGB", region.size, "white")
        canvas.paste(region, mask=region)
        return np.array(canvas)

    def _integer_property(self, name: str) -> int:
        return int(self._slide.properties.get(f"openslide.{name}", 0))


@lru_cache(_OPEN_READERS)
def _cached_reader(open: _OpenReader, path: Path, changed_ns: int, pid: int) -> _Reader:
    """Return an open reader for `path`.

    `changed_ns` and `pid` only key the cache: a file staged again needs a new reader, as does a forked
    process.
    """
    return open(path)
