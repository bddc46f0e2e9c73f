"""Select the rows of a tile index that a `TileDataset` or a `BagDataset` serves.

`TileFilter` holds the user's conditions, and `select_tiles` or `select_slides` applies them. The `Selection`
is held in NumPy and Arrow columns rather than Python objects, so that forked DataLoader workers share it
without copying.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from stainops import notebook
from stainops.errors import SetupError, counted, quote_first
from stainops.models import Texts
from stainops.storage import Location
from stainops.store.memory.statements import Statements
from stainops.tiles.index import (
    IDENTITY_COLUMNS,
    SCHEMA,
    SCORES,
    SPLIT_COLUMNS,
    CurrentSlides,
    IndexReader,
    limits_filter,
    reserved_marker,
)
from stainops.tiles.options import Limits
from stainops.tiles.splits import hold_out_centres, with_test_set

log = logging.getLogger(__name__)

UNLABELLED = -100  # This is the label that torch's cross entropy ignores.

_TILE_DTYPE = np.dtype([("slide", "i4"), ("x", "i4"), ("y", "i4"), ("span", "i4"), ("label", "i4")])
_SLIDE_COLUMNS = (*IDENTITY_COLUMNS, "patient", "size", "value", "event", "split", "fold")
_COLUMNS = tuple(dict.fromkeys([*_SLIDE_COLUMNS, *SCORES, *SPLIT_COLUMNS, "x", "y", "span", "label"]))


class TileFilter(Limits):
    """The conditions that a row of an index must meet to be served. By default every row meets them."""

    min_tissue: float = Field(0, ge=0)
    max_pen: float = Field(1, ge=0)
    split: str | None = None
    hold_out: Texts = ()
    fold: int | None = None
    classes: tuple[str, ...] | None = None

    @field_validator("classes", mode="before")
    @classmethod
    def _reject_single_string(cls, classes: Any) -> Any:
        if isinstance(classes, str):
            raise ValueError(f"give a list of names, such as [{classes!r}]")
        return classes

    @model_validator(mode="after")
    def _check_test_set(self) -> Self:
        if self.hold_out and self.fold is not None:
            raise ValueError("give hold_out or fold, not both")
        if self.fold is not None and self.split is None:
            raise ValueError("a fold needs a split: test for its own tiles, train or val for the others")
        return self

    def resplit(self, tiles: pa.Table) -> pa.Table:
        """Return index rows with the chosen fold or centres, if any, as the test split."""
        if self.fold is not None:
            return with_test_set(tiles, pc.equal(tiles["fold"], self.fold))
        return hold_out_centres(tiles, self.hold_out) if self.hold_out else tiles

    def filter(self, tiles: pa.Table) -> pa.Table:
        """Return the index rows that are within the limits, and of the chosen split and classes."""
        condition = limits_filter(self)
        # A tissue fold hides tissue as ink does, and often contains ink, so `max_pen` limits it by default.
        if "max_folds" not in self.model_fields_set:
            condition &= pc.field("folds").is_null() | (pc.field("folds") <= np.float32(self.max_pen))
        if self.split is not None:
            condition &= pc.field("split") == self.split
        if self.classes is not None:
            condition &= pc.field("label").isin(pa.array(self.classes, pa.string()))
        return tiles.filter(condition)


@dataclass(frozen=True, eq=False)
class Selection:
    """The selected tiles of an index, with their slides and targets."""

    tiles: NDArray[np.void]
    """An array of `_TILE_DTYPE`, whose `slide` and `label` are positions in `slides` and `classes`."""
    slides: pa.Table
    """A row of the index's values for each slide, with the slide's current name and key."""
    classes: list[str]
    values: NDArray[np.float32] | None
    """The target of each slide: (slides,) numbers, (slides, 2) times and events, or None for classes."""

    def slide(self, number: int) -> dict[str, Any]:
        return self.slides.slice(number, 1).to_pylist()[0]

    def targets(self, indices: Sequence[int] | slice) -> NDArray[Any]:
        """Return what a model is to predict for these tiles: int64 class numbers, or float32 `values`."""
        tiles = self.tiles[indices]
        return tiles["label"].astype(np.int64) if self.values is None else self.values[tiles["slide"]]

    def counts(self) -> dict[str, int]:
        """Return the numbers of slides, of known patients and of centres. Those that are 0 are left out."""
        columns = {"slide": "slide_id", "patient": "patient", "centre": "centre"}
        counts = {noun: len(self.slides[name].drop_null().unique()) for noun, name in columns.items()}
        return {noun: count for noun, count in counts.items() if count}

    def describe(self) -> str:
        """Return the counts and the target in words, such as "7 slides, 3 centres; classes 'a', 'b'"."""
        counts = ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in self.counts().items())
        if self.values is not None:
            return f"{counts}; labels are {'numbers' if self.values.ndim == 1 else 'times and events'}"
        return f"{counts}; classes {quote_first(self.classes, 6)}" if self.classes else f"{counts}; no labels"

    def class_table(self, unit: str) -> notebook.Html:
        """Return a notebook's table of how many tiles or bags, as `unit` says, each class has."""
        if self.values is not None or not self.classes:
            return notebook.Html()
        labels = self.tiles["label"]
        *sizes, unlabelled = np.bincount(
            np.where(labels < 0, len(self.classes), labels), minlength=len(self.classes) + 1
        )
        rows = [
            (n, name, f"{size:,}") for n, (name, size) in enumerate(zip(self.classes, sizes, strict=True))
        ]
        rows += [(UNLABELLED, "no label", f"{unlabelled:,}")] if unlabelled else []
        return notebook.table(("label", "class", unit), rows)

    def spread(self, count: int) -> list[int]:
        """Return the positions of up to `count` tiles, at even steps through the selection."""
        return sorted({(2 * step + 1) * len(self.tiles) // (2 * count) for step in range(count)})


def select_tiles(index: IndexReader, wanted: TileFilter, current: CurrentSlides) -> Selection:
    """Return the tiles of an index that meet the conditions in `wanted`, reading it batch by batch.

    Slides that are now held are left out, as are those whose numeric target is unknown. Unless `wanted` lists
    the classes, they are those of the whole index, so that all splits number them alike.
    """
    return _select(map(reserved_marker(index, current), index.batches(_COLUMNS)), wanted, current)


def select_slides(
    slides: Iterable[Mapping[str, Any]], wanted: TileFilter, current: CurrentSlides, bagless: Collection[str]
) -> Selection:
    """Select whole slides as `select_tiles` selects tiles. Each counts as one tile, with the slide's label.

    `slides` has the index's values for each slide. Those whose ID in the index is in `bagless` are left out.
    """
    rows = [{**cells, "x": 0, "y": 0, "span": 0, "label": cells["slide_label"]} for cells in slides]
    return _select([pa.Table.from_pylist(rows, SCHEMA)], wanted, current, bagless)


def excluded_source_keys(root: Location) -> set[str]:
    """Return the source keys of the slides that review excludes now, which may be long after a selection."""
    statements = Statements.read(root) or Statements()
    return {key for key, said in statements.slides.items() if said.decision == "exclude"}


def _select(
    batches: Iterable[pa.Table], wanted: TileFilter, current: CurrentSlides, bagless: Collection[str] = ()
) -> Selection:
    slide_numbers: dict[tuple[Any, ...], int] = {}
    seen: dict[str, dict[Any, None]] = {"label": {}, "split": {}, "centre": {}, "fold": {}}
    parts, has_values = [], False
    for batch in map(wanted.resplit, batches):
        for name, distinct in seen.items():
            distinct |= dict.fromkeys(batch[name].unique().drop_null().to_pylist())
        has_values |= batch["value"].null_count < len(batch)
        parts.append(_encode_tiles(wanted.filter(batch), slide_numbers, list(seen["label"])))
    _require_values("centre", wanted.hold_out, seen)
    _require_values("fold", [] if wanted.fold is None else [wanted.fold], seen)
    _require_values("split", [] if wanted.split is None else [wanted.split], seen)
    _require_values("label", wanted.classes or [], seen)

    slides = [dict(zip(_SLIDE_COLUMNS, cells, strict=True)) for cells in slide_numbers]
    ids = [cells["slide_id"] for cells in slides]
    if lacking := [slide_id for slide_id in ids if slide_id in bagless]:
        cause = "no bag, or one that is out of date; see `stainops status`, and run `stainops embed`"
        if len(lacking) == len(ids):
            raise SetupError(f"every slide that meets these conditions ({quote_first(lacking)}) has {cause}")
        log.warning("%s %s", counted(lacking, "slides", "[is|are] left out: [it has|they have]"), cause)
    rows = [None if cells["slide_id"] in bagless else current.slide(cells) for cells in slides]
    if held := [i for i, row in zip(ids, rows, strict=True) if not row and i not in bagless]:
        log.warning(
            "%s", counted(held, "slides", "[is|are] left out: [it was|they were] held after being indexed")
        )
    served = {
        number: cells | {"slide_id": row.slide_id, "key": row.key}
        for number, (cells, row) in enumerate(zip(slides, rows, strict=True))
        if row and not (has_values and cells["value"] is None)
    }
    if not served:
        raise SetupError("no tile of the index meets these conditions")

    # Slides and labels were numbered as they were met. Renumber them by their places in the selection.
    tiles = np.concatenate(parts)
    tiles = tiles if len(served) == len(slides) else tiles[np.isin(tiles["slide"], list(served))]
    tiles["slide"] = np.searchsorted(list(served), tiles["slide"])
    names = sorted(seen["label"]) if wanted.classes is None else list(wanted.classes)
    position = {name: number for number, name in enumerate(names)}
    renumbered = np.array([*(position.get(name, UNLABELLED) for name in seen["label"]), UNLABELLED], np.int32)
    tiles["label"] = renumbered[tiles["label"]]
    values = [s["value"] if s["event"] is None else (s["value"], s["event"]) for s in served.values()]
    table = pa.Table.from_pylist(list(served.values()))
    return Selection(tiles, table, names, np.array(values, np.float32) if has_values else None)


def _encode_tiles(batch: pa.Table, slides: dict[tuple[Any, ...], int], labels: list[str]) -> NDArray[np.void]:
    """Return index rows as an array of `_TILE_DTYPE`, and give any new slides a number in `slides`.

    A tile's label is its position in `labels`, or -1 if it has none.
    """
    tiles = np.empty(len(batch), _TILE_DTYPE)
    for name in ("x", "y", "span"):
        if batch[name].null_count:
            raise SetupError(f"the tile index has rows without {name}")
        tiles[name] = batch[name].to_numpy()
    tiles["label"] = pc.index_in(batch["label"], pa.array(labels, pa.string())).fill_null(-1).to_numpy()

    rows = batch.select(_SLIDE_COLUMNS).append_column("row", pa.array(np.arange(len(batch))))
    groups = rows.group_by(_SLIDE_COLUMNS, use_threads=False).aggregate([("row", "list")])
    for cells, row_numbers in zip(groups.select(_SLIDE_COLUMNS).to_pylist(), groups["row_list"], strict=True):
        tiles["slide"][row_numbers.values.to_numpy()] = slides.setdefault(tuple(cells.values()), len(slides))
    return tiles


def _require_values(column: str, values: Sequence[Any], seen: dict[str, dict[Any, None]]) -> None:
    """Raise if any of `values` is missing from a column of the index, and say what the column has."""
    if not (missing := [value for value in values if value not in seen[column]]):
        return
    if not seen[column] and (option := {"split": "--table or --patient-from", "fold": "--folds"}.get(column)):
        raise SetupError(f"the tile index has no {column}s; run `stainops tiles` with {option}")
    available = ", ".join(map(str, sorted(seen[column]))) or "none"
    raise SetupError(f"the tile index has no {column} {missing[0]!r}; it has {available}")
