"""The slides under SOURCE.

DICOM instances, gathered into slides.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stainops.archive.names import fault_of, printable, storable
from stainops.archive.sources import SlideSource
from stainops.archive.triage import DICOM_SUFFIXES, FileKind, Recogniser, is_hidden, split_suffix, triage
from stainops.errors import MissingError, SetupError, StorageError
from stainops.formats.recognition import DICOM, OTHER_DICOM, SLIDE_SUFFIXES, Recognised
from stainops.formats.staging import SUFFIXES, companions_of
from stainops.storage import Entry, Location

_WEB = ("http", "https")
_NO_LEVELS = "its DICOM series holds only a label or an overview; copy the rest of the series"
_LOST_BASE = (
    "the full resolution of its DICOM series may be in {}, which cannot be read; "
    "copy that file again, or remove it"
)


def list_slides(
    source: Location, *, exclude: Location | None, memo: MutableMapping[str, Any]
) -> list[SlideSource]:
    """Every slide under a folder or prefix, or the one slide that `source` is, sorted by ID.

    `exclude` is DEST. `memo` is JSON that the caller keeps between runs, so that no unchanged file is
    read twice and DICOM slides keep their IDs. Raises `SetupError` if there is no slide, and
    `StorageError` if SOURCE cannot be listed.
    """
    recogniser = Recogniser(source, memo)
    named, refusal = None, None
    try:
        named = source.entry()
    except StorageError as error:  # a policy that opens "prefix/*" refuses a look at "prefix" itself
        refusal = error
    if named and (slide := _single_slide(named, recogniser)):
        return _with_parts([slide], source)
    files, closed = _files_under(source, exclude)
    if slides := [*_with_parts(_slides_among(files, recogniser), source), *closed]:
        return sorted(slides, key=attrgetter("id"))
    if files:
        raise SetupError(f"{source} holds no slides among its {len(files):,} files; check the path")
    if named and named.size:
        raise SetupError(f"{source} is not a slide; give a slide, or a folder of slides")
    exists = source.is_local and Path(source.path).exists()
    state = "is empty" if exists else "does not exist" if source.is_local else "does not exist, or is empty"
    raise refusal or SetupError(f"{source} {state}, so there are no slides; check the path")


def _files_under(source: Location, exclude: Location | None) -> tuple[dict[str, Entry], list[SlideSource]]:
    """The files by key, and as a failed slide, each subfolder that cannot be listed."""
    if source.protocol in _WEB:  # which has no listings
        return {}, []
    excluded = _prefixes_of(exclude, source) if exclude else ()
    closed = []

    def fail_alone(path: str, error: OSError) -> None:
        folder = replace(source, path=path)
        key = folder.key_under(source)
        if key and not f"{key}/".startswith(excluded) and not is_hidden(f"{key}/"):
            fault = f"it may hold slides, but stainops cannot list it: {error.strerror}"
            closed.append(_listed([key], {key: Entry(folder, 0, "unlisted")}, fault))

    try:
        found = ((entry.location.key_under(source), entry) for entry in source.entries(fail_alone))
        return {key: entry for key, entry in found if key and not key.startswith(excluded)}, closed
    except MissingError as error:
        raise SetupError(str(error)) from None


def _prefixes_of(dest: Location, source: Location) -> tuple[str, ...]:
    """How the keys of DEST's files begin, whether or not links lead to either folder."""
    real_dest, real_source = dest.resolved, source.resolved
    if real_dest == real_source and dest.shares_store_with(source):
        raise SetupError(f"SOURCE and DEST are both {source}; give DEST a folder of its own")
    return tuple(f"{key}/" for key in (dest.key_under(source), real_dest.key_under(real_source)) if key)


def _slides_among(files: Mapping[str, Entry], recogniser: Recogniser) -> list[SlideSource]:
    slides, unsure = [], {}
    for key, kind in triage(files):
        if kind is FileKind.UNSURE:
            unsure[key] = files[key]
        else:
            slides.append(_listed([key], files, None if kind is FileKind.SLIDE else kind.value))
    return [*slides, *_by_content(unsure, recogniser)]


def _with_parts(slides: Sequence[SlideSource], source: Location) -> list[SlideSource]:
    """Give MIRAX and VMS slides their other files, none of which is a slide of its own."""

    def completed(slide: SlideSource) -> tuple[SlideSource, list[Entry]]:
        try:
            scan, labels = companions_of(slide.files[0])
        except StorageError as error:
            return replace(slide, fault=slide.fault or f"stainops {storable(str(error))}"), []
        return replace(slide, files=(*slide.files, *scan)), [*scan, *labels]

    found = source.each(completed, (slide for slide in slides if slide.id.lower().endswith(SUFFIXES)))
    taken = {file.location for slide, others in found for file in (slide.files[0], *others)}
    return [slide for slide, _ in found] + [slide for slide in slides if slide.files[0].location not in taken]


