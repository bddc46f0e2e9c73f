"""Which slide each listed file is, and so under which source key its statements are stored.

A file is a slide that the dataset has, one that it awaits, or a new one. A new file that has an earlier
slide's name still gets a key of its own, because only its fingerprint can show that it is the same tissue.
"""

from collections.abc import Mapping

from stainops.archive.identity import Content, Identity
from stainops.archive.sources import SlideSource
from stainops.archive.tracing import match_listing
from stainops.digests import digest
from stainops.pipeline.backlog import unused_key
from stainops.storage import Location
from stainops.store.index import Index
from stainops.store.memory.statements import Statements
from stainops.store.tables import SlideRow


class Identification:
    """The slides of one SOURCE, matched to its files. Making it brings `statements` into line with them.

    Attributes:
        known: The dataset's row for each listed file whose content it already has, by the listed ID.
        unchanged: The IDs of those whose identity needs no update.
        awaited: The awaited slide that each listed file has turned out to be, by the listed ID.
        predecessors: The slide whose name each new file has taken.
        untraced: The rows of this SOURCE whose files are gone or have changed, by ID.
        left_behind: The IDs of those rows whose files were gone before the archive moved to SOURCE.
        faults: The reason why a listed file cannot be processed, for each that cannot.
        slides: A row for every slide that a table may name, by the ID that it will have after the run.
    """

    def __init__(
        self,
        listed: Mapping[str, SlideSource],
        index: Index,
        statements: Statements,
        source: Location,
        moved_from: str | None,
    ) -> None:
        self._index, self._statements, self._source = index, statements, source
        self._moved_from = Location.parse(moved_from).url if moved_from else None
        rows = index.rows
        originals = {i: row.duplicate_of for i, row in rows.items() if row.duplicate_of and not row.decision}
        self._traces = traces = match_listing([*listed.values()], rows, source, self._moved_from, originals)
        self.faults, self.left_behind = traces.faults, traces.left_behind
        self.known = {i: rows[old_id] for i, old_id in traces.dataset_ids.items()}
        self.unchanged = {i for i in traces.untouched if rows[i].covers_whole_file}
        traced = {*traces.dataset_ids.values(), *traces.moved_copies}
        self.untraced = {i: row for i, row in rows.items() if i not in traced and self.is_in_source(row)}
        for i in traces.left_behind:
            url = (source / rows[i].path).url
            self.untraced[i] = rows[i].replace(source=url, source_endpoint=source.endpoint)

        self.awaited, absent = self._find_awaited(
            [slide for i, slide in listed.items() if i not in self.known]
        )
        self.predecessors: dict[str, SlideRow] = {}
        for i in listed.keys() - self.known.keys() - self.awaited.keys():
            if candidates := [row for row in (self.untraced.get(i), absent.get(i)) if row]:
                self.predecessors[i] = max(candidates, key=lambda row: row.status == "done")
        present = self._identify(listed)
        if not statements.like:  # The files of another dataset's slides may yet be copied here.
            wanted = {row.source_key for row in (*present.values(), *self.predecessors.values())}
            awaited = statements.awaited.items()
            statements.awaited = {key: s for key, s in awaited if key in wanted or not self.is_in_source(s)}
        absent = {i: row for i, row in absent.items() if row.source_key in statements.awaited}
        self.slides = absent | self.untraced | present

    def is_in_source(self, slide: Identity) -> bool:
        return slide.is_from(self._source, self._moved_from)

    def _find_awaited(self, new: list[SlideSource]) -> tuple[dict[str, SlideRow], dict[str, SlideRow]]:
        """Return the awaited slides whose content is among the new files, by listed ID, and the others."""
        awaited = self._statements.awaited.values()
        absent = {slide.slide_id: SlideRow(**dict(slide)) for slide in awaited if slide.status != "failed"}
        traces = match_listing(new if absent else [], absent, self._source, self._moved_from, {})
        self._traces.contents |= traces.contents
        return {i: absent.pop(old_id) for i, old_id in traces.dataset_ids.items()}, absent

    def _identify(self, listed: Mapping[str, SlideSource]) -> dict[str, SlideRow]:
        """Return a row for each listed file, with its source key."""
        rows, statements, traces = self._index.rows, self._statements, self._traces
        used = {key for row in rows.values() for key in (row.source_key, *row.rescanned)}
        # A file that has shown no tissue yet, because it failed or was not reached, is known by its name.
        waiting = [*self._index.failures.values(), *statements.awaited.values()]
        by_name = {
            slide.slide_id: slide.source_key
            for slide in waiting
            if slide.status == "failed" and slide.source_key not in used and self.is_in_source(slide)
        }
        used |= {slide.source_key for slide in waiting}

        slides = {}
        for i, slide in listed.items():
            if i in self.unchanged:
                slides[i] = rows[i]
                continue
            if not (earlier := self.known.get(i) or self.awaited.get(i)):
                source_key = by_name.get(i) or unused_key(digest((i, slide.version)), used)
                identity = _identity(slide, source_key, traces.contents.get(i))
                slides[i] = SlideRow(**dict(identity), fitted_version=slide.version, status="failed")
                continue
            identity = _identity(slide, earlier.source_key, traces.contents.get(i), earlier)
            slides[i] = earlier.replace(identity, key=earlier.key)
            if earlier.source != identity.source:
                statements.move_rule(earlier.root, identity.root)
            # What was said of a copy that replaces it, or of a failed file in its place, is now said of it.
            copy = rows[i].source_key if i in traces.moved_copies else None
            for other in filter(None, [copy, by_name.get(i)]):
                statements.merge_slides(earlier.source_key, other, into=earlier.source_key)
        return slides


def _identity(
    slide: SlideSource, source_key: str, content: Content | None, earlier: Identity | None = None
) -> Identity:
    """Return a file's identity without a key. `earlier` is the slide that it is known to be, if any."""
    names = (*earlier.former_ids, earlier.path) if earlier else ()
    return Identity(
        slide_id=slide.id,
        key="",
        source_key=source_key,
        rescanned=earlier.rescanned if earlier else (),
        former_ids=tuple(name for name in dict.fromkeys(names) if name != slide.id),
        source=slide.url,
        source_endpoint=slide.endpoint,
        source_version=slide.version,
        source_placement=slide.placement,
        **dict(content or (Content.part_of(earlier) if earlier else Content())),
    )
