"""Staging of a slide's files on a local disk, the only place from which OpenSlide and libCZI can read.

`StagedFiles` links or downloads the files into a folder that `scratch` manages. MIRAX, VMS and VMU slides
consist of several files that an INI index lists. The functions here find those files, and choose which of
them to stage.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stainops.digests import digest
from stainops.errors import StorageError, UnreadableError
from stainops.formats import faults, limits
from stainops.formats.header_file import read_whole_ranges
from stainops.formats.scratch import shared_copy
from stainops.storage import Entry

_BUDGET_VARIABLE = "STAINOPS_STAGING_GB"
_DEFAULT_GB = 50
_RANGE_BYTES, _RANGES_AT_ONCE = 16 << 20, 4

MULTI_FILE_SUFFIXES = (".mrxs", ".vms", ".vmu")
"""The suffixes of the main files of multi-file slides."""

_MIRAX_INDEX = "Slidedat.ini"
_MIRAX_PART, _VMS_PART = r"FILE_\d+|INDEXFILE", r"ImageFile[(\d, )]*|MapFile"
_VMS_HINTS, _VMS_MACRO = "OptimisationFile", "MacroImage"
_MIRAX_FILE = re.compile(rf"[^.].*\.dat|{_MIRAX_INDEX}", re.IGNORECASE)
_MIRAX_ASSOCIATED = rb"ScanDataLayer_Slide(Barcode|Preview|Thumbnail)"


class StagedFiles:
    """The files that a library needs in order to open a slide, by their paths in the staging folder.

    Each is a file of the slide, or bytes to write in its place. The first is the one that the library opens.
    Local files are linked, and remote files are downloaded.
    """

    def __init__(self, files: Mapping[str, Entry | bytes]) -> None:
        self.files = files
        self._entries = [file for file in files.values() if isinstance(file, Entry)]

    @contextmanager
    def path(self) -> Iterator[Path]:
        """Stage the files and yield the path of the first, which is valid until the block ends."""
        slide = self._entries[0].location
        if len(self.files) == 1 and slide.is_local:
            yield Path(slide.path)
            return
        size = sum(entry.size for entry in self._entries if not entry.location.is_local)
        try:
            with shared_copy(self._cache_key, size, _budget(), self._fill) as folder:
                yield folder / next(iter(self.files))
        except OSError as error:
            raise StorageError(
                f"cannot stage {slide} on a local disk: {error.strerror}; "
                f"raise {_BUDGET_VARIABLE}, or set TMPDIR to a disk with more room"
            ) from None

    @cached_property
    def _cache_key(self) -> str:
        versions = [(entry.location.url, entry.location.endpoint, entry.version) for entry in self._entries]
        contents = [digest(file) for file in self.files.values() if isinstance(file, bytes)]
        return digest((versions, contents))

    def _fill(self, folder: Path) -> None:
        for name, file in self.files.items():
            path = folder / name
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # A killed process may have left the file.
            if isinstance(file, bytes):
                path.write_bytes(file)
            elif file.location.is_local:
                path.symlink_to(file.location.path)
            else:
                _download(file, path)


class Companions(NamedTuple):
    """The files of a multi-file slide other than its main file."""

    parts: list[Entry]
    """The files that are needed to read the pixels."""
    labels: list[Entry]
    """The files that show the slide's label, which are never read."""


def companions_of(main: Entry) -> Companions:
    """Return the companions of a main file, leaving out any that do not exist. Raises `StorageError`."""
    name, folder = PurePosixPath(main.location.name), main.location.parent
    if name.suffix.lower() == ".mrxs":
        found = {entry.location.name: entry for entry in (folder / name.stem).entries(deep=False)}
        return Companions([found[name] for name in sorted(found) if _MIRAX_FILE.fullmatch(name)], [])
    if name.suffix.lower() not in MULTI_FILE_SUFFIXES or main.size > limits.MAX_HEADER_BYTES:
        return Companions([], [])
    index = main.location.read()

    def existing_files(keys: str) -> list[Entry]:
        names = filter(_is_bare_name, dict.fromkeys(_ini_values(index, keys)))
        return list(filter(None, ((folder / name).entry() for name in names)))

    return Companions(existing_files(f"{_VMS_PART}|{_VMS_HINTS}"), existing_files(_VMS_MACRO))


