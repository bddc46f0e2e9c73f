"""Remove every trace of some slides and patients from the tile indexes and what lies beneath them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.labelling import gist
from stainops.storage import Location, written_locally
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.store.lease import Lease
from stainops.store.tables import SlideRow
from stainops.training import table
from stainops.training.focus import focus_file
from stainops.training.roster import Roster


def with_their_patients(dataset: Dataset, rows: Sequence[SlideRow]) -> list[SlideRow]:
    """The same rows, with the patients that only `stainops tiles` was told of."""
    roster = Roster.read(dataset.root) or Roster()
    roster.follow(rows)
    return [roster.described(row, {}) for row in rows]


def forget_slides(dataset: Dataset, rows: Sequence[SlideRow], patients: Collection[str]) -> None:
    """Everyone else keeps their split. A slide's patient is forgotten with their last slide.

    It may be called before or after the slides' records are gone, and again after a kill.
    """
    ledger = dataset.root / table.LEDGER
    if not (table.index_files(dataset.root) or any(ledger.entries())):
        return
    with Lease(ledger):
        roster, keys = Roster.read(dataset.root), {row.key for row in rows}
        others = with_their_patients(dataset, [row for row in current_rows(dataset) if row.key not in keys])
        staying = {row.key: row.patient for row in others}
        names = {name for row in rows for name in (row.slide_id, *row.former_ids)}
        keys = keys.union(names, *(roster.keys.get(name, ()) for name in names if roster)).difference(staying)
        # With `--patient-from slide`, a slide's name is its patient's too.
        theirs = _gists([*names, *(row.patient for row in with_their_patients(dataset, rows))])
        people = _gists(patients) | (theirs - _gists(staying.values()))

        for file in table.index_files(dataset.root):
            keys |= _purge(file, keys, names, people, staying)
        dataset.root.each(lambda key: focus_file(dataset, key).delete(), keys)
        if roster:
            roster.forget(keys, people)
            roster.write(dataset.root)


def _gists(patients: Iterable[str | None]) -> set[str]:
    return {gist(patient) for patient in patients if patient}


def _purge(
    file: Location, keys: set[str], names: set[str], people: set[str], staying: Mapping[str, str | None]
) -> set[str]:
    """Write an index again if it holds a trace, and return the keys of the slides that it has lost."""
    index, lost, corrected = table.IndexReader(file), set(), {}
    for cells in index.distinct(["slide_id", "key", "patient"]):
        key, is_theirs = cells["key"] or cells["slide_id"], bool(_gists([cells["patient"]]) & people)
        if key not in staying and (key in keys or cells["slide_id"] in names or is_theirs):
            lost.add(key)
        elif is_theirs:  # once filed under that patient by mistake
            corrected[key] = staying[key]

    def purged(tiles: pa.Table) -> pa.Table:
        own = pc.coalesce(tiles["key"], tiles["slide_id"])
        number = pc.index_in(own, pa.array(corrected.keys(), pa.string()))
        patient = pc.if_else(
            number.is_valid(), pa.array(corrected.values(), pa.string()).take(number), tiles["patient"]
        )
        tiles = tiles.set_column(tiles.column_names.index("patient"), "patient", patient)
        return tiles.filter(pc.invert(pc.is_in(own, pa.array(lost, pa.string()))))

    provenance = index.provenance and _without(index.provenance, names, people)
    if lost or corrected or provenance != index.provenance:
        with written_locally(file) as path:
            table.write_index(path, map(purged, index.batches(index.schema.names)), provenance, index.schema)
    return lost


def _without(provenance: table.Provenance, names: set[str], people: set[str]) -> table.Provenance:
    """A table or an annotation file may be named after a slide or a patient."""
    traces = people | _gists(PurePosixPath(name).name.partition(".")[0] for name in names)

    def hidden(path: str) -> str:
        return "(forgotten)" if any(trace in gist(path) for trace in traces) else path

    options = provenance.options
    tables, annotations = (
        tuple(map(hidden, options.table)),
        options.annotations and hidden(options.annotations),
    )
    return provenance.replace(options=options.replace(table=tables, annotations=annotations))
