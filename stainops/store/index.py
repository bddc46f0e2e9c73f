"""The state of every slide in a dataset, and which slides are held out of training.

The records and the ledger's list of failures are the source of truth. slides.parquet caches them, so that
`Index` need not fetch a record for each slide. Before a run changes any record, it lists the slides concerned
as pending, and it removes that list once the tables are written. For the slides on the list, the records are
read, whether the run is still going or was killed.

Whether a slide is held depends on the whole cohort, such as on its duplicates. So holds are in no record, and
are computed whenever a row changes.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter

from stainops.archive.cohort.naming_rules import canonical_spelling
from stainops.slides.fingerprint import find_rescans
from stainops.slides.stain_check import stain_doubts
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.layout import BLOCK_CHUNKS, CHUNK, TIER
from stainops.store.tables import SlideRow, read_slides, write_tables

_MAX_OBJECTS_TO_LIST = 10_000
_OBJECTS_BESIDES_SHARDS = 12
_PLANS_SAMPLED = 4
_ROWS = TypeAdapter(list[SlideRow])
STAIN_CHECK_FIELDS = ("slide_id", "centre", "stain_evidence", "stain")
"""The fields of a slide that `stain_doubts` takes, in the order of its arguments."""


class Index:
    """The rows and failures of a dataset's slides, held in memory and saved as its tables.

    A writer calls `begin` before it changes records, `put` or `fail` for each slide, then `save` and `end`.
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
        """The rows of slides whose record is gone. A slide that is redone keeps its description."""
        for row in table or ():
            if row.status != "failed":
                self.rows[row.slide_id] = row
            elif row.has_output:
                self.rows[row.slide_id] = row.replace(status="done", reason=None)
        try:
            failed = _ROWS.validate_json(failures or "")
        except ValueError:
            failed = [row for row in table or () if row.status == "failed"]
        self.failures = {row.slide_id: row for row in failed}
        try:
            self._pending_ids: set[str] = set(json.loads(pending or "[]"))
        except ValueError:  # The list is damaged, so any slide may have been on it.
            self._pending_ids = self.rows.keys() | self._list_record_ids()
        self.changed = pending is not None or table is None
        """Whether the tables and the report need to be written again."""
        self._has_holds = dataset.manifest.format_version == FORMAT_VERSION
        self.reload(self._pending_ids | (self._list_record_ids() if table is None else set()))

    def sorted_rows(self) -> list[SlideRow]:
        """Return the rows of slides.parquet, sorted by ID.

        A slide that failed but still has an earlier output keeps that output's row, with the status "failed".
        """
        if not self._has_holds:
            self.rows = {row.slide_id: row for row in _with_holds(list(self.rows.values()))}
            self._has_holds = True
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
        return self._pending_ids - self.rows.keys() - self.failures.keys()

    def put(self, slide_id: str, row: SlideRow | None) -> None:
        """Set a slide's row, or remove it if `row` is None. A new key clears the slide's failure."""
        earlier = self.rows.pop(slide_id, None)
        if row:
            self.rows[slide_id] = row
            if not earlier or earlier.key != row.key:
                self.failures.pop(slide_id, None)
        if row or earlier:
            self.changed, self._has_holds = True, False

    def fail(self, slide_id: str, failure: SlideRow | None) -> None:
        """Set a slide's failure, or clear it if `failure` is None."""
        self.changed |= self.failures.pop(slide_id, None) != failure
        if failure:
            self.failures[slide_id] = failure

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

    def begin(self, slide_ids: Iterable[str]) -> None:
        """Add slides to the stored pending list. Call this before changing their records."""
        if added := set(slide_ids) - self._pending_ids:
            self._pending_ids |= added
            self.changed = True
            self._save_pending()

    def save_failures(self) -> None:
        self._failures_file.write(_ROWS.dump_json(list(self.failures.values())))

    def save(self, *, unfinished: Iterable[str] = ()) -> None:
        """Write the failures and the tables. The pending list becomes `unfinished`, until `end`."""
        self.save_failures()
        write_tables(self.dataset.root, self.sorted_rows())
        self._pending_ids = set(unfinished)
        self._save_pending()

    def end(self) -> None:
        """Delete the pending list. Call this once everything that derives from the tables is written too."""
        self._pending_file.delete()
        self.changed = False

    def save_upgraded(self) -> None:
        """If the dataset has an older format, write its records and tables again in the present one.

        dataset.json is written last. Until then the dataset keeps its old format, so a kill does no harm.
        """
        dataset = self.dataset
        if dataset.manifest.format_version == FORMAT_VERSION:
            return

        def rewrite(slide_id: str) -> None:
            if record := dataset.record(slide_id):
                dataset.write_record(record)

        dataset.root.each(rewrite, self.rows)
        self.reload(self.rows)
        self.save()
        self.dataset = dataset.with_manifest(dataset.manifest.replace(format_version=FORMAT_VERSION))

    def _save_pending(self) -> None:
        self._pending_file.write(json.dumps(sorted(self._pending_ids)).encode())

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


