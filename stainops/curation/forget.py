"""`stainops forget`: permanently remove every trace of some patients or slides from a dataset.

`plan_deletion` finds the slides, so that the user can confirm them. `forget` then removes them from the tile
indexes, the split history, the features, the outputs and the ledger, and keeps later runs from adding them
again.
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

from stainops.archive.cohort.naming_rules import canonical_spelling
from stainops.archive.names import match_with_former_ids, path_fault
from stainops.errors import SetupError, quote_first
from stainops.pipeline.recipe import FORGOTTEN
from stainops.pipeline.updates import update_records
from stainops.storage import PARTIAL_SUFFIX, Location, local_staging_path
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.forgotten import Forgotten
from stainops.store.images.moves import erase
from stainops.store.index import Index, current_rows
from stainops.store.lease import Lease
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, Provenance, index_files, write_index
from stainops.tiles.splits import SplitHistory

NOT_DELETED_MESSAGE = (
    "This cannot reach SOURCE, your cohort tables and annotations, exports and other copies of DEST, a "
    "bucket's old versions, backups, the logs of past runs and of Prefect, or models that were trained."
)
"""The message that tells the user which copies `forget` cannot delete."""


@dataclass(frozen=True)
class DeletionPlan:
    """The slides and patients that `forget` is to remove."""

    slides: list[SlideRow]
    """The rows of every version of each slide, with those of the slide table first."""
    patients: list[str]
    rescans_kept: list[str]
    """The IDs of slides that are not removed, although they seem to be rescans of one that is."""


def plan_deletion(index: Index, patients: Collection[str], globs: Collection[str]) -> DeletionPlan:
    """Find the slides of these patients, the slides that match these globs, and all copies of them.

    A patient matches in any spelling, and a glob also matches former IDs. Raises `SetupError` if a patient or
    glob matches no slide, or if a patient's ID is ambiguous.
    """
    root, rows = index.dataset.root, _all_rows(index)
    selected = []
    for patient in patients:
        matched = [
            row
            for row in rows
            if row.patient and canonical_spelling(row.patient) == canonical_spelling(patient)
        ]
        if not matched:
            raise SetupError(f"no slide of {root} belongs to the patient {patient!r}; nothing is deleted")
        spellings = sorted({row.patient for row in matched if row.patient})
        if len(spellings) > 1 and not set(spellings) <= set(patients):
            raise SetupError(
                f"the patients {quote_first(spellings)} look alike. If they are one, "
                "give --patient for each; if not, name the slides with --slide. Nothing is deleted"
            )
        selected += matched
    for glob in globs:
        if not (matched := match_with_former_ids(rows, glob)):
            raise SetupError(f"no slide of {root} fits {glob!r}; nothing is deleted")
        selected += matched

    alike = defaultdict(list)
    for row in selected:
        alike[row.source_digest].append(row)
    copies = [
        row for row in rows if row.source_digest and any(map(row.has_content_of, alike[row.source_digest]))
    ]
    ids = {row.slide_id for row in (*selected, *copies)}
    slides = [row for row in rows if row.slide_id in ids]
    rescans = {row.same_glass_as for row in slides if row.same_glass_as}
    relatives = [row.slide_id for row in rows if row.same_glass_as in rescans and row.slide_id not in ids]
    return DeletionPlan(slides, list(patients), relatives)


def forget(index: Index, deletion: DeletionPlan) -> None:
    """Remove the planned slides and patients from a dataset. The caller must hold the lease.

    The records are deleted last, so that the same command finds the slides again if it is interrupted.
    """
    dataset, slides = index.dataset, deletion.slides
    ids = {row.slide_id for row in slides}
    remaining = [row for row in _all_rows(index) if row.slide_id not in ids]
    names = ids | {name for row in slides for name in row.former_ids}
    Forgotten.read(dataset.root).add(dataset.root, slides, deletion.patients)
    index.begin(ids)

    forget_in_tile_indexes(dataset, slides, deletion.patients)
    dataset.root.each(Location.delete, list(_derived_files(dataset, names, remaining)))
    _drop_former_names(index, names - {row.slide_id for row in remaining}, ids)
    dataset.root.each(lambda row: _refresh_plan(dataset, row), [row for row in remaining if row.has_output])
    manifest, sources = dataset.manifest, [row.source for row in slides]
    if any(_mentions(manifest.reference_origin, name) for name in (*names, *sources)):
        settings = manifest.settings.replace(reference=FORGOTTEN)
        index.dataset = dataset.with_manifest(manifest.replace(settings=settings, reference_origin=FORGOTTEN))

    valid_ids = [slide_id for slide_id in ids if not path_fault(slide_id)]
    dataset.root.each(lambda slide_id: erase(dataset, slide_id), valid_ids)
    if dataset.root.is_local:
        _remove_leftovers(Path(dataset.root.path))
    for slide_id, failure in list(index.failures.items()):
        if slide_id in ids or any(source in (failure.reason or "") for source in sources):
            index.fail(slide_id, None)
    for slide_id in ids:
        index.put(slide_id, None)


def forget_in_tile_indexes(dataset: Dataset, rows: Sequence[SlideRow], patients: Collection[str]) -> None:
    """Remove slides and patients from the tile indexes, the focus scores and the split history.

    All other patients keep their split. A slide's patient is forgotten with their last slide. This may be
    called before or after the slides' records are deleted, and again after an interruption.
    """
    ledger = dataset.ledger.tiles
    if not (index_files(dataset.root) or any(ledger.entries())):
        return
    with Lease(ledger):
        history, keys = SplitHistory.read(dataset.root), {row.key for row in rows}
        others = with_index_patients(dataset, [row for row in current_rows(dataset) if row.key not in keys])
        staying = {row.key: row.patient for row in others}
        names = {name for row in rows for name in (row.slide_id, *row.former_ids)}
        former_keys = (history.keys.get(name, ()) for name in names if history)
        keys = keys.union(names, *former_keys).difference(staying)
        # With `--patient-from slide`, a slide's name is also its patient's ID.
        slide_patients = _canonical_names(
            [*names, *(row.patient for row in with_index_patients(dataset, rows))]
        )
        people = _canonical_names(patients) | (slide_patients - _canonical_names(staying.values()))

        for file in index_files(dataset.root):
            keys |= _purge_index(file, keys, names, people, staying)
        dataset.root.each(lambda key: dataset.ledger.focus(key).delete(), keys)
        if history:
            history.forget(keys, people)
            history.write(dataset.root)


def with_index_patients(dataset: Dataset, rows: Sequence[SlideRow]) -> list[SlideRow]:
    """Return the rows with the patients filled in that were given only to `stainops tiles`."""
    history = SplitHistory.read(dataset.root) or SplitHistory()
    history.track_names(rows)
    return [history.with_table_facts(row, {}) for row in rows]


def _all_rows(index: Index) -> list[SlideRow]:
    """Return the slide table's rows, and those it omits: failed replacements and unfinished slides."""
    unfinished = (
        SlideRow.of(record).replace(status="failed") for record in index.dataset.unfinished_records()
    )
    hidden = [*index.failures.values(), *unfinished]
    return [*with_index_patients(index.dataset, index.sorted_rows()), *hidden]


