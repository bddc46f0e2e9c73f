"""The tiles that a dataset serves, as NumPy columns: forked workers share them without copying."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stainops.errors import SetupError
from stainops.training.splits import held_out
from stainops.training.table import read_index

UNLABELLED = -100  # torch's cross entropy ignores it

_TILE = np.dtype([("slide", "i4"), ("x", "i4"), ("y", "i4"), ("span", "i4"), ("label", "i4")])


class IndexedSlide(NamedTuple):
    slide_id: str
    patient: str | None
    centre: str
    stamp: str
    size: int


@dataclass(frozen=True, eq=False)
class Selection:
    tiles: NDArray[np.void]
    """Their `slide` and `label` are positions in `slides` and `classes`."""
    slides: list[IndexedSlide]
    classes: list[str]


def select(
    index: Any,
    *,
    split: str | None,
    hold_out: str | None,
    classes: Sequence[str] | None,
    min_sharpness: float,
    max_pen: float,
) -> Selection:
    """Read an index batch by batch. Unless given, the classes are the whole index's, so all splits agree."""
    columns = [*IndexedSlide._fields, "x", "y", "span", "label", "split", "home_centre", "sharpness", "pen"]
    wanted = pc.field("pen") <= np.float32(max_pen)
    if min_sharpness:
        wanted &= pc.field("sharpness") >= np.float32(min_sharpness)
    if split is not None:
        wanted &= pc.field("split") == split
    if classes is not None:
        wanted &= pc.field("label").isin(pa.array(classes, pa.string()))

    slides: dict[IndexedSlide, int] = {}
    seen: dict[str, dict[str, None]] = {"label": {}, "split": {}, "centre": {}}
    parts = []
    for batch in read_index(index, columns):
        batch = batch if hold_out is None else held_out(batch, hold_out)
        for name, values in seen.items():
            values |= dict.fromkeys(batch[name].unique().drop_null().to_pylist())
        parts.append(_numbered(batch.filter(wanted), slides, list(seen["label"])))

    _require("centre", [] if hold_out is None else [hold_out], seen)
    _require("split", [] if split is None else [split], seen)
    _require("label", classes or [], seen)
    if not slides:
        raise SetupError("no tile of the index meets these conditions")
    names = sorted(seen["label"]) if classes is None else list(classes)
    position = {name: number for number, name in enumerate(names)}
    tiles = np.concatenate(parts)
    renumbered = np.array([*(position.get(name, UNLABELLED) for name in seen["label"]), UNLABELLED], np.int32)
    tiles["label"] = renumbered[tiles["label"]]
    return Selection(tiles, list(slides), names)


def _numbered(batch: pa.Table, slides: dict[IndexedSlide, int], labels: list[str]) -> NDArray[np.void]:
    """Adds the batch's slides to `slides`. A label is a position in `labels`, or -1."""
    tiles = np.empty(len(batch), _TILE)
    for name in ("x", "y", "span"):
        if batch[name].null_count:
            raise SetupError(f"the tile index has rows without {name}")
        tiles[name] = batch[name].to_numpy()
    tiles["label"] = pc.index_in(batch["label"], pa.array(labels, pa.string())).fill_null(-1).to_numpy()

    rows = batch.select(IndexedSlide._fields).append_column("row", pa.array(np.arange(len(batch))))
    groups = rows.group_by(IndexedSlide._fields, use_threads=False).aggregate([("row", "list")])
    for facts, own in zip(groups.select(IndexedSlide._fields).to_pylist(), groups["row_list"], strict=True):
        tiles["slide"][own.values.to_numpy()] = slides.setdefault(IndexedSlide(**facts), len(slides))
    return tiles


def _require(column: str, values: Sequence[str], seen: dict[str, dict[str, None]]) -> None:
    if not (missing := [value for value in values if value not in seen[column]]):
        return
    if column == "split" and not seen[column]:
        raise SetupError(
            "the tile index has no splits, because no patient is known; "
            "run `stainops tiles` with --table or --patient-from"
        )
    there = ", ".join(sorted(seen[column])) or "none"
    raise SetupError(f"the tile index has no {column} {missing[0]!r}; it has {there}")
