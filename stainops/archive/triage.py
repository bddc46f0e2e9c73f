"""Deciding which files of an archive are slides.

`triage` sorts the files by their paths alone, and skips hidden files, documents and the companion files of
slides. `Recogniser` reads the headers of the files that are still in doubt, and caches the results between
runs so that an unchanged file is read only once.
"""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import astuple, replace
from enum import Enum
from typing import Any

from stainops.archive.names import MASK_ENDING
from stainops.digests import digest
from stainops.errors import StorageError, counted
from stainops.formats.recognition import SLIDE_SUFFIXES, FormatInfo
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
_MASK_FOLDERS = ("mask/", "masks/")
_VMS_TILE = re.compile(r"\(\d+,\d+\)$")

_BATCH = 1024  # This many reads are queued at a time.


class FileKind(Enum):
    """What a file's path says about it. The values of PACKED and ORPHAN are shown as the slide's fault."""

    SLIDE = "a slide, by its suffix"
    UNSURE = "to be recognised by content"
    PACKED = "it is a compressed copy of a slide; unpack it"
    ORPHAN = "it is part of a 3DHISTECH MIRAX slide, whose .mrxs file is missing"


def triage(paths: Collection[str]) -> Iterator[tuple[str, FileKind]]:
    """Yield the path and `FileKind` of each file that is or may be a slide, without reading any."""
    index = _PathIndex([path.lower() for path in paths])
    for path in paths:
        if kind := index.kind_of(path.lower()):
            yield path, kind
    if names := index.side_images:
        log.warning(
            "%d pictures, such as %r, are left out as the labels or overviews of slides", len(names), names[0]
        )
    if names := index.label_masks:
        log.warning(
            "%s; `stainops tiles --annotations` reads those",
            counted(names, "images", "[is|are] left out as [a label mask|label masks]"),
        )


class Recogniser:
    """A reader of file headers that caches the format of each file under one SOURCE.

    The cache is stored in DEST, so paths and DICOM UIDs are kept in it only as digests.
    """

    def __init__(self, source: Location, cache: MutableMapping[str, Any]) -> None:
        self._source, self._cache, self._source_digest = source, cache, digest(source.url)
        cached = cache.get(self._source_digest, {})
        self._cached: dict[str, list[Any]] = cached.get("files", {})
        self._id_instances = set(cached.get("leaders", ()))
        self._current: dict[str, list[Any]] = {}

    def recognise_files(self, files: Mapping[str, Entry]) -> dict[str, FormatInfo | StorageError | None]:
        """Return each file's format, None if it is no image, or the error from reading it."""
        paths = list(files)
        results = []
        for start in range(0, len(paths), _BATCH):
            batch = paths[start : start + _BATCH]
            results += self._source.each(lambda path: self._identify(digest(path), files[path]), batch)
        return dict(zip(paths, results, strict=True))

    def gave_slide_id(self, path: str) -> bool:
        """Return whether this DICOM instance gave its slide its ID in the last run."""
        return digest(path) in self._id_instances

    def update_cache(self, id_instances: Iterable[str]) -> None:
        """Replace the cached results with this run's, which drops the files that no longer exist.

        `id_instances` are the paths of the DICOM instances that give their slides their IDs.
        """
        if self._current:
            digests = sorted(map(digest, id_instances))
            self._cache[self._source_digest] = {"files": self._current, "leaders": digests}
        else:
            self._cache.pop(self._source_digest, None)

    def _identify(self, path_digest: str, entry: Entry) -> FormatInfo | StorageError | None:
        """Return a file's cached result, or read its header if its version has changed."""
        version, *fields = self._cached.get(path_digest, [None])
        cached = FormatInfo(*fields) if fields else None
        if version != entry.version:
            result = _read_header(entry)
            # A damaged level keeps its cached series, or the others would look like a new, coarser slide.
            was_level = cached is not None and cached.series and cached.is_volume
            if not was_level or (isinstance(result, FormatInfo) and result.series):
                if not isinstance(result, StorageError):
                    self._current[path_digest] = [entry.version, *(astuple(result) if result else ())]
                return result
        self._current[path_digest] = self._cached[path_digest]
        return cached


def split_suffix(path: str) -> tuple[str, str]:
    """Split a path into its stem and its last suffix. A name's leading dot starts no suffix."""
    dot = path.rfind(".")
    return (path[:dot], path[dot:]) if dot > path.rfind("/") + 1 else (path, "")


