"""What SOURCE and its tables hold, before any of it is compared with the dataset.

Stage 1: compare the archive with the dataset, and decide what each slide needs.

Keep pre-cut patches from being taken for slides, each of which would get a profile of its own.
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
from stainops.archive.patches import MANY, MAX_SIDE, list_patches, read_patch_table, refuse_unlisted_patches
from stainops.archive.sources import SlideSource
from stainops.archive.tracing import trace
from stainops.errors import SetupError, some
from stainops.notices import notify
from stainops.pipeline.backlog import Backlog, Job, accepted, is_overruled
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.forgotten import Forgotten
from stainops.store.index import Index
from stainops.store.ledger import Ledger
from stainops.store.tables import SlideRow


@dataclass(frozen=True)
class Archive:
    """What is known of SOURCE without a look at DEST's slides."""

    source: Location
    slides: list[SlideSource]
    tables: list[CohortTable]
    memo: bytes | None
    """What was learnt from files' contents, if it is worth saving for the next run."""


def list_archive(source: Location, dest: Location, settings: Settings) -> Archive:
    """List the slides and read the cohort tables. Writes nothing."""
    tables = read_tables(settings.table)
    if settings.patches:
        table = read_patch_table(Location.parse(settings.patches), source)
        return Archive(source, list_patches(source, table.patches), [table.slides, *tables], None)
    saved = {}
    with suppress(ValueError):  # it only saves time
        saved = json.loads(Ledger(dest).recognised.read_if_present() or b"{}")
    memo = deepcopy(saved)
    slides = list_slides(source, exclude=dest, memo=memo)
    return Archive(source, slides, tables, None if memo == saved else json.dumps(memo).encode())


def discover(archive: Archive, index: Index, settings: Settings) -> Backlog:
    """Sort the archive's slides by what they need. Writes nothing."""
    _require_right_kind([slide for slide in archive.slides if slide.id not in index.rows], index, settings)
    sorter = _Sorter(archive, index, settings)
    sorter.leave_out_forgotten()
    sorter.sort_listed()
    sorter.sort_departed()
    sorter.end_failures()
    return sorter.backlog