def _mentions(text: str, name: str) -> bool:
    """Return whether the text contains the whole name: "11.svs" does not mention "1.svs"."""
    return name in text and bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text))


def _drop_former_names(index: Index, names: set[str], leaving: set[str]) -> None:
    """Remove the forgotten names from the former IDs of the slides that remain."""

    def without(rows: Mapping[str, SlideRow]) -> dict[str, SlideRow]:
        return {
            slide_id: row.replace(former_ids=tuple(name for name in row.former_ids if name not in names))
            for slide_id, row in rows.items()
            if slide_id not in leaving and names.intersection(row.former_ids)
        }

    update_records(index, without(index.rows), {})
    for slide_id, failure in without(index.failures).items():
        index.fail(slide_id, failure)


def _refresh_plan(dataset: Dataset, row: SlideRow) -> None:
    """Rewrite a slide's plan if its source or description has changed since it was written.

    The plan holds the slide's original name and patient, which may have been a forgotten one by mistake.
    """
    plan = dataset.plan(row.key)
    if plan and (plan.record.source, plan.record.description) != (row.source, row.description):
        dataset.write_plan(dataset.finished_plan(row.slide_id))


def _derived_files(
    dataset: Dataset, names: Collection[str], remaining: Collection[SlideRow]
) -> Iterator[Location]:
    """Yield the forgotten slides' features, the ledger files of no remaining slide, and the picture."""
    for entry in (features := dataset.root / "features").entries():
        if (entry.location.path_under(features) or "").partition("/")[2].removesuffix(".h5") in names:
            yield entry.location
    claimed = {row.outlines for row in remaining}
    for row in remaining:
        claimed |= {dataset.ledger.slide(row.key).name, dataset.ledger.attempt(row.slide_id).name}
    for place in (dataset.ledger.slides, dataset.ledger.attempts, dataset.ledger.outlines):
        for entry in place.entries():
            if (entry.location.path_under(place) or "").split("/")[0].split(".")[0] not in claimed:
                yield entry.location
    yield dataset.root / "before-after.png"


