"""Commit, rename and delete the outputs of slides, so that a kill at any step loses nothing.

Moves are written to a journal first, and then done in two phases: the destinations are cleared, and the
outputs are moved in. Each phase is safe to repeat, and the next writer finishes any journal that it finds.
`place_tiffs` needs no journal, because it works out afresh where each TIFF belongs.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

from stainops.archive.identity import Identity
from stainops.archive.names import path_fault
from stainops.digests import digest
from stainops.models import Frozen
from stainops.storage import Location, move_file, move_tree
from stainops.store.dataset import TIFF_FOLDERS, Dataset
from stainops.store.images.outputs import OUTPUTS
from stainops.store.images.tiff_file import SealedTiff
from stainops.store.index import Index
from stainops.store.records import Plan, Record


class Move(Frozen):
    """A request to put a slide's outputs under the ID in its record, and to write that record."""

    record: Record
    """The record that the slide will have. Outputs that it does not list are deleted."""
    origin: str | None
    """The ID under which the outputs are now, or None if they are in the slide's replacement folder."""


class _Journal(Frozen):
    """The stored list of moves in progress, and whether their destinations have been cleared yet."""

    moves: list[Move]
    is_cleared: bool = False


def commit(dataset: Dataset, plan: Plan) -> None:
    """Mark a slide as complete by writing its record. Its new outputs replace any earlier ones."""
    record = plan.record
    if plan.replaces or plan.present:
        move(dataset, [Move(record=record, origin=None if plan.replaces else record.slide_id)])
    else:
        dataset.write_record(record)
        dataset.ledger.attempt(record.slide_id).delete_tree()


def finish_commit(dataset: Dataset, record: Identity) -> bool:
    """Finish a slide's commit if a task died during it, and return whether there was one to finish."""
    file = _journal_file(dataset, [record])
    if content := file.read_if_present():
        _run_journal(dataset.in_place(), file, _Journal.model_validate_json(content))
    return bool(content)


def move(dataset: Dataset, moves: Sequence[Move]) -> None:
    """Do all the moves under one journal, so that slides can swap names."""
    if moves:
        file, journal = _journal_file(dataset, [item.record for item in moves]), _Journal(moves=list(moves))
        file.write(journal.model_dump_json().encode())
        _run_journal(dataset.in_place(), file, journal)


def finish_moves(dataset: Dataset) -> set[str]:
    """Finish the moves that a killed run began, and return the old and new IDs of their slides."""
    affected: set[str] = set()
    for entry in list(dataset.ledger.moves.entries()):
        if entry.location.name.endswith(".json"):
            journal = _Journal.model_validate_json(entry.location.read())
            _run_journal(dataset, entry.location, journal)
            for item in journal.moves:
                affected.update(filter(None, [item.origin, item.record.slide_id]))
    return affected


def place_tiffs(index: Index) -> None:
    """Move the TIFFs of the usable slides to DEST/tiff, and those of all other slides to DEST/held.

    The caller must hold the lease, and no worker may be writing. Files of no known slide are left alone.
    """
    dataset, rows = index.dataset, [*index.deleted.values(), *index.sorted_rows()]
    if "tiff" not in dataset.manifest.settings.outputs and not any("tiff" in row.outputs for row in rows):
        return
    slides = {row.slide_id: row for row in rows if row.has_output or not path_fault(row.slide_id)}
    # A disk may list a name in another case than it was written in, so there each file is looked up.
    folders = () if dataset.root.is_local else TIFF_FOLDERS
    listed = {entry.location for folder in folders for entry in (dataset.root / folder).entries()}

    def settle(slide_id: str) -> bool:
        right, wrong = dataset.tiffs(slide_id)[:: 1 if slides[slide_id].usable else -1]
        if not (wrong in listed if folders else wrong.entry()):
            return False
        # A move in a bucket may have been killed between its copy and its delete.
        if not SealedTiff.of(right, slides[slide_id].key).find_fault(quick=True):
            wrong.delete()
        else:
            move_file(wrong, right)
        return True

    prune(dataset, compress(slides, dataset.root.each(settle, slides)))


def erase(dataset: Dataset, slide_id: str) -> None:
    """Delete a slide's record and then its outputs, so that a crash never leaves it looking complete."""
    dataset.record_file(slide_id).delete()
    dataset.folder(slide_id).delete_tree()
    for place in _output_paths(dataset, slide_id):
        if not place.path_under(dataset.folder(slide_id)):
            _delete(place)


