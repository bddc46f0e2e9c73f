"""Stage 1: compare the archive with the dataset, and decide what each slide needs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from stainops.archive.content import Content
from stainops.archive.description import describe
from stainops.archive.identity import Identity
from stainops.archive.listing import ListedSlide
from stainops.archive.tracing import Traces, trace
from stainops.errors import some
from stainops.pipeline.accepting import is_accepted, is_overruled
from stainops.pipeline.backlog import Backlog, Job
from stainops.pipeline.intake import Archive
from stainops.pipeline.precut import require_right_kind
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.forgotten import Forgotten
from stainops.store.index import Index
from stainops.store.tables import SlideRow


def discover(archive: Archive, index: Index, settings: Settings) -> Backlog:
    """Sort the archive's slides by what they need. Writes nothing."""
    rows, source = index.rows, archive.source
    moved_from = Location.parse(settings.moved_from).url if settings.moved_from else None
    require_right_kind([slide for slide in archive.slides if slide.id not in rows], index, settings)
    traces = trace(archive.slides, rows, source, moved_from)
    earlier = _earlier_rows(archive, index, traces, moved_from)
    names = [slide.id for slide in archive.slides]
    former = {name: slide_id for slide_id, row in earlier.items() for name in (*row.former_ids, row.slide_id)}
    descriptions, notices = describe(names, earlier, former, archive.tables, settings.centre_from)

    forgotten = Forgotten.read(index.dataset.root)
    listed = {
        slide.id: slide
        for slide in archive.slides
        if slide.id in traces.known_as or not forgotten.covers(slide, descriptions[slide.id].patient)
    }
    # Only a person deletes what DEST has, since it may be the table that errs.
    theirs = {
        i: row.description for i, row in earlier.items() if forgotten.has_patient(descriptions[i].patient)
    }
    descriptions |= theirs
    backlog = Backlog(listed=listed, notices=[*notices, *_on_forgotten(len(names) - len(listed), theirs)])

    wanted = settings.recipe(index.dataset.manifest.settings).outputs
    arrival, used_keys = 1 + max((row.arrival for row in rows.values()), default=0), _keys_by_name(rows)
    for slide in listed.values():
        row = earlier.get(slide.id)
        description = descriptions[slide.id].replace(
            patch_facts=slide.patches and slide.patches.digest_of_facts()
        )
        accept = is_accepted(slide.id, settings.accept) or description.decision == "keep"
        identity = _identity(slide, row, traces.contents.get(slide.id))
        job = Job(slide, identity, description, wanted, arrival, accept, tuple(used_keys.get(slide.id, ())))
        if fault := traces.faults.get(slide.id):
            # If its ID is another slide's, it gets a row under its URL, and the other's stays as it is.
            name = slide.url if slide.id in rows and row is None else slide.id
            backlog.refused.append(job.failure(fault).replace(slide_id=name))
        elif row and slide.id in traces.known_as:
            _sort_known(backlog, replace(job, arrival=row.arrival), row, settings)
        elif row and row.has_content_of(identity):
            backlog.to_process.append(job)
        else:  # polygons that were drawn on another file would land anywhere
            backlog.to_process.append(replace(job, description=description.replace(outlines=None)))

    for slide_id in (earlier.keys() & rows.keys()) - set(names):  # these have left, and keep their pixels
        row = earlier[slide_id].replace(descriptions[slide_id], table_mpp=rows[slide_id].table_mpp)
        if row != rows[slide_id]:
            backlog.to_amend[slide_id] = row

    backlog.ended_failures = [
        slide_id
        for slide_id in index.failures.keys() - backlog.to_try
        if (row := index.failures[slide_id]).source == slide_id or row.is_from(source, moved_from)
    ]
    return backlog


def _earlier_rows(
    archive: Archive, index: Index, traces: Traces, moved_from: str | None
) -> dict[str, SlideRow]:
    """What DEST knows of each slide of this SOURCE, by its present name. A changed file keeps its facts."""
    rows, source, traced = index.rows, archive.source, set(traces.known_as.values())
    to_redo = {
        slide.id: row
        for slide in archive.slides
        if (row := index.deleted.get(slide.id)) and row.source_version == slide.version
    }
    earlier = {
        slide_id: row
        for slide_id, row in (to_redo | index.failures | rows).items()
        if slide_id not in traced and slide_id != row.source and row.is_from(source, moved_from)
    }
    for slide_id in traces.left_behind:
        earlier[slide_id] = rows[slide_id].replace(
            source=(source / slide_id).url, source_endpoint=source.endpoint
        )
    return earlier | {slide_id: rows[known] for slide_id, known in traces.known_as.items()}


def _on_forgotten(left_out: int, theirs: Collection[str]) -> Iterator[str]:
    if left_out:
        yield f"{left_out} slides are left out, because `stainops forget` removed them or their patient"
    if theirs:
        yield (
            f"{len(theirs)} slides of DEST ({some(sorted(theirs))}) are now said to be of a forgotten patient, "
            "which is not recorded; if that is so, remove them with `stainops forget --slide`"
        )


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
