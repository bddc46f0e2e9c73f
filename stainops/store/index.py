"""The state of every slide in a dataset, as slides.parquet shows it.

The records, the ledger's list of failures and the statements are the source of truth. slides.parquet caches
what follows from them, so that `Index` need not fetch a record for each slide. Before a writer changes any of
them, it writes a pending list of the slides concerned, and it removes that list once the tables are written.
While the list exists, those slides' records are read and all facts are derived afresh, whether the writer is
still going or was killed.
"""

import json
from collections.abc import Iterable
from functools import cached_property

from pydantic import TypeAdapter

from stainops.archive.identity import SUPERSEDED_SUFFIX
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.layout import BLOCK_CHUNKS, CHUNK, TIER
from stainops.store.memory.facts import derive
from stainops.store.memory.forgotten import Deletion, Forgotten
from stainops.store.memory.statements import Statements
from stainops.store.records import Result
from stainops.store.tables import SlideRow, read_slides, write_tables

_MAX_OBJECTS_TO_LIST = 10_000
_OBJECTS_BESIDES_SHARDS = 12
_PLANS_SAMPLED = 4
_ROWS = TypeAdapter(list[SlideRow])


class Index:
    """The rows and failures of a dataset's slides, held in memory and saved as its tables.

    A writer calls `begin` before it changes records, `put` or `fail` for each slide, then `save` and `end`.
    It stores statements with `remember`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._pending_file = dataset.ledger.pending
        self._failures_file = dataset.ledger.failures
        # These are read before the table, so a run that ends in between causes only needless look-ups.
        pending, failures = self._pending_file.read_if_present(), self._failures_file.read_if_present()
        table = read_slides(dataset.root, dataset.manifest.settings.outputs)
        self.rows: dict[str, SlideRow] = {}
        """The row of each slide that has a record, by ID. A later failure of the slide does not show here."""
        self.deleted: dict[str, SlideRow] = {}
        """The rows of slides whose record is gone. A slide that is redone keeps its statements."""
        self.just_forgotten: set[str] = set()
        """The names of the slides of an interrupted `forget` that this command has finished."""
        self.published = list(table or ())
        """The rows that slides.parquet holds."""
        for row in table or ():
            if row.status != "failed":
                self.rows[row.slide_id] = row
            elif row.has_output:
                self.rows[row.slide_id] = row.replace(status="done", reason=None)
        try:
            failed = _ROWS.validate_json(failures or "")
        except ValueError:
            failed = [row for row in table or () if row.status == "failed"]
        shown = {row.slide_id: row for row in table or ()}
        self.failures = {
            row.slide_id: row.replace(shown[row.slide_id].description) if row.slide_id in shown else row
            for row in failed
        }
        try:
            self._pending_ids: set[str] = set(json.loads(pending or "[]"))
        except ValueError:  # The list is damaged, so any slide may have been on it.
            self._pending_ids = self.rows.keys() | self._list_record_ids()
        self.changed = pending is not None or table is None
        """Whether the tables and the report need to be written again."""
        self._is_marked = pending is not None
        self._is_derived = not self.changed and upgrades.has_holds(dataset.manifest.format_version)
        self.reload(self._pending_ids | (self._list_record_ids() if table is None else set()))
        if self.changed and (deletion := self.forgotten.unfinished):
            self.hide(deletion)

    @cached_property
    def stored_statements(self) -> Statements | None:
        """The content of statements.json, or None if the dataset has no such file."""
        return Statements.read(self.dataset.root)

    @cached_property
    def statements(self) -> Statements:
        """What the dataset has been told. Do not change it: give a changed `draft` to `remember`."""
        if self.stored_statements:
            return self.stored_statements
        # Of two rows for one file, the later is the more reliable.
        failures = [row for row in self.failures.values() if row.slide_id not in self.rows]
        return Statements.from_rows([*self.published, *failures, *self.deleted.values(), *self.rows.values()])

    @cached_property
    def forgotten(self) -> Forgotten:
        return Forgotten.read(self.dataset.root)

    def derive(self) -> None:
        """Bring the facts and holds in `rows` and `failures` up to date."""
        if not self._is_derived:
            rows = derive([*self.rows.values(), *self.failures.values()], self.statements, self.forgotten)
            self.failures = {row.slide_id: row for row in rows[len(self.rows) :]}
            self.rows = {row.slide_id: row for row in rows[: len(self.rows)]}
            self._is_derived = True

    def awaited(self) -> dict[str, Result]:
        """Return the slides that a run is to make because they have no record, by source key."""
        slides = self.statements.awaited | {r.source_key: Result.part_of(r) for r in self.deleted.values()}
        present = (
            {key for row in self.rows.values() for key in (row.source_key, *row.rescanned)} if slides else ()
        )
        return {key: slide for key, slide in slides.items() if key not in present}

    def remember(self, statements: Statements) -> None:
        """Store these statements in place of the dataset's, unless they are the same."""
        if statements != self.stored_statements:
            self.begin([], always=True)
            statements.write(self.dataset.root)
            self.statements = self.stored_statements = statements
            self._is_derived = False

    def remember_forgotten(self, forgotten: Forgotten) -> None:
        self.begin([], always=True)
        forgotten.write(self.dataset.root)
        self.forgotten, self._is_derived = forgotten, False

    def hide(self, deletion: Deletion) -> None:
        """Take the slides that are being forgotten out of this index."""
        keys = deletion.source_keys
        self.rows, self.failures, self.deleted = (
            {slide_id: row for slide_id, row in rows.items() if row.source_key not in keys}
            for rows in (self.rows, self.failures, self.deleted)
        )
        self._is_derived = False

    def sorted_rows(self) -> list[SlideRow]:
        """Return the rows of slides.parquet, sorted by ID.

        A slide that failed but still has an earlier output keeps that output's row, with the status "failed".
        """
        self.derive()
        rows = dict(self.rows)
        for slide_id, failure in self.failures.items():
            if (row := rows.get(slide_id)) and row.has_output:
                rows[slide_id] = row.replace(status="failed", reason=failure.reason)
            else:
                rows[slide_id] = failure
        return [rows[slide_id] for slide_id in sorted(rows)]

    @property
    def pending(self) -> set[str]:
        """The IDs of the slides that a run has begun and has not finished."""
        begun = self._pending_ids - self.rows.keys() - self.failures.keys()
        return {slide_id for slide_id in begun if not SUPERSEDED_SUFFIX.search(slide_id)}

    @property
    def set_aside(self) -> dict[str, SlideRow]:
        """The failures that a reviewer has excluded, by ID. Runs skip them until the file changes."""
        return {
            i: row for i, row in self.failures.items() if self.statements.about(row).decision == "exclude"
        }

    def put(self, slide_id: str, row: SlideRow | None) -> None:
        """Set a slide's row, or remove it if `row` is None. A new key clears the slide's failure."""
        earlier = self.rows.pop(slide_id, None)
        if row:
            self.rows[slide_id] = row
            if not earlier or earlier.key != row.key:
                self.failures.pop(slide_id, None)
        if row or earlier:
            self.changed, self._is_derived = True, False

    def fail(self, slide_id: str, failure: SlideRow | None) -> None:
        """Set a slide's failure, or clear it if `failure` is None."""
        earlier = self.failures.get(slide_id)
        if (earlier and Result.part_of(earlier)) != (failure and Result.part_of(failure)):
            self.failures.pop(slide_id, None)
            self.failures |= {slide_id: failure} if failure else {}
            self.changed, self._is_derived = True, False

    def reload(self, slide_ids: Iterable[str]) -> None:
        """Replace the rows of these slides with what their records say."""
        ids = list(slide_ids)
        for slide_id, record in zip(ids, self.dataset.root.each(self.dataset.record, ids), strict=True):
            if not record and slide_id in self.rows:
                self.deleted[slide_id] = self.rows[slide_id]
            self.put(slide_id, SlideRow.of(record) if record else None)

    def drop_deleted(self) -> list[SlideRow]:
        """Remove and return the rows of slides whose record was deleted by hand.

        This does nothing in a bucket that has too many objects to list cheaply.
        """
        before = dict(self.rows)
        if self.dataset.root.is_local:
            self.reload(i for i in before if not self.dataset.record_file(i).entry())
        elif sum(map(_object_count, before.values())) <= _MAX_OBJECTS_TO_LIST:
            self.reload(before.keys() - self._list_record_ids())
        return [row for slide_id, row in before.items() if slide_id not in self.rows]

    def slides_without_plan(self) -> list[str]:
        """Return the IDs of the finished slides whose plan is missing from the ledger.

        In a bucket, a few slides are sampled, and all are checked only if one of those has lost its plan.
        """
        done = [row for row in self.rows.values() if row.has_output]

        def lost(rows: list[SlideRow]) -> list[str]:
            plans = self.dataset.root.each(lambda row: self.dataset.ledger.plan(row.key).entry(), rows)
            return [row.slide_id for row, plan in zip(rows, plans, strict=True) if not plan]

        is_suspect = self.dataset.root.is_local or lost(done[:: len(done) // _PLANS_SAMPLED + 1])
        return lost(done) if is_suspect else []

    def begin(self, slide_ids: Iterable[str], *, always: bool = False) -> None:
        """Add slides to the stored pending list. Call this before changing their records.

        With `always`, the list is stored even if it is empty, which marks the tables as out of date.
        """
        if (added := set(slide_ids) - self._pending_ids) or (always and not self._is_marked):
            self._pending_ids |= added
            self.changed = True
            self._save_pending()

    def save_failures(self) -> None:
        fields = {"__all__": set(Result.model_fields)}
        self._failures_file.write(_ROWS.dump_json(list(self.failures.values()), include=fields))

    def save(self, *, unfinished: Iterable[str] = ()) -> None:
        """Write the failures and the tables. The pending list becomes `unfinished`, until `end`."""
        self.save_failures()
        write_tables(self.dataset.root, rows := self.sorted_rows())
        self.published = rows
        self._pending_ids = set(unfinished)
        self._save_pending()

    def end(self) -> None:
        """Delete the pending list. Call this once everything that derives from the tables is written too."""
        self._pending_file.delete()
        self.changed = self._is_marked = False

    def _save_pending(self) -> None:
        self._pending_file.write(json.dumps(sorted(self._pending_ids)).encode())
        self._is_marked = True

    def _list_record_ids(self) -> set[str]:
        slides = self.dataset.root / "slides"
        keys = (entry.location.path_under(slides) or "" for entry in slides.entries())
        return {key.removesuffix(".zarr/zarr.json") for key in keys if key.endswith(".zarr/zarr.json")}


def current_rows(dataset: Dataset) -> list[SlideRow]:
    """Return the rows of slides.parquet, up to date and without the slides that were deleted by hand."""
    index = Index(dataset)
    index.drop_deleted()
    return index.sorted_rows()


def _object_count(row: SlideRow) -> float:
    """Return a rough count of the objects that a slide takes in storage."""
    blocks = 1 + (row.width or 0) * (row.height or 0) / (CHUNK * BLOCK_CHUNKS) ** 2
    return 2 * TIER * blocks + _OBJECTS_BESIDES_SHARDS
