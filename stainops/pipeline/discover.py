"""Stage 1: compare the archive with the dataset, and decide what each slide needs."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace

from stainops.archive.cohort import CohortTable, read_tables
from stainops.archive.content import Content
from stainops.archive.description import Description, describe
from stainops.archive.identity import Identity
from stainops.archive.listing import ListedSlide, list_slides
from stainops.archive.patch_listing import list_patches
from stainops.archive.patch_table import read_patch_table
from stainops.archive.tracing import trace
from stainops.pipeline.accepting import is_accepted, is_overruled
from stainops.pipeline.precut import require_right_kind
from stainops.settings import Output, Settings
from stainops.storage import Location
from stainops.store.forgotten import Forgotten
from stainops.store.index import Index
from stainops.store.tables import SlideRow


@dataclass(frozen=True)
class Archive:
    """What is known of SOURCE without a look at DEST's slides."""

    source: Location
    slides: list[ListedSlide]
    tables: list[CohortTable]
    memo: bytes | None
    """What was learnt from files' contents, if it is worth saving for the next run."""


@dataclass(frozen=True, slots=True)
class Job:
    """A slide to process. If its identity has a key, it is finished, and only lacks some of `outputs`."""

    slide: ListedSlide
    identity: Identity
    description: Description
    outputs: tuple[Output, ...] = ()
    arrival: int = 0
    accept: bool = False
    used_keys: tuple[str, ...] = ()
    """Of the slides that have or once had its name. Its own must differ."""
    present: tuple[Output, ...] = ()
    """The outputs that it has, if it is finished."""

    def failure(self, reason: str) -> SlideRow:
        return SlideRow(**dict(self.identity), **dict(self.description), status="failed", reason=reason)


@dataclass
class Backlog:
    to_amend: dict[str, SlideRow] = field(default_factory=dict)
    """By their ID in the dataset, the slides whose pixels stand while their rows become these."""
    to_process: list[Job] = field(default_factory=list)
    refused: list[SlideRow] = field(default_factory=list)
    listed: dict[str, ListedSlide] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def up_to_date(self) -> int:
        return len(self.listed) - len(self.to_process) - len(self.refused)


def memo_file(dest: Location) -> Location:
    return dest / "ledger/recognised.json"


def list_archive(source: Location, dest: Location, settings: Settings) -> Archive:
    """List the slides and read the cohort tables. Writes nothing."""
    tables = read_tables(settings.table)
    if settings.patches:
        table = read_patch_table(Location.parse(settings.patches), source)
        return Archive(source, list_patches(source, table.patches), [table.slides, *tables], None)
    saved = {}
    with suppress(ValueError):  # it only saves time
        saved = json.loads(memo_file(dest).read_if_present() or b"{}")
    memo = deepcopy(saved)
    slides = list_slides(source, exclude=dest, memo=memo)
    return Archive(source, slides, tables, None if memo == saved else json.dumps(memo).encode())


def discover(archive: Archive, index: Index, settings: Settings) -> Backlog:
    """Sort the archive's slides by what they need. Writes nothing."""
    rows, source = index.rows, archive.source
    moved_from = Location.parse(settings.moved_from).url if settings.moved_from else None
    require_right_kind([slide for slide in archive.slides if slide.id not in rows], index, settings)
    traces = trace(archive.slides, rows, source, moved_from)
    traced = set(traces.known_as.values())
    ours = {
        slide_id: row
        for slide_id, row in (index.failures | rows).items()
        if slide_id not in traced and slide_id != row.source and row.is_from(source, moved_from)
    }
    # What DEST knew of each slide of this SOURCE, by its present name. A changed file keeps its facts.
    earlier = ours | {slide_id: rows[known] for slide_id, known in traces.known_as.items()}
    names = [slide.id for slide in archive.slides]
    former = {name: slide_id for slide_id, row in earlier.items() for name in (*row.former_ids, row.slide_id)}
    descriptions, notices = describe(names, earlier, former, archive.tables, settings.centre_from)

    backlog, forgotten = Backlog(notices=notices), Forgotten.read(index.dataset.root)
    wanted = settings.recipe(index.dataset.manifest.settings).outputs
    arrival, used_keys = 1 + max((row.arrival for row in rows.values()), default=0), _keys_by_name(rows)
    for slide in archive.slides:
        row, description = earlier.get(slide.id), descriptions[slide.id]
        description = description.replace(patch_facts=slide.patches and slide.patches.digest_of_facts())
        is_known = slide.id in traces.known_as
        if not is_known and forgotten.covers(slide, description.patient):
            continue
        backlog.listed[slide.id] = slide
        accept = is_accepted(slide.id, settings.accept) or description.decision == "keep"
        identity = _identity(slide, row, traces.contents.get(slide.id))
        job = Job(slide, identity, description, wanted, arrival, accept, tuple(used_keys.get(slide.id, ())))
        if fault := traces.faults.get(slide.id):
            # If its ID is another slide's, it gets a row under its URL, and the other's stays as it is.
            is_stranger = slide.id in rows and row is None
            backlog.refused.append(
                job.failure(fault).replace(slide_id=slide.url if is_stranger else slide.id)
            )
        elif row and is_known:
            _sort_known(backlog, replace(job, arrival=row.arrival), row, settings)
        else:  # polygons that were drawn on another file would land anywhere
            backlog.to_process.append(replace(job, description=description.replace(outlines=None)))

    for slide_id in (ours.keys() & rows.keys()) - set(names):  # these have left, and so keep their pixels
        row = rows[slide_id]
        if (described := row.replace(descriptions[slide_id], table_mpp=row.table_mpp)) != row:
            backlog.to_amend[slide_id] = described
    if skipped := len(names) - len(backlog.listed):
        notices.append(
            f"{skipped} slides are left out, because `stainops forget` removed them or their patient"
        )
    return backlog


def _sort_known(backlog: Backlog, job: Job, row: SlideRow, settings: Settings) -> None:
    """For a slide whose content the dataset has, under this name or another."""
    amended = row.replace(job.identity, job.description, key=row.key)
    is_rescaled = amended.table_mpp != row.table_mpp
    # For pixels that were not resampled, a corrected scale is only metadata.
    if is_rescaled and row.has_output and amended.table_mpp and not settings.mpp:
        amended, is_rescaled = amended.replace(mpp=amended.table_mpp), False

    if is_rescaled or amended.outlines != row.fitted_outlines or is_overruled(amended, accept=job.accept):
        amended = amended.replace(table_mpp=row.table_mpp)  # until it is redone
        backlog.to_process.append(job)
    elif row.has_output:
        outputs = tuple(sorted({*job.outputs, *(() if settings.delete_outputs else row.outputs)}))
        if set(outputs) <= set(row.outputs):
            amended = amended.replace(outputs=outputs)
        else:  # what is to go stays until what is to come is whole
            identity = job.identity.replace(key=row.key)
            backlog.to_process.append(replace(job, identity=identity, outputs=outputs, present=row.outputs))
    if amended != row or not row.is_thorough:
        backlog.to_amend[row.slide_id] = amended


def _identity(slide: ListedSlide, earlier: Identity | None, content: Content | None) -> Identity:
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
        **dict(content or (Content.part_of(earlier) if earlier and is_untouched else Content())),
    )


def _keys_by_name(rows: Mapping[str, SlideRow]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for row in rows.values():
        for name in (row.slide_id, *row.former_ids):
            keys[name].append(row.key)
    return keys
