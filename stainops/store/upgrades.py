"""Upgrades from older dataset formats. No other module tests a format's number.

Each reader passes what it has read through a function here, and gets what the present format would hold. So
an old dataset opens without being written to. The first command that changes it saves the upgraded records
(`Index.save_upgraded`). Images are never rewritten, so a slide keeps its `ImageConventions` permanently.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stainops.archive.identity import Identity
from stainops.settings import Output, settings_ignored_by
from stainops.stains.density import Floats
from stainops.stains.profile import StainProfile

Fields = dict[str, Any]

NEWER_INDEX_COLUMNS = {
    "fold",
    "folds",
    "fat",
    "faint",
    "target",
    "value",
    "event",
    "usual_split",
    "patch",
    "key",
}
"""The columns that a tile index of format 1 lacks. They are read as null."""


class ImageConventions(NamedTuple):
    """The ways in which the images of one dataset format differ from those of another."""

    is_sealed: bool
    """Whether a shard ends with a seal and its index. Otherwise it begins with its index."""
    filter: Literal["area", "lanczos"]
    """The filter with which the source was resampled."""
    has_origin: bool
    """Whether the record says where the scanned area begins."""


def image_conventions(format_version: int) -> ImageConventions:
    if format_version == 1:
        return ImageConventions(is_sealed=False, filter="area", has_origin=False)
    return ImageConventions(is_sealed=True, filter="lanczos", has_origin=True)


def manifest(fields: Fields) -> Fields:
    """Upgrade dataset.json. Format 1 always matched P99, and stored settings that its method ignored."""
    if fields["format_version"] > 1:
        return fields
    ignored = settings_ignored_by(fields["settings"]["method"])
    settings = {name: value for name, value in fields["settings"].items() if name not in ignored}
    return fields | {"settings": settings | {"match": "p99"}}


def slide(fields: Any) -> Any:
    """Upgrade what a record, a plan, a failure and a table's row share. In format 1, the ID was the key."""
    if not isinstance(fields, dict):
        return fields
    return {"key": fields.get("slide_id"), "fitted_version": fields.get("source_version")} | fields


def record(fields: Fields, outputs: Sequence[Output]) -> Fields:
    """Upgrade a slide's record. In format 1, every finished slide had the dataset's `outputs`."""
    size = sum(file["size"] for file in fields["source_files"])
    return {"source_size": size, "outputs": outputs if fields["status"] == "done" else ()} | fields


def row(cells: Fields, outputs: Sequence[Output]) -> Fields:
    """Upgrade a row of slides.parquet. In format 1, no slide was held."""
    return {"usable": cells["has_output"], "outputs": outputs if cells["has_output"] else ()} | cells


def mask_planes(rgb: Floats) -> list[Floats]:
    """Return the planes of `MaskFractions` from format 1's (y, x, 3) masks of tissue, ink and artefacts."""
    tissue, ink, artefacts = map(np.ascontiguousarray, np.moveaxis(rgb, -1, 0))
    none = np.zeros_like(tissue)
    return [(tissue + artefacts - ink).clip(0, 1), tissue, none, ink, none, artefacts, none]


def refit_tolerance(stored: StainProfile, url: str) -> float:
    """Return how far the profile that `url` gives now may be from the stored one and still count as equal.

    Format 1, whose profiles have no `structures`, fitted an image a little differently.
    """
    return 0.15 if stored.structures is None and not url.lower().endswith(".json") else 1e-4


def implies_small_slides(small: Sequence[Identity], finished: int) -> bool:
    """Return whether most finished slides are small and come from format 1, which had no --small-slides."""
    return 2 * sum(identity.key in (identity.slide_id, *identity.former_ids) for identity in small) > finished


def indexed_key(cells: Mapping[str, Any]) -> str:
    """Return the key of the slide in a row of a tile index."""
    return cells["key"] or cells["slide_id"]


def stamped_split(split: str | None, cells: Mapping[str, Any]) -> str | None:
    """Return the cohort table's split as it was hashed into the stamp of this row of a tile index.

    Format 1 did not read that column, so its rows give None.
    """
    return split if cells["key"] else None


def holds_out_a_centre(slides: Sequence[dict[str, Any]]) -> bool:
    """Return whether an index of format 1 holds out a centre: its test split is then that whole centre."""
    centres = defaultdict(set)
    for slide in filter(lambda slide: slide["split"], slides):
        centres[slide["split"] == "test"].add(slide["centre"])
    return len(centres[True]) == 1 and centres[True].isdisjoint(centres[False])
