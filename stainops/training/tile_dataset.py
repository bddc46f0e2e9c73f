"""Serve indexed tiles for training, as a map-style dataset for a DataLoader. It does not need torch."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops import notebook
from stainops.errors import SetupError, StainopsError, outdated_index_error
from stainops.stains.colour_map import Jitter, can_paint
from stainops.stains.density import transmitted_rgb
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels, needs_source, require_tiff
from stainops.store.layout import Planes
from stainops.tiles.grid import TilePositions
from stainops.tiles.index import CurrentSlides, IndexReader, index_file
from stainops.training.augmentation import EpochCounter, StainJitter, as_jitter
from stainops.training.selection import UNLABELLED, Selection, TileFilter, excluded_source_keys, select_tiles
from stainops.training.slide_tiles import ReadAhead, SlideTiles, Tile, TileOutput, image_for_output

# Each process keeps this many slides open. A source or a TIFF takes more memory, for its table of offsets.
_MAX_OPEN_STORED = 512
_MAX_OPEN_SOURCES = 64
_SHOWN_TILES, _SHOWN_SIDE = 6, 130


class TileDataset:
    """The tiles of a dataset's tile index, as a sequence of (image, label) for a torch DataLoader.

    The image is a (c, y, x) NumPy array. The label is a position in `classes`, or -100 for none. If the
    index's target is a number, the label is that number as float32; for a time and an event, it is a (2,)
    float32 array.

    Args:
        dest: The dataset's path or URL. Run `stainops tiles` or `write_tiles` on it first.
        split: "train", "val", "test", or None for all tiles.
        output: What an image holds. "normalized" is uint8 RGB in the reference's colours.
            "concentrations" is the float32 optical densities of haematoxylin, eosin and any residual.
            "scaled" is the same, with both stains scaled to the reference's strengths. "raw" is uint8
            RGB as scanned, read from the source. "tiff" is "normalized" as the dataset's TIFFs hold it,
            after JPEG compression, and needs no source.
        augment: Whether to jitter the stains anew in each epoch, or the `StainJitter` to do it with.
        seed: The seed of the jitter.
        classes: The labels to serve, in the order in which to number them. Other tiles are left out.
            By default they are all the index's labels, sorted.
        hold_out: A centre, or several, to use as the test split.
        fold: A fold to use as the test split.
        name: The name of a frozen index to serve instead of the default one.
        tiles: An index of your own to serve: a Parquet file's path, a data frame or an Arrow table.
        transform: A function that is applied to each image last.
        **limits: Limits on the tiles' scores as in `stainops tiles`, such as `min_sharpness=0.5`.

    Raises:
        SetupError: An argument is invalid, the index is missing or out of date, or no tile meets the
            conditions.

    Example:
        >>> tiles = stainops.TileDataset("demo", "train", augment=True)
        >>> image, label = tiles[0]
        >>> image.shape, image.dtype
        ((3, 224, 224), dtype('uint8'))
        >>> tiles.classes
        ['normal', 'tumour']
        >>> tiles.classes[label] == tiles.tile(0).label
        True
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
        wanted = TileFilter.checked(split=split, classes=classes, hold_out=hold_out, fold=fold, **limits)
        if seed < 0:
            raise SetupError(f"the seed must not be negative, as {seed} is")
        if name is not None and tiles is not None:
            raise SetupError("give the name of an index or its tiles, not both")
        self._image, self._output, self._seed, self._transform = (
            image_for_output(output),
            output,
            seed,
            transform,
        )
        self._split, self._jitter = split, as_jitter(augment)
        self._dataset = Dataset.open(dest)
        if output == "tiff":
            require_tiff(self._dataset.manifest.settings.outputs, self._dataset.root)
        index = IndexReader(index_file(self._dataset.root, name) if tiles is None else tiles)
        self._selection = select_tiles(index, wanted, CurrentSlides(self._dataset))
        self._epochs = EpochCounter(len(self) if self._jitter else 0)
        self._ahead = ReadAhead()

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A tile's label is a position in this list."""
        return self._selection.classes

    @property
    def labels(self) -> NDArray[Any]:
        """The labels of all tiles, such as a weighted sampler needs. No pixels are read.

        The array is (n,) int64 for classes, (n,) float32 for numbers, and (n, 2) float32 for times and
        events.
        """
        return self._selection.targets(slice(None))

    def tile(self, index: int) -> Tile:
        """Return where a tile comes from, without reading its pixels.

        Args:
            index: The tile's position in this dataset.

        Returns:
            A named tuple of `slide_id`, `patient`, `centre`, `x`, `y`, `span` and `label`. The top left
            corner and the side are in pixels of the stored level 0. The label is a class name or None.

        Raises:
            IndexError: There is no such tile.
        """
        number, x, y, span, label = self._selection.tiles[index].item()
        slide = self._selection.slide(number)
        name = None if label == UNLABELLED else self.classes[label]
        return Tile(slide["slide_id"], slide["patient"], slide["centre"], x, y, span, name)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the stain jitter, here and in any DataLoader workers.

        From then on, a tile's jitter depends only on the seed, the epoch and the tile, and not on how often
        the tile has been served. So once you call this, call it before every epoch.

        Args:
            epoch: The number of the epoch that is about to start.

        Raises:
            SetupError: `epoch` is negative.
        """
        if epoch < 0:
            raise SetupError(f"the epoch must not be negative, as {epoch} is")
        self._epochs.set(epoch)

    def __len__(self) -> int:
        return len(self._selection.tiles)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        """Return a batch of items. A DataLoader calls this, so that requests to remote storage overlap."""
        indices = [range(len(self))[index] for index in indices]
        jitters = [self._draw_jitter(index) for index in indices]
        first, *others = self._runs(indices)

        def read(run: slice) -> list[Planes]:
            return self._read(indices[run], jitters[run])

        slide, size = self._open(self._selection.tiles[indices[0]]["slide"])
        if len(indices) == 1 and not self._jitter and slide.needs_source(self._image):
            images = [self._ahead.image(indices[0], size, slide, self._read_first_run)]
        else:
            images = [image for run in (read(first), *slide.each(self._image, read, others)) for image in run]
        if self._transform:  # It may draw random numbers, so it runs in order and in this thread.
            images = [self._transform(image) for image in images]
        labels = self._selection.targets(indices)
        return list(zip(images, labels.tolist() if labels.dtype == np.int64 else labels, strict=True))

    def __repr__(self) -> str:
        return f"<TileDataset of {self._dataset.root}: {self._describe()}>"

    def _repr_html_(self) -> str:
        try:
            tiles = notebook.row(map(self._figure, self._selection.spread(_SHOWN_TILES)))
        except StainopsError as error:
            tiles = notebook.note(f"The tiles cannot be read: {error}")
        title = f"TileDataset of {self._dataset.root}"
        return notebook.card(title, self._describe(), tiles, self._selection.class_table("tiles"))

    def _describe(self) -> str:
        kind = " ".join(filter(None, [self._split, "tile" if len(self) == 1 else "tiles"]))
        how = f"{self._selection.slide(0)['size']} px, {self._output}{', augmented' * bool(self._jitter)}"
        return f"{len(self):,} {kind} ({how}) from {self._selection.describe()}"

    def _figure(self, index: int) -> notebook.Html:
        """Return a tile for a notebook. It is not jittered, since that would advance the tile's epoch."""
        pixels, tile = np.moveaxis(self._read([index], ())[0], 0, -1), self.tile(index)
        if self._image == "concentrations":
            pixels = transmitted_rgb(pixels[..., :2] @ self._dataset.manifest.reference.matrix[:, :2].T)
        caption = ", ".join(filter(None, [tile.label, tile.centre]))
        return notebook.figure([Image.fromarray(pixels)], caption, _SHOWN_SIDE)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_open"}

    @cached_property
    def _open(self) -> Callable[[int], tuple[SlidePixels, int]]:
        """The function that opens a slide by its number, with a cache that is never pickled."""
        recipe = self._dataset.manifest.settings
        from_sources = needs_source(self._image, recipe.outputs, can_paint(recipe.match, recipe.residual))
        limit = _MAX_OPEN_SOURCES if from_sources or self._image == "tiff" else _MAX_OPEN_STORED
        # A slide may have been excluded since the TileDataset was made, which is long ago if it was pickled.
        excluded = excluded_source_keys(self._dataset.root)
        return lru_cache(limit)(partial(_open_slide, self._dataset, self._selection, excluded))

    def _draw_jitter(self, index: int) -> NDArray[np.float64] | None:
        if self._jitter is None:
            return None
        epoch = self._epochs.next_epoch(index)
        return self._jitter.matrix(np.random.default_rng([self._seed, epoch, index]))

    def _runs(self, indices: Sequence[int]) -> list[slice]:
        """Split a batch into runs of tiles that follow one another in one slide, and are read together."""
        tiles = self._selection.tiles
        kinds = [(index - n, tiles["slide"][index], tiles["span"][index]) for n, index in enumerate(indices)]
        starts = [n for n in range(len(kinds)) if n == 0 or kinds[n] != kinds[n - 1]]
        return [slice(*ends) for ends in pairwise([*starts, len(kinds)])]

    def _read_first_run(self, wanted: range) -> list[Planes]:
        indices = range(wanted.start, min(wanted.stop, len(self)))
        return self._read(indices[self._runs(indices)[0]], ())

    def _read(self, run: Sequence[int], jitters: Sequence[Jitter | None]) -> list[Planes]:
        rows = self._selection.tiles[run[0] : run[-1] + 1].tolist()
        number, _, _, span, _ = rows[0]
        slide, size = self._open(number)
        positions = TilePositions(np.array([(x, y) for _, x, y, _, _ in rows]), span, size)
        return SlideTiles(slide, positions, self._output).images(range(len(run)), jitters)


def _open_slide(
    dataset: Dataset, selection: Selection, excluded: set[str], number: int
) -> tuple[SlidePixels, int]:
    """Open the slide with this number in `selection`, and return it with the size of its tiles.

    Raises `SetupError` if its source key is among `excluded`.
    """
    cells = selection.slide(number)
    slide = SlidePixels(dataset, cells["slide_id"], cells["key"])
    if slide.record.source_key in excluded:
        raise outdated_index_error(cells["slide_id"], "has been excluded")
    return slide, cells["size"]
