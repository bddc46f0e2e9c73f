"""The state of every slide, without fetching a record per slide.

The truth is in the records and in the ledger's list of failures, and slides.parquet serves as their index.
Before a run touches any record it lists the slides concerned as pending, and it removes that list once the
tables are written. For those slides, whether the run is still going or was killed, the records are read.

Which slides stay out of training, and why. It depends on the whole cohort, so no record says it.

Bring a dataset of format 1 to the present format. Only a writer does it: readers open either.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter

from stainops.archive.cohort.naming_rules import canonical
from stainops.slides.fingerprint import find_rescans
from stainops.slides.stain_check import stain_doubts
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.layout import BLOCK_CHUNKS, CHUNK, TIER
from stainops.store.tables import SlideRow, read_slides, write_tables

_OBJECTS_WORTH_LISTING = 10_000
_OBJECTS_BESIDES_SHARDS = 12
_LEDGERS_PROBED = 4
_ROWS = TypeAdapter(list[SlideRow])


class Index:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._marker = dataset.ledger.pending
        self._failures = dataset.ledger.failures
        # Read before the table: a run that ends in between then costs only needless look-ups.
        marked, failures = self._marker.read_if_present(), self._failures.read_if_present()
        table = read_slides(dataset.root, dataset.manifest.settings.outputs)
        self.rows: dict[str, SlideRow] = {}
        """The slides that have a record, as it describes them, whatever failure has come since."""
        self.deleted: dict[str, SlideRow] = {}
        """Those whose record has turned out to be gone. If one is redone, what was said of it stands."""
        for row in table or ():
            if row.has_output or row.status != "failed":
                self.rows[row.slide_id] = (
                    row.replace(status="done", reason=None) if row.status == "failed" else row
                )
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
        self._has_holds = dataset.manifest.format_version == FORMAT_VERSION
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
            plans = self.dataset.root.each(lambda row: self.dataset.ledger.plan(row.key).entry(), rows)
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


STAIN_CLUES = ("slide_id", "centre", "stain_evidence", "stain")


def with_holds(rows: Sequence[SlideRow]) -> list[SlideRow]:
    """The same rows, with `usable`, `held`, `duplicate_of` and `same_glass_as` worked out afresh."""
    done = sorted((row for row in rows if row.has_output), key=_seniority)
    originals, glasses = _originals(done), _first_of_each_glass(done)
    doubts = stain_doubts(*([getattr(row, name) for row in done] for name in STAIN_CLUES))
    judged = {}
    for row, doubt in zip(done, doubts, strict=True):
        held = _held(row, originals.get(row.slide_id), doubt)
        judged[row.slide_id] = row.replace(
            usable=not held,
            held=held,
            duplicate_of=originals.get(row.slide_id),
            same_glass_as=glasses.get(row.slide_id),
        )
    return [judged.get(row.slide_id, row) for row in rows]


def _held(row: SlideRow, original: str | None, doubt: str | None) -> str | None:
    if row.decision:
        return None if row.decision == "keep" else ": ".join(filter(None, ["excluded in review", row.note]))
    if original:
        return f"duplicate of {original}"
    if row.decided and "overruled" in row.flags:
        return "rejected at first, and the decision on it has been withdrawn"
    if doubt and (row.stain or "overruled" not in row.flags):  # whoever gave --accept has seen the stain
        return f"stain in doubt: {doubt}"
    return None


def _seniority(row: SlideRow) -> tuple[object, ...]:
    """Of copies that came in one run, one that a table describes leads, and then "a.svs" "a copy.svs"."""
    return row.arrival, not row.from_table, len(row.slide_id), row.slide_id


def _originals(by_seniority: Sequence[SlideRow]) -> dict[str, str]:
    originals, firsts = {}, defaultdict[str, list[SlideRow]](list)
    for row in by_seniority:
        alike = firsts[row.source_digest or row.slide_id]
        if original := next(filter(row.has_content_of, alike), None):
            originals[row.slide_id] = original.slide_id
        else:
            alike.append(row)
    return originals


def _first_of_each_glass(by_seniority: Sequence[SlideRow]) -> dict[str, str]:
    ranks = {row.slide_id: rank for rank, row in enumerate(by_seniority)}
    groups = find_rescans(
        {row.slide_id: row.glass for row in by_seniority},
        {row.slide_id: row.patient and canonical(row.patient) for row in by_seniority},
    )
    firsts = (min(group, key=ranks.__getitem__) for group in groups)
    return {slide_id: first for group, first in zip(groups, firsts, strict=True) for slide_id in group}
