"""A normalised slide as a JPEG-compressed pyramidal OME-TIFF, for viewers that read no zarr."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
import tifffile

from stainops.errors import SetupError
from stainops.formats.slide import Box
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.halving import Planes, halve
from stainops.store.layout import CHUNK, Cell
from stainops.training.pixels import SlidePixels
from stainops.training.staging import staged

QUALITY = 90

_READ_LEVEL = 3  # one tile of this level is as much of level 0 as is read at a time
_SUBSAMPLING = (2, 2)
_MICRONS_PER_CM = 10_000


def export_slide(
    dest: str | os.PathLike[str], slide_id: str, out: str | os.PathLike[str], *, quality: int = QUALITY
) -> Location:
    """Write a slide's normalised image to a new file, at a path or URL."""
    target = Location.parse(out, "dest")
    if not 1 <= quality <= 100:
        raise SetupError(f"the JPEG quality must be from 1 to 100, not {quality}")
    if not target.name.lower().endswith((".tif", ".tiff")):
        raise SetupError(f"{target} must be the name of a file, ending in .ome.tif")
    _require_vacant(target)
    slide = SlidePixels(Dataset.open(dest), slide_id)
    with staged(target) as path, tempfile.TemporaryFile(dir=path.parent) as spool:
        _write_tiff(path, slide, _JpegPyramid(slide, quality, spool))
        _require_vacant(target)
    return target


def _require_vacant(target: Location) -> None:
    if target.entry():
        raise SetupError(f"{target} exists, and an export replaces nothing; remove it or give another name")


class _JpegPyramid:
    """Every tile of every level, made in one pass over level 0 and kept on disk until the TIFF wants it."""

    def __init__(self, slide: SlidePixels, quality: int, spool: IO[bytes]) -> None:
        self._slide, self._layout, self._quality, self._spool = slide, slide.layout, quality, spool
        levels = range(self._layout.levels)
        self._places = [np.zeros((*self._layout.kept_at(level).shape, 2), np.int64) for level in levels]
        for cell in np.ndindex(self._layout.kept_at(levels[-1]).shape):
            self._build(levels[-1], (cell[0], cell[1]))

    def tiles(self, level: int) -> Iterator[bytes]:
        glass = self._jpeg(np.full((3, CHUNK, CHUNK), 255, np.uint8))
        for offset, length in self._places[level].reshape(-1, 2):
            self._spool.seek(offset)
            yield self._spool.read(length) or glass

    def _build(self, level: int, cell: Cell) -> Planes:
        """Encode a tile and all the finer ones that it covers, and return its pixels."""
        box = self._layout.box(level, cell)
        if not self._layout.kept_at(level)[cell]:
            return np.full((3, box.height, box.width), 255, np.uint8)
        if level <= _READ_LEVEL:
            x, y, side = box.x << level, box.y << level, CHUNK << level
            whole = Box(x, y, min(side, self._layout.width - x), min(side, self._layout.height - y))
            planes = self._slide.read("normalized", 0, whole)
            for finer in range(level):
                self._keep(finer, x >> finer, y >> finer, planes)
                planes = halve(planes)
        else:
            shape = self._layout.kept_at(level - 1).shape
            rows, columns = (range(2 * i, min(2 * i + 2, end)) for i, end in zip(cell, shape, strict=True))
            planes = halve(np.block([[self._build(level - 1, (r, c)) for c in columns] for r in rows]))
        self._keep(level, box.x, box.y, planes)
        return planes

    def _keep(self, level: int, x: int, y: int, planes: Planes) -> None:
        for top, left in itertools.product(*(range(0, length, CHUNK) for length in planes.shape[1:])):
            cell = (y + top) // CHUNK, (x + left) // CHUNK
            if self._layout.kept_at(level)[cell]:
                jpeg = self._jpeg(planes[:, top : top + CHUNK, left : left + CHUNK])
                self._places[level][cell] = self._spool.tell(), len(jpeg)
                self._spool.write(jpeg)

    def _jpeg(self, planes: Planes) -> bytes:
        # A flat border would ring into the last pixels of the image.
        whole = np.pad(planes, [(0, 0), *((0, CHUNK - length) for length in planes.shape[1:])], mode="edge")
        rgb = np.stack(list(whole), axis=-1)
        return bytes(imagecodecs.jpeg8_encode(rgb, self._quality, subsampling=_SUBSAMPLING))


def _write_tiff(path: Path, slide: SlidePixels, pyramid: _JpegPyramid) -> None:
    mpp, levels = slide.record.mpp, slide.layout.levels
    scale = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}  # OME's default unit is µm
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level in range(levels):
            width, height = slide.layout.size(level)
            per_cm = _MICRONS_PER_CM / (mpp * 2**level) if mpp else None
            tiff.write(
                pyramid.tiles(level),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(CHUNK, CHUNK),
                photometric="ycbcr",
                compression="jpeg",
                subsampling=_SUBSAMPLING,
                resolution=(per_cm, per_cm) if per_cm else None,
                resolutionunit="centimeter" if per_cm else None,
                subifds=None if level else levels - 1,
                subfiletype=tifffile.FILETYPE.REDUCEDIMAGE if level else 0,
                metadata=None if level else {"axes": "YXS", **scale},
            )
