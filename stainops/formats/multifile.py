"""MIRAX, VMS and VMU: slides of several files, which an INI file names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from stainops.errors import UnreadableError
from stainops.formats import faults, limits
from stainops.formats.staging import StagedFiles
from stainops.storage import Entry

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
