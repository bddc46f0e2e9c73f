"""A slide's files on a local disk, which is the only place where OpenSlide and libCZI read."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from stainops.errors import StorageError
from stainops.formats import scratch
from stainops.formats.header_file import read_whole_ranges
from stainops.storage import Entry

BUDGET_VARIABLE = "STAINOPS_STAGING_GB"
_DEFAULT_GB = 50
_RANGE_BYTES, _RANGES_AT_ONCE = 16 << 20, 4


class StagedFiles:
    """What a library is shown, by name: files of the slide, or bytes in their place.

    It opens the first. Local files are linked, and others are copied.
    """

    def __init__(self, files: Mapping[str, Entry | bytes]) -> None:
        self.files = files
        self._entries = [file for file in files.values() if isinstance(file, Entry)]

    @contextmanager
    def path(self) -> Iterator[Path]:
        """The first file, for as long as the block lasts."""
        slide = self._entries[0].location
        if len(self.files) == 1 and slide.is_local:
            yield Path(slide.path)
            return
        size = sum(entry.size for entry in self._entries if not entry.location.is_local)
        try:
            with scratch.copy_of(self._name, size, _budget(), self._fill) as folder:
                yield folder / next(iter(self.files))
        except OSError as error:
            raise StorageError(
                f"cannot stage {slide} on a local disk: {error.strerror}; "
                f"raise {BUDGET_VARIABLE}, or set TMPDIR to a disk with more room"
            ) from None

    @cached_property
    def _name(self) -> str:
        facts = [(entry.location.url, entry.location.endpoint, entry.version) for entry in self._entries]
        made = [file for file in self.files.values() if isinstance(file, bytes)]
        return hashlib.blake2b(repr((facts, made)).encode(), digest_size=12).hexdigest()

    def _fill(self, folder: Path) -> None:
        for name, file in self.files.items():
            path = folder / name
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # left by a process that was killed
            if isinstance(file, bytes):
                path.write_bytes(file)
            elif file.location.is_local:
                path.symlink_to(file.location.path)
            else:
                _download(file, path)


def _download(entry: Entry, path: Path) -> None:
    starts = range(0, entry.size, _RANGE_BYTES)
    ranges = [(start, min(start + _RANGE_BYTES, entry.size)) for start in starts]
    with path.open("wb") as copy:
        for first in range(0, len(ranges), _RANGES_AT_ONCE):
            copy.writelines(read_whole_ranges(entry, ranges[first : first + _RANGES_AT_ONCE]))
    if (now := entry.location.entry()) is None or now.version != entry.version:
        raise StorageError(f"cannot read {entry.location}: it has changed since it was listed")


def _budget() -> int:
    stated = os.environ.get(BUDGET_VARIABLE) or _DEFAULT_GB
    try:
        return math.floor(float(stated) * 1e9)
    except (ValueError, OverflowError):
        raise StorageError(f"{BUDGET_VARIABLE} must be a number of gigabytes, not {stated!r}") from None
