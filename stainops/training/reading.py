"""One slide's pixels at any level, from the store or, where it lacks them, from the source."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from stainops.errors import SetupError, StainopsError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Slide
from stainops.slides import opening
from stainops.stains.colour_map import ColourMap
from stainops.storage import concurrently
from stainops.store.dataset import Dataset
from stainops.store.halving import halve
from stainops.store.images import kept_chunks, paste_chunk, stored_images, transformed_chunks
from stainops.store.pixels import ImageName, Pixels, Planes
from stainops.store.records import Plan
from stainops.store.sources import open_source
from stainops.training.stamps import outdated

T = TypeVar("T")
R = TypeVar("R")
Readable = Literal["normalized", "concentrations", "raw"]

_WINDOW = 2048  # the side of the most of level 0 that is held at once
_BAND = 1024  # and the height of a band of patches


def needs_source(image: Readable, outputs: Collection[str]) -> bool:
    return image == "raw" or not (image in outputs or "concentrations" in outputs)


class SourcePixels:
    """The pixels that a run stores of a slide with this plan, computed from its source."""

    def __init__(self, plan: Plan, colour_map: ColourMap) -> None:
        self.record, self.layout, self.colour_map = plan.record, plan.layout(), colour_map

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_source"}

    def read(self, image: Readable, level: int, box: Box) -> Planes:
        """(c, y, x) pixels of a box within a level."""
        if image == "raw":
            return _vouched(lambda: self._raw(level, box), self.record.unchanged_source)
        return self._computed(image, level, box)

    def bands_of_patches(self, image: Readable) -> Iterator[NDArray[Any]]:
        """All of a slide of patches, in order, as arrays of (n, c, y, x)."""
        mosaic = self.record.mosaic
        assert mosaic
        step = max(_BAND // mosaic.height, 1)
        for top in range(0, mosaic.rows, step):
            rows = min(step, mosaic.rows - top)
            band = self.read(image, 0, Box(0, top * mosaic.height, self.layout.width, rows * mosaic.height))
            grid = band.reshape(-1, rows, mosaic.height, mosaic.columns, mosaic.width)
            grid = grid.transpose(1, 3, 0, 2, 4)
            yield grid.reshape(-1, *grid.shape[2:])[: mosaic.count - top * mosaic.columns]

    def url(self, image: Readable) -> str:
        """Where an image is read from."""
        return self.record.source

    def each(self, image: Readable, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map reads of an image: side by side if they wait on a network."""
        return concurrently(read, items) if "://" in self.url(image) else list(map(read, items))

    @cached_property
    def _source(self) -> Slide:
        return opening.open_slide(self.record.unchanged_source())

    def _raw(self, level: int, box: Box) -> Planes:
        filter = "area" if level else self.record.filter  # as the stored levels are made
        rgb = next(read_scaled(self._source, self.record.downsample * 2**level, [box], filter))
        return np.ascontiguousarray(rgb.transpose(2, 0, 1))

    def _computed(self, output: ImageName, level: int, box: Box) -> Planes:
        """Level 0 is transformed and then halved, as in a run: the other order gives other colours."""
        pixels = Pixels.of(output, self.colour_map.channels)
        planes = pixels.blank(box.width, box.height)
        side = max(_WINDOW >> level, 1)
        for top, left in itertools.product(range(0, box.height, side), range(0, box.width, side)):
            target = planes[:, top : top + side, left : left + side]
            x, y = (box.x + left) << level, (box.y + top) << level
            width = min(target.shape[2] << level, self.layout.width - x)
            height = min(target.shape[1] << level, self.layout.height - y)
            if kept_chunks(self.layout, 0, finest := Box(x, y, width, height)):
                window = self._finest(pixels, finest)
                for _ in range(level):
                    window = halve(window)
                target[:] = window
        return planes

    def _finest(self, pixels: Pixels, box: Box) -> Planes:
        outputs = self.record.outputs
        if pixels.name == "normalized" and "concentrations" in outputs and "normalized" not in outputs:
            return self.colour_map.paint(self.read("concentrations", 0, box))
        return _vouched(lambda: self._transformed(pixels, box), self.record.unchanged_source)

    def _transformed(self, pixels: Pixels, box: Box) -> Planes:
        planes, cells = pixels.blank(box.width, box.height), kept_chunks(self.layout, 0, box)
        for cell, chunks in transformed_chunks(
            self._source, self.record, self.colour_map, self.layout, cells, [pixels]
        ):
            paste_chunk(chunks[pixels.name], cell, planes, box)
        return planes


class SlidePixels(SourcePixels):
    """Reads a finished slide as it was when opened, or raises. It holds no open file."""

    def __init__(self, dataset: Dataset, slide_id: str, key: str | None = None) -> None:
        """`key` is the one that the slide must still have."""
        self._dataset = dataset
        self._marker = dataset.record_file(slide_id)
        self._marker_seen = self._marker.entry()
        plan = dataset.finished(slide_id)
        if key not in (None, plan.record.key):
            raise outdated(slide_id, "has been replaced")
        super().__init__(plan, dataset.manifest.colour_map(plan.profile))
        self._stored = stored_images(dataset.folder(slide_id), plan)

    def read(self, image: Readable, level: int, box: Box) -> Planes:
        if image in self._stored:
            return _vouched(lambda: self._stored[image].read(level, box), self._check_record)
        return super().read(image, level, box)

    def url(self, image: Readable) -> str:
        return super().url(image) if needs_source(image, self.record.outputs) else self._marker.parent.url

    @cached_property
    def _source(self) -> Slide:
        return open_source(self._dataset, self.record)

    def _check_record(self) -> None:
        if (entry := self._marker.entry()) != self._marker_seen:
            now, then = self._dataset.record(self.record.slide_id), self.record
            if now is None or (now.key, now.fitted_version) != (then.key, then.fitted_version):
                raise SetupError(
                    f"{then.slide_id} has changed since it was opened; open it again, "
                    "after `stainops tiles` if you read it by tiles"
                )
            self._marker_seen = entry


def _vouched(read: Callable[[], Planes], check: Callable[[], object]) -> Planes:
    """The check comes after the read, to catch a change during it, and may explain why a read failed."""
    try:
        planes = read()
    except StainopsError:
        check()
        raise
    check()
    return planes
