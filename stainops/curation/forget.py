"""`stainops forget`: remove every trace of a patient or of slides from a dataset, for good.

Remove every trace of some slides and patients from the tile indexes and what lies beneath them.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.cohort.naming_rules import canonical
from stainops.archive.names import fault_of, match_glob
from stainops.errors import SetupError, some
from stainops.pipeline.recipe import FORGOTTEN
from stainops.pipeline.updates import update_records
from stainops.storage import PARTIAL_SUFFIX, Location, written_locally
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.forgotten import Forgotten
from stainops.store.images.moves import erase
from stainops.store.index import Index, current_rows
from stainops.store.lease import Lease
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, Provenance, index_files, write_index
from stainops.tiles.splits import SplitHistory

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
        if not (own := [row for row in rows if row.patient and canonical(row.patient) == canonical(patient)]):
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
        meant = match_glob({name for _, its in names for name in its}, glob, or_name=True)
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
        claimed |= {dataset.ledger.slide(row.key).name, dataset.ledger.attempt(row.slide_id).name}
    for place in (dataset.ledger.slides, dataset.ledger.attempts, dataset.ledger.outlines):
        for entry in place.entries():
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


def with_their_patients(dataset: Dataset, rows: Sequence[SlideRow]) -> list[SlideRow]:
    """The same rows, with the patients that only `stainops tiles` was told of."""
    history = SplitHistory.read(dataset.root) or SplitHistory()
    history.follow(rows)
    return [history.described(row, {}) for row in rows]


def forget_slides(dataset: Dataset, rows: Sequence[SlideRow], patients: Collection[str]) -> None:
    """Everyone else keeps their split. A slide's patient is forgotten with their last slide.

    It may be called before or after the slides' records are gone, and again after a kill.
    """
    ledger = dataset.ledger.tiles
    if not (index_files(dataset.root) or any(ledger.entries())):
        return
    with Lease(ledger):
        history, keys = SplitHistory.read(dataset.root), {row.key for row in rows}
        others = with_their_patients(dataset, [row for row in current_rows(dataset) if row.key not in keys])
        staying = {row.key: row.patient for row in others}
        names = {name for row in rows for name in (row.slide_id, *row.former_ids)}
        keys = keys.union(names, *(history.keys.get(name, ()) for name in names if history)).difference(
            staying
        )
        # With `--patient-from slide`, a slide's name is its patient's too.
        theirs = _canonical_names([*names, *(row.patient for row in with_their_patients(dataset, rows))])
        people = _canonical_names(patients) | (theirs - _canonical_names(staying.values()))

        for file in index_files(dataset.root):
            keys |= _purge(file, keys, names, people, staying)
        dataset.root.each(lambda key: dataset.ledger.focus(key).delete(), keys)
        if history:
            history.forget(keys, people)
            history.write(dataset.root)


def _canonical_names(patients: Iterable[str | None]) -> set[str]:
    return {canonical(patient) for patient in patients if patient}


def _purge(
    file: Location, keys: set[str], names: set[str], people: set[str], staying: Mapping[str, str | None]
) -> set[str]:
    """Write an index again if it holds a trace, and return the keys of the slides that it has lost."""
    index, lost, corrected = IndexReader(file), set(), {}
    for cells in index.distinct(["slide_id", "key", "patient"]):
        key, is_theirs = (
            upgrades.indexed_key(cells),
            bool(_canonical_names([cells["patient"]]) & people),
        )
        if key not in staying and (key in keys or cells["slide_id"] in names or is_theirs):
            lost.add(key)
        elif is_theirs:  # once filed under that patient by mistake
            corrected[key] = staying[key]

    def purged(tiles: pa.Table) -> pa.Table:
        own = pc.coalesce(tiles["key"], tiles["slide_id"])
        number = pc.index_in(own, pa.array(corrected.keys(), pa.string()))
        patient = pc.if_else(
            number.is_valid(), pa.array(corrected.values(), pa.string()).take(number), tiles["patient"]
        )
        tiles = tiles.set_column(tiles.column_names.index("patient"), "patient", patient)
        return tiles.filter(pc.invert(pc.is_in(own, pa.array(lost, pa.string()))))

    provenance = index.provenance and _without(index.provenance, names, people)
    if lost or corrected or provenance != index.provenance:
        with written_locally(file) as path:
            write_index(path, map(purged, index.batches(index.schema.names)), provenance, index.schema)
    return lost


def _without(provenance: Provenance, names: set[str], people: set[str]) -> Provenance:
    """A table or an annotation file may be named after a slide or a patient."""
    traces = people | _canonical_names(PurePosixPath(name).name.partition(".")[0] for name in names)

    def hidden(path: str) -> str:
        return "(forgotten)" if any(trace in canonical(path) for trace in traces) else path

    options = provenance.options
    tables, annotations = (
        tuple(map(hidden, options.table)),
        options.annotations and hidden(options.annotations),
    )
    return provenance.replace(options=options.replace(table=tables, annotations=annotations))
