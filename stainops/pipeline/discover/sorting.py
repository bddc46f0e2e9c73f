"""List an archive, and sort its slides by what a run has to do for each.

`list_archive` reads SOURCE. `discover` traces each file to a slide of the dataset, applies the cohort tables,
and sorts the slides into a `Backlog`. Neither writes anything.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

from stainops.archive.cohort.joining import join_tables, key_finder
from stainops.archive.cohort.naming_rules import patient_in_path
from stainops.archive.cohort.spreadsheet import Choices
from stainops.archive.cohort.table import CohortTable, read_tables, require_choices_used, with_patients_of
from stainops.archive.identity import Identity
from stainops.archive.listing import list_slides
from stainops.archive.patches.folders import (
    MAX_PATCH_SIDE,
    MIN_SUSPECTED_PATCHES,
    group_patches,
    refuse_unlisted_patches,
)
from stainops.archive.patches.source import PatchSource, list_patches
from stainops.archive.patches.table import PatchTable, read_patch_table
from stainops.archive.sources import SlideSource
from stainops.errors import SetupError, counted
from stainops.notices import notify
from stainops.pipeline.backlog import Backlog, Job, is_overruled, match_globs
from stainops.pipeline.discover.identify import Identification
from stainops.pipeline.discover.like import starting_memory
from stainops.pipeline.failures import unchanged_failures
from stainops.settings import Settings
from stainops.slides.stain_check import is_he
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.index import Index
from stainops.store.ledger import Ledger
from stainops.store.memory.facts import OF_FORGOTTEN_PATIENT, with_facts
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import Statements
from stainops.store.records import OVERRULED, Result
from stainops.store.tables import SlideRow
from stainops.tiles.memory import TileMemory


@dataclass(frozen=True)
class Archive:
    """The slides of SOURCE, before they are compared with the dataset."""

    source: Location
    slides: list[SlideSource]
    tables: list[CohortTable]
    """What the table of patches, if there is one, says of the slides."""
    format_cache: bytes | None
    """The formats that were recognised from files' contents, as JSON, or None if DEST's copy is current."""
    public_columns: tuple[str, ...] = ()
    """The columns of the table of patches that are copied whatever --keep-columns says."""


def list_archive(source: Location, dest: Location, settings: Settings) -> Archive:
    """List the slides, and read any table of patches, without writing anything."""
    if settings.has_patches:
        table = _read_patches(source, dest, settings)
        slides = list_patches(source, table.patches)
        return Archive(source, slides, [table.slides], None, table.public_columns)
    saved = {}
    with suppress(ValueError):  # A damaged cache only costs time.
        saved = json.loads(Ledger(dest).recognised.read_if_present() or b"{}")
    header_cache = deepcopy(saved)
    slides = list_slides(source, exclude=dest, header_cache=header_cache)
    return Archive(source, slides, [], None if header_cache == saved else json.dumps(header_cache).encode())


def _read_patches(source: Location, dest: Location, settings: Settings) -> PatchTable:
    if not settings.patches:
        return group_patches(settings.group_patches or "", source)
    earlier = Statements.read(dest) or Statements.read(Location.parse(settings.like or dest.url))
    choices = (earlier or Statements()).choices.updated(Choices(settings.column, settings.sheet))
    return read_patch_table(Location.parse(settings.patches), source, choices)


def discover(archive: Archive, index: Index, settings: Settings) -> Backlog:
    """Sort the archive's slides by what they need, without writing anything."""
    index.derive()
    statements, forgotten = starting_memory(index, settings)
    _require_same_kind(archive, index, settings, statements.awaited.values() if statements.like else ())
    sorter = _Sorter(archive, index, settings, statements, forgotten)
    sorter.apply_tables()
    sorter.leave_out_forgotten()
    sorter.sort_listed()
    sorter.sort_departed()
    sorter.end_failures()
    return sorter.backlog


