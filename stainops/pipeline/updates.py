"""Changes to a dataset that compute no pixels: recovery after a kill, renames, and upgrades.

Every writer starts with `recover_index`. A run then calls `discard_abandoned` and `update_records`. Other
commands change a dataset through `edit_dataset`.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from stainops.archive.identity import Content, Identity, stored_checksum
from stainops.archive.names import path_fault
from stainops.archive.sources import SlideSource
from stainops.errors import StorageError
from stainops.notices import notify
from stainops.pipeline.backlog import Backlog
from stainops.pipeline.erasure import finish_deletion, patch_columns
from stainops.pipeline.summarize import save_tables, write_summaries
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.images.moves import Move, abandon, finish_moves, move, place_tiffs, prune
from stainops.store.images.outputs import update_metadata
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.memory.statements import Statements
from stainops.store.previews import shows_tissue
from stainops.store.records import Record, SourceFile
from stainops.store.tables import SlideRow
from stainops.tiles.memory import editing_memory

_UPDATED_FIELDS = {"mpp", "table_mpp", "outdated_mpp", "patch_facts", "outputs"}


def recover_index(dataset: Dataset) -> Index:
    """Return the index of a dataset, after finishing a killed writer's work and upgrading its format.

    The caller must hold the lease.
    """
    moved = finish_moves(dataset)
    index = Index(dataset)
    index.begin(moved)
    index.reload(moved)
    if dataset.manifest.format_version != FORMAT_VERSION:
        _save_upgraded(index)
    elif index.published and not index.stored_statements:
        notify(
            f"{dataset.root} has lost its statements.json; the slides' facts are taken from slides.parquet"
        )
    if index.changed and (deletion := index.forgotten.unfinished):
        finish_deletion(index)
        write_summaries(index)  # The command itself may yet fail.
        index.just_forgotten = deletion.names
    for row in index.drop_deleted():
        dataset.ledger.slide(row.key).delete_tree()  # A deleted slide's pictures must be deleted too.
    with suppress(StorageError):  # The command tries again at its end, and reports an error then.
        place_tiffs(index)
    return index


@contextmanager
def edit_dataset(dest: str | os.PathLike[str]) -> Iterator[Index]:
    """Hold a dataset's lease while it is edited, and afterwards bring its tables and report up to date."""
    dataset = Dataset.open(dest)
    with Lease(dataset.root) as lease:
        index = recover_index(replace(dataset, lease=lease.number))
        index.derive()
        yield index
        lease.check()
        write_summaries(index)


def discard_abandoned(index: Index, backlog: Backlog) -> None:
    """Clear the failures that no longer apply, and delete unfinished work that this run will not resume."""
    dataset = index.dataset
    renames = [(old, row.slide_id) for old, row in backlog.to_update.items() if old != row.slide_id]
    # Unfinished work under a name that is part of a rename belongs to another slide, so it is not resumed.
    resumed = backlog.to_try.difference(*renames)
    begun = {
        *backlog.ended_failures,
        *index.pending,
        *(record.slide_id for record in dataset.unfinished_records()),
    }
    given_up = {slide_id for slide_id in begun - resumed if not path_fault(slide_id)}
    for slide_id in backlog.ended_failures:
        index.fail(slide_id, None)
    dataset.root.each(lambda slide_id: abandon(dataset, slide_id), given_up)
    prune(dataset, given_up)
    index.reload(given_up - index.rows.keys())


def update_records(index: Index, rows: Mapping[str, SlideRow], listed: Mapping[str, SlideSource]) -> None:
    """Rewrite slides' records to match new rows, and move or delete their outputs accordingly.

    `rows` is keyed by each slide's current ID in the dataset. `listed` gives the sources, by their new IDs.
    """
    dataset = index.dataset

    def updated_record(slide_id: str) -> Record | None:
        if not (record := dataset.record(slide_id)):
            return None
        row = rows[slide_id]
        record = record.replace(Identity.part_of(row), **row.model_dump(include=_UPDATED_FIELDS))
        if slide := listed.get(row.slide_id):
            dataset.write_file_list(record.key, slide)
            files = tuple(map(SourceFile.of, slide.files))
            record = record.replace(_with_full_checksum(Content.part_of(record), slide), source_files=files)
        return record

    def is_moved(slide_id: str, record: Record) -> bool:
        return (record.slide_id, record.outputs) != (slide_id, index.rows[slide_id].outputs)

    def write(slide_id: str) -> None:
        if (record := records[slide_id]).mpp != index.rows[slide_id].mpp:
            update_metadata(dataset, dataset.finished_plan(record.slide_id).replace(record=record))
        elif not is_moved(slide_id, record):
            dataset.write_record(record)

    index.begin([*rows, *(row.slide_id for row in rows.values())])
    found = zip(rows, dataset.root.each(updated_record, rows), strict=True)
    records = {slide_id: record for slide_id, record in found if record}
    move(dataset, [Move(record=record, origin=i) for i, record in records.items() if is_moved(i, record)])
    dataset.root.each(write, records)
    for slide_id in rows:
        if slide_id not in records or records[slide_id].slide_id != slide_id:
            index.put(slide_id, None)
    for record in records.values():
        index.put(record.slide_id, SlideRow.of(record))


def upgraded_statements(index: Index) -> Statements:
    """Return a dataset's statements. One that has none stored keeps all the columns that it has."""
    statements = index.statements.draft()
    if not index.stored_statements:
        statements.keep_columns += tuple(sorted(patch_columns(index) - set(statements.keep_columns)))
    return statements


def _save_upgraded(index: Index) -> None:
    """Move an older dataset's facts out of its records and plans, and into statements.json.

    The statements are written first and dataset.json last, so a kill does no harm.
    """
    dataset = index.dataset
    if not index.stored_statements:
        index.remember(upgraded_statements(index))

    with editing_memory(dataset.root, index.sorted_rows()) as memory:
        if memory:  # Its tables name slides as they are now, so they are read before anything changes.
            memory.take_over_index(index)

    def rewrite(slide_id: str) -> None:
        if not (record := dataset.record(slide_id)):
            return
        dataset.write_record(record := record.replace(old_description=None))
        if plan := dataset.plan(record.key):
            dataset.write_plan(plan.replace(record=record))
        elif record.status == "rejected" and not shows_tissue(record.reason or "", has_scale=False):
            dataset.ledger.slide(record.key).delete_tree()

    dataset.root.each(rewrite, index.rows)
    for record in dataset.unfinished_records():  # Another release does not resume these anyway.
        abandon(dataset, record.slide_id)
    index.reload(index.rows)
    save_tables(index)
    index.dataset = dataset.with_manifest(dataset.manifest.replace(format_version=FORMAT_VERSION))


def _with_full_checksum(known: Content, slide: SlideSource) -> Content:
    """Return `known` with a checksum of the whole source added, if it only has a digest of samples.

    An object in cold storage cannot be read, but its bucket still gives the checksum.
    """
    if known.covers_whole_file:
        return known
    with suppress(StorageError):
        return content if known.has_content_of(content := slide.content()) else known
    with suppress(StorageError):
        return known.replace(source_checksum=stored_checksum(slide.files))
    return known
