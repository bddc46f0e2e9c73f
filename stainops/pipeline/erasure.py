"""Remove from all of DEST what has been withdrawn: single values, or whole slides and patients.

A value is stored once, among the statements, but the tile indexes and the lists of patches hold copies.
`erase_withdrawn` removes those whenever the tables are written. `finish_deletion` carries out what
`stainops forget` has written down. Every step of both is safe to repeat after a kill.
"""

import re
from contextlib import suppress

from stainops.archive.names import path_fault
from stainops.archive.patches.source import PatchSource
from stainops.errors import DamagedError, counted
from stainops.notices import notify
from stainops.report.audit import forget_in_audits
from stainops.storage import Location, remove_partial_files
from stainops.store.dataset import FORGOTTEN, Dataset
from stainops.store.images.moves import erase, prune
from stainops.store.index import Index
from stainops.store.memory.forgotten import FORGOTTEN_FILE
from stainops.store.memory.statements import STATEMENTS_FILE, patient_digest
from stainops.store.records import Result
from stainops.store.tables import SlideRow
from stainops.tiles.bags.folders import forget_bags
from stainops.tiles.erasure import forget_in_indexes, withdraw_from_indexes


def erase_withdrawn(index: Index) -> None:
    """Remove every copy of the values that slides.parquet shows and that the statements no longer give."""
    index.derive()
    dataset, rows = index.dataset, [*index.failures.values(), *index.rows.values()]
    statements = index.statements.model_copy(update={"awaited": index.awaited()}).pruned(rows)
    now = {key: row for row in rows for key in (row.source_key, *row.rescanned)}
    pairs = ((before, now.get(before.source_key)) for before in index.published)
    changes = [(before, after) for before, after in pairs if after and _facts(before) != _facts(after)]
    lost_cells = []
    for before, after in changes:
        if (
            before.patient
            and before.patient != after.patient
            and not index.forgotten.has_patient(before.patient)
        ):
            said = statements.about(after)
            former = tuple(dict.fromkeys([*said.former_patients, patient_digest(before.patient)]))
            statements.slides[after.source_key] = said.replace(former_patients=former)
        lost = before.table_cells().keys() - after.table_cells().keys() - {"patient"}
        if lost and before.patient and after.patient not in (None, before.patient):
            lost_cells.append(after.slide_id)
    if lost_cells:
        notify(
            f"{counted(lost_cells, 'slides', '[has|have] a new patient, and so [loses|lose]')} the label, "
            "split or columns of the former one; give a table that has them under the new ID"
        )
    index.remember(statements)
    dataset.root.each(lambda row: _drop_patch_columns(index, row), [row for row in rows if row.patch_facts])
    withdraw_from_indexes(dataset.root, index.published, changes, statements.keeps)
    _remove_partial_files(dataset)


def patch_columns(index: Index) -> set[str]:
    """Return the headings of the columns with no role in the slides' lists of patches."""
    sources = index.dataset.root.each(lambda row: _stored_patches(index.dataset, row), index.rows.values())
    return {heading for source in sources if source for heading in source.other_columns()}


