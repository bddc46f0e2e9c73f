"""Put a slide's outputs in their place, under its present name, so that a kill at any step loses nothing.

The moves are written to a journal first. Each of the two phases can be done twice, and the next writer
finishes what a journal still holds.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stainops.digests import digest
from stainops.models import Frozen
from stainops.storage import Location, move_file, move_tree
from stainops.store.dataset import Dataset
from stainops.store.images.outputs import OUTPUTS
from stainops.store.records import Plan, Record


class Move(Frozen):
    record: Record
    """As it is to be. The outputs that it does not list are deleted."""
    origin: str | None
    """The ID under which the outputs lie, or None if they were written aside."""


class _Journal(Frozen):
    moves: list[Move]
    is_cleared: bool = False


def commit(dataset: Dataset, plan: Plan) -> None:
    """Mark a slide complete. Its outputs, now whole, take the place of any earlier ones."""
    record = plan.record
    if plan.replaces or plan.present:
        move(dataset, [Move(record=record, origin=None if plan.replaces else record.slide_id)])
    else:
        dataset.write_record(record)
        dataset.ledger.attempt(record.slide_id).delete_tree()


def finish_commit(dataset: Dataset, record: Record) -> bool:
    """Finish the commit of a task that died, and say whether it had begun one."""
    file = _journal_file(dataset, [record])
    if content := file.read_if_present():
        _carry_out(dataset.in_place(), file, _Journal.model_validate_json(content))
    return bool(content)


def move(dataset: Dataset, moves: Sequence[Move]) -> None:
    """All at once, so that slides can trade names."""
    if moves:
        file, journal = _journal_file(dataset, [one.record for one in moves]), _Journal(moves=list(moves))
        file.write(journal.model_dump_json().encode())
        _carry_out(dataset.in_place(), file, journal)


def finish_moves(dataset: Dataset) -> set[str]:
    """Finish what a killed run began. Returns the IDs concerned."""
    concerned = set()
    for entry in list(dataset.ledger.moves.entries()):
        if entry.location.name.endswith(".json"):
            journal = _Journal.model_validate_json(entry.location.read())
            _carry_out(dataset, entry.location, journal)
            concerned |= {name for one in journal.moves for name in (one.origin, one.record.slide_id) if name}
    return concerned


def erase(dataset: Dataset, slide_id: str) -> None:
    """Delete a slide's outputs. The record goes first, so that a crash leaves nothing that vouches."""
    dataset.record_file(slide_id).delete()
    dataset.folder(slide_id).delete_tree()
    for place in _places(dataset, slide_id):
        if not place.key_under(dataset.folder(slide_id)):
            _delete(place)


def prune(dataset: Dataset, slide_ids: Iterable[str]) -> None:
    """Remove the folders that these slides have left empty. Not while workers write: they make folders."""
    for slide_id in slide_ids if dataset.root.is_local else ():
        for place in (dataset.folder(slide_id), dataset.tiff(slide_id)):
            with suppress(OSError):
                for folder in Path(place.path).parents[: slide_id.count("/")]:
                    folder.rmdir()


def abandon(dataset: Dataset, slide_id: str) -> None:
    """Delete what an unfinished attempt at a slide has written. What is finished stays."""
    record, begun = dataset.record(slide_id), dataset.plan_under_way(slide_id)
    dataset.ledger.attempt(slide_id).delete_tree()
    if begun and not (record and record.key == begun.record.key):
        dataset.ledger.slide(begun.record.key).delete_tree()
    if record:
        _drop_unlisted(dataset, record)
    else:
        erase(dataset, slide_id)


def _journal_file(dataset: Dataset, records: Sequence[Record]) -> Location:
    """The same for every try, or the next writer would do again what a later try has finished."""
    return dataset.ledger.moves / f"{digest(' '.join(record.key for record in records))}.json"


def _carry_out(dataset: Dataset, file: Location, journal: _Journal) -> None:
    targets = {_folded(one.record.slide_id) for one in journal.moves}
    renamed = [one for one in journal.moves if one.origin not in (None, one.record.slide_id)]
    # A slide whose name another takes waits aside.
    parked = {one.record.slide_id for one in renamed if _folded(one.origin or "") in targets}
    kept = {one.record.key for one in journal.moves}

    def leave(one: Move) -> None:
        assert one.origin
        dataset.record_file(one.origin).delete()
        if (name := one.record.slide_id) in parked:
            _carry(dataset, one.origin, dataset.aside(name), name)

    def clear(one: Move) -> None:
        if one.origin != (name := one.record.slide_id):
            if (earlier := dataset.record(name)) and earlier.key not in kept:
                dataset.ledger.slide(earlier.key).delete_tree()
            erase(dataset, name)

    def arrive(one: Move) -> None:
        name = one.record.slide_id
        if one.origin is None or name in parked:
            _carry(dataset.aside(name), name, dataset, name)
        elif one.origin != name:
            _carry(dataset, one.origin, dataset, name)
        dataset.write_record(one.record)
        _drop_unlisted(dataset, one.record)
        dataset.ledger.attempt(name).delete_tree()

    if not journal.is_cleared:
        file.each(leave, renamed)
        file.each(clear, journal.moves)
        file.write(journal.replace(is_cleared=True).model_dump_json().encode())
    file.each(arrive, journal.moves)
    file.delete()
    prune(dataset, (one.origin for one in renamed if one.origin))


def _folded(slide_id: str) -> str:
    """Names that agree in this are one name on macOS and Windows."""
    return unicodedata.normalize("NFC", slide_id).casefold()


def _carry(here: Dataset, slide_id: str, there: Dataset, name: str) -> None:
    for old, new in zip(_places(here, slide_id), _places(there, name), strict=True):
        (move_file if old.entry() else move_tree)(old, new)
    here.folder(slide_id).delete_tree()


def _drop_unlisted(dataset: Dataset, record: Record) -> None:
    for output in OUTPUTS.keys() - set(record.outputs):
        _delete(OUTPUTS[output].place(dataset, record.slide_id))


def _places(dataset: Dataset, slide_id: str) -> list[Location]:
    return [output.place(dataset, slide_id) for output in OUTPUTS.values()]


def _delete(place: Location) -> None:
    place.delete() if place.entry() else place.delete_tree()
