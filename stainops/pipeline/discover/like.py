"""`run --like OTHER`: start a dataset with all that another has been told.

The other dataset's slides become awaited slides of the new one. A run recognises their files as it would
after a rename, and so finds the statements and splits that are stored under their source keys.
"""

from stainops.errors import SetupError
from stainops.pipeline.updates import upgraded_statements
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import Statements
from stainops.store.records import Result
from stainops.tiles.memory import TileMemory


def starting_memory(index: Index, settings: Settings) -> tuple[Statements, Forgotten]:
    """Return the statements that a run starts from, and whom it keeps out. Nothing is written."""
    if not (other := _other_index(index, settings)):
        return index.statements, index.forgotten
    rows = other.sorted_rows()
    statements = upgraded_statements(other).pruned([*other.rows.values(), *other.failures.values()])
    statements.awaited |= {row.source_key: Result.part_of(other.rows.get(row.slide_id, row)) for row in rows}
    statements.like = other.dataset.root.url
    return statements, other.forgotten


def copy_memory(index: Index, settings: Settings) -> None:
    """Copy the edited masks, the splits and forgotten.json. Call this before the statements are stored."""
    if not (other := _other_index(index, settings)):
        return
    dataset = index.dataset
    for entry in other.dataset.ledger.outlines.entries():
        (dataset.ledger.outlines / entry.location.name).write(entry.location.read())
    if (memory := TileMemory.load(other)) != TileMemory(options={}):
        memory.write(dataset.root)
    if other.forgotten.digests:
        index.remember_forgotten(other.forgotten)


def _other_index(index: Index, settings: Settings) -> Index | None:
    """Return the index of --like if the dataset is still to be started from it, or else None."""
    if not settings.like or index.statements.like == Location.parse(settings.like, "dest").url:
        return None
    if index.rows:
        raise SetupError(f"--like starts a new dataset, and {index.dataset.root} has slides; give a new DEST")
    other = Index(Dataset.open(settings.like))
    if other.forgotten.unfinished:
        raise SetupError(f"`stainops forget` was interrupted in {other.dataset.root}; run it again first")
    return other
