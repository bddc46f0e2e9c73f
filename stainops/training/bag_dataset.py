"""Serve slides' bags of features for training, as a map-style dataset. It does not need torch."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops import notebook
from stainops.errors import SetupError, outdated_index_error, quote_first
from stainops.store.dataset import Dataset
from stainops.tiles.bags.files import Bag
from stainops.tiles.bags.folders import Surveyor, feature_folders
from stainops.tiles.bags.recipe import FeatureRecipe
from stainops.tiles.grid import TilePositions
from stainops.tiles.index import IndexReader, index_file
from stainops.training.selection import UNLABELLED, TileFilter, excluded_source_keys, select_slides


class BagSlide(NamedTuple):
    """The slide of one bag, with its target and its place in the splits."""

    slide_id: str
    patient: str | None
    centre: str
    label: str | None
    value: float | None
    event: bool | None
    split: str | None
    fold: int | None
    file: str
    """The bag's path within its folder."""
    key: str


class BagDataset:
    """The bags of a folder in DEST/features, as a sequence of (features, label) for a torch DataLoader.

    The features are an (n, d) float32 array, with a row for each of the slide's tiles in the order of the
    index. The label is the slide's, and never a tile's: a position in `classes`, or -100 for none. If the
    index's target is a number, the label is that number as float32; for a time and an event, it is a (2,)
    float32 array. Slides are chosen by the rules of `TileDataset`. Those that have no bag, or one that is out
    of date, are left out with a warning.

    Args:
        dest: The dataset's path or URL. Run `stainops embed` on it first.
        features: The name of a folder in DEST/features.
        split: "train", "val", "test", or None for all slides.
        fold: A fold to use as the test split.
        hold_out: A centre, or several, to use as the test split.
        classes: The labels to serve, in the order in which to number them. Other slides are left out.
            By default they are the labels of all the index's slides, sorted.
        name: The name of a frozen index to take the slides, labels and splits from, which must have the
            bags' tiling. By default it is the index that the bags were made from.

    Raises:
        SetupError: An argument is invalid, the features or the index are missing, the index is out of date
            or has another tiling, or no bag meets the conditions.

    Example:
        >>> _ = stainops.write_tiles("demo", size=56, stride=512)  # A few small tiles keep this quick.
        >>> _ = stainops.embed("demo", "facebook/dinov2-small", engine="inline")
        >>> bags = stainops.BagDataset("demo", "dinov2-small", "train")
        >>> features, label = bags[0]
        >>> features.shape == (len(bags.coords(0)), 384)
        True
        >>> bags.classes[label] == bags.slide(0).label
        True
    """

    recipe: FeatureRecipe
    """How the bags were made, as their features.json says."""

    def __init__(
        self,
        dest: str | os.PathLike[str],
        features: str,
        split: str | None = None,
        *,
        fold: int | None = None,
        hold_out: str | Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        wanted = TileFilter.checked(split=split, classes=classes, hold_out=hold_out, fold=fold)
        if not find_spec("h5py"):
            raise SetupError("reading bags needs h5py; install it, or the extra `stainops[embed]`")
        dataset = Dataset.open(dest)
        folders = feature_folders(root := dataset.root)
        if not (folder := next((folder for folder in folders if folder.name == features), None)):
            names = sorted(folder.name for folder in folders)
            advice = f"it has {quote_first(names, 10)}" if names else "`stainops embed` writes them"
            raise SetupError(f"{root} has no features {features!r}; {advice}")
        surveyor, index = Surveyor(dataset), None if name is None else index_file(root, name)
        survey = surveyor.survey(folder, index=index, entries=folders[folder])
        if survey.problem or not survey.recipe:
            raise SetupError(survey.problem)

        bagless = {slide.cells["slide_id"] for slide in survey.bagless}
        self._selection = select_slides([s.cells for s in survey.indexed], wanted, surveyor.current, bagless)
        self.recipe, self._root, self._index = survey.recipe, root, index or root / survey.recipe.index
        self._name, self._split = features, split
        served, indexed = survey.served, {s.row.key: s for s in survey.indexed if s.row and not s.fault}
        keys = [self._cells(number)["key"] for number in range(len(self))]
        self._bags = [(served[key].bag, served[key].file, served[key].source_key) for key in keys]
        self._indexed = [(indexed[key].cells["slide_id"], indexed[key].positions) for key in keys]

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A bag's label is a position in this list."""
        return self._selection.classes

    @property
    def labels(self) -> NDArray[Any]:
        """The labels of all bags, such as a weighted sampler needs. No features are read.

        The array is (n,) int64 for classes, (n,) float32 for numbers, and (n, 2) float32 for times and
        events.
        """
        return self._selection.targets(slice(None))

    def slide(self, index: int) -> BagSlide:
        """Return the slide and patient that a bag belongs to, without reading its features.

        Args:
            index: The bag's position in this dataset.

        Returns:
            A named tuple of `slide_id`, `patient`, `centre`, `label`, `value`, `event`, `split`, `fold`, the
            bag's `file` within its folder, and the slide's `key`. The label is a class name or None. The
            split is the one that `fold` or `hold_out` gives.

        Raises:
            IndexError: There is no such bag.
        """
        label = self._selection.tiles[index]["label"]
        own = {"label": None if label == UNLABELLED else self.classes[label], "file": self._bags[index][1]}
        cells: dict[str, Any] = self._cells(index) | own
        return BagSlide(*(cells[name] for name in BagSlide._fields))

    def coords(self, index: int) -> NDArray[np.int32]:
        """Return where a bag's tiles are.

        Args:
            index: The bag's position in this dataset.

        Returns:
            The (n, 2) x and y of the tiles' top left corners, in pixels of the stored level 0.

        Raises:
            IndexError: There is no such bag.
            SetupError: The slide's tiles in the index have changed since this dataset was made.
        """
        return self.positions(index).xy.copy()

    def positions(self, index: int) -> TilePositions:
        """Return where a bag's tiles are, and how large. The first call reads the index again.

        Args:
            index: The bag's position in this dataset.

        Returns:
            The corners `xy` and the `span` in pixels of the stored level 0, and the tiles' own `size`.

        Raises:
            IndexError: There is no such bag.
            SetupError: The slide's tiles in the index have changed since this dataset was made.
        """
        (indexed_id, digest), slide = self._indexed[index], self.slide(index)
        if not (positions := self._positions.get(indexed_id)) or positions.digest(slide.key) != digest:
            raise SetupError(f"the index has changed for {slide.slide_id}; open the features again")
        return positions

    def parts(self, index: int) -> Iterator[NDArray[np.float32]]:
        """Return a bag's features in parts, for a bag that is too large to hold at once.

        Args:
            index: The bag's position in this dataset.

        Returns:
            An iterator of read-only (n, d) float32 arrays.

        Raises:
            IndexError: There is no such bag.
            SetupError: The slide has been excluded, or its bag moved, since this dataset was made.
        """
        return self._bag(index).parts()

    def __len__(self) -> int:
        return len(self._selection.tiles)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], Any]:
        features, label = self._bag(index).features(), self._selection.targets([index])[0]
        return features, int(label) if label.dtype == np.int64 else label

    def __repr__(self) -> str:
        return f"<BagDataset {self._name!r} of {self._root}: {self._describe()}>"

    def _repr_html_(self) -> str:
        recipe = self.recipe
        size, mpp = recipe.tiling.get("size"), recipe.tiling.get("mpp")
        made = {"encoder": recipe.encoder, "pixels": recipe.pixels, "tile size": size and f"{size} px"}
        return notebook.card(
            f"BagDataset {self._name} of {self._root}",
            self._describe(),
            notebook.facts(made | {"scale": mpp and f"{mpp:.3g} µm"}),
            self._selection.class_table("bags"),
        )

    def _describe(self) -> str:
        kind = " ".join(filter(None, [self._split, "bag" if len(self) == 1 else "bags"]))
        return f"{len(self):,} {kind} from {self._selection.describe()}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_excluded", "_positions")}

    @cached_property
    def _excluded(self) -> set[str]:
        return excluded_source_keys(self._root)

    @cached_property
    def _positions(self) -> dict[str, TilePositions]:
        wanted = {slide_id for slide_id, _ in self._indexed}
        return {i: positions for i, positions in IndexReader(self._index).positions() if i in wanted}

    def _cells(self, index: int) -> dict[str, Any]:
        return self._selection.slide(int(self._selection.tiles[index]["slide"]))

    def _bag(self, index: int) -> Bag:
        bag, _, source_key = self._bags[index]
        if source_key in self._excluded:
            raise outdated_index_error(self.slide(index).slide_id, "has been excluded")
        return bag
