"""Listing the slides under SOURCE.

Most slides are one file, known by its suffix or its header (see `triage`). MIRAX and VMS slides are given
their companion files, and DICOM instances are grouped into one slide for each series. A file or folder that
may hold a slide but cannot be used is listed with a fault, so that it is reported and does not stop the run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stainops.archive.names import escape_path, escape_undecodable, path_fault
from stainops.archive.sources import SlideSource
from stainops.archive.triage import DICOM_SUFFIXES, FileKind, Recogniser, is_hidden, split_suffix, triage
from stainops.errors import MissingError, SetupError, StorageError, counted
from stainops.formats.recognition import DICOM, OTHER_DICOM, SLIDE_SUFFIXES, FormatInfo
from stainops.formats.staging import MULTI_FILE_SUFFIXES, companions_of
from stainops.storage import Entry, Location

_WEB = ("http", "https")
_NO_LEVELS = "its DICOM series holds only a label or an overview; copy the rest of the series"
_DAMAGED_BASE = (
    "the full resolution of its DICOM series may be in {}, which cannot be read; "
    "copy that file again, or remove it"
)


def list_slides(
    source: Location, *, exclude: Location | None, header_cache: MutableMapping[str, Any]
) -> list[SlideSource]:
    """Return the slides under a folder or prefix, sorted by ID, or the one slide that `source` names.

    `exclude` is DEST. `header_cache` is JSON data that the caller keeps between runs, and is updated in
    place, so that no unchanged file is read twice and DICOM slides keep their IDs. Raises `SetupError` if
    there is no slide, and `StorageError` if SOURCE cannot be listed.
    """
    recogniser = Recogniser(source, header_cache)
    entry, access_error = None, None
    try:
        entry = source.entry()
    except StorageError as error:  # A policy that allows "prefix/*" denies access to "prefix" itself.
        access_error = error
    if entry and (slide := _single_slide(entry, recogniser)):
        return _with_parts([slide], source)
    files, unlistable = _files_under(source, exclude)
    if slides := [*_with_parts(_slides_among(files, recogniser), source), *unlistable]:
        return sorted(slides, key=attrgetter("id"))
    if files:
        raise SetupError(f"{source} holds no slides among its {counted(len(files), 'files')}; check the path")
    if entry and entry.size:
        raise SetupError(f"{source} is not a slide; give a slide, or a folder of slides")
    exists = source.is_local and Path(source.path).exists()
    state = "is empty" if exists else "does not exist" if source.is_local else "does not exist, or is empty"
    raise access_error or SetupError(f"{source} {state}, so there are no slides; check the path")


def _files_under(source: Location, exclude: Location | None) -> tuple[dict[str, Entry], list[SlideSource]]:
    """Return the files by their path under SOURCE, and a faulty slide for each unlistable folder."""
    if source.protocol in _WEB:  # HTTP cannot list a folder.
        return {}, []
    excluded = _dest_prefixes(exclude, source) if exclude else ()
    unlistable = []

    def record_unlistable(folder_path: str, error: OSError) -> None:
        folder = replace(source, path=folder_path)
        path = folder.path_under(source)
        if path and not f"{path}/".startswith(excluded) and not is_hidden(f"{path}/"):
            fault = f"it may hold slides, but stainops cannot list it: {error.strerror}"
            unlistable.append(_slide_source([path], {path: Entry(folder, 0, "unlisted")}, fault))

    try:
        found = ((entry.location.path_under(source), entry) for entry in source.entries(record_unlistable))
        return {path: entry for path, entry in found if path and not path.startswith(excluded)}, unlistable
    except MissingError as error:
        raise SetupError(str(error)) from None


def _dest_prefixes(dest: Location, source: Location) -> tuple[str, ...]:
    """Return the prefixes of DEST's paths under SOURCE, with and without symbolic links resolved."""
    real_dest, real_source = dest.resolved, source.resolved
    if real_dest == real_source and dest.shares_store_with(source):
        raise SetupError(f"SOURCE and DEST are both {source}; give DEST a folder of its own")
    return tuple(f"{path}/" for path in (dest.path_under(source), real_dest.path_under(real_source)) if path)


def _slides_among(files: Mapping[str, Entry], recogniser: Recogniser) -> list[SlideSource]:
    slides, unsure = [], {}
    for path, kind in triage(files):
        if kind is FileKind.UNSURE:
            unsure[path] = files[path]
        else:
            slides.append(_slide_source([path], files, None if kind is FileKind.SLIDE else kind.value))
    return [*slides, *_slides_by_content(unsure, recogniser)]


def _with_parts(slides: Sequence[SlideSource], source: Location) -> list[SlideSource]:
    """Give MIRAX and VMS slides their companion files, which then do not count as slides themselves."""

    def add_parts(slide: SlideSource) -> tuple[SlideSource, list[Entry]]:
        try:
            scan, labels = companions_of(slide.files[0])
        except StorageError as error:
            return replace(slide, fault=slide.fault or f"stainops {escape_undecodable(str(error))}"), []
        return replace(slide, files=(*slide.files, *scan)), [*scan, *labels]

    found = source.each(
        add_parts, (slide for slide in slides if slide.id.lower().endswith(MULTI_FILE_SUFFIXES))
    )
    taken = {file.location for slide, others in found for file in (slide.files[0], *others)}
    return [slide for slide, _ in found] + [slide for slide in slides if slide.files[0].location not in taken]


