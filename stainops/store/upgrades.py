"""Upgrades from older dataset formats. No other module tests a format's number.

Each reader passes what it has read through a function here, and gets what the present format would hold. So
an old dataset opens without being written to. The first command that changes it saves the upgraded records
(`pipeline.updates`). Images are never rewritten, so a slide keeps its `ImageConventions` permanently.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stainops.archive.identity import Identity
from stainops.digests import digest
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
    "source_key",
    "reserved",
}
"""The columns that a tile index of an older format may lack. They are read as null."""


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
    """Upgrade dataset.json. Format 1 always matched P99, and stored settings that its method ignored.

    Formats 1 and 2 had one built-in reference, without a name. It had the look of `pale`.
    """
    if fields["reference_origin"] == "built-in":
        settings = fields["settings"] | {"reference": "pale"}
        fields = fields | {"settings": settings, "reference_origin": "pale (built-in)"}
    if fields["format_version"] > 1:
        return fields
    ignored = settings_ignored_by(fields["settings"]["method"])
    settings = {name: value for name, value in fields["settings"].items() if name not in ignored}
    return fields | {"settings": settings | {"match": "p99"}}


def decoding(fields: Any) -> Any:
    """Upgrade a manifest, also one in a saved `Preprocessor`. Before format 3, tiles were decoded whole."""
    if isinstance(fields, dict) and fields.get("format_version") in (1, 2):
        return {"half_levels": False} | fields
    return fields


def slide(fields: Any) -> Any:
    """Upgrade what a record, a plan, a failure and a table's row share.

    In format 1, the ID was the key. Before format 3, the key was also the source key, and a failure had none.
    """
    if not isinstance(fields, dict) or ("source_key" in fields and "fitted_version" in fields):
        return fields
    fields = {"key": fields.get("slide_id"), "fitted_version": fields.get("source_version")} | fields
    source_key = fields["key"] or digest((fields.get("slide_id"), fields.get("source_version")))
    return {"source_key": source_key, "stated_mpp": fields.get("table_mpp")} | fields


def described(fields: Any) -> Any:
    """Set aside the facts that a record held before format 3, for `Statements.from_rows` to take."""
    if not (isinstance(fields, dict) and "centre" in fields):
        return fields
    return {"old_description": {"stated_mpp": fields.get("table_mpp")} | fields} | fields


def has_holds(format_version: int) -> bool:
    """Return whether slides.parquet says which slides are held."""
    return format_version > 1


def lacks_fingerprint(slide: Identity, glass: str | None) -> bool:
    """Return whether a slide comes from format 1, whose key was a name, and has no fingerprint yet."""
    return glass is None and slide.key in (slide.path, *slide.former_ids)


def split_history(
    fields: Fields, patients: Mapping[str, str | None], names: Mapping[str, Sequence[str]]
) -> Fields:
    """Upgrade ledger/tiles/splits.json, except that its patients are still listed by their plain IDs.

    Before format 3, a slide took over the split and patient of any earlier slide of its name.

    Args:
        fields: The file's content.
        patients: The patient that the runs have given each slide, by source key.
        names: The IDs that each slide from before format 3 has had, by source key.
    """
    splits, given = fields.get("splits", {}), dict(fields.get("table_patients", {}))
    slides = dict(splits.get("slides", {}))
    for key, ids in names.items():
        holders = [holder for name in ids for holder in fields.get("keys", {}).get(name, [name])]
        for gone in reversed(holders) if key not in holders else ():
            for stored in (slides, given):
                if gone in stored and gone not in patients:
                    stored.setdefault(key, stored[gone])
    # The table's patient counted unless a run had recorded another since.
    cells = {key: patient for key, (patient, then) in given.items() if patients.get(key) in (None, then)}
    return {
        "splits": splits | {"slides": slides},
        "patient_from": fields.get("patient_from"),
        "statements": {"slides": {key: {"cells": {"patient": patient}} for key, patient in cells.items()}},
    }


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


def indexed_source_key(cells: Mapping[str, Any]) -> str:
    """Return the source key of the slide in a row of a tile index."""
    return cells["source_key"] or indexed_key(cells)


def stamped_split(split: str | None, cells: Mapping[str, Any]) -> str | None:
    """Return the cohort table's split as it was hashed into the stamp of this row of a tile index.

    Format 1 did not read that column, so its rows give None.
    """
    return split if cells["key"] else None


def held_out_centre(slides: Sequence[dict[str, Any]]) -> str | None:
    """Return the centre that an index of format 1 holds out, if any: its test split is that whole centre."""
    centres = defaultdict(set)
    for slide in filter(lambda slide: slide["split"], slides):
        centres[slide["split"] == "test"].add(slide["centre"])
    is_held_out = len(centres[True]) == 1 and centres[True].isdisjoint(centres[False])
    return centres[True].pop() if is_held_out else None
