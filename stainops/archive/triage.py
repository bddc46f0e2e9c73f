"""What the names in a listing say about each file, before any is read.

What files turned out to hold, remembered between runs so that an unchanged file is read once.
"""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import astuple, replace
from enum import Enum
from typing import Any

from stainops.digests import digest
from stainops.errors import StorageError
from stainops.formats.recognition import SLIDE_SUFFIXES, Recognised
from stainops.settings import LEDGER_FOLDER
from stainops.slides.opening import recognise
from stainops.storage import Entry, Location

log = logging.getLogger(__name__)

DICOM_SUFFIXES = (".dcm", ".dicom")

_PACKED = ".zip .gz .bz2 .xz .zst .7z .rar .tar .tgz"
_TABLES = ".csv .tsv .xls .xlsx .ods .parquet .db .sqlite"
_DOCUMENTS = ".txt .md .pdf .doc .docx .ppt .pptx .rtf .html .htm .log .md5 .sha1 .sha256 .lnk"
_ANNOTATIONS = ".xml .json .jsonl .geojson .ndpa .qpdata .qpproj .annotations .ini .yaml .yml .toml .opt"
_ANALYSES = ".py .ipynb .r .sh .h5 .npy .npz .pt .pth .pkl .mat"
_UNFINISHED = ".part .partial .filepart .crdownload .download .tmp"
_OTHER_SUFFIXES = frozenset(
    f"{_PACKED} {_TABLES} {_DOCUMENTS} {_ANNOTATIONS} {_ANALYSES} {_UNFINISHED}".split()
)
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_TRESTLE_PICTURES = (".full", ".focalplane", ".roi")

_SYSTEM_FOLDERS = r"__macosx|@eadir|[#@]recycle|[#~]snapshot|\$recycle\.bin|system volume information"
_HIDDEN = re.compile(rf"(^|/)(\.[^./\\]|({_SYSTEM_FOLDERS})/)")
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")
_MIRAX_INDEX = "slidedat.ini"
_SIDE_IMAGE = re.compile(r"(.+)[-_. ](label|macro|overview|preview|thumb|thumbnail|map\d*)")
_VMS_TILE = re.compile(r"\(\d+,\d+\)$")


class FileKind(Enum):
    SLIDE = "a slide, by its suffix"
    UNSURE = "to be recognised by content"
    PACKED = "it is a compressed copy of a slide; unpack it"
    ORPHAN = "it is part of a 3DHISTECH MIRAX slide, whose .mrxs file is missing"


def split_suffix(key: str) -> tuple[str, str]:
    dot = key.rfind(".")
    return (key[:dot], key[dot:]) if dot > key.rfind("/") + 1 else (key, "")


def is_hidden(key: str) -> bool:
    return bool(_HIDDEN.search(key.lower()))


def triage(keys: Collection[str]) -> Iterator[tuple[str, FileKind]]:
    """The keys that are or may be slides. The rest are passed over."""
    archive = _Archive([key.lower() for key in keys])
    for key in keys:
        if kind := archive.kind_of(key.lower()):
            yield key, kind
    if names := archive.side_images:
        log.warning(
            "%d pictures, such as %r, are left out as the labels or overviews of slides", len(names), names[0]
        )


