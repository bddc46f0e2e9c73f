"""`stainops forget`: remove every trace of a patient or of slides from a dataset, for good."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stainops.archive import keys
from stainops.archive.labelling import gist
from stainops.errors import SetupError
from stainops.pipeline.accepting import fits
from stainops.pipeline.recipe import FORGOTTEN
from stainops.storage import PARTIAL_SUFFIX, Location
from stainops.store.dataset import Dataset
from stainops.store.forgotten import Forgotten
from stainops.store.index import Index
from stainops.store.moving import erase
from stainops.store.tables import SlideRow
from stainops.training.forgetting import forget_slides, with_their_patients

OUT_OF_REACH = (
    "This cannot reach SOURCE, your cohort tables and annotations, exports and other copies of DEST, a "
    "bucket's old versions, backups, the logs of past runs and of Prefect, or models that were trained."
)


@dataclass(frozen=True)
class Erasure:
    """What is to be forgotten."""

    slides: list[SlideRow]
    patients: list[str]
    unfinished: list[str]
    """The IDs of slides that a killed run left under way."""
    relatives: list[str]
    """The IDs of slides that stay, although they show the same glass as one that goes."""


def select(index: Index, patients: Collection[str], globs: Collection[str]) -> Erasure:
    """The slides of these patients however spelt, those whose ID fits or once fitted a glob, and copies."""
    rows = with_their_patients(index.dataset, index.sorted_rows())
    gists = {gist(patient) for patient in patients}

    def is_named(names: Collection[str]) -> bool:
        return any(fits(name, glob) for name in names for glob in globs)

    named = [
        row
        for row in rows
        if (row.patient and gist(row.patient) in gists) or is_named([row.slide_id, *row.former_ids])
    ]
    originals = {row.duplicate_of or row.slide_id for row in named}
    slides = [row for row in rows if (row.duplicate_of or row.slide_id) in originals]
    unfinished = sorted(slide_id for slide_id in index.pending if is_named([slide_id]))
    glass = {row.same_glass_as for row in slides if row.same_glass_as}
    relatives = [row.slide_id for row in rows if row.same_glass_as in glass and row not in slides]

    known = {gist(row.patient) for row in slides if row.patient}
    if unknown := [patient for patient in patients if gist(patient) not in known]:
        raise SetupError(
            f"no slide of {index.dataset.root} is of the patient {unknown[0]!r}; nothing is deleted"
        )
    names = [*unfinished, *(name for row in slides for name in (row.slide_id, *row.former_ids))]
    if unmet := [glob for glob in globs if not any(fits(name, glob) for name in names)]:
        raise SetupError(f"no slide of {index.dataset.root} fits {unmet[0]!r}; nothing is deleted")
    return Erasure(slides, list(patients), unfinished, relatives)


def forget(index: Index, erasure: Erasure) -> None:
    """Needs the lease. The records go last, so that after a kill the same command finds the slides again."""
    dataset, slides = index.dataset, erasure.slides
    ids = {*erasure.unfinished, *(row.slide_id for row in slides)}
    stay = [row for row in (*index.rows.values(), *index.failures.values()) if row.slide_id not in ids]
    names = ids | ({name for row in slides for name in row.former_ids} - {row.slide_id for row in stay})
    Forgotten.read(dataset.root).add(dataset.root, slides, erasure.patients)
    index.begin(ids)

    forget_slides(dataset, slides, erasure.patients)
    dataset.root.each(Location.delete, list(_by_products(dataset, names, stay)))
    manifest = dataset.manifest
    if any(name in manifest.reference_origin for name in (*names, *(row.source for row in slides))):
        settings = manifest.settings.model_copy(update={"reference": FORGOTTEN})
        index.dataset = dataset.with_manifest(manifest.replace(settings=settings, reference_origin=FORGOTTEN))

    storable = [slide_id for slide_id in ids if not keys.fault_of(slide_id)]
    dataset.root.each(lambda slide_id: erase(dataset, slide_id), storable)
    if dataset.root.is_local:
        _sweep(Path(dataset.root.path))
    sources = [row.source for row in slides]
    for slide_id, failure in list(index.failures.items()):
        if slide_id in ids or any(source in (failure.reason or "") for source in sources):
            index.fail(slide_id, None)
    for slide_id in ids:
        index.put(slide_id, None)


def _by_products(dataset: Dataset, names: Collection[str], stay: Collection[SlideRow]) -> Iterator[Location]:
    """Their features, and all in the ledger that belongs to no slide that stays."""
    for entry in (features := dataset.root / "features").entries():
        if (entry.location.key_under(features) or "").partition("/")[2].removesuffix(".h5") in names:
            yield entry.location
    claimed = {dataset.ledger(row.key).name for row in stay} | {row.outlines for row in stay}
    for folder in ("slides", "attempts", "outlines"):
        for entry in (place := dataset.root / f"ledger/{folder}").entries():
            if (entry.location.key_under(place) or "").split("/")[0].split(".")[0] not in claimed:
                yield entry.location
    yield dataset.root / "before-after.png"


def _sweep(root: Path) -> None:
    """A killed writer's half-written table may name a slide, and so may a folder that is now empty."""
    for folder, _, files in os.walk(root, topdown=False):
        for name in files:
            if name.endswith(PARTIAL_SUFFIX) and Path(folder).name != "lease":
                Path(folder, name).unlink(missing_ok=True)
        with suppress(OSError):
            Path(folder).rmdir()
