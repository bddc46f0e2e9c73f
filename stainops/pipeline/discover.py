"""Stage 1: list the archive, compare it with the dataset, and decide what each slide needs.

`list_archive` reads SOURCE and the cohort tables. `discover` traces each file to a slide of the dataset, and
sorts the slides into a `Backlog`. Neither writes anything.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace

from stainops.archive.cohort.description import describe
from stainops.archive.cohort.table import CohortTable, read_tables
from stainops.archive.identity import Content, Identity
from stainops.archive.listing import list_slides
from stainops.archive.patches import (
    MAX_PATCH_SIDE,
    MIN_SUSPECTED_PATCHES,
    list_patches,
    read_patch_table,
    refuse_unlisted_patches,
)
from stainops.archive.sources import SlideSource
from stainops.archive.tracing import match_listing
from stainops.errors import SetupError, quote_first
from stainops.notices import notify
from stainops.pipeline.backlog import Backlog, Job, is_overruled, match_accepted
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.forgotten import Forgotten
from stainops.store.index import Index
from stainops.store.ledger import Ledger
from stainops.store.tables import SlideRow


@dataclass(frozen=True)
class Archive:
    """The slides and cohort tables of SOURCE, before they are compared with the dataset."""

    source: Location
    slides: list[SlideSource]
    tables: list[CohortTable]
    format_cache: bytes | None
    """The formats that were recognised from files' contents, as JSON, or None if DEST's copy is current."""


def list_archive(source: Location, dest: Location, settings: Settings) -> Archive:
    """List the slides and read the cohort tables, without writing anything."""
    tables = read_tables(settings.table)
    if settings.patches:
        table = read_patch_table(Location.parse(settings.patches), source)
        return Archive(source, list_patches(source, table.patches), [table.slides, *tables], None)
    saved = {}
    with suppress(ValueError):  # A damaged cache only costs time.
        saved = json.loads(Ledger(dest).recognised.read_if_present() or b"{}")
    header_cache = deepcopy(saved)
    slides = list_slides(source, exclude=dest, header_cache=header_cache)
    return Archive(
        source, slides, tables, None if header_cache == saved else json.dumps(header_cache).encode()
    )


def discover(archive: Archive, index: Index, settings: Settings) -> Backlog:
    """Sort the archive's slides by what they need, without writing anything."""
    _require_same_kind([slide for slide in archive.slides if slide.id not in index.rows], index, settings)
    sorter = _Sorter(archive, index, settings)
    sorter.leave_out_forgotten()
    sorter.sort_listed()
    sorter.sort_departed()
    sorter.end_failures()
    return sorter.backlog


