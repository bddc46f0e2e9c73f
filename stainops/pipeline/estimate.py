"""Stage 2, in an actor: from a slide to a plan for writing it, or to its rejection."""

from collections.abc import Mapping

from stainops.archive.content import Content, digest
from stainops.engine.watchdog import allow
from stainops.errors import RejectedError
from stainops.formats.slide import Slide
from stainops.pipeline.accepting import OVERRULED
from stainops.pipeline.backlog import Job
from stainops.store import previews
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.drawn import read_drawn
from stainops.store.moving import Move, abandon, move
from stainops.store.planning import plan_slide
from stainops.store.records import SOFTWARE, Plan, Record, SourceFile
from stainops.store.sources import keep_patches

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
    record = first_record(job, job.identity if job.identity.is_thorough else job.slide.content())
    replaces = earlier is not None and earlier.status == "done"

    # A new version must not undo the user's decision.
    accept = job.accept or (earlier is not None and OVERRULED in earlier.flags)
    try:
        slide, outlines = opened_in_time(job, timeout), read_drawn(dataset, record.outlines)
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
    keep_patches(dataset, record.key, job.slide)
    dataset.write_plan(plan)
    return plan


def first_record(job: Job, content: Content) -> Record:
    """A slide's record before anything is known of its pixels. It is rejected until it is fitted."""
    description = job.description
    pixels = content.source_size, content.source_digest, content.source_tiles or content.source_checksum
    key = digest(repr((job.slide.id, pixels, description.table_mpp, description.outlines)))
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
    ledger = dataset.ledger(record.key)
    ledger.each(lambda name: (ledger / name).write(pictures[name]), pictures)
