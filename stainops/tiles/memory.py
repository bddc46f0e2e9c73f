"""What one tile index passes to the next: the options, the splits, and the cells of `tiles --table`.

They are stored in DEST/ledger/tiles/splits.json, apart from the dataset's other statements, so that
`stainops tiles` need not wait for a run. If that file is lost, they are recovered from the indexes.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from pydantic import BaseModel

from stainops.archive.cohort.joining import join_tables, key_finder
from stainops.archive.cohort.naming_rules import patient_in_path
from stainops.archive.cohort.spreadsheet import Choices
from stainops.archive.cohort.table import read_tables, require_choices_used
from stainops.errors import SetupError, StorageError, quote_first
from stainops.notices import collect_notices, notify
from stainops.storage import Location, is_partial, remove_partial_files
from stainops.store import upgrades
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.ledger import Ledger
from stainops.store.memory.facts import with_facts
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import SlideStatements, Statements, patient_digest
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, index_file, index_files
from stainops.tiles.options import WHOLE_SLIDE_OPTIONS, TileOptions
from stainops.tiles.splits import SPLITS, Assignment, Splits

# The first three apply to one command only, and `TileMemory` has fields for what the others say.
_NOT_IN_OPTIONS = {"name", "reshuffle", "reset", "table", "column", "sheet", "splits", "patient_from"}
_DEPENDENT_OPTIONS = {"annotations": ("background", "rename", "annotated_only"), "folds": ("whole_centres",)}
_RECOVERY_COLUMNS = (
    "slide_id", "key", "source_key", "patient", "centre", "split", "usual_split", "home_centre", "fold",
)  # fmt: skip


class TileMemory(BaseModel):
    """The content of splits.json."""

    splits: Splits = Splits()
    options: dict[str, Any] | None = None
    """The options that have been given, as JSON. It is None until `take_over_index` or the first index."""
    patient_from: str | None = None
    """The last `--patient-from` that was given."""
    tables: tuple[str, ...] = ()
    """The last `--table`s that were given. Their cells are in `statements`, so they are not read again."""
    lost_tables: tuple[str, ...] = ()
    """The tables that the default index was made with, if their cells could not be taken over."""
    statements: Statements = Statements()
    """The cells of those tables, which overrule the dataset's in tile indexes."""

    @classmethod
    def read(cls, root: Location, rows: Sequence[SlideRow]) -> Self | None:
        """Return the memory of the dataset at `root`, whose slides are `rows`, or None if it has no file."""
        if (content := Ledger(root).splits.read_if_present()) is None:
            return None
        try:
            fields = json.loads(content)
            if "statements" in fields:
                memory = cls.model_validate(fields)
            else:
                patients = {row.source_key: row.patient for row in rows}
                names = {r.key: (*r.former_ids, r.path) for r in rows if r.key == r.source_key}
                memory = cls.model_validate(upgrades.split_history(fields, patients, names))
                plain = sorted(memory.splits.patients.items(), key=lambda item: -SPLITS.index(item[1].split))
                memory.splits.patients = {patient_digest(patient): stored for patient, stored in plain}
        except (ValueError, TypeError, AttributeError):
            raise SetupError(
                f"{Ledger(root).splits} is damaged; restore it, or delete it to take the splits from the "
                "index"
            ) from None
        memory.statements = memory.statements.following(rows)
        return memory

    @classmethod
    def load(cls, index: Index) -> Self:
        """Return a dataset's memory, from its file and its indexes. It may be empty."""
        root, rows = index.dataset.root, index.sorted_rows()
        memory = cls.read(root, rows) or cls.recover(root, rows)
        memory.take_over_index(index)
        return memory

    @classmethod
    def patient_rule(cls, root: Location) -> str | None:
        """Return the dataset's `--patient-from`, if it has one."""
        with suppress(SetupError):  # Damage to the file must not stop a run.
            return (cls.read(root, ()) or cls()).patient_from
        return None

    @classmethod
    def recover(cls, root: Location, rows: Sequence[SlideRow]) -> Self:
        """Rebuild a lost memory from the dataset's indexes, if any. Where they differ, the newest wins."""
        memory, recorded = cls(), {row.source_key: row.patient for row in rows}
        try:
            indexes = map(IndexReader, index_files(root))
            found = [(index.provenance, index.distinct(_RECOVERY_COLUMNS)) for index in indexes]
            for provenance, slides in sorted(found, key=lambda pair: pair[0].made if pair[0] else ""):
                if provenance:
                    memory.splits.seed = provenance.seed
                    memory.splits.proportions = provenance.options.splits or memory.splits.proportions
                    memory.patient_from = provenance.options.patient_from or memory.patient_from
                elif upgrades.held_out_centre(slides):
                    raise SetupError("the index cannot restore them, as it holds out a centre")
                scheme = provenance.options.fold_scheme if provenance else None
                for slide in slides:
                    memory._restore_slide(slide, scheme, recorded)
        except SetupError as error:
            raise SetupError(
                f"the splits in {Ledger(root).splits} are lost, and {error}. Restore the file, or give "
                "--reshuffle SEED to draw new splits"
            ) from None
        return memory

    def write(self, root: Location) -> None:
        Ledger(root).splits.write(self.model_dump_json().encode())

    def take_over_index(self, index: Index) -> None:
        """Take the options and tables of the default index, if it is older than this memory's options."""
        if self.options is not None:
            return
        self.options = _options_of_index(index.dataset.root)
        if tables := tuple(self.options.pop("table", ())):
            try:
                with collect_notices():  # They were given when the index was made.
                    self.read_tables(TileOptions(table=tables, target=self.options.get("target")), index)
            except (SetupError, StorageError):
                self.lost_tables = tables

    def apply_options(self, given: TileOptions) -> TileOptions:
        """Return the options in force: those that are `given`, and for the rest the remembered ones."""
        if self.lost_tables and not (given.table or given.reset):
            raise SetupError(
                f"the index was made with {quote_first(self.lost_tables)}, which cannot be read now; "
                "give that once more with --table, or give --reset to do without it"
            )
        earlier = {} if given.reset else self.options or {}
        changes = given.model_dump(exclude_unset=True)
        earlier = {name: value for name, value in earlier.items() if not _is_outdated(name, earlier, changes)}
        options = TileOptions.checked(**earlier | changes)
        options.require_consistent()
        if options.annotations:
            options = options.replace(annotations=Location.parse(options.annotations).url)
        self.options = options.model_dump(mode="json", exclude_unset=True, exclude=_NOT_IN_OPTIONS)

        if options.reshuffle is not None:
            self.splits = Splits(proportions=self.splits.proportions, seed=options.reshuffle)
        if options.reset:
            self.splits.proportions = Splits().proportions
            self.keep_only_grouping()
        if self.lost_tables and not options.table:  # They may have reserved any of these for the test.
            in_test = [key for key, stored in self.splits.slides.items() if stored.split == "test"]
            self.statements.add(
                Statements(slides=dict.fromkeys(in_test, SlideStatements(cells={"split": "test"})))
            )
        self.lost_tables = ()
        self.splits.proportions = options.splits or self.splits.proportions
        if options.patient_from is not None:
            if options.patient_from:
                patient_in_path(options.patient_from, "")  # This raises for a bad pattern.
            self.patient_from = options.patient_from or None
        return options

    def read_tables(self, options: TileOptions, index: Index) -> tuple[list[str], list[str]]:
        """Store the cells of `--table`: those with a role, the target's, and those that the runs keep.

        Returns all headings of the tables, and the lines that tell the user how they were read.
        """
        rows, statements, forgotten = index.sorted_rows(), index.statements, index.forgotten
        own, given = self.statements.draft(), Choices(options.column, options.sheet)
        own.choices = own.choices.updated(given)
        if not options.table:
            require_choices_used(given, [])
            self.statements = own
            return [], []
        target = [options.target, *options.target_headings] if options.target else []
        own.keep_columns = tuple(dict.fromkeys([*own.keep_columns, *target]))
        slides = {row.slide_id: row for row in self.with_facts(rows, statements, forgotten)}
        tables = read_tables(options.table, statements.choices.updated(own.choices), key_finder(slides))
        require_choices_used(given, tables)
        joined = join_tables(tables, slides, lambda heading: own.keeps(heading) or statements.keeps(heading))
        own.tell(joined, slides, forgotten)
        own.withdraw_cells(lambda name: name in ("mpp", "stain"))  # Only a run can act on these.
        self.statements, self.tables = own, tuple(Location.parse(url).url for url in options.table)
        return [heading for table in tables for heading in table.all_headings()], joined.understood

    def with_facts(
        self, rows: Sequence[SlideRow], statements: Statements, forgotten: Forgotten
    ) -> list[SlideRow]:
        """Return a dataset's rows with the facts that its tile indexes give them."""
        return with_facts(
            rows, statements, forgotten, for_tiles=self.statements, patient_from=self.patient_from
        )

    def keep_only_grouping(self) -> None:
        """Withdraw the tables' cells, except for the patients and splits, which protect the test data."""
        self.statements, self.tables = self.statements.draft(), ()
        self.statements.withdraw_cells(lambda name: name not in ("patient", "split"))
        self.statements.keep_columns, self.statements.choices = (), Choices()

    def with_grouping_of(self, frozen: Self) -> Self:
        """Return this memory with the patients and splits that a frozen index has added."""
        grouping = frozen.model_copy()
        grouping.keep_only_grouping()
        statements = self.statements.draft()
        statements.add(grouping.statements)
        splits = frozen.splits.model_copy(update={"proportions": self.splits.proportions})
        return self.model_copy(
            update={"splits": splits, "patient_from": frozen.patient_from, "statements": statements}
        )

    def drop_columns(self, keeps: Callable[[str], bool]) -> bool:
        """Withdraw the columns that neither a target nor a run keeps, and return whether there were any."""
        before, self.statements = self.statements, self.statements.draft()
        self.statements.withdraw_columns(lambda heading: not (keeps(heading) or before.keeps(heading)))
        return self.statements != before

    def _restore_slide(
        self, slide: dict[str, Any], scheme: str | None, recorded: dict[str, str | None]
    ) -> None:
        """Restore one slide's patient, split and fold from its values in an index."""
        key, patient, splits = upgrades.indexed_source_key(slide), slide["patient"], self.splits
        is_by_rule = self.patient_from and patient == patient_in_path(self.patient_from, slide["slide_id"])
        if patient and not (recorded.get(key) or is_by_rule):
            self.statements.slides[key] = SlideStatements(cells={"patient": patient})
        if split := slide["usual_split"] or slide["split"]:
            folds = dict(splits.slides[key].folds) if key in splits.slides else {}
            folds |= {scheme: slide["fold"]} if scheme and slide["fold"] is not None else {}
            splits.slides[key] = assignment = Assignment(split, slide["home_centre"], folds)
            splits.patients |= {patient_digest(patient): assignment} if patient else {}


