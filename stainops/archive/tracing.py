"""Matching the files under SOURCE to the slides that a dataset already has.

A file that was touched, renamed or moved keeps its slide's record and outputs. Files are matched first by
location and version, then by content under the same ID, and last by content under another ID.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from stainops.archive.identity import Content, Identity
from stainops.archive.sources import SlideSource
from stainops.errors import SetupError, StorageError
from stainops.storage import Location, concurrently


@dataclass
class ListingMatch:
    """The result of matching a listing to a dataset. The dictionaries are keyed by the listed ID."""

    dataset_ids: dict[str, str] = field(default_factory=dict)
    """The ID under which the dataset already has each slide's content."""
    untouched: set[str] = field(default_factory=set)
    """The IDs of the slides whose files have the location, version and names that were recorded."""
    contents: dict[str, Content] = field(default_factory=dict)
    """The content digests of the slides whose files had to be read."""
    faults: dict[str, str] = field(default_factory=dict)
    """The reason why a slide cannot be processed, for each that cannot."""
    left_behind: list[str] = field(default_factory=list)
    """The IDs of slides that are not listed, because they left the archive before it moved to SOURCE."""
    moved_copies: dict[str, str] = field(default_factory=dict)
    """The ID of the original of each duplicate that is now the only file with their content."""


def match_listing(
    slides: Sequence[SlideSource],
    known: Mapping[str, Identity],
    source: Location,
    moved_from: str | None,
    originals: Mapping[str, str],
) -> ListingMatch:
    """Match the listed slides to the `known` slides of a dataset, which are keyed by ID.

    A file is read only if it has changed since the dataset saw it, and has the size of an unmatched slide.
    `originals` maps the ID of each known duplicate to that of its original.
    """
    matched = ListingMatch(faults={slide.id: slide.fault for slide in slides if slide.fault})
    valid = [slide for slide in slides if not slide.fault]
    matched.dataset_ids = {slide.id: slide.id for slide in valid if _is_untouched(slide, known.get(slide.id))}
    matched.untouched = set(matched.dataset_ids)
    missing = {slide_id: record for slide_id, record in known.items() if slide_id not in matched.dataset_ids}
    sizes = {record.source_size for record in missing.values()}

    def read_content(slide: SlideSource) -> None:
        try:
            matched.contents[slide.id] = _content(slide, missing.get(slide.id))
        except StorageError as error:
            matched.faults[slide.id] = str(error)

    changed = [slide for slide in valid if slide.id not in matched.dataset_ids]
    concurrently(read_content, [slide for slide in changed if slide.size in sizes])
    read = [slide for slide in changed if slide.id in matched.contents]
    for slide in read:
        if slide.id in missing and _has_same_content(slide, matched.contents[slide.id], missing[slide.id]):
            matched.dataset_ids[slide.id] = missing.pop(slide.id).slide_id

    # An unreadable file may still be the slide that has its ID, so no other file may match that slide.
    candidates = [record for record in missing.values() if record.slide_id not in matched.faults]
    unmatched = [slide for slide in read if slide.id not in matched.dataset_ids]
    matched.dataset_ids |= _find_renames(unmatched, matched.contents, candidates, source, moved_from)
    _refuse_taken_ids(matched, valid, missing, moved_from)
    _follow_copies(matched, known, originals, source, moved_from)
    if slides and slides[0].location != source:  # A SOURCE that is a single file cannot be a moved archive.
        matched.left_behind = _find_left_behind(matched, known, source, moved_from)
    return matched


def _follow_copies(
    matched: ListingMatch,
    known: Mapping[str, Identity],
    originals: Mapping[str, str],
    source: Location,
    moved_from: str | None,
) -> None:
    """Match the file of a duplicate to its original if that has left, as copying and deleting is a move."""
    present = {*matched.dataset_ids.values(), *matched.faults}
    for copy, original in originals.items():
        is_listed = matched.dataset_ids.get(copy) == copy
        if is_listed and original not in present and _has_left(known[original], source, moved_from):
            matched.dataset_ids[copy] = matched.moved_copies[copy] = original
            matched.contents[copy] = Content.part_of(known[copy])
            matched.untouched.discard(copy)
            present.add(original)


def _find_left_behind(
    matched: ListingMatch, known: Mapping[str, Identity], source: Location, moved_from: str | None
) -> list[str]:
    """Return the IDs of slides that were removed from an archive before it moved to SOURCE.

    An archive counts as moved if any of its slides is now under SOURCE with the same ID.
    """
    same_id = (
        known[i] for i, old_id in matched.dataset_ids.items() if i == old_id and i not in matched.untouched
    )
    old_roots = {_source_root(record) for record in same_id if not record.is_from(source, None)}
    seen = {*matched.dataset_ids.values(), *matched.faults}
    others = [
        record
        for record in known.values()
        if old_roots and record.slide_id not in seen and _source_root(record) in old_roots
    ]
    have_left = concurrently(lambda record: _has_left(record, source, moved_from), others)
    return [record.slide_id for record, has_left in zip(others, have_left, strict=True) if has_left]


