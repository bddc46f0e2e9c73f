"""Tiles for training: a map-style dataset that a torch DataLoader takes, and that needs no torch."""

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops.errors import SetupError
from stainops.formats.slide import Box
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.halving import Planes
from stainops.training import table
from stainops.training.augmentation import StainJitter
from stainops.training.grid import level_for
from stainops.training.pixels import SlidePixels
from stainops.training.selection import UNLABELLED, IndexedSlide, select
from stainops.training.stamps import current_rows, stamp

Kind = Literal["normalized", "concentrations", "scaled", "raw"]

# Slides that each process keeps open. A source holds the offsets of all its tiles, so it weighs more.
_OPEN_STORED = 512
_OPEN_SOURCES = 64


class Tile(NamedTuple):
    """Where a tile lies, in pixels of the stored level 0."""

    slide_id: str
    patient: str | None
    centre: str
    x: int
    y: int
    span: int
    label: str | None


class TileDataset:
    """The tiles of `stainops tiles`, each as (image, label).

    The image is (c, y, x), and `output` says what it holds:

    - "normalized": uint8 RGB in the reference's colours;
    - "concentrations": float32 optical densities of haematoxylin, eosin and any residual;
    - "scaled": the same, with the two stains scaled to the reference's strengths;
    - "raw": uint8 RGB as scanned, read from the source.

    The label is a position in `classes`, or -100. Giving `classes` fixes their order and leaves out all
    other tiles. `hold_out` makes one centre the test split. `tiles` takes the place of DEST/tiles.parquet:
    a path, or a data frame or Arrow table with its columns. `transform` is applied to each image last.

    A tile's augmentation depends on `seed`, the epoch and its index, and on nothing else.
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        split: str | None = None,
        *,
        output: Kind = "normalized",
        augment: bool | StainJitter = False,
        seed: int = 0,
        classes: Sequence[str] | None = None,
        hold_out: str | None = None,
        min_sharpness: float = 0,
        max_pen: float = 1,
        tiles: Any = None,
        transform: Callable[[Planes], Any] | None = None,
    ) -> None:
        if output not in get_args(Kind):
            raise SetupError(f"the output must be one of {', '.join(get_args(Kind))}, not {output!r}")
        if augment and output == "raw":
            raise SetupError("raw tiles cannot be augmented; ask for normalized ones")
        if isinstance(classes, str):
            raise SetupError(f"classes must be a list of names, such as [{classes!r}]")
        if seed < 0:
            raise SetupError(f"the seed must not be negative, as {seed} is")
        self._dataset = Dataset.open(dest)
        self._output, self._seed, self._transform = output, seed, transform
        self._jitter = augment if isinstance(augment, StainJitter) else StainJitter() if augment else None
        self._selection = select(
            self._dataset.root / table.NAME if tiles is None else tiles,
            split=split,
            hold_out=hold_out,
            classes=classes,
            min_sharpness=min_sharpness,
            max_pen=max_pen,
        )
        stamps = {row.slide_id: stamp(row) for row in current_rows(self._dataset) if row.has_output}
        for slide in self._selection.slides:
            _require_current(slide, stamps.get(slide.slide_id))
        self._start(epoch=0)

    @property
    def classes(self) -> list[str]:
        return self._selection.classes

    @property
    def labels(self) -> NDArray[np.int64]:
        """Every tile's label, as a weighted sampler needs them."""
        return self._selection.tiles["label"].astype(np.int64)

    def tile(self, index: int) -> Tile:
        number, x, y, span, label = self._selection.tiles[index].item()
        slide = self._selection.slides[number]
        name = None if label == UNLABELLED else self.classes[label]
        return Tile(slide.slide_id, slide.patient, slide.centre, x, y, span, name)

    def set_epoch(self, epoch: int) -> None:
        """Call before each epoch, for new augmentations. It reaches persistent workers too."""
        self._epoch.value = epoch

    def __len__(self) -> int:
        return len(self._selection.tiles)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """A DataLoader asks for a whole batch here, so that requests to remote storage can overlap."""
        first, *others = [range(len(self))[index] for index in indices]
        images = [self._image(first)]
        images += concurrently(self._image, others) if self._is_remote(first) else map(self._image, others)
        if self._transform:  # in order and in this thread, as it may draw random numbers
            images = [self._transform(image) for image in images]
        return list(zip(images, self._selection.tiles["label"][[first, *others]].tolist(), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        # Shared memory can be pickled only for a process that is being started.
        epoch = self._epoch if multiprocessing.context.get_spawning_popen() else self._epoch.value
        # The URL stands for the dataset, so that no credentials end up in a checkpoint.
        dataset = self._dataset.root.url, self._dataset.manifest
        return vars(self) | {"_dataset": dataset, "_epoch": epoch, "_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        url, manifest = state["_dataset"]
        vars(self).update(state, _dataset=Dataset(Location.parse(url, "dest"), manifest))
        self._start(state["_epoch"])

    def _start(self, epoch: int | ctypes.c_uint64) -> None:
        shared = multiprocessing.sharedctypes.RawValue
        self._epoch: Any = shared(ctypes.c_uint64, epoch) if isinstance(epoch, int) else epoch
        limit = _OPEN_SOURCES if self._reads_sources else _OPEN_STORED
        self._open = lru_cache(limit)(partial(_opened, self._dataset))

    @property
    def _reads_sources(self) -> bool:
        stored = self._dataset.manifest.settings.outputs
        if self._output == "normalized":
            return not stored
        return self._output == "raw" or "concentrations" not in stored

    def _is_remote(self, index: int) -> bool:
        slide = self._open(self._selection.slides[self._selection.tiles[index]["slide"]])
        return "://" in (slide.record.source if self._reads_sources else self._dataset.root.url)

    def _image(self, index: int) -> Planes:
        number, x, y, span, _ = self._selection.tiles[index].item()
        indexed = self._selection.slides[number]
        slide, size = self._open(indexed), indexed.size
        if not (span > 0 and 0 <= x <= slide.layout.width - span and 0 <= y <= slide.layout.height - span):
            raise SetupError(f"the tile at x={x}, y={y} does not lie within {indexed.slide_id}")
        level = level_for(span / size, slide.layout)
        box = Box(x >> level, y >> level, span >> level, span >> level)
        colours, jitter = slide.colour_map, np.eye(2)
        if self._jitter:
            jitter = self._jitter.matrix(np.random.default_rng([self._seed, self._epoch.value, index]))
        if self._output in ("raw", "normalized"):
            rgb = slide.read(self._output, level, box)
            return _resized(colours.jitter_normalized(rgb, jitter) if self._jitter else rgb, size)
        stains = colours.jitter_concentrations(slide.read("concentrations", level, box), jitter)
        return _resized(colours.scale(stains) if self._output == "scaled" else stains, size)


def _opened(dataset: Dataset, indexed: IndexedSlide) -> SlidePixels:
    slide = SlidePixels(dataset, indexed.slide_id)
    _require_current(indexed, stamp(slide.record))
    return slide


def _require_current(slide: IndexedSlide, now: str | None) -> None:
    if now != slide.stamp:
        what = "is no longer finished" if now is None else "has been replaced or relabelled"
        raise SetupError(
            f"the tile index is out of date: {slide.slide_id} {what}; run `stainops tiles` again"
        )


def _resized(planes: Planes, size: int) -> Planes:
    if planes.shape[1] == size:
        return planes
    # Pillow widens its filter as it shrinks, so nothing aliases.
    return np.array([Image.fromarray(p).resize((size, size), Image.Resampling.BILINEAR) for p in planes])
