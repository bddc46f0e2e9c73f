"""Whether a slide is still what a tile index took it for."""

import hashlib
from collections.abc import Mapping
from typing import Any

from stainops.errors import SetupError
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.store.tables import SlideRow

STAMPED = ("slide_id", "key", "centre", "target", "stamp")  # the columns of an index that vouch for a slide


def stamp(slide: SlideRow, target: str | None = None) -> str:
    """Changes with whatever a slide's rows depend on: its pixels, scale, centre, patient, label and split."""
    facts = slide.fitted_version, slide.mpp, slide.centre, slide.patient, slide.label
    cells = [slide.columns.get(name) for name in (target, *target.split(","))] if target else []
    # Format 1 hashed the first five alone.
    return hashlib.sha256(
        repr((*facts, *filter(None, [slide.split, *cells, slide.patch_facts]))).encode()
    ).hexdigest()[:16]


class CurrentSlides:
    """A dataset's slides as they are now."""

    def __init__(self, dataset: Dataset) -> None:
        rows = [row for row in current_rows(dataset) if row.has_output]
        self._by_key = {row.key: row for row in rows}
        self._by_name = {row.slide_id: row for row in rows}

    def usable_ids(self) -> set[str]:
        return {slide_id for slide_id, row in self._by_name.items() if row.usable}

    def slide(self, indexed: Mapping[str, Any]) -> SlideRow | None:
        """The slide that these `STAMPED` cells mean, under its present name; None if it is held.

        Raises if its tiles are no longer right. A frozen index has no stamps, so only new pixels outdate it.
        """
        name, key = indexed["slide_id"], indexed["key"] or indexed["slide_id"]
        row = self._by_key.get(key) or self._by_name.get(name)
        if row and not row.usable:
            return None
        if row is None:
            raise outdated(name, "is no longer finished")
        if row.key != key and indexed["key"]:
            raise outdated(name, "has been replaced")
        if indexed["stamp"] not in (None, stamp(_as_indexed(row, indexed), indexed["target"])):
            raise outdated(name, "has been replaced or relabelled")
        return row


def outdated(slide_id: str, what: str) -> SetupError:
    return SetupError(f"the tile index is out of date: {slide_id} {what}; run `stainops tiles` again")


def _as_indexed(row: SlideRow, indexed: Mapping[str, Any]) -> SlideRow:
    """Without the changes that say nothing new of a slide."""
    if row.slide_id != indexed["slide_id"]:  # a renamed folder renames its centre
        row = row.replace(centre=indexed["centre"])
    return row if indexed["key"] else row.replace(split=None)  # format 1 did not read the table's split
