"""What stainops is measured against: the codecs alone, which are its floor, and scripts of other tools.

Each function returns CPU seconds. It times a sample, takes the least of several tries, and scales that up.
"""

import io
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np
import openslide
import simplejpeg
import tifffile
import zarr
from PIL import Image

from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.store.images.tiff_file import QUALITY
from stainops.store.layout import BLOSC_BLOCK_BYTES, CHUNK, COMPRESSION_LEVEL, COMPRESSOR, PixelFormat

TRIES = 3
EXPORT_QUALITY = 90

_SAMPLE = 64  # chunks, or tiles of the source
_PEER_REGION, _PEER_LEVELS = 1024, 5
_PEER_SOURCE_PIXELS = 1 << 22


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def exhaust(results: Iterable[object]) -> None:
    """Compute the results and keep none, because new memory for each would cost time."""
    deque(results, maxlen=0)


def least_each(function: Callable[[Any], object], items: Sequence[Any]) -> float:
    """Return the time for one item."""
    return min(cpu_seconds(lambda: exhaust(map(function, items))) for _ in range(TRIES)) / len(items)


class Floors:
    """The time that the codecs alone take for one slide of a dataset. Its source is a tiled, local TIFF."""

    def __init__(self, source: Path, dataset: Dataset) -> None:
        self._slide = slide = SlidePixels(dataset, source.name)
        layout, downsample = slide.layout, slide.record.downsample
        self._chunk_count = sum(int(layout.kept_at(level).sum()) for level in range(layout.levels))
        cells = np.random.default_rng(0).permutation(np.argwhere(layout.kept))[:_SAMPLE]
        self._boxes = [layout.box(0, tuple(cell)) for cell in cells.tolist()]
        with tifffile.TiffFile(source) as tiff:
            page = tiff.pages[0]
            self._tile_side = page.tilewidth
            rows, columns = (cells * CHUNK * downsample // self._tile_side).astype(int).T
            numbers = rows * page.chunked[1] + columns
            places = [page.dataoffsets[n] for n in numbers], [page.databytecounts[n] for n in numbers]
            streams = [stream for stream, _ in tiff.filehandle.read_segments(*places)]
            self._decode_tile = _decoding(page, streams, may_halve=downsample > math.sqrt(2))

    def decode(self) -> float:
        """Decode the source under all written chunks."""
        side = CHUNK * self._slide.record.downsample / self._tile_side
        return self._slide.layout.kept.sum() * side**2 * self._decode_tile

    def decode_under(self, corners: np.ndarray, span: int) -> float:
        """Decode the source under squares at these (x, y) of the stored level 0, each tile once."""
        edges = np.stack([corners, corners + span - 1]) * self._slide.record.downsample // self._tile_side
        touched = {
            (x, y)
            for (left, top), (right, bottom) in zip(*edges.astype(int), strict=True)
            for x in range(left, right + 1)
            for y in range(top, bottom + 1)
        }
        return len(touched) * self._decode_tile

    def encode(self, output: str, quality: int = QUALITY) -> float:
        """Compress an output's chunks of all levels."""
        if output == "tiff":
            chunks = [np.stack(list(chunk), axis=-1) for chunk in self._chunks("normalized")]
            encode = partial(simplejpeg.encode_jpeg, quality=quality, colorsubsampling="420")
            return self._chunk_count * least_each(encode, chunks)
        return self._chunk_count * least_each(self._format(output).compress, self._chunks(output))

    def decompress(self, output: str) -> float:
        """Decompress an output's chunks of all levels."""
        pixels = self._format(output)
        return self._chunk_count * least_each(
            pixels.decompress, [*map(pixels.compress, self._chunks(output))]
        )

    def _format(self, output: str) -> PixelFormat:
        return PixelFormat.of(output, self._slide.colour_map.channels)

    def _chunks(self, output: str) -> list[np.ndarray]:
        chunks = [self._format(output).blank() for _ in self._boxes]
        for chunk, box in zip(chunks, self._boxes, strict=True):
            chunk[:, : box.height, : box.width] = self._slide.read(output, 0, box)
        return chunks


def _decoding(page: tifffile.TiffPage, streams: list[bytes], *, may_halve: bool) -> float:
    """Return the time for one tile with the fastest decoder, at half size if that is allowed."""
    if page.compression == tifffile.COMPRESSION.JPEG:
        streams = [page.jpegtables[:-2] + stream[2:] if page.jpegtables else stream for stream in streams]
        side = page.tilewidth >> may_halve
        decoders = imagecodecs.jpeg8_decode, partial(simplejpeg.decode_jpeg, min_width=side, min_height=side)
    else:
        decoders = partial(imagecodecs.jpeg2k_decode, numthreads=1), partial(_pillow_jpeg2000, int(may_halve))
    return min(least_each(decoder, streams) for decoder in decoders)


def _pillow_jpeg2000(halvings: int, stream: bytes) -> None:
    image = Image.open(io.BytesIO(stream))
    image.reduce = halvings
    image.load()


def checksum_floor(folder: Path) -> float:
    """Read every file under a folder, and compute its CRC."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    sample = files[:: math.ceil(len(files) / _SAMPLE)]
    scale = sum(path.stat().st_size for path in files) / sum(path.stat().st_size for path in sample)
    return scale * len(sample) * least_each(lambda path: google_crc32c.value(path.read_bytes()), sample)


class Peers:
    """What a careful person would write with OpenSlide, Pillow, float32 NumPy, zarr and tifffile.

    A script is handed the slide's stain matrix and a map of its tissue. It runs in one thread, and pays for
    no fit and no sync. Those that write are timed on the middle of the slide.
    """

    def __init__(self, source: Path, dataset: Dataset, scratch: Path) -> None:
        self._source, self._scratch = source, scratch
        self._plan, reference = dataset.finished_plan(source.name), dataset.manifest.reference
        self._stored = dataset.folder(source.name).url
        profile, record = self._plan.profile, self._plan.record
        self._unmix = np.linalg.pinv(profile.matrix).astype(np.float32)
        self._remix = (-np.log(10) * reference.matrix * reference.p99 / profile.p99).astype(np.float32)
        self._white = profile.white.astype(np.float32)[:, None]
        self._across = max(round(math.sqrt(_PEER_SOURCE_PIXELS) / record.downsample / _PEER_REGION), 1)
        self._corner = (record.width - self._across * _PEER_REGION) // 2 // _PEER_REGION * _PEER_REGION
        self._scale = self._plan.layout().kept.sum() * (CHUNK / _PEER_REGION / self._across) ** 2

    def read_tiles(self, corners: np.ndarray, span: int, size: int) -> float:
        """Read and resize squares at these (x, y) of the stored level 0. They are not normalised."""
        with openslide.OpenSlide(self._source) as slide:
            return cpu_seconds(lambda: exhaust(self._read(slide, x, y, span, size) for x, y in corners))

    def write(self, outputs: Sequence[str]) -> float:
        """Normalise the slide, and write the pyramids with our chunks, types and codecs."""

        def work() -> None:
            writers = {name: self._writer(name, QUALITY) for name in outputs}
            with openslide.OpenSlide(self._source) as slide:
                for x, y in self._regions():
                    images = self._normalize(self._read(slide, x, y, _PEER_REGION, _PEER_REGION))
                    for name, write in writers.items():
                        write(images[name], x - self._corner, y - self._corner)

        return self._scale * min(cpu_seconds(work) for _ in range(TRIES))

    def export(self) -> float:
        """Read the stored image with zarr, and write it as JPEG tiles."""
        image, write = self._array("normalized"), self._writer("tiff", EXPORT_QUALITY)
        regions = list(self._regions())
        each = least_each(lambda place: write(_region(image, *place).astype(np.float32), *place), regions)
        return self._scale * len(regions) * each

    def verify(self, outputs: Sequence[str]) -> float:
        """Read every stored chunk with zarr. The coarser levels add a third."""
        images, regions = [*map(self._array, outputs)], list(self._regions())
        each = least_each(lambda place: [_region(image, *place) for image in images], regions)
        return 4 / 3 * self._scale * len(regions) * each

    def _array(self, output: str) -> Any:
        return zarr.open_array(f"{self._stored}/{output}/0", mode="r")

    def _regions(self) -> Iterator[tuple[int, int]]:
        starts = [self._corner + number * _PEER_REGION for number in range(self._across)]
        return ((x, y) for y in starts for x in starts)

    def _read(self, slide: openslide.OpenSlide, x: int, y: int, span: int, size: int) -> np.ndarray:
        x, y, span = (round(length * self._plan.record.downsample) for length in (x, y, span))
        image = slide.read_region((x, y), 0, (span, span)).convert("RGB")
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))

    def _normalize(self, rgb: np.ndarray) -> dict[str, np.ndarray]:
        light = np.maximum(rgb.reshape(-1, 3).T, 1).astype(np.float32, order="C")
        concentrations = self._unmix @ np.maximum(np.log10(self._white / light), 0)
        normalized = np.minimum(255 * np.exp(self._remix @ concentrations), 255) + 0.5
        images = {"concentrations": concentrations, "normalized": normalized, "tiff": normalized}
        return {name: planes.reshape(-1, *rgb.shape[:2]) for name, planes in images.items()}

    def _writer(self, output: str, quality: int) -> Callable[[np.ndarray, int, int], None]:
        """Return a function that writes the (c, y, x) planes of a region to every level of a pyramid."""
        arrays = [] if output == "tiff" else [self._new_array(output, n) for n in range(_PEER_LEVELS)]

        def write(planes: np.ndarray, x: int, y: int) -> None:
            for level in range(_PEER_LEVELS):
                top, left, side = y >> level, x >> level, _PEER_REGION >> level
                if arrays:
                    arrays[level][:, top : top + side, left : left + side] = planes.astype(arrays[0].dtype)
                else:
                    rgb, tile = np.stack(list(planes.astype(np.uint8)), axis=-1), (min(CHUNK, side),) * 2
                    jpeg = {"compression": "jpeg", "compressionargs": {"level": quality}}
                    tifffile.imwrite(io.BytesIO(), rgb, tile=tile, maxworkers=1, **jpeg)
                rows = planes[:, ::2] + planes[:, 1::2]
                planes = (rows[..., ::2] + rows[..., 1::2]) / 4

        return write

    def _new_array(self, output: str, level: int) -> Any:
        pixels, side = PixelFormat.of(output, len(self._unmix)), _PEER_REGION >> level
        return zarr.create_array(
            self._scratch / output / str(level),
            shape=(pixels.channels, side * self._across, side * self._across),
            dtype=pixels.dtype,
            overwrite=True,
            chunks=(pixels.channels, min(CHUNK, side), min(CHUNK, side)),
            shards=(pixels.channels, side, side) if side > CHUNK else None,
            compressors=zarr.codecs.BloscCodec(
                cname=COMPRESSOR, clevel=COMPRESSION_LEVEL, shuffle="bitshuffle", blocksize=BLOSC_BLOCK_BYTES
            ),
        )


def _region(image: Any, x: int, y: int) -> np.ndarray:
    return image[:, y : y + _PEER_REGION, x : x + _PEER_REGION]
