"""Bring slides' records and names up to date, without computing a pixel."""

from collections.abc import Mapping
from contextlib import suppress

from stainops.archive.identity import Identity
from stainops.archive.listing import ListedSlide
from stainops.errors import StorageError
from stainops.store.index import Index
from stainops.store.moving import Move, move
from stainops.store.outputs import publish
from stainops.store.records import Record, SourceFile
from stainops.store.sources import keep_patches
from stainops.store.tables import SlideRow


def amend(index: Index, rows: Mapping[str, SlideRow], listed: Mapping[str, ListedSlide]) -> None:
    """Make each slide of the dataset, by its ID there, what its new row says."""
    dataset = index.dataset

    def amended(slide_id: str) -> Record | None:
        row, record = rows[slide_id], dataset.record(slide_id)
        if record and (slide := listed.get(row.slide_id)):
            record = record.replace(
                Identity.part_of(row), source_files=tuple(map(SourceFile.of, slide.files))
            )
            with suppress(StorageError):  # it may lie in cold storage by now
                record = record if record.is_thorough else record.replace(slide.content())
            keep_patches(dataset, record.key, slide)
        return record and record.replace(row.description, mpp=row.mpp, outputs=row.outputs)

    def is_moved(slide_id: str, record: Record) -> bool:
        return (record.slide_id, record.outputs) != (slide_id, index.rows[slide_id].outputs)

    def write(slide_id: str) -> None:
        if (record := records[slide_id]).mpp != index.rows[slide_id].mpp:
            publish(dataset, dataset.finished(record.slide_id).replace(record=record))
        elif not is_moved(slide_id, record):
            dataset.write_record(record)

    index.begin([*rows, *(row.slide_id for row in rows.values())])
    found = zip(rows, dataset.root.each(amended, rows), strict=True)
    records = {slide_id: record for slide_id, record in found if record}
    move(dataset, [Move(record=record, origin=i) for i, record in records.items() if is_moved(i, record)])
    dataset.root.each(write, records)
    for slide_id in rows:
        if slide_id not in records or records[slide_id].slide_id != slide_id:
            index.put(slide_id, None)
    for record in records.values():
        index.put(record.slide_id, SlideRow.of(record))
