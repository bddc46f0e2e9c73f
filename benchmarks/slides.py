"""Gigapixel test slides, built in seconds: a mosaic of tissue repeats, and each tile is encoded once.

`write_aperio` writes a 40x slide as an Aperio scanner does, which is the common workload. `write_mosaic`
writes one whose tiles lie on stainops' own grid, which is the easiest case.
"""

import io
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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

APERIO_TILE = 240
APERIO_MPP = 0.2527
APERIO_QUALITY = 70
JPEG2000_RATIO = 14  # The tissue of a TCGA slide of "J2K/KDU Q=70" is compressed 13.5 times.
CODECS = ("JPEG", "JPEG 2000")

_CROP = 768
_THUMBNAIL = 768
_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_TABLE_MARKERS, _FRAME_MARKER, _SCAN_MARKER = (0xDB, 0xC4), 0xC0, 0xDA


@dataclass(frozen=True)
class _Tiling:
    """How a level is stored. The mosaic's side is a multiple of the tile's, so that tiles repeat."""

    side: int
    crops_across: int
    encode: Callable[[RGB], bytes]


def crops() -> list[RGB]:
    """Real 40x crops if there are any, else synthetic ones."""
    if DATA:
        return [np.array(Image.open(path).convert("RGB")) for path in sorted(Path(DATA).glob("centres/*/*"))]
    stainings = list(CENTRES.values()) * 4
    return [
        render(tissue(1000, 1000, seed=seed, mpp=MPP, glass=False), staining, seed=seed)
        for seed, staining in enumerate(stainings)
    ]