def finish_deletion(index: Index) -> None:
    """Remove the slides and patients of the deletion in forgotten.json. The caller must hold the lease.

    The deletion stays in that file until the tables and the report have been written without them.
    """
    deletion = index.forgotten.unfinished
    assert deletion
    dataset, names = index.dataset, deletion.names
    index.hide(deletion)
    statements = index.statements.draft()
    statements.forget(deletion.source_keys, deletion.patients)
    index.remember(statements)

    remaining: list[Result] = [*index.sorted_rows(), *index.failures.values(), *index.awaited().values()]
    forget_in_indexes(dataset.root, index.published, deletion, index.sorted_rows())
    # The outputs go first, so that an `embed` that is under way cannot write another bag of these slides.
    ids = [i for i in {slide.slide_id for slide in deletion.slides} - index.rows.keys() if not path_fault(i)]
    dataset.root.each(lambda slide_id: erase(dataset, slide_id), ids)
    prune(dataset, ids)
    forget_bags(dataset, deletion)
    dataset.root.each(Location.delete_tree, _unclaimed_ledger_folders(index, remaining))
    kept_masks = {said.outlines for said in statements.slides.values()}
    kept_masks |= {slide.fitted_outlines for slide in remaining}
    masks = [entry.location for entry in dataset.ledger.outlines.entries()]
    dataset.root.each(Location.delete, [file for file in masks if file.name not in kept_masks])
    (dataset.root / "before-after.png").delete()
    centres = {row.centre for row in index.published if row.source_key in deletion.source_keys}
    forget_in_audits(dataset.root, lambda notice: any(_mentions(notice, centre) for centre in centres))

    _drop_former_names(index, names - {row.slide_id for row in remaining})
    manifest, sources = dataset.manifest, [slide.source for slide in deletion.slides]
    if any(_mentions(manifest.reference_origin, name) for name in (*names, *sources)):
        settings = manifest.settings.replace(reference=FORGOTTEN)
        index.dataset = dataset.with_manifest(manifest.replace(settings=settings, reference_origin=FORGOTTEN))
    for slide_id, failure in list(index.failures.items()):
        if any(source in (failure.reason or "") for source in sources):
            index.fail(slide_id, None)


def _facts(row: SlideRow) -> tuple[object, ...]:
    return row.patient, row.centre, row.label, row.stain, row.split, row.columns


def _stored_patches(dataset: Dataset, row: SlideRow) -> PatchSource | None:
    """Return a slide's list of patches as the ledger has it, or None if it has none that can be read."""
    with suppress(DamagedError):
        if row.patch_facts and row.has_output and (record := dataset.record(row.slide_id)):
            return PatchSource(row.slide_id, file_list=dataset.file_list(record), root=dataset.root)
    return None


def _drop_patch_columns(index: Index, row: SlideRow) -> None:
    source = _stored_patches(index.dataset, row)
    if source and not all(map(index.statements.keeps, source.other_columns())):
        index.dataset.write_file_list(row.key, source.keeping(index.statements.keeps))


def _remove_partial_files(dataset: Dataset) -> None:
    """Delete what killed writers left of the files that hold facts."""
    for name in (STATEMENTS_FILE, FORGOTTEN_FILE, "slides.parquet", "report.html"):
        remove_partial_files(dataset.root / name)
    remove_partial_files(dataset.ledger.pending)
    remove_partial_files(dataset.ledger.failures)


def _unclaimed_ledger_folders(index: Index, remaining: list[Result]) -> set[Location]:
    """Return the folders of pictures, plans and unfinished work that belong to no remaining slide."""
    dataset, deletion = index.dataset, index.forgotten.unfinished
    assert deletion
    ledger, keys = dataset.ledger, deletion.source_keys
    unfinished = [record for record in dataset.unfinished_records() if record.source_key not in keys]
    claimed = {ledger.slide(slide.key) for slide in (*remaining, *unfinished)}
    claimed |= {ledger.attempt(record.slide_id) for record in unfinished}
    return {
        place / (entry.location.path_under(place) or "").split("/")[0]
        for place in (ledger.slides, ledger.attempts)
        for entry in place.entries()
    } - claimed


def _drop_former_names(index: Index, names: set[str]) -> None:
    """Remove forgotten names from the slides that remain, which may have had them by mistake."""
    dataset = index.dataset
    affected = [row.slide_id for row in index.rows.values() if names.intersection(row.former_ids)]

    def rewrite(slide_id: str) -> None:
        if record := dataset.record(slide_id):
            record = record.replace(former_ids=tuple(name for name in record.former_ids if name not in names))
            if plan := dataset.plan(record.key):  # The plan holds the name that the slide first had.
                dataset.write_plan(plan.replace(record=record))
            dataset.write_record(record)

    index.begin(affected)
    dataset.root.each(rewrite, affected)
    index.reload(affected)
    for slide_id, failure in list(index.failures.items()):
        former_ids = tuple(name for name in failure.former_ids if name not in names)
        index.fail(slide_id, failure.replace(former_ids=former_ids))


def _mentions(text: str, name: str) -> bool:
    """Return whether the text contains the whole name: "11.svs" does not mention "1.svs"."""
    return name in text and bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text))
