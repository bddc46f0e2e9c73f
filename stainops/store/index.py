"""The state of every slide, without fetching a record per slide.

The truth is in the records and in the ledger's list of failures, and slides.parquet serves as their index.
Before a run touches any record it lists the slides concerned as pending, and it removes that list once the
tables are written. For those slides, whether the run is still going or was killed, the records are read.
"""

import json
from collections.abc import Iterable

from pydantic import TypeAdapter

from stainops.store.dataset import Dataset
from stainops.store.holds import with_holds
from stainops.store.layout import BLOCK_CHUNKS, CHUNK, TIER
from stainops.store.tables import SlideRow, read_slides, write_tables

_OBJECTS_WORTH_LISTING = 10_000
_OBJECTS_BESIDES_SHARDS = 12
_LEDGERS_PROBED = 4
_ROWS = TypeAdapter(list[SlideRow])


class Index:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._marker = dataset.root / "ledger/unsettled.json"
        self._failures = dataset.root / "ledger/failures.json"
        # Read before the table: a run that ends in between then costs only needless look-ups.
        marked, failures = self._marker.read_if_present(), self._failures.read_if_present()
        table = read_slides(dataset.root)
        self.rows: dict[str, SlideRow] = {}
        """The slides that have a record, as it describes them, whatever failure has come since."""
        self.deleted: dict[str, SlideRow] = {}
        """Those whose record has turned out to be gone. If one is redone, what was said of it stands."""
        for row in table or ():
            if row.has_output or row.status != "failed":
                self.rows[row.slide_id] = self._as_recorded(row)
        try:
            failed = _ROWS.validate_json(failures or "")
        except ValueError:
            failed = [row for row in table or () if row.status == "failed"]
        self.failures = {row.slide_id: row for row in failed}
        try:
            self._marked: set[str] = set(json.loads(marked or "[]"))
        except ValueError:  # any slide may have been on it
            self._marked = self.rows.keys() | self._listed()
        self.changed = marked is not None or table is None
        self._has_holds = dataset.manifest.format_version > 1
        self.reload(self._marked | (self._listed() if table is None else set()))

    def sorted_rows(self) -> list[SlideRow]:
        """The rows of slides.parquet. A failure hides a record, but not the output that it still has."""
        self._hold()
        rows = dict(self.rows)
        for slide_id, failure in self.failures.items():
            row = rows.get(slide_id)
            rows[slide_id] = (
                row.replace(status="failed", reason=failure.reason) if row and row.has_output else failure
            )
        return [rows[slide_id] for slide_id in sorted(rows)]

    @property
    def pending(self) -> set[str]:
        """The slides that a run has taken on and has not finished."""
        return self._marked - self.rows.keys() - self.failures.keys()

    def put(self, slide_id: str, row: SlideRow | None) -> None:
        """Take a slide's new row, or forget it. A new record ends a failure."""
        earlier = self.rows.pop(slide_id, None)
        if row:
            self.rows[slide_id] = row
            if not earlier or earlier.key != row.key:
                self.failures.pop(slide_id, None)
        if row or earlier:
            self.changed, self._has_holds = True, False

    def fail(self, slide_id: str, failure: SlideRow | None) -> None:
        """Take a slide's failure, or end it."""
        self.changed |= self.failures.pop(slide_id, None) != failure
        if failure:
            self.failures[slide_id] = failure

    def reload(self, slide_ids: Iterable[str]) -> None:
        """Take these slides' rows from their records."""
        ids = list(slide_ids)
        for slide_id, record in zip(ids, self.dataset.root.each(self.dataset.record, ids), strict=True):
            if not record and slide_id in self.rows:
                self.deleted[slide_id] = self.rows[slide_id]
            self.put(slide_id, SlideRow.of(record) if record else None)

    def notice_deletions(self) -> list[SlideRow]:
        """Forget and return slides whose record was deleted by hand, if that can be seen cheaply."""
        before = dict(self.rows)
        if self.dataset.root.is_local:
            self.reload(i for i in before if not self.dataset.record_file(i).entry())
        elif sum(map(_objects, before.values())) <= _OBJECTS_WORTH_LISTING:
            self.reload(before.keys() - self._listed())
        return [row for slide_id, row in before.items() if slide_id not in self.rows]

    def without_ledger(self) -> list[str]:
        """Finished slides that have lost their plan. In a bucket, a few stand for all until one has."""
        done = [row for row in self.rows.values() if row.has_output]

        def lost(rows: list[SlideRow]) -> list[str]:
            plans = self.dataset.root.each(lambda row: self.dataset.plan_file(row.key).entry(), rows)
            return [row.slide_id for row, plan in zip(rows, plans, strict=True) if not plan]

        is_suspect = self.dataset.root.is_local or lost(done[:: len(done) // _LEDGERS_PROBED + 1])
        return lost(done) if is_suspect else []

    def begin(self, slide_ids: Iterable[str]) -> None:
        """Call before changing the records of these slides."""
        if added := set(slide_ids) - self._marked:
            self._marked |= added
            self.changed = True
            self._mark()

    def save_failures(self) -> None:
        self._failures.write(_ROWS.dump_json(list(self.failures.values())))

    def save(self, *, unfinished: Iterable[str] = ()) -> None:
        """Write the tables. The marker stays, if only empty, until `end`."""
        self.save_failures()
        write_tables(self.dataset.root, self.sorted_rows())
        self._marked = set(unfinished)
        self._mark()

    def end(self) -> None:
        """Call when everything that derives from the tables has been written too."""
        self._marker.delete()
        self.changed = False

    def _as_recorded(self, row: SlideRow) -> SlideRow:
        if row.has_output and self.dataset.manifest.format_version == 1:
            row = row.replace(outputs=self.dataset.manifest.settings.outputs)
        return row.replace(status="done", reason=None) if row.status == "failed" else row

    def _hold(self) -> None:
        if not self._has_holds:
            self.rows = {row.slide_id: row for row in with_holds(list(self.rows.values()))}
            self._has_holds = True

    def _mark(self) -> None:
        self._marker.write(json.dumps(sorted(self._marked)).encode())

    def _listed(self) -> set[str]:
        slides = self.dataset.root / "slides"
        keys = (entry.location.key_under(slides) or "" for entry in slides.entries())
        return {key.removesuffix(".zarr/zarr.json") for key in keys if key.endswith(".zarr/zarr.json")}


def current_rows(dataset: Dataset) -> list[SlideRow]:
    """The table's rows, less the slides that were deleted by hand."""
    index = Index(dataset)
    index.notice_deletions()
    return index.sorted_rows()


def _objects(row: SlideRow) -> float:
    blocks = 1 + (row.width or 0) * (row.height or 0) / (CHUNK * BLOCK_CHUNKS) ** 2
    return 2 * TIER * blocks + _OBJECTS_BESIDES_SHARDS