def _slides_by_content(files: Mapping[str, Entry], recogniser: Recogniser) -> Iterator[SlideSource]:
    """Yield the slides among files that their paths do not identify, grouping DICOM files by series."""
    instances, damaged = {}, []
    for path, result in recogniser.recognise_files(files).items():
        if isinstance(result, StorageError):
            if _has_slide_suffix(path) or not isinstance(result, MissingError):
                damaged.append(path)
                fault = f"it may be a slide, but stainops {escape_undecodable(str(result))}"
                yield _slide_source([path], files, fault)
        elif result and result.format == DICOM and result.series:
            instances[path] = result
        elif result.format != OTHER_DICOM if result else _has_slide_suffix(path):
            if not result or result.format == DICOM:
                damaged.append(path)
            yield _slide_source([path], files)
    pyramids = list(_group_series(instances, recogniser.gave_slide_id))
    recogniser.update_cache(levels[0] for levels in pyramids)
    lost = _damaged_base_levels(pyramids, instances, damaged, lambda path: files[path].size)
    for levels, base in zip(pyramids, lost, strict=True):
        yield _slide_source(levels, files, base and _DAMAGED_BASE.format(escape_path(base)))
    yield from (_slide_source([path], files, _NO_LEVELS) for path in _series_without_levels(instances))


def _single_slide(file: Entry, recogniser: Recogniser) -> SlideSource | None:
    """Return the slide that the user named, even if hidden or oddly suffixed, or None if it is none."""
    name = unquote(file.location.name) if file.location.protocol in _WEB else file.location.name
    files = {name: file}
    if _has_slide_suffix(name) and not name.lower().endswith(DICOM_SUFFIXES):
        return _slide_source([name], files)
    result = recogniser.recognise_files(files)[name]
    if isinstance(result, StorageError):
        raise result
    if result and result.format == DICOM and result.is_volume and file.location.protocol not in _WEB:
        files |= _files_beside(file)
    slides = list(_slides_by_content(files, recogniser))
    return next((slide for slide in slides if file in slide.files), None)


def _files_beside(file: Entry) -> dict[str, Entry]:
    """Return the files in the same folder that may belong to this file's DICOM series.

    The result is empty if the folder cannot be listed, as when only the file itself may be read.
    """
    folder = file.location.parent
    with suppress(StorageError):
        files = {entry.location.name: entry for entry in folder.entries(deep=False)}
        return {name: files[name] for name, kind in triage(files) if kind is FileKind.UNSURE}
    return {}


def _slide_source(paths: Sequence[str], files: Mapping[str, Entry], fault: str | None = None) -> SlideSource:
    """Return the slide that consists of the files at `paths`. The first of them gives its ID."""
    path = paths[0]
    return SlideSource(escape_path(path), tuple(map(files.__getitem__, paths)), path_fault(path) or fault)


def _has_slide_suffix(path: str) -> bool:
    return split_suffix(path)[1].lower() in SLIDE_SUFFIXES


def _group_series(instances: Mapping[str, FormatInfo], gave_id: Callable[[str], bool]) -> Iterator[list[str]]:
    """Yield the paths of each DICOM slide's pyramid levels, starting with the one that gives its ID.

    That is the widest instance, unless another gave the ID before and still exists.
    """
    levels = sorted(path for path, recognised in instances.items() if recognised.is_volume)
    for paths in _group_by(levels, lambda path: instances[path].series):
        # A series may be spread over folders, but a level found in two of them is part of a copy.
        places = {(instances[path].width, _folder(path)) for path in paths}
        is_copied = len(places) > len({width for width, _ in places})
        for slide in _group_by(paths, _folder) if is_copied else [paths]:
            yield sorted(slide, key=lambda path: (not gave_id(path), -instances[path].width))


def _series_without_levels(instances: Mapping[str, FormatInfo]) -> Iterator[str]:
    """Yield one path for each series that has only labels and overviews, and no slide in its folder."""
    levels = [path for path, recognised in instances.items() if recognised.is_volume]
    series, folders = {instances[path].series for path in levels}, set(map(_folder, levels))
    alone = sorted(
        path for path in instances if instances[path].series not in series and _folder(path) not in folders
    )
    return (paths[0] for paths in _group_by(alone, lambda path: instances[path].series))


def _damaged_base_levels(
    slides: Sequence[Sequence[str]],
    instances: Mapping[str, FormatInfo],
    damaged: Iterable[str],
    size_of: Callable[[str], int],
) -> Iterator[str | None]:
    """Yield for each DICOM slide the damaged file beside it that may be its full resolution, or None.

    A damaged file no longer shows its series, so this is inferred from the levels that are left.
    """
    largest = {_folder(path): path for path in sorted(damaged, key=lambda path: (size_of(path), path))}
    neighbours = Counter(folder for levels in slides for folder in set(map(_folder, levels)))
    for levels in slides:
        finest = max(levels, key=lambda path: instances[path].width)
        suspect = next((largest[folder] for folder in map(_folder, levels) if folder in largest), None)
        if suspect is None or instances[finest].is_resampled:
            yield suspect
        elif any(instances[path].is_resampled for path in levels) or neighbours[_folder(suspect)] > 1:
            yield None
        else:  # If no level is marked as resampled, the marks do not show which is the original.
            yield suspect if len(levels) > 1 or size_of(suspect) > size_of(finest) else None


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def _group_by(paths: Iterable[str], group_of: Callable[[str], str | None]) -> list[list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[group_of(path)].append(path)
    return list(groups.values())