class _Sorter:
    """Traces each file to a slide of the dataset, describes it, and then fills a backlog."""

    def __init__(self, archive: Archive, index: Index, settings: Settings) -> None:
        self._archive, self._index, self._settings = archive, index, settings
        self._moved_from = Location.parse(settings.moved_from).url if settings.moved_from else None
        self._traces = trace(archive.slides, index.rows, archive.source, self._moved_from)
        self._earlier = earlier = self._earlier_rows()
        former = {name: i for i, row in earlier.items() for name in (*row.former_ids, row.slide_id)}
        listed = {slide.id: slide for slide in archive.slides}
        self._descriptions = describe([*listed], earlier, former, archive.tables, settings.centre_from)
        self.backlog = Backlog(listed=listed)

    def leave_out_forgotten(self) -> None:
        forgotten, backlog, said = Forgotten.read(self._index.dataset.root), self.backlog, self._descriptions
        for slide in self._archive.slides:
            if slide.id not in self._traces.known_as and forgotten.covers(slide, said[slide.id].patient):
                del backlog.listed[slide.id]
        if count := len(self._archive.slides) - len(backlog.listed):
            notify(f"{count} slides are left out, because `stainops forget` removed them or their patient")
        # Only a person deletes what DEST has, since it may be the table that errs.
        if theirs := [i for i in self._earlier if forgotten.has_patient(said[i].patient)]:
            said.update((i, self._earlier[i].description) for i in theirs)
            notify(
                f"{len(theirs)} slides of DEST ({some(theirs)}) are now said to be of a forgotten patient, "
                "which is not recorded; if that is so, remove them with `stainops forget --slide`"
            )

    def sort_listed(self) -> None:
        for job in self._jobs():
            slide, row = job.slide, self._earlier.get(job.slide.id)
            if fault := self._traces.faults.get(slide.id):
                # If its ID is another slide's, it gets a row under its URL, and the other's stays as it is.
                name = slide.url if slide.id in self._index.rows and row is None else slide.id
                self.backlog.refused.append(job.failure(fault).replace(slide_id=name))
            elif row and slide.id in self._traces.known_as:
                self._sort_known(replace(job, arrival=row.arrival), row)
            elif row and row.has_content_of(job.identity):
                self.backlog.to_process.append(job)
            else:  # polygons that were drawn on another file would land anywhere
                self.backlog.to_process.append(
                    replace(job, description=job.description.replace(outlines=None))
                )

    def sort_departed(self) -> None:
        """Tables still speak of the slides that have left, but their pixels stay, and so does their scale."""
        rows = self._index.rows
        for i in (self._earlier.keys() & rows.keys()) - {slide.id for slide in self._archive.slides}:
            row = self._earlier[i].replace(self._descriptions[i], table_mpp=rows[i].table_mpp)
            if row != rows[i]:
                self.backlog.to_update[i] = row

    def end_failures(self) -> None:
        for slide_id in self._index.failures.keys() - self.backlog.to_try:
            row = self._index.failures[slide_id]
            if slide_id == row.source or self._is_ours(row):
                self.backlog.ended_failures.append(slide_id)

    def _earlier_rows(self) -> dict[str, SlideRow]:
        """What DEST knows of this SOURCE's slides, by their present names. A changed file keeps its facts."""
        index, source, known_as = self._index, self._archive.source, self._traces.known_as
        to_redo = {
            slide.id: row
            for slide in self._archive.slides
            if (row := index.deleted.get(slide.id)) and row.source_version == slide.version
        }
        rows = to_redo | index.failures | index.rows
        untraced = rows.keys() - set(known_as.values())
        earlier = {i: rows[i] for i in sorted(untraced) if i != rows[i].source and self._is_ours(rows[i])}
        for i in self._traces.left_behind:
            earlier[i] = rows[i].replace(source=(source / i).url, source_endpoint=source.endpoint)
        return earlier | {i: rows[known] for i, known in known_as.items()}

    def _is_ours(self, row: SlideRow) -> bool:
        return row.is_from(self._archive.source, self._moved_from)

    def _jobs(self) -> Iterator[Job]:
        """For each listed slide, the job of making it from nothing."""
        rows, settings = self._index.rows, self._settings
        outputs = settings.recipe(self._index.dataset.manifest.settings).outputs
        arrival, used_keys = 1 + max((row.arrival for row in rows.values()), default=0), _keys_by_name(rows)
        to_accept = accepted(self.backlog.listed, settings.accept)
        for i, slide in self.backlog.listed.items():
            identity = _identity(slide, self._earlier.get(i), self._traces.contents.get(i))
            said = self._descriptions[i].replace(patch_facts=slide.facts_digest())
            accept = i in to_accept or said.decision == "keep"
            yield Job(slide, identity, said, outputs, arrival, accept, tuple(used_keys.get(i, ())))

    def _sort_known(self, job: Job, row: SlideRow) -> None:
        """For a slide whose content the dataset has, under this name or another."""
        backlog, settings = self.backlog, self._settings
        updated = row.replace(job.identity, job.description, key=row.key)
        is_rescaled = updated.table_mpp != row.table_mpp
        # For pixels that were not resampled, a corrected scale is only metadata.
        if is_rescaled and row.has_output and updated.table_mpp and not settings.mpp:
            updated, is_rescaled = updated.replace(mpp=updated.table_mpp), False

        if is_rescaled or updated.outlines != row.fitted_outlines or is_overruled(updated, accept=job.accept):
            updated = updated.replace(table_mpp=row.table_mpp)  # until it is redone
            backlog.to_process.append(job)
        elif row.has_output:
            outputs = tuple(sorted({*job.outputs, *(() if settings.delete_outputs else row.outputs)}))
            if set(outputs) <= set(row.outputs):
                updated = updated.replace(outputs=outputs)
            else:  # what is to go stays until what is to come is whole
                identity = job.identity.replace(key=row.key)
                backlog.to_process.append(
                    replace(job, identity=identity, outputs=outputs, present=row.outputs)
                )
        if updated != row or not row.covers_whole_file:
            backlog.to_update[row.slide_id] = updated


def _identity(slide: SlideSource, earlier: Identity | None, content: Content | None) -> Identity:
    """With no key yet, and with a content only if that is known without reading the file."""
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
    keys = defaultdict(list)
    for row in rows.values():
        for name in (row.slide_id, *row.former_ids):
            keys[name].append(row.key)
    return keys


def _require_right_kind(new: Sequence[SlideSource], index: Index, settings: Settings) -> None:
    """Refuse to mix whole slides and patches in a dataset. `new` are the slides that it does not have yet."""
    dataset, done = index.dataset, [row for row in index.rows.values() if row.has_output]
    if any(bool(row.patch_facts) != bool(settings.patches) for row in done):
        kind, cure = ("whole slides", "leave out") if settings.patches else ("patches", "give")
        raise SetupError(f"{dataset.root} is a dataset of {kind}; {cure} --patches, or use a new DEST")
    small = [row for row in done if max(row.width or 0, row.height or 0) <= MAX_SIDE]
    has_small_slides = len(small) >= MANY or upgrades.implies_small_slides(small, len(done))
    if not (settings.patches or settings.small_slides or dataset.manifest.small_slides or has_small_slides):
        refuse_unlisted_patches(new)