def _with_holds(rows: Sequence[SlideRow]) -> list[SlideRow]:
    """Return the rows with `usable`, `held`, `duplicate_of` and `same_glass_as` computed again."""
    done = sorted((row for row in rows if row.has_output), key=_precedence)
    originals, first_scans = _originals(done), _first_scans(done)
    doubts = stain_doubts(*([getattr(row, name) for row in done] for name in STAIN_CHECK_FIELDS))
    updated = {}
    for row, doubt in zip(done, doubts, strict=True):
        held = _hold_reason(row, originals.get(row.slide_id), doubt)
        updated[row.slide_id] = row.replace(
            usable=not held,
            held=held,
            duplicate_of=originals.get(row.slide_id),
            same_glass_as=first_scans.get(row.slide_id),
        )
    return [updated.get(row.slide_id, row) for row in rows]


def _hold_reason(row: SlideRow, original: str | None, doubt: str | None) -> str | None:
    """Return why a slide is kept out of training, or None if it is usable.

    `original` is the slide that it duplicates, and `doubt` is why it may not be H&E.
    """
    if row.decision:
        return None if row.decision == "keep" else ": ".join(filter(None, ["excluded in review", row.note]))
    if original:
        return f"duplicate of {original}"
    if row.decided and "overruled" in row.flags:
        return "rejected at first, and the decision on it has been withdrawn"
    if doubt and (row.stain or "overruled" not in row.flags):  # Whoever gave --accept has seen the stain.
        return f"stain in doubt: {doubt}"
    return None


def _precedence(row: SlideRow) -> tuple[object, ...]:
    """Return a sort key that puts an original before its copies.

    Earlier runs come first, then slides that a cohort table describes, then shorter names, so that "a.svs"
    precedes "a copy.svs".
    """
    return row.arrival, not row.from_table, len(row.slide_id), row.slide_id


def _originals(by_precedence: Sequence[SlideRow]) -> dict[str, str]:
    """Map the ID of each duplicate to the ID of the first slide with the same content."""
    originals, firsts = {}, defaultdict[str, list[SlideRow]](list)
    for row in by_precedence:
        alike = firsts[row.source_digest or row.slide_id]
        if original := next(filter(row.has_content_of, alike), None):
            originals[row.slide_id] = original.slide_id
        else:
            alike.append(row)
    return originals


def _first_scans(by_precedence: Sequence[SlideRow]) -> dict[str, str]:
    """Map the ID of each scan of a rescanned physical slide to the ID of its first scan."""
    ranks = {row.slide_id: rank for rank, row in enumerate(by_precedence)}
    groups = find_rescans(
        {row.slide_id: row.glass for row in by_precedence},
        {row.slide_id: row.patient and canonical_spelling(row.patient) for row in by_precedence},
    )
    firsts = (min(group, key=ranks.__getitem__) for group in groups)
    return {slide_id: first for group, first in zip(groups, firsts, strict=True) for slide_id in group}