def prune(dataset: Dataset, slide_ids: Iterable[str]) -> None:
    """Remove the local folders that these slides have left empty.

    Do not call this while workers are writing, because they may have just made such a folder.
    """
    for slide_id in slide_ids if dataset.root.is_local else ():
        for place in (dataset.folder(slide_id), *dataset.tiffs(slide_id)):
            with suppress(OSError):
                for folder in Path(place.path).parents[: slide_id.count("/")]:
                    folder.rmdir()


def abandon(dataset: Dataset, slide_id: str) -> None:
    """Delete what an unfinished attempt at a slide has written. Outputs that were finished earlier stay."""
    record, attempt = dataset.record(slide_id), dataset.plan_under_way(slide_id)
    dataset.ledger.attempt(slide_id).delete_tree()
    if attempt and not (record and record.key == attempt.record.key):
        dataset.ledger.slide(attempt.record.key).delete_tree()
    if record:
        _delete_unlisted(dataset, record)
    else:
        erase(dataset, slide_id)


def _journal_file(dataset: Dataset, records: Sequence[Identity]) -> Location:
    """Return the path of the journal for these slides.

    Every retry gets the same path. Otherwise the next writer would replay moves that a retry has finished.
    """
    return dataset.ledger.moves / f"{digest(' '.join(record.key for record in records))}.json"


def _run_journal(dataset: Dataset, file: Location, journal: _Journal) -> None:
    """Do the moves in a journal, skipping the first phase if that is done, and delete its `file`."""
    targets = {_case_folded(item.record.slide_id) for item in journal.moves}
    renamed = [item for item in journal.moves if item.origin not in (None, item.record.slide_id)]
    # Outputs go to a temporary folder first if another slide is about to take their name.
    parked = {item.record.slide_id for item in renamed if _case_folded(item.origin or "") in targets}
    moved_keys = {item.record.key for item in journal.moves}

    def vacate_origin(item: Move) -> None:
        assert item.origin
        dataset.record_file(item.origin).delete()
        if (name := item.record.slide_id) in parked:
            _move_outputs(dataset, item.origin, dataset.for_replacement(name), name)

    def clear_destination(item: Move) -> None:
        if item.origin != (name := item.record.slide_id):
            if (earlier := dataset.record(name)) and earlier.key not in moved_keys:
                dataset.ledger.slide(earlier.key).delete_tree()
            erase(dataset, name)

    def move_in(item: Move) -> None:
        name = item.record.slide_id
        if item.origin is None or name in parked:
            _move_outputs(dataset.for_replacement(name), name, dataset, name)
        elif item.origin != name:
            _move_outputs(dataset, item.origin, dataset, name)
        dataset.write_record(item.record)
        _delete_unlisted(dataset, item.record)
        dataset.ledger.attempt(name).delete_tree()

    if not journal.is_cleared:
        file.each(vacate_origin, renamed)
        file.each(clear_destination, journal.moves)
        file.write(journal.replace(is_cleared=True).model_dump_json().encode())
    file.each(move_in, journal.moves)
    file.delete()
    prune(dataset, (item.origin for item in renamed if item.origin))


def _case_folded(slide_id: str) -> str:
    """Return an ID in a form that is equal for names that macOS and Windows treat as the same file."""
    return unicodedata.normalize("NFC", slide_id).casefold()


def _move_outputs(old_dataset: Dataset, slide_id: str, new_dataset: Dataset, name: str) -> None:
    for old, new in zip(_output_paths(old_dataset, slide_id), _output_paths(new_dataset, name), strict=True):
        (move_file if old.entry() else move_tree)(old, new)
    old_dataset.folder(slide_id).delete_tree()


def _delete_unlisted(dataset: Dataset, record: Record) -> None:
    """Delete the outputs of a slide that its record does not list."""
    for output in OUTPUTS.keys() - set(record.outputs):
        for place in OUTPUTS[output].places(dataset, record.slide_id):
            _delete(place)


def _output_paths(dataset: Dataset, slide_id: str) -> list[Location]:
    return [place for output in OUTPUTS.values() for place in output.places(dataset, slide_id)]


def _delete(place: Location) -> None:
    """Delete a file or a folder."""
    place.delete() if place.entry() else place.delete_tree()