def write_aperio(path: Path, side: int, codec: str = "JPEG", tissue_share: float = 1) -> float:
    """Write a square 40x SVS with a square of tissue in the middle. Returns its megapixels of tissue.

    Its levels are reduced 1, 4 and 16 times, so none is at 20x. JPEG tiles hold RGB without subsampling, and
    share their tables. JPEG 2000 tiles are lossy codestreams of compression 33005.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    margin = _margin(side, tissue_share)
    if codec == "JPEG":
        tables, _ = _split_jpeg(np.zeros((8, 8, 3), np.uint8))
        name, encode, options = "JPEG/RGB", _aperio_jpeg, {"compression": "jpeg", "jpegtables": tables}
        options |= {"subsampling": (1, 1), "compressionargs": {"outcolorspace": "rgb"}}
    else:
        name, encode, options = "J2K/KDU", _aperio_jpeg2000, {"compression": 33005}
    header = f"Aperio Image Library v12.0.15\r\n{side}x{side} ({APERIO_TILE}x{APERIO_TILE})"
    facts = f"{name} Q={APERIO_QUALITY}|AppMag = 40|MPP = {APERIO_MPP}"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for shrink in (1, 4, 16):
            size = side // shrink
            tiff.write(
                _tiles(_Tiling(APERIO_TILE, 5, encode), size, margin // shrink, shrink),
                shape=(size, size, 3),
                dtype=np.uint8,
                tile=(APERIO_TILE, APERIO_TILE),
                photometric="rgb",
                description=f"{header} {facts}" if shrink == 1 else f"{header} -> {size}x{size} {name}",
                metadata=None,
                **options,
            )
            if shrink == 1:  # Readers take the second page for the thumbnail.
                description = f"{header} -> {_THUMBNAIL}x{_THUMBNAIL} - "
                tiff.write(
                    _thumbnail(side, margin), compression="jpeg", description=description, metadata=None
                )
    return (side - 2 * margin) ** 2 / 1e6


def write_mosaic(path: Path, side: int, tissue_share: float = 1) -> float:
    """Write a square JPEG pyramid with a square of tissue in the middle. Returns its megapixels of tissue."""
    path.parent.mkdir(parents=True, exist_ok=True)
    margin = _margin(side, tissue_share)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for shrink in (4**power for power in range(5) if side // 4**power >= TILE):
            size, per_cm = side // shrink, 10_000 / MPP / shrink
            tiff.write(
                _tiles(_Tiling(TILE, 4, _subsampled_jpeg), size, margin // shrink, shrink),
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


def _margin(side: int, tissue_share: float) -> int:
    return round(side * (1 - math.sqrt(tissue_share)) / 2)


def _tiles(tiling: _Tiling, size: int, margin: int, shrink: int) -> Iterator[bytes]:
    period = _CROP * tiling.crops_across // shrink

    def span(start: int) -> tuple[int, int, int]:
        """Where a tile lies in the mosaic, and which part of it is tissue."""
        first, last = max(margin - start, 0), min(size - margin - start, tiling.side)
        return (start % period, first, last) if first < last else (0, 0, 0)

    spans = [span(start) for start in range(0, size, tiling.side)]
    return (_tile(tiling, shrink, down, across) for down in spans for across in spans)


@cache
def _tile(tiling: _Tiling, shrink: int, down: tuple[int, int, int], across: tuple[int, int, int]) -> bytes:
    (y, top, bottom), (x, left, right) = down, across
    noise = np.random.default_rng(0).normal(GLASS, 1.5 / shrink, (tiling.side, tiling.side, 3))
    pixels = noise.round().astype(np.uint8)
    rows = _mosaic(tiling.crops_across, shrink).take(range(y + top, y + bottom), axis=0, mode="wrap")
    pixels[top:bottom, left:right] = rows.take(range(x + left, x + right), axis=1, mode="wrap")
    return tiling.encode(pixels)


@cache
def _mosaic(across: int, shrink: int) -> RGB:
    if shrink > 1:
        return np.array(Image.fromarray(_mosaic(across, 1)).reduce(shrink))
    pieces = [crop[:_CROP, :_CROP] for crop in crops()] * 2
    return np.vstack([np.hstack(pieces[row::across][:across]) for row in range(across)])


def _thumbnail(side: int, margin: int) -> RGB:
    places = np.arange(_THUMBNAIL) * side // _THUMBNAIL
    pixels = _mosaic(5, 16).take(places // 16, axis=0, mode="wrap").take(places // 16, axis=1, mode="wrap")
    is_glass = (places < margin) | (places >= side - margin)
    pixels[is_glass] = pixels[:, is_glass] = GLASS
    return pixels


def _subsampled_jpeg(pixels: RGB) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(pixels, QUALITY, subsampling="420"))


def _aperio_jpeg(pixels: RGB) -> bytes:
    return _split_jpeg(pixels)[1]


def _split_jpeg(pixels: RGB) -> tuple[bytes, bytes]:
    """Encode RGB, and return the tables and the image as separate streams, with no other header."""
    stream = bytes(
        imagecodecs.jpeg8_encode(
            pixels, APERIO_QUALITY, colorspace="rgb", outcolorspace="rgb", subsampling="444", optimize=False
        )
    )
    tables, frame, start = b"", b"", len(_START_OF_IMAGE)
    while (marker := stream[start + 1]) != _SCAN_MARKER:
        segment = stream[start : start + 2 + int.from_bytes(stream[start + 2 : start + 4])]
        tables += segment if marker in _TABLE_MARKERS else b""
        frame += segment if marker == _FRAME_MARKER else b""
        start += len(segment)
    return _START_OF_IMAGE + tables + _END_OF_IMAGE, _START_OF_IMAGE + frame + stream[start:]


def _aperio_jpeg2000(pixels: RGB) -> bytes:
    """Encode with the wavelet, colour transform, levels and code blocks of a TCGA slide."""
    ratio = JPEG2000_RATIO if pixels.min() < GLASS - 20 else 10 * JPEG2000_RATIO
    Image.fromarray(pixels).save(
        stream := io.BytesIO(), "JPEG2000", no_jp2=True, irreversible=True, mct=1, quality_layers=[ratio]
    )
    return stream.getvalue()
