"""Which of a dataset's slides each listed file is, whatever has been touched, renamed or moved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from stainops.archive.content import Content
from stainops.archive.identity import Identity
from stainops.archive.listing import ListedSlide
from stainops.errors import SetupError, StorageError
from stainops.storage import Location, concurrently


@dataclass
class Traces:
    """Each is by the ID in the listing."""

    known_as: dict[str, str] = field(default_factory=dict)
    """The ID that the dataset has the same content under."""
    contents: dict[str, Content] = field(default_factory=dict)
    """Of the files that had to be looked into."""
    faults: dict[str, str] = field(default_factory=dict)


def trace(
    slides: Sequence[ListedSlide], known: Mapping[str, Identity], source: Location, moved_from: str | None
) -> Traces:
    """A file is read only if it is not as the dataset last saw it, and has the size of a missing slide."""
    traces = Traces(faults={slide.id: slide.fault for slide in slides if slide.fault})
    sound = [slide for slide in slides if not slide.fault]
    traces.known_as = {slide.id: slide.id for slide in sound if _is_untouched(slide, known.get(slide.id))}
    missing = {slide_id: one for slide_id, one in known.items() if slide_id not in traces.known_as}
    sizes = {one.source_size for one in missing.values()}

    def look_into(slide: ListedSlide) -> None:
        try:
            traces.contents[slide.id] = _content(slide, missing.get(slide.id))
        except StorageError as error:
            traces.faults[slide.id] = str(error)

    concurrently(look_into, [one for one in sound if one.id not in traces.known_as and one.size in sizes])
    read = [slide for slide in sound if slide.id in traces.contents]
    for slide in read:
        if (namesake := missing.get(slide.id)) and _is_same(slide, traces.contents[slide.id], namesake):
            traces.known_as[slide.id] = missing.pop(slide.id).slide_id

    for slide in sound:
        namesake = missing.get(slide.id)
        if namesake and not _is_replaced_by(slide, namesake, moved_from):
            traces.faults.setdefault(slide.id, _taken(namesake, slide))

    by_digest = defaultdict(list)
    for one in missing.values():
        if one.slide_id not in traces.faults:
            by_digest[one.source_digest].append(one)
    for slide in read:
        if slide.id not in traces.known_as and slide.id not in traces.faults:
            content = traces.contents[slide.id]
            alike = by_digest[content.source_digest]
            alike.sort(key=lambda one: _name(one.slide_id) != _name(slide.id))
            for one in alike:
                if _is_same(slide, content, one) and _has_left(one, source, moved_from):
                    traces.known_as[slide.id] = one.slide_id
                    alike.remove(one)
                    break
    return traces


def _content(slide: ListedSlide, namesake: Identity | None) -> Content:
    """A bucket's own checksum spares the reads, which an object in cold storage would refuse."""
    checksum = slide.files[0].checksum() if len(slide.files) == 1 and not slide.location.is_local else None
    if namesake and checksum and checksum == namesake.source_checksum:
        return Content.part_of(namesake)
    return slide.content()


def _is_untouched(slide: ListedSlide, known: Identity | None) -> bool:
    return known is not None and _is_at(slide, known) and known.source_version == slide.version


def _is_at(slide: ListedSlide, known: Identity) -> bool:
    return known.source == slide.url and known.is_on(slide.endpoint)


def _is_same(slide: ListedSlide, content: Content, known: Identity) -> bool:
    """Samples alone would miss an edit, so they vouch only for a file that has gone elsewhere."""
    return known.has_content_of(content) and (known.is_thorough or not _is_at(slide, known))


def _is_replaced_by(slide: ListedSlide, known: Identity, moved_from: str | None) -> bool:
    return _is_at(slide, known) or known.source in (moved_from, f"{moved_from}/{slide.id}")


def _has_left(known: Identity, source: Location, moved_from: str | None) -> bool:
    """Under SOURCE, the listing has told. No store is asked but SOURCE's own and the local disk."""
    if known.is_from(source, moved_from):
        return True
    with suppress(StorageError, SetupError):
        place = Location.parse(known.source)
        is_near = place.is_local or (place.shares_store_with(source) and known.is_on(source.endpoint))
        return is_near and place.entry() is None
    return False


def _taken(owner: Identity, newcomer: ListedSlide) -> str:
    theirs, ours = (
        f"{url} at {endpoint}" if endpoint else url
        for url, endpoint in [(owner.source, owner.source_endpoint), (newcomer.url, newcomer.endpoint)]
    )
    return f"its ID belongs to {theirs}, not to {ours}; use another DEST, or --moved-from if it replaces that"


def _name(slide_id: str) -> str:
    return slide_id.rpartition("/")[2]