def _by_content(files: Mapping[str, Entry], recogniser: Recogniser) -> Iterator[SlideSource]:
    instances, damaged = {}, []
    for key, answer in recogniser.of(files).items():
        if isinstance(answer, StorageError):
            if _has_slide_suffix(key) or not isinstance(answer, MissingError):
                damaged.append(key)
                yield _listed([key], files, f"it may be a slide, but stainops {storable(str(answer))}")
        elif answer and answer.format == DICOM and answer.series:
            instances[key] = answer
        elif answer.format != OTHER_DICOM if answer else _has_slide_suffix(key):
            if not answer or answer.format == DICOM:
                damaged.append(key)
            yield _listed([key], files)
    pyramids = list(gather(instances, recogniser.led_a_series))
    recogniser.remember(levels[0] for levels in pyramids)
    lost = lost_bases(pyramids, instances, damaged, lambda key: files[key].size)
    for levels, base in zip(pyramids, lost, strict=True):
        yield _listed(levels, files, base and _LOST_BASE.format(printable(base)))
    yield from (_listed([key], files, _NO_LEVELS) for key in without_levels(instances))


def _single_slide(file: Entry, recogniser: Recogniser) -> SlideSource | None:
    """The slide that the user named, however hidden or oddly suffixed; None if the file is no slide."""
    name = unquote(file.location.name) if file.location.protocol in _WEB else file.location.name
    files = {name: file}
    if _has_slide_suffix(name) and not name.lower().endswith(DICOM_SUFFIXES):
        return _listed([name], files)
    answer = recogniser.of(files)[name]
    if isinstance(answer, StorageError):
        raise answer
    if answer and answer.format == DICOM and answer.is_volume and file.location.protocol not in _WEB:
        files |= _files_beside(file)
    slides = list(_by_content(files, recogniser))
    return next((slide for slide in slides if file in slide.files), None)


def _files_beside(file: Entry) -> dict[str, Entry]:
    """Those that may be the rest of its DICOM series; none if only the file itself may be read."""
    folder = file.location.parent
    with suppress(StorageError):
        files = {entry.location.name: entry for entry in folder.entries(deep=False)}
        return {name: files[name] for name, kind in triage(files) if kind is FileKind.UNSURE}
    return {}


def _listed(members: Sequence[str], files: Mapping[str, Entry], fault: str | None = None) -> SlideSource:
    key = members[0]
    return SlideSource(printable(key), tuple(map(files.__getitem__, members)), fault_of(key) or fault)


def _has_slide_suffix(key: str) -> bool:
    return split_suffix(key)[1].lower() in SLIDE_SUFFIXES


def gather(instances: Mapping[str, Recognised], led_before: Callable[[str], bool]) -> Iterator[list[str]]:
    """The keys of each slide's pyramid levels. The first leads: it gives the slide its ID.

    That is the widest instance, unless another already leads, which it then does for as long as it exists.
    """
    levels = sorted(key for key, recognised in instances.items() if recognised.is_volume)
    for keys in _grouped(levels, lambda key: instances[key].series):
        # A series may be spread over folders, but a level found in two of them is part of a copy.
        places = {(instances[key].width, _folder(key)) for key in keys}
        is_copied = len(places) > len({width for width, _ in places})
        for slide in _grouped(keys, _folder) if is_copied else [keys]:
            yield sorted(slide, key=lambda key: (not led_before(key), -instances[key].width))


def without_levels(instances: Mapping[str, Recognised]) -> Iterator[str]:
    """One key for each series that is only labels and overviews, unless a slide lies beside them."""
    levels = [key for key, recognised in instances.items() if recognised.is_volume]
    series, folders = {instances[key].series for key in levels}, set(map(_folder, levels))
    alone = sorted(
        key for key in instances if instances[key].series not in series and _folder(key) not in folders
    )
    return (keys[0] for keys in _grouped(alone, lambda key: instances[key].series))


def lost_bases(
    slides: Sequence[Sequence[str]],
    instances: Mapping[str, Recognised],
    damaged: Iterable[str],
    size_of: Callable[[str], int],
) -> Iterator[str | None]:
    """For each slide, a damaged file beside it that may be its full resolution, if there is one.

    Such a file no longer shows its series, so the evidence is in the levels that are left.
    """
    largest = {_folder(key): key for key in sorted(damaged, key=lambda key: (size_of(key), key))}
    neighbours = Counter(folder for levels in slides for folder in set(map(_folder, levels)))
    for levels in slides:
        finest = max(levels, key=lambda key: instances[key].width)
        suspect = next((largest[folder] for folder in map(_folder, levels) if folder in largest), None)
        if suspect is None or instances[finest].is_resampled:
            yield suspect
        elif any(instances[key].is_resampled for key in levels) or neighbours[_folder(suspect)] > 1:
            yield None
        else:  # A pyramid that marks no level as resampled vouches for none.
            yield suspect if len(levels) > 1 or size_of(suspect) > size_of(finest) else None


def _folder(key: str) -> str:
    return key.rpartition("/")[0]


def _grouped(keys: Iterable[str], group_of: Callable[[str], str | None]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[group_of(key)].append(key)
    return list(groups.values())
