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
from stainops.store.images import StoredImage
from stainops.store.layout import CHUNK
from stainops.store.shards import BLOCK_BYTES, COMPRESSOR, EFFORT

_PEER_REGION = 1024
_PEER_LEVELS = 5


def floor_seconds(slide: Path, dataset: Dataset) -> float:
    """CPU time to decode the slide's tiles and to compress the chunks of its dataset, and nothing else."""
    seconds = 0.0

    def timed(function: Callable[[Any], Any], argument: Any) -> None:
        nonlocal seconds
        start = time.process_time()
        function(argument)
        seconds += time.process_time() - start

    with tifffile.TiffFile(slide) as tiff:
        for tile, _ in tiff.filehandle.read_segments(tiff.pages[0].dataoffsets, tiff.pages[0].databytecounts):
            timed(imagecodecs.jpeg8_decode, tile)
    plan = dataset.finished(slide.name)
    layout = plan.layout()
    for pixels in dataset.images(plan.profile):
        image = StoredImage(dataset.folder(slide.name), layout, pixels)
        for block, level in layout.shards():
            for cell in layout.chunks(block, level):
                timed(
                    pixels.compress,
                    image.read(level, layout.box(level, cell)._replace(width=CHUNK, height=CHUNK)),
                )
    return seconds


def peer_seconds(slide: Path, folder: Path, dataset: Dataset) -> dict[str, float]:
    """CPU time of tiffslide, torchstain's Macenko and zarr, for each of torchstain's backends.

    It writes both pyramids with our chunks, types and compressors, in one thread and with no scheduler.
    Every write is a whole shard, and the concentrations are those that torchstain computes anyway.
    """
    import torch
    from torchstain import normalizers

    torch.set_num_threads(1)
    backends = {"torch": lambda rgb: torch.from_numpy(rgb).permute(2, 0, 1), "numpy": lambda rgb: rgb}
    seconds = {}
    for backend, as_input in backends.items():
        normalizer, solved = normalizers.MacenkoNormalizer(backend), []
        _keep_concentrations(normalizer, solved)
        with threadpool_limits(1):
            start = time.process_time()
            source = tiffslide.TiffSlide(slide)
            width, height = source.dimensions
            pyramids = _peer_arrays(folder / backend, dataset, slide.name, width, height)
            for y in range(0, height, _PEER_REGION):
                for x in range(0, width, _PEER_REGION):
                    rgb = source.read_region((x, y), 0, (_PEER_REGION, _PEER_REGION), as_array=True)
                    normalized = torch.as_tensor(normalizer.normalize(as_input(rgb), stains=False)[0])
                    stains = torch.as_tensor(solved.pop()).reshape(2, _PEER_REGION, _PEER_REGION)
                    for planes, levels in zip(
                        (stains.float(), normalized.permute(2, 0, 1).float()), pyramids, strict=True
                    ):
                        for level, array in enumerate(levels):
                            top, left, side = y >> level, x >> level, _PEER_REGION >> level
                            kind = torch.uint8 if array.dtype == np.uint8 else torch.float16
                            array[:, top : top + side, left : left + side] = planes.to(kind).numpy()
                            planes = torch.nn.functional.avg_pool2d(planes, 2)
            seconds[backend] = time.process_time() - start
    return seconds


def _keep_concentrations(normalizer: Any, solved: list[Any]) -> None:
    name = f"_{type(normalizer).__name__}__find_concentration"
    find = getattr(normalizer, name)

    def keeping(*arguments: Any) -> Any:
        solved.append(find(*arguments))
        return solved[-1]

    setattr(normalizer, name, keeping)


def _peer_arrays(folder: Path, dataset: Dataset, slide_id: str, width: int, height: int) -> list[list[Any]]:
    return [
        [
            zarr.create_array(
                folder / pixels.name / str(level),
                shape=(pixels.channels, height >> level, width >> level),
                dtype=pixels.dtype,
                overwrite=True,
                chunks=(pixels.channels, *[min(CHUNK, _PEER_REGION >> level)] * 2),
                shards=(pixels.channels, *[_PEER_REGION >> level] * 2)
                if _PEER_REGION >> level > CHUNK
                else None,
                compressors=zarr.codecs.BloscCodec(
                    cname=COMPRESSOR, clevel=EFFORT, shuffle="bitshuffle", blocksize=BLOCK_BYTES
                ),
            )
            for level in range(_PEER_LEVELS)
        ]
        for pixels in dataset.images(dataset.finished(slide_id).profile)
    ]