class _Sorter:
    """The builder of a backlog. It applies the run's tables and options to the slides that it finds."""

    def __init__(
        self, archive: Archive, index: Index, settings: Settings, statements: Statements, forgotten: Forgotten
    ) -> None:
        self._archive, self._index, self._settings = archive, index, settings
        self._statements = statements = statements.following(index.rows.values()).draft()
        statements.awaited |= index.awaited()
        keep_columns = _columns_to_keep(settings, statements)
        statements.keep_only_columns([*keep_columns, *archive.public_columns])
        listed = {slide.id: slide.keeping(statements.keeps) for slide in archive.slides}
        self.backlog = Backlog(statements, forgotten, listed=listed)
        self._unchanged_failures = unchanged_failures(index, listed, settings.redo, statements)

        self._found = Identification(listed, index, statements, archive.source, settings.moved_from)
        self._slides = self._found.slides

    def apply_tables(self) -> None:
        """Add the run's rule and tables to the statements, and give each slide the facts that follow."""
        statements, settings, tables = self._statements, self._settings, self._archive.tables
        statements.set_rule(self._slides.values(), self._settings.centre_from)
        if not any(statements.about(row).by_lost_rule for row in self._slides.values()):
            self.backlog.centre_rule = statements.rule_for(
                next((row.root for i, row in self._slides.items() if i in self.backlog.listed), "")
            )
        elif any(
            i not in self._found.known or self._found.known[i].slide_id != i for i in self.backlog.listed
        ):
            notify(
                "an earlier release did not record this dataset's --centre-from, so new and renamed slides "
                "do not get their centre and patient from it; give it once more"
            )
        given = Choices(settings.column, settings.sheet)
        statements.choices = statements.choices.updated(given)
        if tables or settings.table:
            self._describe()
            finder = with_patients_of(tables, key_finder(self._slides))
            tables = [*tables, *read_tables(settings.table, statements.choices, finder)]
        require_choices_used(given, tables)
        if tables:
            joined = join_tables(tables, self._slides, statements.keeps)
            self.backlog.understood = joined.understood
            statements.tell(joined, self._slides, self.backlog.forgotten)
            for i in joined.by_slide.keys() & self._found.predecessors.keys():
                # The earlier slide of that name gets no new value, but it does lose what is withdrawn.
                cleared = [name for name, cell in joined.by_slide[i].items() if cell is None]
                if cleared and (said := statements.slides.get(key := self._found.predecessors[i].source_key)):
                    statements.slides[key] = said.without_cells(cleared)
        self._describe()

    def leave_out_forgotten(self) -> None:
        """Drop the new slides that `stainops forget` removed, or whose patient it removed."""
        backlog, forgotten = self.backlog, self.backlog.forgotten
        new = (
            [self._slides[i] for i in backlog.listed if i not in self._found.known]
            if forgotten.digests
            else []
        )
        if not new:
            return
        rule = TileMemory.patient_rule(self._index.dataset.root)
        for row in new:
            by_tiles = patient_in_path(rule, row.slide_id) if rule and not row.patient else None
            is_theirs = row.held == OF_FORGOTTEN_PATIENT or forgotten.has_patient(by_tiles)
            if is_theirs or forgotten.covers(backlog.listed[row.slide_id]):
                del backlog.listed[row.slide_id]
                self._statements.awaited.pop(row.source_key, None)
        if count := len(self._archive.slides) - len(backlog.listed):
            cause = "because `stainops forget` removed [it|them] or [its|their] patient"
            notify(counted(count, "slides", f"[is|are] left out, {cause}"))

    def sort_listed(self) -> None:
        """Decide whether each listed slide is refused, processed, updated or left alone."""
        to_redo = match_globs(self.backlog.listed, self._settings.redo)
        if unmatched := [glob for glob in self._settings.redo if not match_globs(to_redo, [glob])]:
            raise SetupError(f"--redo {unmatched[0]!r} fits no slide; give its path under SOURCE, or a glob")
        for job in self._jobs():
            slide = job.slide
            if row := self._found.known.get(slide.id):
                self._sort_known(job, row, redo=slide.id in to_redo)
                continue
            if failure := self._unchanged_failures.get(slide.id):
                self.backlog.set_aside.append(failure)
            elif fault := self._found.faults.get(slide.id):
                # If another slide has this ID, the failure is listed under its URL, to keep that slide's row.
                is_taken = slide.id in self._index.rows and slide.id not in self._found.untraced
                self.backlog.refused.append(
                    job.failure(fault).replace(slide_id=slide.url if is_taken else slide.id)
                )
            else:
                self.backlog.to_process.append(job)
            if (key := job.identity.source_key) in self._statements.slides:
                self._statements.awaited.setdefault(key, Result.part_of(job.failure("")))

    def sort_departed(self) -> None:
        """Update the slides that are no longer in SOURCE. They keep their pixels, but may lose their name."""
        listed = self.backlog.listed
        self.backlog.to_update |= {i: self._found.untraced[i] for i in self._found.left_behind}
        for i, row in self._found.untraced.items():
            if i in self._found.known and row.has_output:
                self.backlog.to_update[i] = row.as_superseded()
        departed = [row for i, row in self._found.untraced.items() if row.patch_facts and i not in listed]
        for row in departed:
            if row.has_output and not row.superseded and self._has_listed_patches(row):
                self.backlog.to_update[row.slide_id] = row.replace(superseded=True)

    def end_failures(self) -> None:
        """List the stored failures of this SOURCE that the run will not try again, to be cleared."""
        for slide_id in self._index.failures.keys() - self.backlog.to_try - set(self.backlog.set_aside):
            row = self._index.failures[slide_id]
            if slide_id == row.source or self._found.is_in_source(row):
                self.backlog.ended_failures.append(slide_id)

    def _has_listed_patches(self, row: SlideRow) -> bool:
        """Return whether any patch of a slide that is no longer listed now belongs to one that is."""
        file_list = self._index.dataset.ledger.file_list(row.key).read_if_present()
        paths = (
            PatchSource(row.slide_id, file_list=file_list, root=self._archive.source).paths()
            if file_list
            else []
        )
        return not self._listed_patches.isdisjoint(paths)

    @cached_property
    def _listed_patches(self) -> set[str]:
        slides = self.backlog.listed.values()
        return {path for slide in slides if isinstance(slide, PatchSource) for path in slide.paths()}

    def _describe(self) -> None:
        """Give the slides the facts that the statements give now. Unless something is new, they have them."""
        is_same_cohort = self._found.unchanged == self.backlog.listed.keys() and not self._found.left_behind
        if (
            is_same_cohort
            and self._statements == self._index.stored_statements
            and self._slides is self._found.slides
        ):
            return
        rows = with_facts(list(self._slides.values()), self._statements, self.backlog.forgotten)
        self._slides = dict(zip(self._slides, rows, strict=True))

    def _jobs(self) -> Iterator[Job]:
        """Yield, for each listed slide, the job that would process it from scratch."""
        rows, settings = self._index.rows, self._settings
        outputs = settings.recipe(self._index.dataset.manifest.settings).outputs
        arrivals = (slide.arrival for slide in (*rows.values(), *self._found.awaited.values()))
        arrival, used_keys = 1 + max(arrivals, default=0), _keys_by_name(rows)
        to_accept = match_globs(self.backlog.listed, settings.accept)
        for i, slide in self.backlog.listed.items():
            row, is_new = self._slides[i], i not in self._found.known and i not in self._found.awaited
            table_mpp = None if row.stated_mpp == row.outdated_mpp else row.stated_mpp
            yield Job(
                slide,
                Identity.part_of(row).replace(key=""),
                outputs,
                arrival if is_new else row.arrival,
                accept=i in to_accept or row.decision == "keep" or OVERRULED in row.flags,
                known_he=is_he(row.stain),
                table_mpp=table_mpp,
                outdated_mpp=None if table_mpp else row.outdated_mpp,
                outlines=row.outlines,
                patch_facts=slide.facts_digest(),
                predecessor=self._found.predecessors.get(i),
                forgotten_tissue=self.backlog.forgotten.fingerprints if is_new else (),
                used_keys=tuple(used_keys.get(i, ())),
            )

    def _sort_known(self, job: Job, row: SlideRow, *, redo: bool) -> None:
        """Decide what a slide needs whose content the dataset already has, under this name or another."""
        backlog, settings = self.backlog, self._settings
        updated = row
        if job.slide.id not in self._found.unchanged or job.patch_facts != row.patch_facts:
            updated = row.replace(job.identity, key=row.key, patch_facts=job.patch_facts)
        is_rescaled = job.table_mpp != row.table_mpp
        # For pixels that were not resampled, a corrected scale is only metadata.
        if is_rescaled and row.has_output and job.table_mpp and not self._index.dataset.manifest.settings.mpp:
            updated = updated.replace(mpp=job.table_mpp, table_mpp=job.table_mpp, outdated_mpp=None)
            is_rescaled = False

        if redo or is_rescaled or job.outlines != row.fitted_outlines or is_overruled(row, job):
            backlog.to_process.append(job)
        elif row.has_output:
            outputs = tuple(sorted({*job.outputs, *(() if settings.delete_outputs else row.outputs)}))
            if set(outputs) <= set(row.outputs):
                updated = updated if outputs == row.outputs else updated.replace(outputs=outputs)
            else:  # Outputs that are to be deleted stay until the new ones are complete.
                job = replace(job, identity=job.identity.replace(key=row.key))
                backlog.to_process.append(replace(job, outputs=outputs, present=row.outputs))
        if (updated is not row and updated != row) or not row.covers_whole_file:
            backlog.to_update[row.slide_id] = updated


