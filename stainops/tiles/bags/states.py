"""Decide whose each bag is, and whether it is out of date.

`judge_bags` is a pure function of the bags' headers, the current slides and the tile index. A bag's file name
plays no part, since slides are renamed and swap names while their bags lie still.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stainops.errors import SetupError, outdated_index_error
from stainops.store.tables import SlideRow
from stainops.tiles.bags.files import Bag
from stainops.tiles.bags.recipe import FeatureRecipe
from stainops.tiles.index import IDENTITY_COLUMNS, SPLIT_COLUMNS, CurrentSlides, IndexReader, reserved_marker

_COLUMNS = (*IDENTITY_COLUMNS, *SPLIT_COLUMNS, "patient", "slide_label", "value", "event", "size", "mpp")


@dataclass(frozen=True)
class IndexedSlide:
    """One slide of a tile index, and what has become of it since."""

    cells: dict[str, Any]
    """The index's values for the whole slide. One in which its tiles differ is None."""
    row: SlideRow | None
    """The slide as it is now, or None if it is gone."""
    tiles: int
    positions: str
    """The digest of the slide's key and its tiles' positions."""
    fault: str | None
    """Why the indexed tiles no longer fit the slide, if they do not."""
    is_relabelled: bool
    """Whether the slide's facts have changed, so that its target and split in the index may be wrong."""

    @property
    def is_held(self) -> bool:
        return bool(self.row and not self.row.usable)


class BagRow(NamedTuple):
    """A row of a folder's slides.parquet. A bag that is out of date has no target, split or fold."""

    bag: Bag
    file: str
    """The bag's path within the folder."""
    slide: SlideRow | None
    """The slide that the bag belongs to, if it is known and still in the dataset."""
    reason: str | None
    """Why the bag is out of date, or None if it is served."""
    patient: str | None = None
    centre: str | None = None
    label: str | None = None
    value: float | None = None
    event: bool | None = None
    split: str | None = None
    fold: int | None = None

    @property
    def source_key(self) -> str | None:
        return self.bag.source_key or (self.slide.source_key if self.slide else None)


def indexed_slides(index: IndexReader, current: CurrentSlides) -> list[IndexedSlide]:
    """Return the slides of an index, in its order. Only one slide's positions are in memory at a time."""
    by_id: dict[str, dict[str, Any]] = {}
    for batch in map(reserved_marker(index, current), index.batches(_COLUMNS)):
        for cells in batch.group_by(_COLUMNS, use_threads=False).aggregate([]).to_pylist():
            known = by_id.setdefault(cells["slide_id"], cells)
            if (known["value"], known["event"]) != (cells["value"], cells["event"]):
                known["value"] = known["event"] = None  # Patches may each have a target of their own.
            known |= {name: None for name in cells if known[name] != cells[name]}

    slides = []
    for slide_id, positions in index.positions():
        row = current.find(cells := by_id[slide_id])
        # An index without keys has only the stamp to show that a slide was replaced.
        fault = _fault(current, cells | {"stamp": None} if cells["key"] else cells)
        if row and not fault:
            mpp = (row.mpp or 0) * positions.span / positions.size
            if not math.isclose(mpp, cells["mpp"] or 0, rel_tol=1e-6):
                fault = str(outdated_index_error(row.slide_id, "has been given another scale"))
        digest = positions.digest(row.key) if row else ""
        slides.append(
            IndexedSlide(cells, row, len(positions.xy), digest, fault, bool(_fault(current, cells)))
        )
    return slides


def judge_bags(
    bags: Mapping[str, Bag],
    recipe: FeatureRecipe | None,
    current: CurrentSlides,
    indexed: Iterable[IndexedSlide],
    unfit: str | None,
) -> list[BagRow]:
    """Return a row for each bag, sorted by file.

    Args:
        bags: The bags of a folder, by their paths within it.
        recipe: How they were made, if that is known.
        current: The slides as they are now.
        indexed: The slides of the index that the bags are to be served with.
        unfit: Why no bag can be served with this index, if that is so.
    """
    slides = [(slide.row, slide) for slide in indexed if slide.row]
    # A slide's name may be in the index too, for another slide that had it. The sound entry wins.
    slides.sort(key=lambda pair: not pair[1].fault)
    by_key = {row.key: slide for row, slide in slides}
    by_digest = {recipe.digest(row, slide.positions): row for row, slide in slides} if recipe else {}

    def reason(bag: Bag, owner: SlideRow | None) -> str | None:
        if not owner:
            return "its slide is not in the dataset" if bag.source_key else "it fits no slide of the index"
        if not owner.usable:
            return f"its slide is held: {owner.held}"
        if bag.source_key in owner.rescanned and bag.digest not in by_digest:
            return "its slide has been scanned again"
        if unfit:
            return unfit
        if owner.key not in by_key:
            return "its slide is not in the index"
        if by_key[owner.key].fault or bag.digest != recipe_digest(owner):
            return "its slide's tiles, scale or colours have changed"
        return None

    def recipe_digest(owner: SlideRow) -> str | None:
        return recipe.digest(owner, by_key[owner.key].positions) if recipe else None

    owners = {f: by_digest.get(bag.digest) or current.with_source(bag.source_key) for f, bag in bags.items()}
    rows, served = [], set()
    # Of two equal bags, which a kill may leave, the one under its slide's name is served.
    for file in sorted(bags, key=lambda f: (not (row := owners[f]) or f != bag_path(row.slide_id), f)):
        bag, owner = bags[file], owners[file]
        why = reason(bag, owner) or ("it is a copy of another bag" if bag.digest in served else None)
        served |= set() if why else {bag.digest}
        facts = _facts(owner, by_key.get(owner.key), is_served=not why) if owner else {}
        rows.append(BagRow(bag, file, owner, why, **facts))
    return sorted(rows, key=lambda row: row.file)


def bag_path(slide_id: str) -> str:
    """Return the path within a folder at which `stainops embed` puts a slide's bag."""
    return f"{slide_id}.h5"


def _facts(row: SlideRow, indexed: IndexedSlide | None, *, is_served: bool) -> dict[str, Any]:
    """Return what the table says of a bag's slide. The index may know a patient whom no run was told of."""
    if not indexed or indexed.fault or indexed.is_relabelled or indexed.cells["key"] not in (None, row.key):
        return {"patient": row.patient, "centre": row.centre}
    cells = indexed.cells
    facts = {"patient": cells["patient"] or row.patient, "centre": cells["centre"]}
    if is_served:
        facts |= {name: cells[name] for name in ("value", "event", "split", "fold")}
        facts["label"] = cells["slide_label"]
    return facts


def _fault(current: CurrentSlides, cells: Mapping[str, Any]) -> str | None:
    try:
        current.slide(cells)
    except SetupError as error:
        return str(error)
    return None
