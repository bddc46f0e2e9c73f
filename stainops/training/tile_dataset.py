"""Tiles for training: a map-style dataset that a torch DataLoader takes, and that needs no torch."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.errors import SetupError, outdated_index
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels, needs_source
from stainops.store.layout import Planes
from stainops.tiles.index import CurrentSlides, IndexReader, index_file
from stainops.training.augmentation import Epochs, StainJitter
from stainops.training.selection import UNLABELLED, Selection, Wanted, select
from stainops.training.slide_tiles import Positions, SlideTiles, Tile, TileOutput, readable

# Slides that each process keeps open. A source holds the offsets of all its tiles, so it weighs more.
_OPEN_STORED = 512
_OPEN_SOURCES = 64


class TileDataset:
    """The tiles of `stainops tiles`, each as (image, label).

    The image is (c, y, x), and `output` says what it holds:

    - "normalized": uint8 RGB in the reference's colours;
    - "concentrations": float32 optical densities of haematoxylin, eosin and any residual;
    - "scaled": the same, with the two stains scaled to the reference's strengths;
    - "raw": uint8 RGB as scanned, read from the source.

    The label is a position in `classes`, or -100. If the index's target is a number, it is that number as
    float32, and for a time and an event it is an array of the two.

    `dest` is the dataset's path or URL, and `split` is "train", "val", "test", or None for all. `name` picks
    a frozen index, and `tiles` gives one as a path, a data frame or an Arrow table. `hold_out` makes one or
    more centres the test split, and `fold` one fold. `classes` fixes their order and leaves out all other
    tiles. `limits` are those of `stainops tiles`, such as `max_folds=0.1` or `min_sharpness=0.5`.

    `augment` jitters the stains, anew in each epoch and repeatably for a `seed`. `transform` is applied to
    each image last.

        tiles = stainops.TileDataset("demo", "train", augment=True)
        image, label = tiles[0]
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        split: str | None = None,
        *,
        output: TileOutput = "normalized",
        augment: bool | StainJitter = False,
        seed: int = 0,
        classes: Sequence[str] | None = None,
        hold_out: str | Sequence[str] | None = None,
        fold: int | None = None,
        name: str | None = None,
        tiles: Any = None,
        transform: Callable[[Planes], Any] | None = None,
        **limits: float,
    ) -> None:
        wanted = Wanted.checked(split=split, classes=classes, hold_out=hold_out, fold=fold, **limits)
        if seed < 0:
            raise SetupError(f"the seed must not be negative, as {seed} is")
        if name is not None and tiles is not None:
            raise SetupError("give the name of an index or its tiles, not both")
        self._image, self._output, self._seed, self._transform = readable(output), output, seed, transform
        self._jitter = StainJitter.of(augment)
        self._dataset = Dataset.open(dest)
        index = IndexReader(index_file(self._dataset.root, name) if tiles is None else tiles)
        self._selection = select(index, wanted, CurrentSlides(self._dataset))
        self._epochs = Epochs(len(self) if self._jitter else 0)
        self._close_slides()

    @property
    def classes(self) -> list[str]:
        return self._selection.classes

    @property
    def labels(self) -> NDArray[Any]:
        """Every tile's label, as a weighted sampler needs them."""
        return self._selection.targets(slice(None))

    def tile(self, index: int) -> Tile:
        number, x, y, span, label = self._selection.tiles[index].item()
        slide = self._selection.slide(number)
        name = None if label == UNLABELLED else self.classes[label]
        return Tile(slide["slide_id"], slide["patient"], slide["centre"], x, y, span, name)

    def set_epoch(self, epoch: int) -> None:
        """From now on, a draw depends on the seed, `epoch` and the tile alone. It reaches workers too."""
        if epoch < 0:
            raise SetupError(f"the epoch must not be negative, as {epoch} is")
        self._epochs.set(epoch)

    def __len__(self) -> int:
        return len(self._selection.tiles)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        """A DataLoader asks for a whole batch here, so that requests to remote storage can overlap."""
        indices = [range(len(self))[index] for index in indices]
        first, *others = [(index, self._draw(index)) for index in indices]
        slide, _ = self._open(self._selection.tiles[first[0]]["slide"])
        images = [self._read(*first), *slide.each(self._image, lambda other: self._read(*other), others)]
        if self._transform:  # in order and in this thread, as it may draw random numbers
            images = [self._transform(image) for image in images]
        labels = self._selection.targets(indices)
        return list(zip(images, labels.tolist() if labels.dtype == np.int64 else labels, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._close_slides()

    def _close_slides(self) -> None:
        from_sources = needs_source(self._image, self._dataset.manifest.settings.outputs)
        limit = _OPEN_SOURCES if from_sources else _OPEN_STORED
        self._open = lru_cache(limit)(partial(_opened, self._dataset, self._selection))

    def _draw(self, index: int) -> NDArray[np.float64] | None:
        if self._jitter is None:
            return None
        return self._jitter.matrix(np.random.default_rng([self._seed, self._epochs.visit(index), index]))

    def _read(self, index: int, jitter: NDArray[np.float64] | None) -> Planes:
        number, x, y, span, _ = self._selection.tiles[index].item()
        slide, size = self._open(number)
        tiles = SlideTiles(slide, Positions(np.array([[x, y]]), span, size), self._output)
        return tiles.images([0], jitter)[0]


def _opened(dataset: Dataset, selection: Selection, number: int) -> tuple[SlidePixels, int]:
    """A slide, and the size of its tiles."""
    cells = selection.slide(number)
    slide = SlidePixels(dataset, cells["slide_id"], cells["key"])
    if slide.record.decision == "exclude":  # since this dataset was made, and perhaps saved with a model
        raise outdated_index(cells["slide_id"], "has been excluded")
    return slide, cells["size"]