def _columns_to_keep(settings: Settings, statements: Statements) -> Sequence[str]:
    """Return the headings and globs of --keep-columns, or else the dataset's present ones."""
    if not settings.keep_columns:
        return statements.keep_columns
    # A heading may itself hold a comma, so each whole value counts too.
    globs = [part.strip() for value in settings.keep_columns for part in (*value.split(","), value)]
    return [glob for glob in globs if glob and glob.casefold() != "none"]


def _keys_by_name(rows: Mapping[str, SlideRow]) -> dict[str, list[str]]:
    """Map each ID to the keys of the slides that have it now or had it before."""
    keys = defaultdict(list)
    for row in rows.values():
        for name in (row.slide_id, *row.former_ids):
            keys[name].append(row.key)
    return keys


def _require_same_kind(archive: Archive, index: Index, settings: Settings, like: Iterable[Result]) -> None:
    """Raise if the run would mix whole slides and patches.

    This also keeps pre-cut patches from being taken for slides, each of which would get its own profile.
    `like` are the slides that the dataset awaits from --like.
    """
    dataset, done = index.dataset, [row for row in index.rows.values() if row.has_output]
    if any(bool(row.patch_facts) != settings.has_patches for row in (*done, *like) if row.status == "done"):
        kind, remedy = ("whole slides", "leave out") if settings.has_patches else ("patches", "give")
        option = "--group-patches" if settings.group_patches else "--patches"
        raise SetupError(f"{dataset.root} is a dataset of {kind}; {remedy} {option}, or use a new DEST")
    small = [row for row in done if max(row.width or 0, row.height or 0) <= MAX_PATCH_SIDE]
    has_small_slides = len(small) >= MIN_SUSPECTED_PATCHES or upgrades.implies_small_slides(small, len(done))
    if not (
        settings.has_patches or settings.small_slides or dataset.manifest.small_slides or has_small_slides
    ):
        refuse_unlisted_patches([slide for slide in archive.slides if slide.id not in index.rows])
