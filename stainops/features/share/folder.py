"""OUT, the folder that `share` writes to, which may also hold the user's and the tool's own files.

Its share.json lists the files that `share` wrote. Only those are ever replaced or deleted, and only while
they are as they were written.
"""

import os
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from stainops.errors import SetupError, StorageError, counted
from stainops.models import Frozen
from stainops.storage import Entry, Location, is_partial
from stainops.store.records import SOFTWARE

_RECEIPT_FILE = "share.json"
_BAG_SUFFIXES = (".h5", ".pt")


class _Receipt(Frozen):
    """The content of share.json."""

    software: str
    about: dict[str, object]
    """How the features were made, for whoever receives them."""
    files: dict[str, int | None]
    """The checksum of each file by its path, or None if a command was stopped before it could take one."""


class OutFolder:
    """A folder whose files from an earlier `share` are to be replaced by `paths`.

    Creating it changes nothing, and raises `SetupError` if a file of someone else's is in the way.
    """

    def __init__(self, root: Location, paths: Collection[str], about: Mapping[str, object]) -> None:
        self.root, self._paths, self._about = root, set(paths), dict(about)
        if root.entry():
            raise SetupError(f"{root} is a file; give a folder as OUT")
        listed, found = self._listed_files(), self._entries()
        self._earlier = {
            path: entry
            for path, entry in found.items()
            if is_partial(entry.location.name)
            or (path in listed and listed[path] in (None, _checksum(entry)))
        }
        self.others = sorted(found.keys() - self._earlier.keys())
        """The paths of the files that `share` did not write, which stay."""
        self.was_shared = bool(listed)

        wanted = {path.casefold() for path in paths}
        wanted |= {str(folder) for path in wanted for folder in Path(path).parents}
        if in_the_way := [path for path in self.others if path in listed or path.casefold() in wanted]:
            raise SetupError(
                f"{root} has {counted(in_the_way, 'files')} that `stainops share` did not write, or that "
                "someone edited since; move such files away, or give another OUT"
            )

    def clear(self) -> None:
        """Delete what was shared earlier, and list the new paths, so that a command can be repeated."""
        self.root.each(Location.delete, [entry.location for entry in self._earlier.values()])
        if self.root.is_local:
            folders = {folder for path in self._earlier for folder in Path(path).parents[:-1]}
            for folder in sorted(folders, reverse=True):
                with suppress(OSError):  # The folder is not empty.
                    Path(self.root.path, folder).rmdir()
        self._write_receipt(dict.fromkeys(sorted(self._paths)))

    def link(self, path: str, target: Location) -> None:
        """Make a symbolic link to a local file."""
        link = Path((self.root / path).path)
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target.path)
        except OSError as error:
            raise StorageError(
                f"cannot link {link} to its slide: {error.strerror}; give an OUT on a disk that has links"
            ) from None

    def finish(self) -> None:
        """Record the checksums of the files that were written."""
        entries = sorted(self._entries().items())
        self._write_receipt({path: _checksum(entry) for path, entry in entries if path in self._paths})

    def _entries(self) -> dict[str, Entry]:
        entries = {str(entry.location.path_under(self.root)): entry for entry in self.root.entries()}
        return {path: entry for path, entry in entries.items() if path != _RECEIPT_FILE}

    def _listed_files(self) -> dict[str, int | None]:
        if (content := (file := self.root / _RECEIPT_FILE).read_if_present()) is None:
            return {}
        try:
            return _Receipt.model_validate_json(content).files
        except ValidationError:
            raise SetupError(f"{file} is damaged, or was not written by stainops; give another OUT") from None

    def _write_receipt(self, files: dict[str, int | None]) -> None:
        receipt = _Receipt(software=SOFTWARE, about=self._about, files=files)
        (self.root / _RECEIPT_FILE).write(receipt.model_dump_json(indent=2).encode())


def _checksum(entry: Entry) -> int:
    """Return a number that changes if a file is edited. For a bag, which is slow to read, it is the size."""
    file = entry.location
    if file.is_local and (path := Path(file.path)).is_symlink():
        return zlib.crc32(os.fsencode(path.readlink()))
    return entry.size if file.name.endswith(_BAG_SUFFIXES) else zlib.crc32(file.read())