class _Sorter:
    """The builder of a backlog. It traces each file to a slide of the dataset, and joins its description."""

    def __init__(self, archive: Archive, index: Index, settings: Settings) -> None:
        self._archive, self._index, self._settings = archive, index, settings
        self._moved_from = Location.parse(settings.moved_from).url if settings.moved_from else None
        self._traces = match_listing(archive.slides, index.rows, archive.source, self._moved_from)
        self._earlier = earlier = self._earlier_rows()
        former = {name: i for i, row in earlier.items() for name in (*row.former_ids, row.slide_id)}
        listed = {slide.id: slide for slide in archive.slides}
        self._descriptions = describe([*listed], earlier, former, archive.tables, settings.centre_from)
        self.backlog = Backlog(listed=listed)

    def leave_out_forgotten(self) -> None:
        """Drop the new slides that `stainops forget` removed, or whose patient it removed."""
        forgotten = Forgotten.read(self._index.dataset.root)
        backlog, descriptions, dataset_ids = self.backlog, self._descriptions, self._traces.dataset_ids
        for slide in self._archive.slides:
            if slide.id not in dataset_ids and forgotten.covers(slide, descriptions[slide.id].patient):
                del backlog.listed[slide.id]
        if count := len(self._archive.slides) - len(backlog.listed):
            notify(f"{count} slides are left out, because `stainops forget` removed them or their patient")
        # Slides that DEST already has are not deleted here, because the table may be wrong.
        if affected := [i for i in self._earlier if forgotten.has_patient(descriptions[i].patient)]:
            descriptions.update((i, self._earlier[i].description) for i in affected)
            notify(
                f"{len(affected)} slides of DEST ({quote_first(affected)}) are now listed under a forgotten "
                "patient, which is not recorded; if that is right, remove them with `stainops forget --slide`"
            )

    def sort_listed(self) -> None:
        """Decide whether each listed slide is refused, processed, updated or left alone."""
        for job in self._jobs():
            slide, row = job.slide, self._earlier.get(job.slide.id)
            if fault := self._traces.faults.get(slide.id):
                # If another slide has this ID, the failure is listed under its URL, to keep that slide's row.
                name = slide.url if slide.id in self._index.rows and row is None else slide.id
                self.backlog.refused.append(job.failure(fault).replace(slide_id=name))
            elif row and slide.id in self._traces.dataset_ids:
                self._sort_known(replace(job, arrival=row.arrival), row)
            elif row and row.has_content_of(job.identity):
                self.backlog.to_process.append(job)
            else:  # Masks that were edited on another file would not line up with this one.
                description = job.description.replace(outlines=None)
                self.backlog.to_process.append(replace(job, description=description))

    def sort_departed(self) -> None:
        """Update the descriptions of slides that are no longer in SOURCE. Their pixels and scale stay."""
        rows = self._index.rows
        for i in (self._earlier.keys() & rows.keys()) - {slide.id for slide in self._archive.slides}:
            row = self._earlier[i].replace(self._descriptions[i], table_mpp=rows[i].table_mpp)
            if row != rows[i]:
                self.backlog.to_update[i] = row

    def end_failures(self) -> None:
        """List the stored failures of this SOURCE that the run will not try again, to be cleared."""
        for slide_id in self._index.failures.keys() - self.backlog.to_try:
            row = self._index.failures[slide_id]
            if slide_id == row.source or self._is_in_source(row):
                self.backlog.ended_failures.append(slide_id)

    def _earlier_rows(self) -> dict[str, SlideRow]:
        """Return the dataset's rows for the slides of this SOURCE, by their IDs after any renames.

        A file whose content has changed is included, so that it keeps its description.
        """
        index, source, dataset_ids = self._index, self._archive.source, self._traces.dataset_ids
        to_redo = {
            slide.id: row
            for slide in self._archive.slides
            if (row := index.deleted.get(slide.id)) and row.source_version == slide.version
        }
        rows = to_redo | index.failures | index.rows
        untraced = rows.keys() - set(dataset_ids.values())
        earlier = {
            i: rows[i] for i in sorted(untraced) if i != rows[i].source and self._is_in_source(rows[i])
        }
        for i in self._traces.left_behind:
            earlier[i] = rows[i].replace(source=(source / i).url, source_endpoint=source.endpoint)
        return earlier | {i: rows[known] for i, known in dataset_ids.items()}

    def _is_in_source(self, row: SlideRow) -> bool:
        return row.is_from(self._archive.source, self._moved_from)

    def _jobs(self) -> Iterator[Job]:
        """Yield, for each listed slide, the job that would process it from scratch."""
        rows, settings = self._index.rows, self._settings
        outputs = settings.recipe(self._index.dataset.manifest.settings).outputs
        arrival, used_keys = 1 + max((row.arrival for row in rows.values()), default=0), _keys_by_name(rows)
        to_accept = match_accepted(self.backlog.listed, settings.accept)
        for i, slide in self.backlog.listed.items():
            identity = _identity(slide, self._earlier.get(i), self._traces.contents.get(i))
            description = self._descriptions[i].replace(patch_facts=slide.facts_digest())
            accept = i in to_accept or description.decision == "keep"
            yield Job(slide, identity, description, outputs, arrival, accept, tuple(used_keys.get(i, ())))

    def _sort_known(self, job: Job, row: SlideRow) -> None:
        """Decide what a slide needs whose content the dataset already has, under this name or another."""
        backlog, settings = self.backlog, self._settings
        updated = row.replace(job.identity, job.description, key=row.key)
        is_rescaled = updated.table_mpp != row.table_mpp
        # For pixels that were not resampled, a corrected scale is only metadata.
        if is_rescaled and row.has_output and updated.table_mpp and not settings.mpp:
            updated, is_rescaled = updated.replace(mpp=updated.table_mpp), False

        if is_rescaled or updated.outlines != row.fitted_outlines or is_overruled(updated, accept=job.accept):
            updated = updated.replace(table_mpp=row.table_mpp)  # The old scale applies until it is redone.
            backlog.to_process.append(job)
        elif row.has_output:
            outputs = tuple(sorted({*job.outputs, *(() if settings.delete_outputs else row.outputs)}))
            if set(outputs) <= set(row.outputs):
                updated = updated.replace(outputs=outputs)
            else:  # Outputs that are to be deleted stay until the new ones are complete.
                job = replace(job, identity=job.identity.replace(key=row.key))
                backlog.to_process.append(replace(job, outputs=outputs, present=row.outputs))
        if updated != row or not row.covers_whole_file:
            backlog.to_update[row.slide_id] = updated


def _identity(slide: SlideSource, earlier: Identity | None, content: Content | None) -> Identity:
    """Return a slide's identity without a key. It has a content only if that is known without a read."""
    is_untouched = earlier and (earlier.source, earlier.source_version) == (slide.url, slide.version)
    names = (*earlier.former_ids, earlier.slide_id) if earlier else ()
    return Identity(
        slide_id=slide.id,
        key="",
        former_ids=tuple(name for name in dict.fromkeys(names) if name != slide.id),
        source=slide.url,
        source_endpoint=slide.endpoint,
        source_version=slide.version,
        source_placement=slide.placement,
        **dict(content or (Content.part_of(earlier) if earlier and is_untouched else Content())),
    )


def _keys_by_name(rows: Mapping[str, SlideRow]) -> dict[str, list[str]]:
    """Map each ID to the keys of the slides that have it now or had it before."""
    keys = defaultdict(list)
    for row in rows.values():
        for name in (row.slide_id, *row.former_ids):
            keys[name].append(row.key)
    return keys


def _require_same_kind(new: Sequence[SlideSource], index: Index, settings: Settings) -> None:
    """Raise if the run would mix whole slides and patches. `new` are the slides that the dataset lacks.

    This also keeps pre-cut patches from being taken for slides, each of which would get its own profile.
    """
    dataset, done = index.dataset, [row for row in index.rows.values() if row.has_output]
    if any(bool(row.patch_facts) != bool(settings.patches) for row in done):
        kind, remedy = ("whole slides", "leave out") if settings.patches else ("patches", "give")
        raise SetupError(f"{dataset.root} is a dataset of {kind}; {remedy} --patches, or use a new DEST")
    small = [row for row in done if max(row.width or 0, row.height or 0) <= MAX_PATCH_SIDE]
    has_small_slides = len(small) >= MIN_SUSPECTED_PATCHES or upgrades.implies_small_slides(small, len(done))
    if not (settings.patches or settings.small_slides or dataset.manifest.small_slides or has_small_slides):
        refuse_unlisted_patches(new)
