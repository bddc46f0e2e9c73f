"""Gigapixel test slides, built in seconds: a mosaic of tissue repeats, and each tile is encoded once."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from stainops.stains.density import RGB
from stainops.synthetic import CENTRES, render, tissue

TILE = 256
MPP = 0.25
QUALITY = 80
GLASS = 244
DATA = os.environ.get("STAINOPS_TEST_DATA")

_CROP, _CROPS_ACROSS = 768, 4
_PERIOD = _CROP * _CROPS_ACROSS


def crops() -> list[RGB]:
    """Real 40x crops if there are any, else synthetic ones."""
    if DATA:
        return [np.array(Image.open(path).convert("RGB")) for path in sorted(Path(DATA).glob("centres/*/*"))]
    stainings = list(CENTRES.values()) * 4
    return [
        render(tissue(1000, 1000, seed=seed, mpp=MPP, glass=False), staining, seed=seed)
        for seed, staining in enumerate(stainings)
    ]


def write_mosaic(path: Path, side: int, tissue_share: float = 1) -> float:
    """Write a square JPEG pyramid with a square of tissue in the middle. Returns its megapixels of tissue."""
    path.parent.mkdir(parents=True, exist_ok=True)
    margin = round(side * (1 - math.sqrt(tissue_share)) / 2)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for shrink in (4**power for power in range(5) if side // 4**power >= TILE):
            size, per_cm = side // shrink, 10_000 / MPP / shrink
            tiff.write(
                _tiles(size, margin // shrink, shrink),
                shape=(size, size, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                resolution=(per_cm, per_cm),
                resolutionunit="centimeter",
                subfiletype=int(shrink > 1),
                metadata=None,
            )
    return (side - 2 * margin) ** 2 / 1e6


def _tiles(size: int, margin: int, shrink: int) -> Iterator[bytes]:
    period = _PERIOD // shrink

    def span(start: int) -> tuple[int, int, int]:
        """Where a tile lies in the mosaic, and which part of it is tissue."""
        first, last = max(margin - start, 0), min(size - margin - start, TILE)
        return (start % period, first, last) if first < last else (0, 0, 0)

    spans = [span(start) for start in range(0, size, TILE)]
    return (_tile(shrink, down, across) for down in spans for across in spans)


@cache
def _tile(shrink: int, down: tuple[int, int, int], across: tuple[int, int, int]) -> bytes:
    (y, top, bottom), (x, left, right) = down, across
    pixels = np.random.default_rng(0).normal(GLASS, 1.5 / shrink, (TILE, TILE, 3)).round().astype(np.uint8)
    rows = _mosaic(shrink).take(range(y + top, y + bottom), axis=0, mode="wrap")
    pixels[top:bottom, left:right] = rows.take(range(x + left, x + right), axis=1, mode="wrap")
    return bytes(imagecodecs.jpeg8_encode(pixels, QUALITY, subsampling="420"))


@cache
def _mosaic(shrink: int) -> RGB:
    if shrink > 1:
        return np.array(Image.fromarray(_mosaic(1)).reduce(shrink))
    pieces = [crop[:_CROP, :_CROP] for crop in crops()]
    return np.vstack([np.hstack(pieces[row::_CROPS_ACROSS][:_CROPS_ACROSS]) for row in range(_CROPS_ACROSS)])