def is_hidden(path: str) -> bool:
    """Return whether a path has a part that starts with a dot, or is in a system folder."""
    return bool(_HIDDEN.search(path.lower()))


class _PathIndex:
    """An index of an archive's paths in lower case, which tells slides from their companion files."""

    def __init__(self, paths: list[str]) -> None:
        self.side_images: list[str] = []
        self.label_masks: list[str] = []
        self._slides = {path for path in paths if split_suffix(path)[1] in SLIDE_SUFFIXES}
        self._stems = {split_suffix(path)[0].removesuffix(".ome") for path in self._slides}
        named = [stem.rpartition("/") for stem in self._stems]
        self._names = {name for folder, slash, name in named if not (folder + slash).endswith(_MASK_FOLDERS)}
        self._mask_names = {name + MASK_ENDING for *_, name in named}
        self._mirax = _folders_holding(paths, _MIRAX_INDEX) | {f"{stem}/" for stem in self._stems_of(".mrxs")}
        self._zarr = _folders_holding(paths, *_ZARR_METADATA)
        self._vms = self._stems_of(".vms", ".vmu")
        vsi = (stem.rpartition("/") for stem in self._stems_of(".vsi"))
        # The data folders of Olympus slides are skipped whole, and so are the datasets that stainops wrote.
        self._skipped = {f"{folder}{slash}_{name}_/" for folder, slash, name in vsi}
        ledger = f"/{LEDGER_FOLDER}/"
        ledgers = {path[: path.rindex(ledger) + 1] for path in paths if ledger in path}
        datasets = _folders_holding(paths, "dataset.json")
        self._skipped |= datasets & ledgers
        if "" in datasets:  # SOURCE itself was once a DEST, and may also hold slides.
            self._skipped.add(f"{LEDGER_FOLDER}/")

    def kind_of(self, path: str) -> FileKind | None:
        """Return what a file's path says about whether it is a slide, or None if it is to be skipped."""
        stem, suffix = split_suffix(path)
        folder = path[: path.rfind("/") + 1]
        if is_hidden(path) or _is_under(self._skipped, folder) or self._is_companion(stem, suffix, folder):
            return None
        if self._is_label_mask(stem, suffix, folder):
            self.label_masks.append(path)
            return None
        if suffix in SLIDE_SUFFIXES:
            return FileKind.UNSURE if suffix in DICOM_SUFFIXES else FileKind.SLIDE
        if path == folder + _MIRAX_INDEX and f"{folder[:-1]}.mrxs" not in self._slides:
            return FileKind.ORPHAN
        if suffix in _OTHER_SUFFIXES:
            is_packed = suffix in _PACKED.split() and split_suffix(stem)[1] in SLIDE_SUFFIXES
            return FileKind.PACKED if is_packed and stem not in self._slides else None
        return None if _is_under(self._zarr, folder) else FileKind.UNSURE

    def _stems_of(self, *suffixes: str) -> set[str]:
        return {split_suffix(path)[0] for path in self._slides if path.endswith(suffixes)}

    def _is_label_mask(self, stem: str, suffix: str, folder: str) -> bool:
        """Return whether an image is named after a slide, with "_mask" or in a folder of masks."""
        name = stem.removeprefix(folder).removesuffix(".ome")
        is_named = name in self._mask_names or (folder.endswith(_MASK_FOLDERS) and name in self._names)
        return is_named and suffix in (*_PICTURE_SUFFIXES, ".tif", ".tiff")

    def _is_companion(self, stem: str, suffix: str, folder: str) -> bool:
        """Return whether a file is a part, label or overview of a slide beside it."""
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


def _folders_holding(paths: list[str], *names: str) -> set[str]:
    """Return the folders that hold a file of one of these names, as "a/b/", or "" for SOURCE itself."""
    split = (path.rpartition("/") for path in paths if path.endswith(names))
    return {folder + slash for folder, slash, name in split if name in names}


def _is_under(folders: set[str], folder: str) -> bool:
    """Return whether `folder` is one of `folders`, or is beneath one."""
    while folders and folder and folder not in folders:
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder in folders


def _read_header(entry: Entry) -> FormatInfo | StorageError | None:
    """Recognise a file from its header, with its DICOM series UID replaced by a digest."""
    try:
        recognised = recognise(entry) if entry.size else None
    except StorageError as error:
        return error
    if recognised and recognised.series:
        return replace(recognised, series=digest(recognised.series))
    return recognised
