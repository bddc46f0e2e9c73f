"""A slide's files on a local disk, which is the only place where OpenSlide and libCZI read.

MIRAX, VMS and VMU: slides of several files, which an INI file names.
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
from stainops.formats.scratch import copy_of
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
            with copy_of(self._name, size, _budget(), self._fill) as folder:
                yield folder / next(iter(self.files))
        except OSError as error:
            raise StorageError(
                f"cannot stage {slide} on a local disk: {error.strerror}; "
                f"raise {BUDGET_VARIABLE}, or set TMPDIR to a disk with more room"
            ) from None

    @cached_property
    def _name(self) -> str:
        facts = [(entry.location.url, entry.location.endpoint, entry.version) for entry in self._entries]
        made = [digest(file) for file in self.files.values() if isinstance(file, bytes)]
        return digest((facts, made))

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


SUFFIXES = (".mrxs", ".vms", ".vmu")
_MIRAX_INDEX = "Slidedat.ini"

_MIRAX_PART, _VMS_PART = r"FILE_\d+|INDEXFILE", r"ImageFile[(\d, )]*|MapFile"
_VMS_HINTS, _VMS_MACRO = "OptimisationFile", "MacroImage"
_MIRAX_FILE = re.compile(rf"[^.].*\.dat|{_MIRAX_INDEX}", re.IGNORECASE)
_MIRAX_PICTURES = rb"ScanDataLayer_Slide(Barcode|Preview|Thumbnail)"


class Companions(NamedTuple):
    scan: list[Entry]
    """The files beside the main one that the pixels need."""
    labels: list[Entry]


def companions_of(main: Entry) -> Companions:
    """Those that exist. Raises `StorageError`."""
    name, folder = PurePosixPath(main.location.name), main.location.parent
    if name.suffix.lower() == ".mrxs":
        found = {entry.location.name: entry for entry in (folder / name.stem).entries(deep=False)}
        return Companions([found[name] for name in sorted(found) if _MIRAX_FILE.fullmatch(name)], [])
    if name.suffix.lower() not in SUFFIXES or main.size > limits.MAX_HEADER_BYTES:
        return Companions([], [])
    index = main.location.read()

    def existing(keys: str) -> list[Entry]:
        names = filter(_is_plain, dict.fromkeys(_values(index, keys)))
        return list(filter(None, ((folder / name).entry() for name in names)))

    return Companions(existing(f"{_VMS_PART}|{_VMS_HINTS}"), existing(_VMS_MACRO))


def staged_mirax(files: Sequence[Entry]) -> StagedFiles:
    """The .mrxs file is a preview that may show the label. OpenSlide needs only its name."""
    parts = files[1:] or companions_of(files[0]).scan
    index = _read(*_named([_MIRAX_INDEX], parts).values())
    if any("FLUOR" in kind for kind in _values(index, "SLIDE_TYPE")):
        raise faults.fluorescence()
    limits.check_tile_count(_largest(index, "IMAGENUMBER_X") * _largest(index, "IMAGENUMBER_Y"))
    width, height = _largest(index, "DIGITIZER_WIDTH"), _largest(index, "DIGITIZER_HEIGHT")
    limits.check_tile(width, height, 4 * width * height)
    named = _named(_values(index, _MIRAX_PART), parts)
    index = re.sub(_MIRAX_PICTURES, b"Unread", index)  # OpenSlide looks into those that it knows by name
    inside = {f"slide/{name}": part for name, part in named.items()}
    return StagedFiles({"slide.mrxs": b"", **inside, f"slide/{_MIRAX_INDEX}": index})


def staged_vms(files: Sequence[Entry]) -> StagedFiles:
    """Without the macro image, which shows the label."""
    index = re.sub(rf"(?m)^\s*{_VMS_MACRO}\s*=.*$".encode(), b"", _read(files[0]))
    parts = files[1:] or companions_of(files[0]).scan
    hints = {part.location.name: part for part in parts if part.location.name in _values(index, _VMS_HINTS)}
    return StagedFiles({"slide.vms": index, **hints, **_named(_values(index, _VMS_PART), parts)})


def _read(index: Entry) -> bytes:
    limits.check_header(index.size)
    return index.location.read()


def _values(index: bytes, keys: str) -> list[str]:
    text = index.decode(errors="surrogateescape")
    return re.findall(rf"(?m)^[ \t]*(?:{keys})[ \t]*=[ \t]*(.*?)\s*$", text)


def _largest(index: bytes, key: str) -> int:
    return max(map(int, _values(index, key)))


def _named(names: Sequence[str], parts: Sequence[Entry]) -> dict[str, Entry]:
    """Scanners write on Windows, where the case of a name does not matter."""
    found = {part.location.name.lower(): part for part in parts}
    if not names:
        raise faults.damaged("it names no files of pixels")
    if missing := [name for name in names if name.lower() not in found]:
        suffix = re.sub(r".*?(\.\w{1,4})?$", r"\1", missing[0], count=1)  # the name is text from the file
        raise UnreadableError(f"a {suffix} file of the slide is missing; copy all of its files and folders")
    return {name: found[name.lower()] for name in names}


def _is_plain(name: str) -> bool:
    """A part lies beside its index, which must not lead a reader anywhere else."""
    return name not in ("", ".", "..") and not re.search(r"[/\\\0]", name)
