"""Stage 2, in an actor: fit a slide, and store either the plan for writing it or its rejection.

`restore_ledger` fits a finished slide in the same way to rebuild its lost ledger files, and writes no pixels.
"""

from collections.abc import Mapping
from operator import attrgetter, itemgetter

import numpy as np

from stainops.archive.identity import Content
from stainops.digests import digest
from stainops.engine.watchdog import restart_timeout
from stainops.errors import DamagedError, RejectedError
from stainops.formats.slide import Slide
from stainops.pipeline.backlog import OVERRULED, Job
from stainops.slides.fitting import Assessment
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

# A slide without a pyramid is read whole, as is a file that needs a checksum, so timeouts grow with size.
_PIXELS_PER_TIMEOUT = 2e9
_BYTES_PER_TIMEOUT = 2e9


def estimate(dataset: Dataset, job: Job, timeout: float) -> Plan | Record:
    """Fit a slide, and return its stored plan, or its stored record if it is rejected.

    A finished slide that only lacks some outputs keeps its fit. `timeout` is in seconds, for a small slide.
    """
    earlier = dataset.record(job.slide.id)
    if earlier and earlier.key == job.identity.key:
        plan = dataset.finished_plan(job.slide.id)
        plan = plan.replace(record=earlier.replace(outputs=job.outputs), present=earlier.outputs)
        return _begin_attempt(dataset, plan)

    restart_timeout(timeout * (1 + job.slide.size / _BYTES_PER_TIMEOUT))
    record = initial_record(job, job.identity if job.identity.covers_whole_file else job.slide.content())
    replaces = earlier is not None and earlier.status == "done"

    # A new version of the file must not undo the user's overruling of a rejection.
    accept = job.accept or (earlier is not None and OVERRULED in earlier.flags)
    try:
        slide, outlines = open_with_timeout(job, timeout), read_outlines(dataset, record.outlines)
        plan, assessment = plan_slide(slide, record, dataset.manifest, accept=accept, outlines=outlines)
    except RejectedError as rejection:
        removed = "; the output of its earlier version is removed" if replaces else ""
        record = record.replace(reason=f"{rejection}{removed}", flags=[OVERRULED] if accept else [])
        record.unchanged_source([file.location for file in job.slide.files])
        dataset.require_lease()
        abandon(dataset, job.slide.id)
        _write_pictures(dataset, record, previews.rejected_pictures(rejection))
        move(dataset, [Move(record=record, origin=None)])
        return record

    pictures = _draw_pictures(dataset, plan, assessment)
    plan = _begin_attempt(dataset, plan.replace(replaces=replaces))
    _write_pictures(dataset, record, pictures)
    dataset.write_file_list(record.key, job.slide)
    dataset.write_plan(plan)
    return plan


def restore_ledger(dataset: Dataset, slide_id: str) -> None:
    """Rebuild the plan, masks and pictures of a finished slide, if they are missing from the ledger.

    The plan is derived from the stored outputs where possible, so it is restored even if the source is gone.
    """
    if (record := dataset.record(slide_id)) is None:
        raise DamagedError("its record is lost too")
    has_plan = dataset.plan(record.key) is not None
    if not has_plan and (kept := _kept_from_outputs(dataset, record)).any():
        dataset.require_lease()
        dataset.write_plan(Plan.of(record, kept))
        has_plan = True
    if has_plan and (dataset.ledger.slide(record.key) / MASKS).entry():
        return

    outlines = read_outlines(dataset, record.fitted_outlines)
    slide = dataset.open_source(record)
    _, assessment = plan_slide(slide, record, dataset.manifest, accept=True, outlines=outlines)
    plan = Plan.of(record, chunks_to_write(record, assessment.survey))
    pictures = _draw_pictures(dataset, plan, assessment)
    dataset.require_lease()
    _write_pictures(dataset, record, pictures)
    if not has_plan:
        dataset.write_plan(plan)


def initial_record(job: Job, content: Content) -> Record:
    """Return a slide's record before its pixels are read, with the status "rejected" until it is fitted."""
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


def open_with_timeout(job: Job, timeout: float) -> Slide:
    """Open a slide, and extend the task's timeout in proportion to the size of its coarsest level."""
    slide = job.slide.open(job.description.table_mpp)
    restart_timeout(timeout * (1 + slide.levels[-1].width * slide.levels[-1].height / _PIXELS_PER_TIMEOUT))
    return slide


def _begin_attempt(dataset: Dataset, plan: Plan) -> Plan:
    """Store `plan` as the slide's attempt and return it, resuming an earlier attempt at the same pixels.

    Any other earlier attempt is deleted, because its receipts would mark blocks of this one as written.
    """
    dataset.require_lease()
    earlier = dataset.plan_under_way(plan.record.slide_id)
    if not (earlier and _can_resume(earlier, plan)):
        abandon(dataset, plan.record.slide_id)
        dataset.write_plan_under_way(plan)
    return plan


def _can_resume(earlier: Plan, plan: Plan) -> bool:
    """Return whether two plans write the same pixels to the same files."""
    work = attrgetter("record.key", "record.software", "profile", "kept", "missing", "replaces")
    return work(earlier) == work(plan) and earlier.record.has_content_of(plan.record)


def _draw_pictures(dataset: Dataset, plan: Plan, assessment: Assessment) -> dict[str, bytes]:
    colour_map = dataset.manifest.colour_map(plan.profile)
    return previews.pictures(assessment, plan.record.width, colour_map.normalize)


def _write_pictures(dataset: Dataset, record: Record, pictures: Mapping[str, bytes]) -> None:
    ledger = dataset.ledger.slide(record.key)
    ledger.each(lambda name: (ledger / name).write(pictures[name]), pictures)


def _kept_from_outputs(dataset: Dataset, record: Record) -> Mask:
    """Return a (rows, columns) mask of the level-0 chunks that were written, as the outputs show it.

    If a coarser chunk has no finer chunk beneath it, shards have been lost. All that it covers then counts as
    written, so that the loss is reported and not mistaken for glass.
    """
    kept = np.zeros(chunk_grid(record.width, record.height), bool)
    writers = writers_of(dataset, Plan.of(record, kept), record.outputs)
    levels = [item for writer in writers for item in writer.written_chunks().items()]
    for level, written in sorted(levels, key=itemgetter(0)):
        unexplained = written & ~Layout(record.width, record.height, kept).kept_at(level)
        kept |= enlarge(unexplained, 2**level, kept.shape)
    return kept