def _find_renames(
    slides: Sequence[SlideSource],
    contents: Mapping[str, Content],
    candidates: Sequence[Identity],
    source: Location,
    moved_from: str | None,
) -> dict[str, str]:
    """Map the new ID of each renamed slide to its old ID, by comparing content.

    Each of `candidates` is matched to one file at most. Among identical copies, a file is matched to the one
    with the same file name.
    """
    dataset_ids, by_digest = {}, defaultdict(list)
    for record in candidates:
        by_digest[record.source_digest].append(record)
    for slide in slides:
        alike = by_digest[contents[slide.id].source_digest]
        alike.sort(key=lambda record: _file_name(record.slide_id) != _file_name(slide.id))
        for record in alike:
            if _has_same_content(slide, contents[slide.id], record) and _has_left(record, source, moved_from):
                dataset_ids[slide.id] = record.slide_id
                alike.remove(record)
                break
    return dataset_ids


def _refuse_taken_ids(
    matched: ListingMatch, slides: list[SlideSource], missing: Mapping[str, Identity], moved_from: str | None
) -> None:
    """Give a fault to each listed file whose ID belongs to a different slide of the dataset.

    An ID becomes free when its owner is renamed. A refused rename frees no ID, which can cause further
    refusals, so this repeats until there are no more.
    """
    conflicts = {
        slide.id: _taken_id_fault(owner, slide)
        for slide in slides
        if (owner := missing.get(slide.id)) and not _is_replaced_by(slide, owner, moved_from)
    }
    while refused := conflicts.keys() - matched.faults.keys() - set(matched.dataset_ids.values()):
        for slide_id in refused:
            matched.faults[slide_id] = conflicts[slide_id]
            matched.dataset_ids.pop(slide_id, None)


def _content(slide: SlideSource, known: Identity | None) -> Content:
    """Return a slide's content digests, reusing the stored ones if the bucket's checksum still matches.

    That avoids reading the file, which an object in cold storage would not allow.
    """
    checksum = slide.files[0].checksum() if len(slide.files) == 1 and not slide.location.is_local else None
    if known and checksum and checksum == known.source_checksum:
        return Content.part_of(known)
    return slide.content()


def _is_untouched(slide: SlideSource, known: Identity | None) -> bool:
    """Return whether the files have the same location, version and names as when they were recorded."""
    if known is None or not _is_at(slide, known):
        return False
    return known.source_version == slide.version and known.source_placement in (None, slide.placement)


def _is_at(slide: SlideSource, known: Identity) -> bool:
    """Return whether the listed slide is at the URL and endpoint that were recorded."""
    return known.source == slide.url and known.is_on(slide.endpoint)


def _has_same_content(slide: SlideSource, content: Content, known: Identity) -> bool:
    """Return whether the listed slide has the content that was recorded.

    A digest of samples could miss an edit in place, so alone it is trusted only for a file that has moved.
    """
    return known.has_content_of(content) and (known.covers_whole_file or not _is_at(slide, known))


def _is_replaced_by(slide: SlideSource, known: Identity, moved_from: str | None) -> bool:
    """Return whether the listed file takes the place of the known slide's, directly or after a move."""
    return _is_at(slide, known) or known.source in (moved_from, f"{moved_from}/{slide.id}")


def _has_left(known: Identity, source: Location, moved_from: str | None) -> bool:
    """Return whether an unmatched slide's file is gone from where it was recorded.

    Under SOURCE, the listing has already shown that. Elsewhere, only the local disk and SOURCE's own store
    are queried, and a file in any other store is assumed to exist.
    """
    if known.is_from(source, moved_from):
        return True
    with suppress(StorageError, SetupError):
        place = Location.parse(known.source)
        may_query = place.is_local or (place.shares_store_with(source) and known.is_on(source.endpoint))
        return may_query and place.entry() is None
    return False


def _taken_id_fault(owner: Identity, newcomer: SlideSource) -> str:
    """Return the fault of a listed file whose ID belongs to another slide."""
    old, new = (
        f"{url} at {endpoint}" if endpoint else url
        for url, endpoint in [(owner.source, owner.source_endpoint), (newcomer.url, newcomer.endpoint)]
    )
    return f"its ID belongs to {old}, not to {new}; use another DEST, or --moved-from if it replaces that"


def _source_root(known: Identity) -> tuple[str, str | None]:
    """Return the URL and endpoint of the SOURCE that a slide was listed under."""
    return known.root, known.source_endpoint


def _file_name(slide_id: str) -> str:
    return slide_id.rpartition("/")[2]
