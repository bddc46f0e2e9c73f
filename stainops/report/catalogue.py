"""What the page's script knows of every slide. It comes from the rows alone, and names no patient."""

from collections.abc import Sequence
from typing import Any

from stainops.report.concerns import standing, why
from stainops.report.examples import from_median
from stainops.report.groups import usable_slides
from stainops.slides.flags import FLAG_MEANINGS, how_much
from stainops.store import previews
from stainops.store.dataset import Dataset
from stainops.store.tables import SlideRow

_PICTURES = {
    "thumbnail": previews.THUMBNAIL,
    "normalized": previews.NORMALIZED,
    "overlay": previews.OVERLAY,
    "tiles": previews.EXAMPLE,
}


def catalogue(dataset: Dataset, rows: Sequence[SlideRow]) -> dict[str, Any]:
    distances = {}
    if usable := usable_slides(rows):
        ids = (row.slide_id for row in usable.rows)
        distances = dict(zip(ids, from_median(usable.lab.after).round(1).tolist(), strict=True))
    return {
        "pictures": _PICTURES,
        "meanings": FLAG_MEANINGS,
        "slides": [_entry(dataset, row, distances.get(row.slide_id)) for row in rows],
    }


def _entry(dataset: Dataset, row: SlideRow, distance: float | None) -> dict[str, Any]:
    has_pictures = row.has_output or row.status == "rejected"
    entry = {
        "id": row.slide_id,
        "formerIds": list(row.former_ids),
        "centre": row.centre,
        "label": row.label,
        "standing": standing(row),
        "why": why(row),
        "flags": row.flags,
        "amounts": {flag: how_much(flag, row.amounts[flag]) for flag in row.flags if flag in row.amounts},
        "decision": row.decision,
        "note": row.note,
        "decided": row.decided,
        "copyOf": row.duplicate_of,
        "glass": row.same_glass_as,
        "outlined": row.outlines and True,
        "distance": distance,
        "size": row.width and [row.width, row.height],
        "mpp": row.mpp and round(row.mpp, 3),
        "folder": dataset.ledger(row.key).key_under(dataset.root) if has_pictures else None,
    }
    return {name: value for name, value in entry.items() if value not in (None, [], {})}
