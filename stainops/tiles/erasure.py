"""Remove withdrawn values and forgotten slides from all tile indexes, and from the splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stainops.errors import SetupError
from stainops.notices import notify
from stainops.storage import Location, local_staging_path
from stainops.store import upgrades
from stainops.store.ledger import Ledger
from stainops.store.memory.forgotten import Deletion
from stainops.store.memory.statements import patient_digest
from stainops.store.tables import SlideRow
from stainops.tiles.index import SCHEMA, IndexReader, Provenance, index_files, stamp, write_index
from stainops.tiles.memory import TileMemory, editing_memory
from stainops.tiles.targets import cell_of

Changes = Sequence[tuple[SlideRow, SlideRow]]
"""The rows of some slides before and after their facts changed."""
_Edits = Mapping[str, Mapping[str, Any]]
"""New values for some of an index's columns, by column and then by the key of the slide."""

_WITHDRAWN = "withdrawn"  # No slide has this stamp, so the index must be written again before it is used.
_SLIDE_COLUMNS = ("slide_id", "key", "source_key", "patient", "target", "stamp")


def withdraw_from_indexes(
    root: Location, published: Sequence[SlideRow], changes: Changes, keeps: Callable[[str], bool]
) -> None:
    """Apply a run's changes: they replace what `tiles --table` said, and old values leave the indexes.

    Args:
        root: The dataset.
        published: The rows of all slides before the changes.
        changes: The slides whose facts have changed.
        keeps: A function that says whether the dataset still keeps the column with a heading.
    """
    has_patches = any(row.patch_facts for row in published)
    if not (changes or has_patches or _has_dropped_columns(root, keeps)):
        return  # A run that withdraws nothing need not wait for the lease.
    with editing_memory(root, published) as memory:
        if memory is None:
            return
        memory.drop_columns(keeps)
        for before, after in changes:
            _withdraw_overruled(memory, before, after)
        erase_values(index_files(root), changes, keeps)


def erase_values(files: Iterable[Location], changes: Changes, keeps: Callable[[str], bool]) -> None:
    """Rewrite the indexes that hold a withdrawn value. The caller must hold the indexes' lease.

    A patient's ID is brought up to date. A target that has changed is emptied in the default index. A frozen
    index keeps a target that was only corrected, and loses one that was cleared or was another patient's.
    """
    by_key = {
        key: (before, after)
        for before, after in changes
        for key in (after.slide_id, after.source_key, *after.rescanned)
    }
    for file, index in _readable(files):
        extra = [name for name in index.schema.names if name not in SCHEMA.names] if index.provenance else []
        dropped = [name for name in extra if not (keeps(name) or keeps(name.removeprefix("table_")))]
        edits = _edits(index, by_key, dropped)
        if dropped or any(edits.values()):
            _rewrite(file, index, edits, dropped_columns=dropped)


