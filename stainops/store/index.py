"""The state of every slide, without fetching a record per slide.

slides.parquet serves as the index. Before a run touches any record it lists the slides concerned in
`unsettled.json`, and it removes that list once the tables are written. For those slides, whether the
run is still going or was killed, the records are the truth.
"""

import json
from collections.abc import Iterable

from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.layout import BLOCK_CHUNKS, CHUNK, TIER
from stainops.store.tables import SlideRow, read_slides, write_tables

_OBJECTS_WORTH_LISTING = 10_000
_OBJECTS_BESIDES_SHARDS = 12


class Index:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._marker = dataset.root / "ledger/unsettled.json"
        # Read before the table: a run that ends in between then costs only needless look-ups.
        marked = self._marker.read_if_present()
        rows = read_slides(dataset.root)
        self.rows = {row.slide_id: row for row in rows or []}
        try:
            self.unsettled: set[str] = set(json.loads(marked or "[]"))
        except ValueError:  # any slide may have been on it
            self.unsettled = {i for i, row in self.rows.items() if row.status != "failed"} | self._listed()
        self.changed = marked is not None or rows is None
        self.reload(self.unsettled | (self._listed() if rows is None else set()))

    def sorted_rows(self) -> list[SlideRow]:
        return [self.rows[slide_id] for slide_id in sorted(self.rows)]

    @property
    def pending(self) -> set[str]:
        """The slides that a run has taken on and has not finished."""
        return self.unsettled - self.rows.keys()

    def put(self, row: SlideRow) -> None:
        self.changed |= self.rows.get(row.slide_id) != row
        self.rows[row.slide_id] = row

    def replace(self, slide_id: str, row: SlideRow | None) -> None:
        if row:
            self.put(row)
        else:
            self.changed |= self.rows.pop(slide_id, None) is not None

    def reload(self, slide_ids: Iterable[str]) -> None:
        """Take these slides' rows from their records. A failure stands until a new record ends it."""
        ids = list(slide_ids)
        for slide_id, fresh in zip(ids, self.dataset.root.each(self.recorded, ids), strict=True):
            old = self.rows.get(slide_id)
            kept_output = old and fresh and old.has_output and fresh.source_version == old.source_version
            if old and old.status == "failed" and (kept_output or not fresh):
                self.put(old.replace(has_output=bool(kept_output)))
            else:
                self.replace(slide_id, fresh)

    def recorded(self, slide_id: str) -> SlideRow | None:
        record = self.dataset.record(slide_id)
        return SlideRow.of(record) if record else None

    def recorded_rows(self) -> dict[str, SlideRow]:
        """The slides that have a record, as it describes them, whatever failure has come since."""
        failed = [row for row in self.rows.values() if row.status == "failed"]
        found = self.dataset.root.each(
            lambda row: self.recorded(row.slide_id) if row.has_output else None, failed
        )
        beneath = {row.slide_id: recorded for row, recorded in zip(failed, found, strict=True)}
        return {slide_id: row for slide_id, row in (self.rows | beneath).items() if row}

    def notice_deletions(self) -> list[str]:
        """Forget and return slides whose record was deleted by hand, if that can be seen cheaply."""
        ids = [row.slide_id for row in self.rows.values() if row.status != "failed"]
        if self.dataset.root.is_local:
            self.reload(i for i in ids if not (self.dataset.folder(i) / "zarr.json").entry())
        elif sum(map(_objects, self.rows.values())) <= _OBJECTS_WORTH_LISTING:
            self.reload(set(ids) - self._listed())
        return [slide_id for slide_id in ids if slide_id not in self.rows]

    def unsettle(self, slide_ids: Iterable[str]) -> None:
        """Call before changing the records of these slides."""
        if added := set(slide_ids) - self.unsettled:
            self.unsettled |= added
            self.changed = True
            self._mark()

    def save(self, *, still_unsettled: Iterable[str] = ()) -> None:
        """Write the tables. The marker stays, if only empty, until `settle`."""
        write_tables(self.dataset.root, self.sorted_rows())
        self.unsettled = set(still_unsettled)
        self._mark()

    def settle(self) -> None:
        """Call when everything that derives from the tables has been written too."""
        self._marker.delete()
        self.changed = False

    def _mark(self) -> None:
        self._marker.write(json.dumps(sorted(self.unsettled)).encode())

    def _listed(self) -> set[str]:
        slides: Location = self.dataset.root / "slides"
        keys = (entry.location.key_under(slides) or "" for entry in slides.entries())
        return {key.removesuffix(".zarr/zarr.json") for key in keys if key.endswith(".zarr/zarr.json")}


def _objects(row: SlideRow) -> float:
    blocks = 1 + (row.width or 0) * (row.height or 0) / (CHUNK * BLOCK_CHUNKS) ** 2
    return 2 * TIER * blocks + _OBJECTS_BESIDES_SHARDS
