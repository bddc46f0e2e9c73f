"""Random names for slides, patients and centres, and the key file that leads back from them."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stainops.archive.cohort.grids import open_grids
from stainops.digests import digest
from stainops.errors import SetupError
from stainops.features.share.names import as_cell, csv_bytes
from stainops.storage import Location, local_staging_path

_HEADINGS = ("pseudonym", "kind", "id", "identifier")
_LETTERS = "bcdfghjklmnpqrstvwxz"  # Consonants spell no word, and cannot be taken for part of a case number.
_LENGTH = 12
_PSEUDONYM = re.compile(rf"(slide|patient|centre)-[a-z]{{{_LENGTH}}}")
_IDENTIFIER = re.compile(r"id-[0-9a-f]{24}")
_OWNER_ONLY = 0o600


class Key:
    """The rows of a key file. None is ever dropped, since a partner may still have its pseudonym.

    A row is found by its `identifier` and not by its `id`. It therefore follows a slide that is renamed, and
    survives a spreadsheet that turns 007 into 7.
    """

    def __init__(self, file: Location) -> None:
        self._file = file
        self._headings, rows = _read(file) if file.entry() else (list(_HEADINGS), [])
        self._rows = {row[3]: row for row in rows}
        is_valid = all(_PSEUDONYM.fullmatch(row[0]) and _IDENTIFIER.fullmatch(row[3]) for row in rows)
        if not (is_valid and len(rows) == len(self._rows) == len({row[0] for row in rows})):
            raise SetupError(
                f"the key {file} has a pseudonym or an identifier that was changed or repeated; "
                "restore the file, or give a new one"
            )

    def pseudonym(self, kind: str, name: str, known_by: str | None = None) -> str:
        """Return the pseudonym of a slide, patient or centre, and draw one if the key has none.

        `known_by` identifies it if its name may change.
        """
        identifier = f"id-{digest((kind, known_by or name))}"
        if identifier not in self._rows:
            drawn = "".join(secrets.choice(_LETTERS) for _ in range(_LENGTH))
            notes = [""] * (len(self._headings) - len(_HEADINGS))
            self._rows[identifier] = [f"{kind}-{drawn}", kind, name, identifier, *notes]
        self._rows[identifier][2] = name
        return self._rows[identifier][0]

    def save(self) -> None:
        """Write the file atomically. At no time can anyone but its owner read it."""
        rows = ([as_cell(cell) for cell in row] for row in self._rows.values())
        with local_staging_path(self._file) as path:
            path.touch(_OWNER_ONLY)
            path.write_bytes(csv_bytes([as_cell(heading) for heading in self._headings], rows))


@contextmanager
def edit_key(file: Location) -> Iterator[Key]:
    """Yield the key in a local file, which may be new, and save it if the block succeeds.

    Two commands that are given one key take turns, so that neither loses the other's pseudonyms.
    """
    file = file.resolved
    with ExitStack() as stack:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            (folder := Path(file.path).parent).mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield (key := Key(file))
        key.save()


def _read(file: Location) -> tuple[list[str], list[list[str]]]:
    """Return a key file's headings and rows, with any columns that its owner has added on the right."""
    with open_grids(file, "the key") as grids:
        for grid in grids:
            if grid.delimiter and grid.top and tuple(grid.top[0][: len(_HEADINGS)]) == _HEADINGS:
                lines = [[str(cell).strip().removeprefix("'") for cell in row] for _, row in grid.lines()]
                width = max(map(len, lines))
                headings, *rows = (line + [""] * (width - len(line)) for line in lines if any(line))
                return headings, rows
        raise SetupError(f"its first line is not {','.join(_HEADINGS)}; give a key or a new file")
