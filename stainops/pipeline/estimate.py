"""Stage 2, in an actor: from a slide to a plan for writing it, or to its rejection.

Rebuild what the ledger held of a finished slide, without writing any of its pixels again.
"""

from collections.abc import Mapping
from operator import itemgetter

import numpy as np

from stainops.archive.identity import Content
from stainops.digests import digest
from stainops.engine.watchdog import allow
from stainops.errors import DamagedError, RejectedError
from stainops.formats.slide import Slide
from stainops.pipeline.backlog import OVERRULED, Job
from stainops.slides.masks.morphology import enlarge
from stainops.stains.density import Mask
from stainops.store import previews
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.images.moves import Move, abandon, move
from stainops.store.images.outputs import writers_of
from stainops.store.layout import Layout, chunk_grid
from stainops.store.ledger import MASKS
from stainops.store.masks import read_outlines
from stainops.store.planning import chunks_to_write, plan_slide
from stainops.store.records import SOFTWARE, Plan, Record, SourceFile

# A slide without a pyramid is read whole, as is a file that needs a checksum. They get time in proportion.
_PIXELS_PER_TIMEOUT = 2e9
_BYTES_PER_TIMEOUT = 2e9


def estimate(dataset: Dataset, job: Job, timeout: float) -> Plan | Record:
    """Return the slide's plan once it is stored, or its record if it is rejected."""
    earlier = dataset.record(job.slide.id)
    if earlier and earlier.key == job.identity.key:
        plan = dataset.finished(job.slide.id)
        return _begin(
            dataset, plan.replace(record=earlier.replace(outputs=job.outputs), present=earlier.outputs)
        )

    allow(timeout * (1 + job.slide.size / _BYTES_PER_TIMEOUT))
    record = first_record(job, job.identity if job.identity.covers_whole_file else job.slide.content())
    replaces = earlier is not None and earlier.status == "done"

    # A new version must not undo the user's decision.
    accept = job.accept or (earlier is not None and OVERRULED in earlier.flags)
    try:
        slide, outlines = opened_in_time(job, timeout), read_outlines(dataset, record.outlines)
        plan, assessment = plan_slide(slide, record, dataset.manifest, accept=accept, outlines=outlines)
    except RejectedError as rejection:
        removed = "; the output of its earlier version is removed" if replaces else ""
        record = record.replace(reason=f"{rejection}{removed}", flags=[OVERRULED] if accept else [])
        record.unchanged_source([file.location for file in job.slide.files])
        dataset.fence()
        abandon(dataset, job.slide.id)
        _write_pictures(dataset, record, previews.rejected_pictures(rejection))
        move(dataset, [Move(record=record, origin=None)])
        return record

    normalize = dataset.manifest.colour_map(plan.profile).normalize
    pictures = previews.pictures(assessment, plan.record.width, normalize)
    _begin(dataset, plan := plan.replace(replaces=replaces))
    _write_pictures(dataset, record, pictures)
    dataset.write_file_list(record.key, job.slide)
    dataset.write_plan(plan)
    return plan


def first_record(job: Job, content: Content) -> Record:
    """A slide's record before anything is known of its pixels. It is rejected until it is fitted."""
    description = job.description
    pixels = content.source_size, content.source_digest, content.source_tiles or content.source_checksum
    key = digest((job.slide.id, pixels, description.table_mpp, description.outlines))
    while key in job.used_keys:
        key = digest(key)
    return Record(
        **dict(job.identity.replace(Content.part_of(content), key=key)),
        **dict(description),
        status="rejected",
        arrival=job.arrival,
        fitted_version=job.slide.version,
        fitted_outlines=description.outlines,
        source_files=tuple(map(SourceFile.of, job.slide.files)),
        software=SOFTWARE,
        format_version=FORMAT_VERSION,
    )


def opened_in_time(job: Job, timeout: float) -> Slide:
    slide = job.slide.open(job.description.table_mpp)
    allow(timeout * (1 + slide.levels[-1].width * slide.levels[-1].height / _PIXELS_PER_TIMEOUT))
    return slide


def _begin(dataset: Dataset, plan: Plan) -> Plan:
    """Resume an attempt at the same pixels. Any other is cleared away: its receipts would vouch for these."""
    dataset.fence()
    begun = dataset.plan_under_way(plan.record.slide_id)
    if not (begun and _work_of(begun) == _work_of(plan) and begun.record.has_content_of(plan.record)):
        abandon(dataset, plan.record.slide_id)
        dataset.write_plan_under_way(plan)
    return plan


def _work_of(plan: Plan) -> tuple[object, ...]:
    return plan.record.key, plan.record.software, plan.profile, plan.kept, plan.missing, plan.replaces


def _write_pictures(dataset: Dataset, record: Record, pictures: Mapping[str, bytes]) -> None:
    ledger = dataset.ledger.slide(record.key)
    ledger.each(lambda name: (ledger / name).write(pictures[name]), pictures)


def restore_ledger(dataset: Dataset, slide_id: str) -> None:
    """The plan comes from the outputs, if it can, and so is restored even when the source is gone."""
    if (record := dataset.record(slide_id)) is None:
        raise DamagedError("its record is lost too")
    ledger = dataset.ledger.slide(record.key)
    has_plan = dataset.plan(record.key) is not None
    if not has_plan and (kept := _kept_by_outputs(dataset, record)).any():
        dataset.fence()
        dataset.write_plan(Plan.of(record, kept))
        has_plan = True
    if has_plan and (ledger / MASKS).entry():
        return

    outlines = read_outlines(dataset, record.fitted_outlines)
    slide = dataset.open_source(record)
    assessment = plan_slide(slide, record, dataset.manifest, accept=True, outlines=outlines).assessment
    plan = Plan.of(record, chunks_to_write(record, assessment.survey))
    pictures = previews.pictures(
        assessment, record.width, dataset.manifest.colour_map(plan.profile).normalize
    )
    dataset.fence()
    ledger.each(lambda name: (ledger / name).write(pictures[name]), pictures)
    if not has_plan:
        dataset.write_plan(plan)


def _kept_by_outputs(dataset: Dataset, record: Record) -> Mask:
    """The chunks of level 0 that were written.

    Where a coarser chunk has nothing beneath it, shards are lost. All that it covers then counts as written,
    so that the loss is reported and not taken for glass.
    """
    kept = np.zeros(chunk_grid(record.width, record.height), bool)
    shown = [writer.written_chunks() for writer in writers_of(dataset, Plan.of(record, kept), record.outputs)]
    for level, written in sorted((item for levels in shown for item in levels.items()), key=itemgetter(0)):
        unexplained = written & ~Layout(record.width, record.height, kept).kept_at(level)
        kept |= enlarge(unexplained, 2**level, kept.shape)
    return kept