class _Archive:
    """What stands beside a file, which tells a slide's companions from slides. All is in lower case."""

    def __init__(self, keys: list[str]) -> None:
        self.side_images: list[str] = []
        self._slides = {key for key in keys if split_suffix(key)[1] in SLIDE_SUFFIXES}
        self._stems = {split_suffix(key)[0].removesuffix(".ome") for key in self._slides}
        self._mirax = _folders_holding(keys, _MIRAX_INDEX) | {f"{stem}/" for stem in self._stems_of(".mrxs")}
        self._zarr = _folders_holding(keys, *_ZARR_METADATA)
        self._vms = self._stems_of(".vms", ".vmu")
        vsi = (stem.rpartition("/") for stem in self._stems_of(".vsi"))
        ledger = f"/{LEDGER_FOLDER}/"
        ledgers = {key[: key.rindex(ledger) + 1] for key in keys if ledger in key}
        self._closed = {f"{folder}{slash}_{name}_/" for folder, slash, name in vsi}
        datasets = _folders_holding(keys, "dataset.json")
        self._closed |= datasets & ledgers
        if "" in datasets:  # SOURCE itself was once a DEST, and may hold slides besides
            self._closed.add(f"{LEDGER_FOLDER}/")

    def kind_of(self, key: str) -> FileKind | None:
        stem, suffix = split_suffix(key)
        folder = key[: key.rfind("/") + 1]
        if is_hidden(key) or _lies_in(self._closed, folder) or self._is_companion(stem, suffix, folder):
            return None
        if suffix in SLIDE_SUFFIXES:
            return FileKind.UNSURE if suffix in DICOM_SUFFIXES else FileKind.SLIDE
        if key == folder + _MIRAX_INDEX and f"{folder[:-1]}.mrxs" not in self._slides:
            return FileKind.ORPHAN
        if suffix in _OTHER_SUFFIXES:
            is_packed = suffix in _PACKED.split() and split_suffix(stem)[1] in SLIDE_SUFFIXES
            return FileKind.PACKED if is_packed and stem not in self._slides else None
        return None if _lies_in(self._zarr, folder) else FileKind.UNSURE

    def _stems_of(self, *suffixes: str) -> set[str]:
        return {split_suffix(key)[0] for key in self._slides if key.endswith(suffixes)}

    def _is_companion(self, stem: str, suffix: str, folder: str) -> bool:
        if suffix == ".dat":
            return folder in self._mirax
        if suffix in (".jpg", ".ngr") and _VMS_TILE.sub("", stem) in self._vms:
            return True
        if suffix in _TRESTLE_PICTURES and stem in self._stems:
            return True
        # Labels and macro images show patients' names, and must not be taken for small slides.
        side = _SIDE_IMAGE.fullmatch(stem) if suffix in (*_PICTURE_SUFFIXES, ".tif", ".tiff") else None
        if is_side_image := side is not None and (side[1] in self._stems or side[1] in self._slides):
            self.side_images.append(stem + suffix)
        return is_side_image


def _folders_holding(keys: list[str], *names: str) -> set[str]:
    """Each ends in a slash, but for SOURCE itself, which is empty."""
    split = (key.rpartition("/") for key in keys if key.endswith(names))
    return {folder + slash for folder, slash, name in split if name in names}


def _lies_in(folders: set[str], folder: str) -> bool:
    while folders and folder and folder not in folders:
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder in folders


_BATCH = 1024  # reads queued at a time


class Recogniser:
    """One SOURCE's part of the memo. That is stored in DEST, so names and UIDs enter only as digests."""

    def __init__(self, source: Location, memo: MutableMapping[str, Any]) -> None:
        self._source, self._memo, self._name = source, memo, digest(source.url)
        earlier = memo.get(self._name, {})
        self._earlier: dict[str, list[Any]] = earlier.get("files", {})
        self._leaders = set(earlier.get("leaders", ()))
        self._current: dict[str, list[Any]] = {}

    def of(self, files: Mapping[str, Entry]) -> dict[str, Recognised | StorageError | None]:
        """What each file holds, or why that could not be found out."""
        keys = list(files)
        answers = []
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            answers += self._source.each(lambda key: self._identify(digest(key), files[key]), batch)
        return dict(zip(keys, answers, strict=True))

    def led_a_series(self, key: str) -> bool:
        """Whether this instance gave a DICOM slide its ID in the last run."""
        return digest(key) in self._leaders

    def remember(self, leaders: Iterable[str]) -> None:
        """Keep what this run saw, and so forget the files that have vanished."""
        if self._current:
            self._memo[self._name] = {"files": self._current, "leaders": sorted(map(digest, leaders))}
        else:
            self._memo.pop(self._name, None)

    def _identify(self, name: str, entry: Entry) -> Recognised | StorageError | None:
        version, *fields = self._earlier.get(name, [None])
        earlier = Recognised(*fields) if fields else None
        if version != entry.version:
            answer = _read(entry)
            # A level that has gone bad stays in its series, or the rest would pass for a new, coarser slide.
            was_level = earlier is not None and earlier.series and earlier.is_volume
            if not was_level or (isinstance(answer, Recognised) and answer.series):
                if not isinstance(answer, StorageError):
                    self._current[name] = [entry.version, *(astuple(answer) if answer else ())]
                return answer
        self._current[name] = self._earlier[name]
        return earlier


def _read(entry: Entry) -> Recognised | StorageError | None:
    try:
        recognised = recognise(entry) if entry.size else None
    except StorageError as error:
        return error
    if recognised and recognised.series:
        return replace(recognised, series=digest(recognised.series))
    return recognised
