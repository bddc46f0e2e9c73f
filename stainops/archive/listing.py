"""The slides under SOURCE."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stainops.archive import series
from stainops.archive.content import Content, digest
from stainops.archive.memo import Recogniser
from stainops.archive.patch_list import PatchList
from stainops.archive.slide_ids import fault_of, printable
from stainops.archive.triage import DICOM_SUFFIXES, FileKind, is_hidden, split_suffix, triage
from stainops.errors import MissingError, SetupError, StorageError
from stainops.formats import multifile
from stainops.formats.recognition import DICOM, OTHER_DICOM, SLIDE_SUFFIXES
from stainops.formats.slide import Slide
from stainops.slides.opening import open_slide
from stainops.storage import Entry, Location

_WEB = ("http", "https")
_NO_LEVELS = "its DICOM series holds only a label or an overview; copy the rest of the series"
_LOST_BASE = (
    "the full resolution of its DICOM series may be in {}, which cannot be read; "
    "copy that file again, or remove it"
)


@dataclass(frozen=True, slots=True)
class ListedSlide:
    """A slide as the listing shows it."""

    id: str
    """The path under SOURCE. Only if there is no `fault` is it safe to name an output after."""
    files: tuple[Entry, ...]
    """One file, the levels of a DICOM series, or a main file and its parts. The first gives the ID."""
    fault: str | None = None
    """Why the slide cannot be processed, where the listing already shows it."""
    patches: PatchList | None = field(default=None, kw_only=True)

    @property
    def location(self) -> Location:
        return self.files[0].location

    @property
    def url(self) -> str:
        return _storable(self.location.url)

    @property
    def endpoint(self) -> str | None:
        return self.location.endpoint

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def version(self) -> str:
        """Changes whenever one of the files does, arrives or leaves."""
        if len(self.files) == 1:
            return self.files[0].version
        return digest(" ".join(sorted(file.version for file in self.files)))

    @property
    def placement(self) -> str | None:
        """Changes when a file is renamed, or another of the same version is put in its place."""
        places = sorted(f"{file.location.name} {file.ctime}" for file in self.files)
        return None if self.patches else digest(" ".join(places))

    def content(self) -> Content:
        return Content.of_files(self.files)

    def open(self, mpp: float | None = None) -> Slide:
        return open_slide(self.files, mpp)


def list_slides(
    source: Location, *, exclude: Location | None, memo: MutableMapping[str, Any]
) -> list[ListedSlide]:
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


def _files_under(source: Location, exclude: Location | None) -> tuple[dict[str, Entry], list[ListedSlide]]:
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


def _slides_among(files: Mapping[str, Entry], recogniser: Recogniser) -> list[ListedSlide]:
    slides, unsure = [], {}
    for key, kind in triage(files):
        if kind is FileKind.UNSURE:
            unsure[key] = files[key]
        else:
            slides.append(_listed([key], files, None if kind is FileKind.SLIDE else kind.value))
    return [*slides, *_by_content(unsure, recogniser)]


def _with_parts(slides: Sequence[ListedSlide], source: Location) -> list[ListedSlide]:
    """Give MIRAX and VMS slides their other files, none of which is a slide of its own."""

    def completed(slide: ListedSlide) -> tuple[ListedSlide, list[Entry]]:
        try:
            scan, labels = multifile.companions_of(slide.files[0])
        except StorageError as error:
            return replace(slide, fault=slide.fault or f"stainops {_storable(str(error))}"), []
        return replace(slide, files=(*slide.files, *scan)), [*scan, *labels]

    found = source.each(
        completed, (slide for slide in slides if slide.id.lower().endswith(multifile.SUFFIXES))
    )
    taken = {file.location for slide, others in found for file in (slide.files[0], *others)}
    return [slide for slide, _ in found] + [slide for slide in slides if slide.files[0].location not in taken]


def _by_content(files: Mapping[str, Entry], recogniser: Recogniser) -> Iterator[ListedSlide]:
    instances, damaged = {}, []
    for key, answer in recogniser.of(files).items():
        if isinstance(answer, StorageError):
            if _has_slide_suffix(key) or not isinstance(answer, MissingError):
                damaged.append(key)
                yield _listed([key], files, f"it may be a slide, but stainops {_storable(str(answer))}")
        elif answer and answer.format == DICOM and answer.series:
            instances[key] = answer
        elif answer.format != OTHER_DICOM if answer else _has_slide_suffix(key):
            if not answer or answer.format == DICOM:
                damaged.append(key)
            yield _listed([key], files)
    pyramids = list(series.gather(instances, recogniser.led_a_series))
    recogniser.remember(levels[0] for levels in pyramids)
    lost = series.lost_bases(pyramids, instances, damaged, lambda key: files[key].size)
    for levels, base in zip(pyramids, lost, strict=True):
        yield _listed(levels, files, base and _LOST_BASE.format(printable(base)))
    yield from (_listed([key], files, _NO_LEVELS) for key in series.without_levels(instances))


def _single_slide(file: Entry, recogniser: Recogniser) -> ListedSlide | None:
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


def _listed(members: Sequence[str], files: Mapping[str, Entry], fault: str | None = None) -> ListedSlide:
    key = members[0]
    return ListedSlide(printable(key), tuple(map(files.__getitem__, members)), fault_of(key) or fault)


def _has_slide_suffix(key: str) -> bool:
    return split_suffix(key)[1].lower() in SLIDE_SUFFIXES


def _storable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
