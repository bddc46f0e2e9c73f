"""Which of a dataset's slides each listed file is, whatever has been touched, renamed or moved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from stainops.archive.identity import Content, Identity
from stainops.archive.sources import SlideSource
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
    left_behind: list[str] = field(default_factory=list)
    """Not listed: the slides that had left the archive before it moved to SOURCE."""


def trace(
    slides: Sequence[SlideSource], known: Mapping[str, Identity], source: Location, moved_from: str | None
) -> Traces:
    """A file is read only if it is not as the dataset last saw it, and has the size of a missing slide."""
    traces = Traces(faults={slide.id: slide.fault for slide in slides if slide.fault})
    sound = [slide for slide in slides if not slide.fault]
    traces.known_as = {slide.id: slide.id for slide in sound if _is_untouched(slide, known.get(slide.id))}
    missing = {slide_id: one for slide_id, one in known.items() if slide_id not in traces.known_as}
    sizes = {one.source_size for one in missing.values()}

    def look_into(slide: SlideSource) -> None:
        try:
            traces.contents[slide.id] = _content(slide, missing.get(slide.id))
        except StorageError as error:
            traces.faults[slide.id] = str(error)

    concurrently(look_into, [one for one in sound if one.id not in traces.known_as and one.size in sizes])
    read = [slide for slide in sound if slide.id in traces.contents]
    for slide in read:
        if (namesake := missing.get(slide.id)) and _is_same(slide, traces.contents[slide.id], namesake):
            traces.known_as[slide.id] = missing.pop(slide.id).slide_id

    # An unreadable file may still be the slide whose name it has.
    sought = [one for one in missing.values() if one.slide_id not in traces.faults]
    strangers = [slide for slide in read if slide.id not in traces.known_as]
    traces.known_as |= _renamed(strangers, traces.contents, sought, source, moved_from)
    _refuse_taken_names(traces, sound, missing, moved_from)
    if slides and slides[0].location != source:  # one file is no archive
        traces.left_behind = _left_behind(traces, known, source, moved_from)
    return traces


def _left_behind(
    traces: Traces, known: Mapping[str, Identity], source: Location, moved_from: str | None
) -> list[str]:
    """Where slides have come to SOURCE under the same IDs, their archive has moved."""
    come = (known[i] for i, known_as in traces.known_as.items() if i == known_as)
    homes = {_home(one) for one in come if not one.is_from(source, None)}
    seen = {*traces.known_as.values(), *traces.faults}
    others = [one for one in known.values() if homes and one.slide_id not in seen and _home(one) in homes]
    have_left = concurrently(lambda one: _has_left(one, source, moved_from), others)
    return [one.slide_id for one, has_left in zip(others, have_left, strict=True) if has_left]


def _renamed(
    slides: Sequence[SlideSource],
    contents: Mapping[str, Content],
    sought: Sequence[Identity],
    source: Location,
    moved_from: str | None,
) -> dict[str, str]:
    """Each sought slide goes to one file at most. Among copies, a file takes the one of its own name."""
    known_as, by_digest = {}, defaultdict(list)
    for one in sought:
        by_digest[one.source_digest].append(one)
    for slide in slides:
        alike = by_digest[contents[slide.id].source_digest]
        alike.sort(key=lambda one: _name(one.slide_id) != _name(slide.id))
        for one in alike:
            if _is_same(slide, contents[slide.id], one) and _has_left(one, source, moved_from):
                known_as[slide.id] = one.slide_id
                alike.remove(one)
                break
    return known_as


def _refuse_taken_names(
    traces: Traces, slides: Sequence[SlideSource], missing: Mapping[str, Identity], moved_from: str | None
) -> None:
    """A name is free if its owner is renamed. A rename that is refused frees none, which may refuse more."""
    claims = {
        slide.id: _taken(owner, slide)
        for slide in slides
        if (owner := missing.get(slide.id)) and not _is_replaced_by(slide, owner, moved_from)
    }
    while refused := claims.keys() - traces.faults.keys() - set(traces.known_as.values()):
        for slide_id in refused:
            traces.faults[slide_id] = claims[slide_id]
            traces.known_as.pop(slide_id, None)


def _content(slide: SlideSource, namesake: Identity | None) -> Content:
    """A bucket's own checksum spares the reads, which an object in cold storage would refuse."""
    checksum = slide.files[0].checksum() if len(slide.files) == 1 and not slide.location.is_local else None
    if namesake and checksum and checksum == namesake.source_checksum:
        return Content.part_of(namesake)
    return slide.content()


def _is_untouched(slide: SlideSource, known: Identity | None) -> bool:
    if known is None or not _is_at(slide, known):
        return False
    return known.source_version == slide.version and known.source_placement in (None, slide.placement)


def _is_at(slide: SlideSource, known: Identity) -> bool:
    return known.source == slide.url and known.is_on(slide.endpoint)


def _is_same(slide: SlideSource, content: Content, known: Identity) -> bool:
    """Samples alone would miss an edit, so they vouch only for a file that has gone elsewhere."""
    return known.has_content_of(content) and (known.covers_whole_file or not _is_at(slide, known))


def _is_replaced_by(slide: SlideSource, known: Identity, moved_from: str | None) -> bool:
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


def _taken(owner: Identity, newcomer: SlideSource) -> str:
    theirs, ours = (
        f"{url} at {endpoint}" if endpoint else url
        for url, endpoint in [(owner.source, owner.source_endpoint), (newcomer.url, newcomer.endpoint)]
    )
    return f"its ID belongs to {theirs}, not to {ours}; use another DEST, or --moved-from if it replaces that"


def _home(known: Identity) -> tuple[str, str | None]:
    """The SOURCE that it was listed under."""
    return known.source.removesuffix(known.slide_id), known.source_endpoint


def _name(slide_id: str) -> str:
    return slide_id.rpartition("/")[2]