def forget_in_indexes(
    root: Location, published: Sequence[SlideRow], deletion: Deletion, remaining: Sequence[SlideRow]
) -> None:
    """Remove slides and patients from the indexes, the focus scores and the splits. Others keep theirs."""
    with editing_memory(root, published) as memory:
        if memory is None:
            return
        staying = {key: row for row in remaining for key in (row.source_key, row.key, *row.rescanned)}
        names, source_keys = deletion.names, deletion.source_keys
        keys, lost_names = {slide.key for slide in deletion.slides}, names - {r.slide_id for r in remaining}
        # With `--patient-from slide`, a slide's name is also its patient's ID.
        patients = deletion.patients | set(map(patient_digest, lost_names))
        redact = _redactor(deletion)
        for file, index in _readable(index_files(root)):
            removed: set[str] = set()
            corrected: dict[str, str | None] = {}
            slides = index.distinct(_SLIDE_COLUMNS)
            for cells in slides:
                key, source_key = upgrades.indexed_key(cells), upgrades.indexed_source_key(cells)
                is_theirs = cells["patient"] and patient_digest(cells["patient"]) in patients
                if source_key in staying:  # It may once have been given that patient by mistake.
                    corrected |= {key: staying[source_key].patient} if is_theirs else {}
                elif source_key in source_keys or key in keys or cells["slide_id"] in names or is_theirs:
                    removed.add(key)
                    source_keys.add(source_key)
            keys |= removed
            provenance = index.provenance and _redact_provenance(index.provenance, redact)
            others = [cells for cells in slides if upgrades.indexed_key(cells) not in removed]
            renamed = _present_ids(others, staying, lost_names)
            if removed or corrected or renamed or provenance != index.provenance:
                index.provenance = provenance
                _rewrite(file, index, {"patient": corrected, "slide_id": renamed}, dropped_slides=removed)
        root.each(lambda key: Ledger(root).focus(key).delete(), keys)
        memory.splits.forget(source_keys, patients)
        memory.statements = memory.statements.draft()
        memory.statements.forget(source_keys, patients)
        memory.tables, memory.lost_tables = (
            tuple(map(redact, urls)) for urls in (memory.tables, memory.lost_tables)
        )
        if memory.options and (folder := memory.options.get("annotations")):
            memory.options["annotations"] = redact(folder)


def _present_ids(
    indexed: Sequence[Mapping[str, Any]], staying: Mapping[str, SlideRow], lost_names: Collection[str]
) -> dict[str, str]:
    """Return the slides' present IDs by key, if an index has one under a forgotten name, as after a swap.

    All are renamed, since one may need the ID that another has in the index. An index without keys finds its
    slides by their IDs, so it keeps them, and so does one in which two slides would get the same ID.
    """
    ids = {upgrades.indexed_key(cells): cells["slide_id"] for cells in indexed}
    if not any(name in lost_names for name in ids.values()):
        return {}
    rows = {cells["key"]: staying.get(upgrades.indexed_source_key(cells)) for cells in indexed}
    present = {key: row.slide_id for key, row in rows.items() if key and row}
    return present if len(set((ids | present).values())) == len(ids) else {}


def _has_dropped_columns(root: Location, keeps: Callable[[str], bool]) -> bool:
    with suppress(SetupError):
        return (TileMemory.read(root, ()) or TileMemory()).drop_columns(keeps)
    return False


def _readable(files: Iterable[Location]) -> Iterator[tuple[Location, IndexReader]]:
    """Yield a reader of each index, and give a notice for a file that cannot be read as one."""
    for file in files:
        try:
            index = IndexReader(file)
            next(index.batches(index.schema.names), None)
        except SetupError:
            notify(f"{file} cannot be read as a tile index, so nothing is erased from it; delete it")
        else:
            yield file, index


def _edits(
    index: IndexReader, changes: Mapping[str, tuple[SlideRow, SlideRow]], dropped: Sequence[str]
) -> _Edits:
    """Return what must change in one index. `changes` are by source key and by ID."""
    edits: dict[str, dict[str, Any]] = defaultdict(dict)
    # `slide_label` holds the target if that is a class, and else the label.
    is_class = all(batch["value"].null_count == len(batch) for batch in index.batches(["value"]))
    for cells in index.distinct(_SLIDE_COLUMNS):
        key, target = upgrades.indexed_key(cells), cells["target"] or "label"
        columns = {target, *target.split(",")}
        withdrawn = columns.intersection(dropped)
        if withdrawn and is_class:  # Each patch had its own class.
            edits["label"][key] = None
        # An older index has no source keys, and the slide's key may have changed since.
        change = (
            changes.get(cells["source_key"])
            if cells["source_key"]
            else changes.get(key) or changes.get(cells["slide_id"])
        )
        if change:
            before, after = change
            if cells["patient"] not in (None, after.patient) and before.patient != after.patient:
                edits["patient"][key] = after.patient
            # An index that was written while the run was under way already has the new values.
            if not (cells["stamp"] == stamp(after, cells["target"]) != stamp(before, cells["target"])):
                withdrawn |= _withdrawn_columns(
                    before, after, {"label", *columns}, is_frozen=not cells["stamp"]
                )
        if withdrawn & (columns if is_class else {"label"}):
            edits["slide_label"][key] = None
        if withdrawn & columns:
            edits["value"][key] = edits["event"][key] = None
        if withdrawn and cells["stamp"]:
            edits["stamp"][key] = _WITHDRAWN
    return edits


