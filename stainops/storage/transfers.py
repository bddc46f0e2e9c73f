"""Files that come to a place from another: moved within a store, or written on a disk first."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stainops.errors import MissingError, StorageError
from stainops.storage import atomic, local
from stainops.storage.location import Entry, Location
from stainops.storage.retrying import request


def move_file(file: Location, target: Location) -> None:
    """Replaces `target`. A move that is done may be asked for again."""
    if _stays(file, target):
        return
    if entry := file.entry():
        _move(entry, target)
    elif not target.entry():
        raise MissingError(f"cannot move {file}: it does not exist")


def move_tree(folder: Location, target: Location) -> None:
    """Move every file under a folder to the same key under `target`, whose other files stay.

    If this is cut short, each file is whole in one place or both, and a second call finishes the move.
    """
    if _stays(folder, target):
        return
    if target.key_under(folder) or folder.key_under(target):
        raise StorageError(f"cannot move {folder} to {target}: one is inside the other")
    with suppress(MissingError):
        if _rename(folder, target):
            return
    folder.each(lambda entry: _move(entry, target / str(entry.location.key_under(folder))), folder.entries())
    if folder.is_local:
        folder.delete_tree()


@contextmanager
def written_locally(target: Location) -> Iterator[Path]:
    """A path for a library to write to. If the block ends well, what is there becomes `target`, whole."""
    folder = Path(target.path).parent if target.is_local else Path(tempfile.gettempdir())
    try:
        if target.is_local:
            with atomic.appearing(Path(target.path)) as partial:
                yield partial
                atomic.sync(partial)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                yield (partial := Path(scratch, f"file{atomic.PARTIAL_SUFFIX}"))
                with partial.open("rb") as file:
                    target.write_stream(iter(lambda: file.read(4 << 20), b""))
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error} in {folder}") from None


def _stays(place: Location, target: Location) -> bool:
    if not place.shares_store_with(target):
        raise StorageError(f"cannot move {place} to {target}, which is in another store")
    return place.resolved == target.resolved


def _rename(place: Location, target: Location) -> bool:
    """Move in one step, and say whether that was possible."""
    return place.is_local and request("move", place.url, lambda: local.rename(place.path, target.path))


def _move(entry: Entry, target: Location) -> None:
    if not _rename(file := entry.location, target):
        request("move", file.url, lambda: file.backend.copy(file.path, target.path, entry.size))
        file.delete()