@contextmanager
def editing_memory(root: Location, rows: Sequence[SlideRow]) -> Iterator[TileMemory | None]:
    """Hold the indexes' lease, and yield their memory to change, or None if `tiles` has never been run.

    If the file is lost or damaged, an empty memory is yielded, and is not stored.
    """
    ledger, stored = Ledger(root), None
    if not (any(ledger.tiles.entries()) or index_files(root)):
        yield None
        return
    with Lease(ledger.tiles, wait=True):
        try:
            stored = TileMemory.read(root, rows)
        except SetupError as error:
            notify(f"{error}. Until then, nothing can be erased from it")
        yield stored or TileMemory(options={})
        if stored:
            stored.write(root)
        for file in (ledger.splits, index_file(root)):
            remove_partial_files(file)
        files = (entry.location for entry in (root / "tiles").entries())
        root.each(Location.delete, [file for file in files if is_partial(file.name)])


def _is_outdated(name: str, earlier: dict[str, Any], changes: dict[str, Any]) -> bool:
    """Return whether a remembered option lapses, because the one that it applies to is changed."""
    if name in ("target_kind", "event"):
        return changes.get("target", earlier.get("target")) != earlier.get("target")
    return any(name in names and not changes.get(main, True) for main, names in _DEPENDENT_OPTIONS.items())


def _options_of_index(root: Location) -> dict[str, Any]:
    """Return the options that the default index records, with its tables."""
    if not index_file(root).entry():
        return {}
    try:
        index = IndexReader(index_file(root))
    except SetupError:
        return {}
    if not index.provenance:
        return {"hold_out": index.held_out_centres()}
    is_of_patches = index.is_of_patches()
    left_out = (_NOT_IN_OPTIONS - {"table"}) | (WHOLE_SLIDE_OPTIONS if is_of_patches else set())
    options = index.provenance.options.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    return options | ({"size": index.provenance.options.size} if is_of_patches else {})