def _withdraw_overruled(memory: TileMemory, before: SlideRow, after: SlideRow) -> None:
    """Remove the cells of `tiles --table` for which a run has since been told something else."""
    old, new = before.table_cells(), after.table_cells()
    names = [name for name in old.keys() | new.keys() if old.get(name) != new.get(name)]
    memory.statements = statements = memory.statements.following([after])
    if said := statements.slides.get(after.source_key):
        statements.slides[after.source_key] = said.without_cells(names)
    if after.patient and after.patient == before.patient:
        for cells in statements.patients.get(patient_digest(after.patient), {}).values():
            for name in cells.keys() & names:
                del cells[name]


def _withdrawn_columns(before: SlideRow, after: SlideRow, columns: set[str], *, is_frozen: bool) -> set[str]:
    """Return those of the columns whose values an index must no longer hold for this slide."""
    keeps_corrected = is_frozen and before.patient in (None, after.patient)
    cells = ((name, cell_of(before, name), cell_of(after, name)) for name in columns - {"centre"})
    return {name for name, old, new in cells if old not in (None, new) and not (new and keeps_corrected)}


def _rewrite(
    file: Location,
    index: IndexReader,
    edits: _Edits,
    *,
    dropped_slides: Collection[str] = (),
    dropped_columns: Collection[str] = (),
) -> None:
    """Write an index again with these edits, and without some slides, by key, and some columns."""
    schema = pa.schema(field for field in index.schema if field.name not in dropped_columns)

    def edit(tiles: pa.Table) -> pa.Table:
        keys = pc.coalesce(tiles["key"], tiles["slide_id"])
        columns = {name: tiles[name] for name in schema.names}
        for name, values in edits.items():
            number = pc.index_in(keys, pa.array(values.keys(), pa.string()))
            new = pa.array(values.values(), schema.field(name).type).take(number)
            columns[name] = pc.if_else(number.is_valid(), new, tiles[name])
        # A tile's label goes with the slide's if it was inherited from that, and not drawn.
        was_inherited = pc.and_(
            pc.equal(tiles["label"], tiles["slide_label"]), tiles["label_share"].is_null()
        )
        is_lost = pc.and_(was_inherited.fill_null(False), columns["slide_label"].is_null())
        columns["label"] = pc.if_else(is_lost, pa.scalar(None, pa.string()), columns["label"])
        is_dropped = pc.is_in(keys, pa.array(list(dropped_slides), pa.string()))
        return pa.table(columns, schema=schema).filter(pc.invert(is_dropped))

    with local_staging_path(file) as path:
        write_index(path, map(edit, index.batches(schema.names)), index.provenance, schema)


def _redactor(deletion: Deletion) -> Callable[[str], str]:
    """Return a function that hides a path if it names a forgotten slide or patient."""
    stems = (PurePosixPath(name).name.partition(".")[0] for name in deletion.names)
    traces = [rf"(?<![^\W_]){re.escape(name)}(?![^\W_])" for name in (*deletion.patient_ids, *stems) if name]
    return lambda path: "(forgotten)" if any(re.search(trace, path, re.I) for trace in traces) else path


def _redact_provenance(provenance: Provenance, redact: Callable[[str], str]) -> Provenance:
    options = provenance.options
    tables, annotations = (
        tuple(map(redact, options.table)),
        options.annotations and redact(options.annotations),
    )
    return provenance.replace(options=options.replace(table=tables, annotations=annotations))
