"""Read the pixels of a slide, from its stored shards or by computing them from its source.

`SlidePixels` is the entry point for a finished slide. It reads a `StoredImage` where there is one, and
otherwise falls back on `SourcePixels`, which computes the pixels that a run would have stored. The lossy
TIFF is an image of its own, "tiff", and never stands in for another.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Literal, TypeVar, get_args

import numpy as np

from stainops.errors import (
    DamagedError,
    MissingError,
    SetupError,
    StainopsError,
    StorageError,
    UnreadableError,
    outdated_index_error,
)
from stainops.formats.slide import Box, Slide, overlap
from stainops.slides import opening
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.images.halving import halve
from stainops.store.images.shards import Shard, seal_of
from stainops.store.images.tiff_file import QUALITY, JpegTiles, TiffImage
from stainops.store.layout import CHUNK, Block, Cell, ImageName, Layout, PixelFormat, Planes
from stainops.store.records import Plan, Record

Chunks = dict[ImageName, Planes]  # the same chunk of each image
ReadableImage = Literal["normalized", "concentrations", "raw", "tiff"]
T = TypeVar("T")
R = TypeVar("R")
_WINDOW = 2048  # the side in pixels of the largest square of level 0 that is in memory at once
# The colour map's loops are vectorised, and may round their last few pixels differently. In a box that is
# widened to multiples of this, each pixel takes the same path through them as it does in its chunk.
_LANES = 32
_PART_WIDTH = 512  # A row of tiles is transformed in parts that stay in the CPU's cache.
_DTYPES = {"concentrations": np.float16, "normalized": np.uint8}
_SOURCE_ERRORS = (SetupError, StorageError, UnreadableError)
TIFF_ADVICE = 'output="tiff" in a TileDataset, `--pixels tiff` in `stainops embed`, or `open_slide(...).tiff`'
"""The ways to read a slide's TIFF, for a message to a user who lacks its source."""


def needs_source(image: ReadableImage, outputs: Collection[str], can_paint: bool) -> bool:
    """Return whether reading `image` needs the slide's source, given the `outputs` that are stored."""
    return image == "raw" or not (image in ("tiff", *outputs) or (can_paint and "concentrations" in outputs))


def require_tiff(outputs: Collection[str], owner: object) -> None:
    """Raise `SetupError` unless the `outputs` of `owner`, a dataset or a slide, include the TIFF."""
    if "tiff" not in outputs:
        raise SetupError(f"{owner} has no TIFF output; add tiff to the --outputs of `stainops run`")