def mirax_files(files: Sequence[Entry]) -> StagedFiles:
    """Check a MIRAX slide's index, and return the files that OpenSlide needs.

    The .mrxs file is a preview that may show the label. OpenSlide needs only its name, so an empty file takes
    its place.
    """
    parts = files[1:] or companions_of(files[0]).parts
    index = _read_index(*_find_parts([_MIRAX_INDEX], parts).values())
    if any("FLUOR" in kind for kind in _ini_values(index, "SLIDE_TYPE")):
        raise faults.fluorescence()
    limits.check_tile_count(_ini_maximum(index, "IMAGENUMBER_X") * _ini_maximum(index, "IMAGENUMBER_Y"))
    width, height = _ini_maximum(index, "DIGITIZER_WIDTH"), _ini_maximum(index, "DIGITIZER_HEIGHT")
    limits.check_tile(width, height, 4 * width * height)
    needed = _find_parts(_ini_values(index, _MIRAX_PART), parts)
    # Renaming the associated images keeps OpenSlide from opening them.
    index = re.sub(_MIRAX_ASSOCIATED, b"Unread", index)
    inside = {f"slide/{name}": part for name, part in needed.items()}
    return StagedFiles({"slide.mrxs": b"", **inside, f"slide/{_MIRAX_INDEX}": index})


def vms_files(files: Sequence[Entry]) -> StagedFiles:
    """Return the files that OpenSlide needs for a VMS or VMU slide.

    The macro image is left out, because it shows the label.
    """
    index = re.sub(rf"(?m)^\s*{_VMS_MACRO}\s*=.*$".encode(), b"", _read_index(files[0]))
    parts = files[1:] or companions_of(files[0]).parts
    hints = {
        part.location.name: part for part in parts if part.location.name in _ini_values(index, _VMS_HINTS)
    }
    return StagedFiles({"slide.vms": index, **hints, **_find_parts(_ini_values(index, _VMS_PART), parts)})


def _download(entry: Entry, path: Path) -> None:
    starts = range(0, entry.size, _RANGE_BYTES)
    ranges = [(start, min(start + _RANGE_BYTES, entry.size)) for start in starts]
    with path.open("wb") as copy:
        for first in range(0, len(ranges), _RANGES_AT_ONCE):
            copy.writelines(read_whole_ranges(entry, ranges[first : first + _RANGES_AT_ONCE]))
    if (current := entry.location.entry()) is None or current.version != entry.version:
        raise StorageError(f"cannot read {entry.location}: it has changed since it was listed")


def _budget() -> int:
    """Return the most bytes that staged copies may take on this machine."""
    stated = os.environ.get(_BUDGET_VARIABLE) or _DEFAULT_GB
    try:
        return math.floor(float(stated) * 1e9)
    except (ValueError, OverflowError):
        raise StorageError(f"{_BUDGET_VARIABLE} must be a number of gigabytes, not {stated!r}") from None


def _read_index(index: Entry) -> bytes:
    limits.check_header(index.size)
    return index.location.read()


def _ini_values(index: bytes, keys: str) -> list[str]:
    """Return the values of all keys in an INI file that match the regular expression `keys`."""
    text = index.decode(errors="surrogateescape")
    return re.findall(rf"(?m)^[ \t]*(?:{keys})[ \t]*=[ \t]*(.*?)\s*$", text)


def _ini_maximum(index: bytes, key: str) -> int:
    return max(map(int, _ini_values(index, key)))


def _find_parts(names: Sequence[str], parts: Sequence[Entry]) -> dict[str, Entry]:
    """Return the part with each of the names, or raise if one is missing.

    Case is ignored, because scanners write their files on Windows.
    """
    found = {part.location.name.lower(): part for part in parts}
    if not names:
        raise faults.damaged("its index lists no image files")
    if missing := [name for name in names if name.lower() not in found]:
        # Only the suffix is quoted, because the name comes from the file and may identify a patient.
        suffix = re.sub(r".*?(\.\w{1,4})?$", r"\1", missing[0], count=1)
        raise UnreadableError(f"a {suffix} file of the slide is missing; copy all of its files and folders")
    return {name: found[name.lower()] for name in names}


def _is_bare_name(name: str) -> bool:
    """Return whether a name has no folder in it, so that an index cannot point outside its own folder."""
    return name not in ("", ".", "..") and not re.search(r"[/\\\0]", name)
