"""`stainops forget`: remove every trace of a patient or of slides from a dataset, for good."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stainops.archive.labelling import gist
from stainops.archive.slide_ids import fault_of, fitting
from stainops.errors import SetupError, some
from stainops.pipeline.recipe import FORGOTTEN
from stainops.pipeline.updating import update_records
from stainops.storage import PARTIAL_SUFFIX, Location
from stainops.store.dataset import Dataset
from stainops.store.forgotten import Forgotten
from stainops.store.index import Index
from stainops.store.moving import erase
from stainops.store.tables import SlideRow
from stainops.training.purging import forget_slides, with_their_patients

OUT_OF_REACH = (
    "This cannot reach SOURCE, your cohort tables and annotations, exports and other copies of DEST, a "
    "bucket's old versions, backups, the logs of past runs and of Prefect, or models that were trained."
)


@dataclass(frozen=True)
class Erasure:
    """What is to be forgotten."""

    slides: list[SlideRow]
    """Every version of each, the table's first."""
    patients: list[str]
    relatives: list[str]
    """The IDs of slides that stay, although they show the same glass as one that goes."""


def plan_erasure(index: Index, patients: Collection[str], globs: Collection[str]) -> Erasure:
    """The slides of these patients however spelt, those whose ID fits or once fitted a glob, and copies."""
    root, rows = index.dataset.root, _all_rows(index)
    named = []
    for patient in patients:
        if not (own := [row for row in rows if row.patient and gist(row.patient) == gist(patient)]):
            raise SetupError(f"no slide of {root} is of the patient {patient!r}; nothing is deleted")
        spellings = sorted({row.patient for row in own if row.patient})
        if len(spellings) > 1 and not set(spellings) <= set(patients):
            raise SetupError(
                f"the patients {some(spellings)} look alike. If they are one, give --patient for each; if "
                "not, name the slides with --slide. Nothing is deleted"
            )
        named += own
    present = {row.slide_id for row in rows}
    # A name that has changed hands means its present owner.
    names = [(row, {row.slide_id} | (set(row.former_ids) - present)) for row in rows]
    for glob in globs:
        meant = fitting({name for _, its in names for name in its}, glob, or_name=True)
        if not (own := [row for row, its in names if its & meant]):
            raise SetupError(f"no slide of {root} fits {glob!r}; nothing is deleted")
        named += own

    alike = defaultdict(list)
    for row in named:
        alike[row.source_digest].append(row)
    copies = [
        row for row in rows if row.source_digest and any(map(row.has_content_of, alike[row.source_digest]))
    ]
    ids = {row.slide_id for row in (*named, *copies)}
    slides = [row for row in rows if row.slide_id in ids]
    glass = {row.same_glass_as for row in slides if row.same_glass_as}
    relatives = [row.slide_id for row in rows if row.same_glass_as in glass and row.slide_id not in ids]
    return Erasure(slides, list(patients), relatives)


def _all_rows(index: Index) -> list[SlideRow]:
    """The table's, and what it hides: replacements that failed, and slides that a killed run had begun."""
    begun = (SlideRow.of(record).replace(status="failed") for record in index.dataset.under_way())
    hidden = [*index.failures.values(), *begun]
    return [*with_their_patients(index.dataset, index.sorted_rows()), *hidden]


def forget(index: Index, erasure: Erasure) -> None:
    """Needs the lease. The records go last, so that after a kill the same command finds the slides again."""
    dataset, slides = index.dataset, erasure.slides
    ids = {row.slide_id for row in slides}
    stay = [row for row in _all_rows(index) if row.slide_id not in ids]
    names = ids | {name for row in slides for name in row.former_ids}
    Forgotten.read(dataset.root).add(dataset.root, slides, erasure.patients)
    index.begin(ids)

    forget_slides(dataset, slides, erasure.patients)
    dataset.root.each(Location.delete, list(_by_products(dataset, names, stay)))
    _drop_former_names(index, names - {row.slide_id for row in stay}, ids)
    dataset.root.each(lambda row: _renew_plan(dataset, row), [row for row in stay if row.has_output])
    manifest, sources = dataset.manifest, [row.source for row in slides]
    if any(_mentions(manifest.reference_origin, name) for name in (*names, *sources)):
        settings = manifest.settings.replace(reference=FORGOTTEN)
        index.dataset = dataset.with_manifest(manifest.replace(settings=settings, reference_origin=FORGOTTEN))

    storable = [slide_id for slide_id in ids if not fault_of(slide_id)]
    dataset.root.each(lambda slide_id: erase(dataset, slide_id), storable)
    if dataset.root.is_local:
        _sweep(Path(dataset.root.path))
    for slide_id, failure in list(index.failures.items()):
        if slide_id in ids or any(source in (failure.reason or "") for source in sources):
            index.fail(slide_id, None)
    for slide_id in ids:
        index.put(slide_id, None)


def _mentions(text: str, name: str) -> bool:
    """As a whole: "11.svs" does not mention "1.svs"."""
    return name in text and bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text))


def _drop_former_names(index: Index, names: set[str], leaving: set[str]) -> None:
    """A slide that stays may once have been filed under the name of one that goes."""

    def without(rows: Mapping[str, SlideRow]) -> dict[str, SlideRow]:
        return {
            slide_id: row.replace(former_ids=tuple(name for name in row.former_ids if name not in names))
            for slide_id, row in rows.items()
            if slide_id not in leaving and names.intersection(row.former_ids)
        }

    update_records(index, without(index.rows), {})
    for slide_id, failure in without(index.failures).items():
        index.fail(slide_id, failure)


def _renew_plan(dataset: Dataset, row: SlideRow) -> None:
    """A plan has its slide's name and patient as they were at first, and either may have been a mistake."""
    plan = dataset.plan(row.key)
    if plan and (plan.record.source, plan.record.description) != (row.source, row.description):
        dataset.write_plan(dataset.finished(row.slide_id))


def _by_products(dataset: Dataset, names: Collection[str], stay: Collection[SlideRow]) -> Iterator[Location]:
    """Their features, and all in the ledger that belongs to no slide that stays."""
    for entry in (features := dataset.root / "features").entries():
        if (entry.location.key_under(features) or "").partition("/")[2].removesuffix(".h5") in names:
            yield entry.location
    claimed = {row.outlines for row in stay}
    for row in stay:
        claimed |= {dataset.ledger(row.key).name, dataset.attempt(row.slide_id).name}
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
