"""The tiles that a dataset serves, as NumPy and Arrow columns: forked workers share them without copying."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from stainops.errors import SetupError, some
from stainops.models import Texts
from stainops.tiles.index import SCORES, STAMPED, CurrentSlides, IndexReader, within
from stainops.tiles.options import Limits
from stainops.tiles.splits import held_out, tested_on

log = logging.getLogger(__name__)

UNLABELLED = -100  # torch's cross entropy ignores it

_TILE = np.dtype([("slide", "i4"), ("x", "i4"), ("y", "i4"), ("span", "i4"), ("label", "i4")])
_OF_A_SLIDE = (*STAMPED, "patient", "size", "value", "event")


class Wanted(Limits):
    """Which of an index's rows to serve. By default, all."""

    min_tissue: float = Field(0, ge=0)
    max_pen: float = Field(1, ge=0)
    split: str | None = None
    hold_out: Texts = ()
    fold: int | None = None
    classes: tuple[str, ...] | None = None

    @field_validator("classes", mode="before")
    @classmethod
    def _refuse_one_name(cls, classes: Any) -> Any:
        if isinstance(classes, str):
            raise ValueError(f"give a list of names, such as [{classes!r}]")
        return classes

    @model_validator(mode="after")
    def _require_one_test_set(self) -> Self:
        if self.hold_out and self.fold is not None:
            raise ValueError("give hold_out or fold, not both")
        if self.fold is not None and self.split is None:
            raise ValueError("a fold needs a split: test for its own tiles, train or val for the others")
        return self

    def resplit(self, tiles: pa.Table) -> pa.Table:
        if self.fold is not None:
            return tested_on(tiles, pc.equal(tiles["fold"], self.fold))
        return held_out(tiles, self.hold_out) if self.hold_out else tiles

    def picked(self, tiles: pa.Table) -> pa.Table:
        wanted = within(self)
        if "max_folds" not in self.model_fields_set:  # a fold hides tissue as ink does, and often holds some
            wanted &= pc.field("folds").is_null() | (pc.field("folds") <= np.float32(self.max_pen))
        if self.split is not None:
            wanted &= pc.field("split") == self.split
        if self.classes is not None:
            wanted &= pc.field("label").isin(pa.array(self.classes, pa.string()))
        return tiles.filter(wanted)


@dataclass(frozen=True, eq=False)
class Selection:
    tiles: NDArray[np.void]
    """Their `slide` and `label` are positions in `slides` and `classes`."""
    slides: pa.Table
    """The index's cells for each, under its present name and key."""
    classes: list[str]
    values: NDArray[np.float32] | None
    """Each slide's number, or its time and event, if those are the index's target."""

    def slide(self, number: int) -> dict[str, Any]:
        return self.slides.slice(number, 1).to_pylist()[0]

    def targets(self, indices: Sequence[int] | slice) -> NDArray[Any]:
        tiles = self.tiles[indices]
        return tiles["label"].astype(np.int64) if self.values is None else self.values[tiles["slide"]]


def select(index: IndexReader, wanted: Wanted, present: CurrentSlides) -> Selection:
    """Read an index batch by batch. Unless given, the classes are the whole index's, so all splits agree."""
    found: dict[tuple[Any, ...], int] = {}
    seen: dict[str, dict[Any, None]] = {"label": {}, "split": {}, "centre": {}, "fold": {}}
    parts, has_values = [], False
    for batch in index.batches(
        [*_OF_A_SLIDE, *SCORES, "x", "y", "span", "label", "split", "home_centre", "fold"]
    ):
        batch = wanted.resplit(batch)
        for name, met in seen.items():
            met |= dict.fromkeys(batch[name].unique().drop_null().to_pylist())
        has_values |= batch["value"].null_count < len(batch)
        parts.append(_numbered(wanted.picked(batch), found, list(seen["label"])))
    _require("centre", wanted.hold_out, seen)
    _require("fold", [] if wanted.fold is None else [wanted.fold], seen)
    _require("split", [] if wanted.split is None else [wanted.split], seen)
    _require("label", wanted.classes or [], seen)

    slides = [dict(zip(_OF_A_SLIDE, cells, strict=True)) for cells in found]
    rows = [present.slide(cells) for cells in slides]
    if held := [cells["slide_id"] for cells, row in zip(slides, rows, strict=True) if not row]:
        log.warning(
            "%d slides (%s) are left out: they are held since they were indexed", len(held), some(held)
        )
    served = {
        number: cells | {"slide_id": row.slide_id, "key": row.key}
        for number, (cells, row) in enumerate(zip(slides, rows, strict=True))
        if row and not (has_values and cells["value"] is None)
    }
    if not served:
        raise SetupError("no tile of the index meets these conditions")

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


def _numbered(batch: pa.Table, slides: dict[tuple[Any, ...], int], labels: list[str]) -> NDArray[np.void]:
    """Adds the batch's slides to `slides`. A label is a position in `labels`, or -1."""
    tiles = np.empty(len(batch), _TILE)
    for name in ("x", "y", "span"):
        if batch[name].null_count:
            raise SetupError(f"the tile index has rows without {name}")
        tiles[name] = batch[name].to_numpy()
    tiles["label"] = pc.index_in(batch["label"], pa.array(labels, pa.string())).fill_null(-1).to_numpy()

    rows = batch.select(_OF_A_SLIDE).append_column("row", pa.array(np.arange(len(batch))))
    groups = rows.group_by(_OF_A_SLIDE, use_threads=False).aggregate([("row", "list")])
    for cells, own in zip(groups.select(_OF_A_SLIDE).to_pylist(), groups["row_list"], strict=True):
        tiles["slide"][own.values.to_numpy()] = slides.setdefault(tuple(cells.values()), len(slides))
    return tiles


def _require(column: str, values: Sequence[Any], seen: dict[str, dict[Any, None]]) -> None:
    if not (missing := [value for value in values if value not in seen[column]]):
        return
    if not seen[column] and (cure := {"split": "--table or --patient-from", "fold": "--folds"}.get(column)):
        raise SetupError(f"the tile index has no {column}s; run `stainops tiles` with {cure}")
    there = ", ".join(map(str, sorted(seen[column]))) or "none"
    raise SetupError(f"the tile index has no {column} {missing[0]!r}; it has {there}")
