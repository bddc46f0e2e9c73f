"""What stainops is measured against: the codecs alone, and a pipeline of other tools."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
import tiffslide
import zarr
from threadpoolctl import threadpool_limits

from stainops.store.dataset import Dataset
from stainops.store.images.reading import stored_images
from stainops.store.images.tiff import QUALITY, SUBSAMPLING
from stainops.store.layout import BLOSC_BLOCK_BYTES, CHUNK, COMPRESSION_LEVEL, COMPRESSOR, Layout

_SAMPLE = 1000  # chunks of a level
_PEER_REGION = 1024
_PEER_LEVELS = 5


def floor_seconds(slide: Path, dataset: Dataset) -> dict[str, float]:
    """CPU time to decode the tiles that are needed and to compress the chunks that are written, and no more.

    It is given for the default outputs and for `tiff`. The slide has JPEG tiles of a chunk's size, and the
    dataset has the default outputs.
    """
    plan = dataset.finished_plan(slide.name)
    layout, images = plan.layout(), stored_images(dataset.folder(slide.name), plan)
    seconds = dict.fromkeys(("decode", "blosc", "jpeg"), 0.0)

    def timed(
        codec: str, weight: float, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> None:
        start = time.thread_time()
        function(*arguments, **options)
        seconds[codec] += weight * (time.thread_time() - start)

    with tifffile.TiffFile(slide) as tiff:
        page, (cells, weight) = tiff.pages[0], _sample(layout, 0)
        assert page.tile == (CHUNK, CHUNK)
        for row, column in cells:
            number = row * layout.kept.shape[1] + column
            tiff.filehandle.seek(page.dataoffsets[number])
            tile = tiff.filehandle.read(page.databytecounts[number])
            timed("decode", weight, imagecodecs.jpeg8_decode, tile, tables=page.jpegtables)
    for level in range(layout.levels):
        cells, weight = _sample(layout, level)
        for cell in cells:
            box = layout.box(level, cell)._replace(width=CHUNK, height=CHUNK)
            for name, image in images.items():
                timed("blosc", weight, image.pixels.compress, chunk := image.read(level, box))
                if name == "normalized":
                    rgb = np.stack(list(chunk), axis=-1)
                    timed("jpeg", weight, imagecodecs.jpeg8_encode, rgb, QUALITY, subsampling=SUBSAMPLING)
    return {"default": seconds["decode"] + seconds["blosc"], "tiff": seconds["decode"] + seconds["jpeg"]}


def _sample(layout: Layout, level: int) -> tuple[list[tuple[int, int]], float]:
    """Some of a level's written chunks, and how many each stands for."""
    cells = np.argwhere(layout.kept_at(level))
    chosen = np.random.default_rng(0).permutation(cells)[:_SAMPLE].tolist()
    return sorted(map(tuple, chosen)), len(cells) / len(chosen)


def peer_seconds(slide: Path, folder: Path, dataset: Dataset) -> float:
    """CPU time of what a careful person would write with tiffslide, float32 NumPy and zarr.

    It is handed one matrix for the whole slide, and writes both pyramids with our chunks, types and
    compressor, a whole shard at a time, in one thread and with no scheduler.
    """
    profile, reference = dataset.finished_plan(slide.name).profile, dataset.manifest.reference
    unmix = np.linalg.pinv(profile.matrix).astype(np.float32)
    remix = (-np.log(10) * reference.matrix * reference.p99 / profile.p99).astype(np.float32)
    white = profile.white.astype(np.float32)[:, None]
    with threadpool_limits(1):
        start = time.process_time()
        source = tiffslide.TiffSlide(slide)
        width, height = source.dimensions
        pyramids = [_peer_arrays(folder, *kind, width, height) for kind in ((2, "float16"), (3, "uint8"))]
        for y in range(0, height, _PEER_REGION):
            for x in range(0, width, _PEER_REGION):
                rgb = source.read_region((x, y), 0, (_PEER_REGION, _PEER_REGION), as_array=True)
                light = np.maximum(rgb.reshape(-1, 3).T, 1).astype(np.float32, order="C")
                concentrations = unmix @ np.maximum(np.log10(white / light), 0)
                normalized = np.minimum(255 * np.exp(remix @ concentrations), 255) + 0.5
                for planes, arrays in zip((concentrations, normalized), pyramids, strict=True):
                    _peer_write(planes.reshape(-1, _PEER_REGION, _PEER_REGION), arrays, x, y)
        return time.process_time() - start


def _peer_write(planes: np.ndarray, arrays: list[Any], x: int, y: int) -> None:
    for level, array in enumerate(arrays):
        top, left, side = y >> level, x >> level, _PEER_REGION >> level
        array[:, top : top + side, left : left + side] = planes.astype(array.dtype)
        rows = planes[:, ::2] + planes[:, 1::2]
        planes = (rows[..., ::2] + rows[..., 1::2]) / 4


def _peer_arrays(folder: Path, channels: int, dtype: str, width: int, height: int) -> list[Any]:
    blosc = zarr.codecs.BloscCodec(
        cname=COMPRESSOR, clevel=COMPRESSION_LEVEL, shuffle="bitshuffle", blocksize=BLOSC_BLOCK_BYTES
    )
    sides = [_PEER_REGION >> level for level in range(_PEER_LEVELS)]
    return [
        zarr.create_array(
            folder / dtype / str(level),
            shape=(channels, height >> level, width >> level),
            dtype=dtype,
            overwrite=True,
            chunks=(channels, min(CHUNK, side), min(CHUNK, side)),
            shards=(channels, side, side) if side > CHUNK else None,
            compressors=blosc,
        )
        for level, side in enumerate(sides)
    ]