class SourcePixels:
    """A reader that computes, from a slide's source, the pixels that a run with this plan would store."""

    def __init__(self, plan: Plan, colour_map: ColourMap) -> None:
        self.record, self.layout, self.colour_map = plan.record, plan.layout(), colour_map

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_source", "_tiff")}

    def read(self, image: ReadableImage, level: int, box: Box) -> Planes:
        """Return the (c, y, x) pixels of `image` in a box that lies within a level."""
        if image == "raw":
            return _read_and_check(lambda: self._read_raw(level, box), self.check_source)
        if image == "tiff":
            return self._compute_tiff(level, box)
        return self._compute(image, level, box, self._compute_level_0)

    def map_boxes(
        self, function: Callable[[Planes], R], image: ReadableImage, level: int, boxes: Sequence[Box]
    ) -> list[R]:
        """Apply `function` to the pixels of each box. This takes fewer requests than a `read` of each."""
        if image == "raw" or image == "tiff" or self._is_painted(image):
            return self.each(image, lambda box: function(self.read(image, level, box)), boxes)

        def compute() -> list[R]:
            windows = (window for box in boxes for window in self._windows(level, box))
            parts = [part for window in windows for part in self._parts(window)]
            transform = partial(self._transform, self.record.read_source(self._source, parts))
            return [function(self._compute(image, level, box, transform)) for box in boxes]

        return _read_and_check(compute, self.check_source)

    def needs_source(self, image: ReadableImage) -> bool:
        """Return whether a dataset with this slide's outputs computes `image` from the source."""
        return needs_source(image, self.record.outputs, self.colour_map.can_paint)

    @cached_property
    def has_only_tiff(self) -> bool:
        """Whether only a stored TIFF has the normalised pixels, because the source is out of reach."""
        return False

    def url(self, image: ReadableImage) -> str:
        """Return the path or URL that `image` is read from."""
        return self.record.source

    def each(self, image: ReadableImage, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `read`, which reads `image`, to each item: in threads if the image is on remote storage."""
        return concurrently(read, items) if "://" in self.url(image) else list(map(read, items))

    @cached_property
    def _source(self) -> Slide:
        return opening.open_slide(self.record.unchanged_source())

    def _read_raw(self, level: int, box: Box) -> Planes:
        rgb = next(self.record.read_source(self._source, [box], level))
        return np.ascontiguousarray(rgb.transpose(2, 0, 1))

    def _compute_tiff(self, level: int, box: Box) -> Planes:
        """Compute a box as the TIFF would hold it, by compressing each chunk and decoding it again."""
        pixels, jpeg = PixelFormat.of("normalized", 3), JpegTiles(QUALITY)
        planes, chunk = pixels.blank(box.width, box.height), pixels.blank()
        for cell in _kept_chunks(self.layout, level, box):
            part = self.layout.box(level, cell)
            chunk[:, : part.height, : part.width] = self._compute(
                pixels.name, level, part, self._transform_source
            )
            _paste_chunk(jpeg.decode(jpeg.encode(chunk, part.width, part.height)), cell, planes, box)
        return planes

    def _compute(
        self, output: ImageName, level: int, box: Box, level_0: Callable[[PixelFormat, Box], Planes]
    ) -> Planes:
        """Compute a box of a level by transforming level 0 and then halving it, as a run does.

        Halving first and transforming afterwards would give different colours.
        """
        pixels = PixelFormat.of(output, self.colour_map.channels)
        planes = pixels.blank(box.width, box.height)
        for finest in self._windows(level, box):
            window = level_0(pixels, finest)
            for _ in range(level):
                window = halve(window)
            _paste(window, (finest.x >> level) - box.x, (finest.y >> level) - box.y, planes)
        return planes

    def _windows(self, level: int, box: Box) -> Iterator[Box]:
        """Yield the boxes of level 0 that a box of a level is computed from, but for those of only glass."""
        side = max(_WINDOW >> level, 1)
        for top, left in itertools.product(range(0, box.height, side), range(0, box.width, side)):
            x, y = (box.x + left) << level, (box.y + top) << level
            width = min(min(side, box.width - left) << level, self.layout.width - x)
            height = min(min(side, box.height - top) << level, self.layout.height - y)
            if _kept_chunks(self.layout, 0, window := Box(x, y, width, height)):
                yield window

    def _is_painted(self, image: ImageName) -> bool:
        return image not in self.record.outputs and not self.needs_source(image)

    def _compute_level_0(self, pixels: PixelFormat, box: Box) -> Planes:
        if self._is_painted(pixels.name):
            return self.colour_map.paint(self.read("concentrations", 0, box))
        return self._transform_source(pixels, box)

    def _transform_source(self, pixels: PixelFormat, box: Box) -> Planes:
        def compute() -> Planes:
            return self._transform(self.record.read_source(self._source, self._parts(box)), pixels, box)

        return _read_and_check(compute, self.check_source)

    def _parts(self, box: Box) -> list[Box]:
        """Return the boxes to read from the source for a box of level 0: what lies in written chunks."""
        left = box.x // _LANES * _LANES
        wider = Box(left, box.y, -((left - box.x - box.width) // _LANES) * _LANES, box.height)
        return [
            part._replace(x=part.x + start, width=min(_PART_WIDTH, part.width - start))
            for part in (overlap(wider, kept) for kept in _kept_boxes(self.layout, box))
            for start in range(0, part.width, _PART_WIDTH)
        ]

    def _transform(self, scanned: Iterator[RGB], pixels: PixelFormat, box: Box) -> Planes:
        """Return a box of level 0, taking the pixels of each of its `_parts` from `scanned`."""
        parts = self._parts(box)
        images = (self._mapped(next(scanned), pixels) for _ in parts)
        if parts == [box]:
            return next(images)
        planes = pixels.blank(box.width, box.height)
        for part, image in zip(parts, images, strict=True):
            _paste(image, part.x - box.x, part.y - box.y, planes)
        return planes

    def _mapped(self, rgb: RGB, pixels: PixelFormat) -> Planes:
        """Return scanned (y, x, 3) pixels as the planes of a stored image."""
        images = {name: np.empty((0, *rgb.shape[:2]), dtype) for name, dtype in _DTYPES.items()}
        images[pixels.name] = np.empty((pixels.channels, *rgb.shape[:2]), pixels.dtype)
        self.colour_map.fill(rgb, 0, images["concentrations"], images["normalized"])
        return images[pixels.name]

    def check_source(self) -> None:
        """Raise if the source has changed. Tiles that were decoded meanwhile are then never used again."""
        try:
            self.record.unchanged_source()
        except StainopsError:
            vars(self).pop("_source", None)
            raise


class SlidePixels(SourcePixels):
    """A reader of a finished slide, which raises if the slide changes after it was opened.

    It holds no open file. If `key` is given, the slide must still have that key.
    """

    def __init__(self, dataset: Dataset, slide_id: str, key: str | None = None) -> None:
        self._dataset = dataset
        self._record_file = dataset.record_file(slide_id)
        self._record_entry = self._record_file.entry()
        plan = dataset.finished_plan(slide_id)
        if key not in (None, plan.record.key):
            raise outdated_index_error(slide_id, "has been replaced")
        super().__init__(plan, dataset.manifest.colour_map(plan.profile))
        self._stored = stored_images(dataset.folder(slide_id), plan)

    def read(self, image: ReadableImage, level: int, box: Box) -> Planes:
        if image in self._stored:
            return _read_and_check(lambda: self._stored[image].read(level, box), self._check_record)
        if image == "tiff":
            return self._read_tiff(level, box)
        try:
            return super().read(image, level, box)
        except _SOURCE_ERRORS as error:
            if image == "normalized" and self.has_only_tiff:
                error.args = (f"{error}. Without the source, read the stored TIFF: {TIFF_ADVICE}",)
            raise

    def map_boxes(
        self, function: Callable[[Planes], R], image: ReadableImage, level: int, boxes: Sequence[Box]
    ) -> list[R]:
        if image not in self._stored:
            return super().map_boxes(function, image, level, boxes)
        stored = self._stored[image]
        return _read_and_check(
            lambda: self.each(image, lambda box: function(stored.read(level, box)), boxes), self._check_record
        )

    @cached_property
    def has_only_tiff(self) -> bool:
        if "tiff" not in self.record.outputs or not self.needs_source("normalized"):
            return False
        try:
            self.record.unchanged_source()
        except _SOURCE_ERRORS:
            return True
        return False

    def url(self, image: ReadableImage) -> str:
        if self.needs_source(image):
            return super().url(image)
        return self._record_file.parent.url

    @cached_property
    def _source(self) -> Slide:
        return self._dataset.open_source(self.record)

    @cached_property
    def _tiff(self) -> TiffImage:
        return TiffImage(self._dataset.tiffs(self.record.slide_id), self.record.key)

    def _read_tiff(self, level: int, box: Box) -> Planes:
        """Read from the TIFF. If it has been moved or rewritten, open it again and check its seal."""
        require_tiff(self.record.outputs, self.record.slide_id)
        with suppress(StainopsError):
            tiff = self._tiff
            planes = tiff.read(level, box)
            if not tiff.has_changed():
                return planes
        self._check_record()
        try:
            tiff = self._tiff = TiffImage(self._dataset.tiffs(self.record.slide_id), self.record.key)
            planes = tiff.read(level, box)
        except UnreadableError:
            raise DamagedError(
                f"the TIFF of {self.record.slide_id} is damaged; run `stainops verify --repair`"
            ) from None
        if tiff.has_changed():
            raise StorageError(f"{tiff.file} changed while it was being read; try again")
        return planes

    def _check_record(self) -> None:
        """Raise `SetupError` if the slide has been deleted or fitted again since it was opened."""
        if (entry := self._record_file.entry()) != self._record_entry:
            new, old = self._dataset.record(self.record.slide_id), self.record
            if new is None or (new.key, new.fitted_version) != (old.key, old.fitted_version):
                raise SetupError(
                    f"{old.slide_id} has changed since it was opened; open it again, "
                    "after `stainops tiles` if you read it by tiles"
                )
            self._record_entry = entry


class StoredImage:
    """A reader of one OME-Zarr image in a slide's .zarr `folder`.

    Unlike a plain zarr reader, it raises on a lost shard, and does not mistake it for unwritten glass.
    """

    def __init__(self, folder: Location, record: Record, layout: Layout, pixels: PixelFormat) -> None:
        self.layout = layout
        self.pixels = pixels
        self._folder = folder
        self._record = record
        self._shards: dict[tuple[Block, int], Shard] = {}

    def shard(self, block: Block, level: int) -> Shard:
        if (block, level) not in self._shards:
            key = f"{self.pixels.name}/{block.shard_key(level)}"
            seal = seal_of(self._record.key, key) if self._record.conventions.is_sealed else b""
            self._shards[block, level] = Shard(self._folder / key, self.layout.shard_shape(level), seal)
        return self._shards[block, level]

    def read(self, level: int, box: Box) -> Planes:
        """Return the (c, y, x) pixels in a box of a level. Pixels outside the image are glass."""
        planes = self.pixels.blank(box.width, box.height)
        by_block = defaultdict(list)
        for cell in _kept_chunks(self.layout, level, box):
            by_block[self.layout.block_of(level, cell)].append(cell)
        for block, cells in by_block.items():
            for cell, chunk in zip(cells, self._chunks(self.shard(block, level), cells), strict=True):
                _paste_chunk(chunk, cell, planes, box)
        return planes

    def _chunks(self, shard: Shard, cells: Sequence[Cell]) -> Iterator[Planes]:
        try:
            yield from map(self.pixels.decompress, shard.read(cells))
        except (DamagedError, MissingError) as error:
            cause = "it is missing" if isinstance(error, MissingError) else error
            raise DamagedError(f"cannot read {shard.file}: {cause}; run `stainops verify --repair`") from None


def stored_images(folder: Location, plan: Plan) -> dict[ImageName, StoredImage]:
    """Return a reader for each lossless image that a slide has in its .zarr `folder`, by name."""
    layout, stains = plan.layout(), plan.profile.matrix.shape[1]
    return {
        name: StoredImage(folder, plan.record, layout, PixelFormat.of(name, stains))
        for name in get_args(ImageName)
        if name in plan.record.outputs
    }


def transformed_chunks(
    slide: Slide,
    record: Record,
    colour_map: ColourMap,
    layout: Layout,
    cells: Sequence[Cell],
    images: Collection[PixelFormat],
) -> Iterator[tuple[Cell, Chunks]]:
    """Read the level-0 chunks at `cells` from the source, and yield each as the stored `images`.

    `cells` must be in row-major order. The yielded arrays are overwritten at the next step.
    """
    chunks = {pixels.name: pixels.blank() for pixels in images}
    concentrations = chunks.get("concentrations", np.empty((0, CHUNK, CHUNK), np.float16))
    normalized = chunks.get("normalized", np.empty((0, CHUNK, CHUNK), np.uint8))
    runs = _row_runs(cells)
    boxes = [layout.box(0, run[0], len(run)) for run in runs]
    for run, rgb in zip(runs, record.read_source(slide, boxes), strict=True):
        for left, cell in zip(range(0, rgb.shape[1], CHUNK), run, strict=True):
            if min(rgb.shape[0], rgb.shape[1] - left) < CHUNK:
                for pixels in images:
                    chunks[pixels.name].fill(pixels.glass)
            colour_map.fill(rgb, left, concentrations, normalized)
            yield cell, chunks


def _kept_chunks(layout: Layout, level: int, box: Box) -> list[Cell]:
    """Return the written chunks that a box of a level touches, in row-major order."""
    kept = layout.kept_at(level)
    rows = range(max(box.y // CHUNK, 0), min((box.y + box.height - 1) // CHUNK + 1, kept.shape[0]))
    columns = range(max(box.x // CHUNK, 0), min((box.x + box.width - 1) // CHUNK + 1, kept.shape[1]))
    return [cell for cell in itertools.product(rows, columns) if kept[cell]]


def _kept_boxes(layout: Layout, box: Box) -> list[Box]:
    """Return rectangles of level 0 that together are the written chunks that a box touches."""
    boxes: list[Box] = []
    for run in _row_runs(_kept_chunks(layout, 0, box)):
        new = layout.box(0, run[0], len(run))
        if boxes and (last := boxes[-1])._replace(y=last.y + last.height, height=new.height) == new:
            boxes[-1] = last._replace(height=last.height + new.height)
        else:
            boxes.append(new)
    return boxes


def _paste_chunk(chunk: Planes, cell: Cell, planes: Planes, box: Box) -> None:
    """Copy the part of a chunk that lies in `box` to `planes`, which holds the pixels of that box."""
    _paste(chunk, cell[1] * CHUNK - box.x, cell[0] * CHUNK - box.y, planes)


def _paste(image: Planes, x: int, y: int, planes: Planes) -> None:
    """Copy `image` onto `planes`, which it must overlap, with its top left corner at (x, y)."""
    target = planes[:, max(y, 0) : y + image.shape[1], max(x, 0) : x + image.shape[2]]
    target[:] = image[:, max(-y, 0) :, max(-x, 0) :][:, : target.shape[1], : target.shape[2]]


def _row_runs(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Group (row, column) positions into runs along a row, so that each run can be read as one rectangle."""
    runs: list[list[Cell]] = []
    for row, column in cells:
        if not runs or runs[-1][-1] != (row, column - 1):
            runs.append([])
        runs[-1].append((row, column))
    return runs


def _read_and_check(read: Callable[[], R], check: Callable[[], object]) -> R:
    """Return the result of `read`, after `check` has confirmed that the slide is unchanged.

    The check comes second, to catch a change during the read. It also runs if the read fails, because a
    change would be the better explanation.
    """
    try:
        result = read()
    except StainopsError:
        check()
        raise
    check()
    return result