def _remove_leftovers(root: Path) -> None:
    """Delete temporary files and empty folders under a local dataset, since either may name a slide."""
    for folder, _, files in os.walk(root, topdown=False):
        for name in files:
            if name.endswith(PARTIAL_SUFFIX) and Path(folder).name != "lease":
                Path(folder, name).unlink(missing_ok=True)
        with suppress(OSError):
            Path(folder).rmdir()


def _canonical_names(patients: Iterable[str | None]) -> set[str]:
    return {canonical_spelling(patient) for patient in patients if patient}


def _purge_index(
    file: Location, keys: set[str], names: set[str], people: set[str], staying: Mapping[str, str | None]
) -> set[str]:
    """Rewrite a tile index without the forgotten slides and patients, and return the removed keys.

    `staying` maps the key of each remaining slide to its patient. An index with no trace is left as it is.
    """
    index, removed, corrected = IndexReader(file), set(), {}
    for cells in index.distinct(["slide_id", "key", "patient"]):
        key = upgrades.indexed_key(cells)
        has_forgotten_patient = bool(_canonical_names([cells["patient"]]) & people)
        if key not in staying and (key in keys or cells["slide_id"] in names or has_forgotten_patient):
            removed.add(key)
        elif has_forgotten_patient:  # This slide remains, but was once given that patient by mistake.
            corrected[key] = staying[key]

    def purge_batch(tiles: pa.Table) -> pa.Table:
        tile_keys = pc.coalesce(tiles["key"], tiles["slide_id"])
        number = pc.index_in(tile_keys, pa.array(corrected.keys(), pa.string()))
        patient = pc.if_else(
            number.is_valid(), pa.array(corrected.values(), pa.string()).take(number), tiles["patient"]
        )
        tiles = tiles.set_column(tiles.column_names.index("patient"), "patient", patient)
        return tiles.filter(pc.invert(pc.is_in(tile_keys, pa.array(removed, pa.string()))))

    provenance = index.provenance and _redact_provenance(index.provenance, names, people)
    if removed or corrected or provenance != index.provenance:
        with local_staging_path(file) as path:
            write_index(path, map(purge_batch, index.batches(index.schema.names)), provenance, index.schema)
    return removed


def _redact_provenance(provenance: Provenance, names: set[str], people: set[str]) -> Provenance:
    """Return an index's provenance without the table and annotation paths that name someone forgotten."""
    traces = people | _canonical_names(PurePosixPath(name).name.partition(".")[0] for name in names)

    def redact(path: str) -> str:
        return "(forgotten)" if any(trace in canonical_spelling(path) for trace in traces) else path

    options = provenance.options
    tables = tuple(map(redact, options.table))
    annotations = options.annotations and redact(options.annotations)
    return provenance.replace(options=options.replace(table=tables, annotations=annotations))
