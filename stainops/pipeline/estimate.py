"""Stage 2, in an actor: from a slide to a plan for writing it, or to its rejection."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from stainops.archive.identity import sampled_digest
from stainops.errors import RejectedError, UnreadableError
from stainops.formats.resampling import read_scaled, scaled_size
from stainops.formats.slide import Slide
from stainops.pipeline.discover import Job, taken
from stainops.pipeline.worker import allow, require_shared, watchdog
from stainops.settings import Recipe
from stainops.slides.appearance import measure
from stainops.slides.fitting import assess
from stainops.slides.opening import open_slide
from stainops.stains.profile import StainProfile
from stainops.store import previews
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.layout import chunks_touching
from stainops.store.records import Plan, Record

MAX_ENLARGEMENT = 8
_PIXELS_PER_TIMEOUT = 2e9  # a slide without a pyramid is read whole, and gets time in proportion


@dataclass(frozen=True)
class Draft:
    slide: Slide
    plan: Plan
    pictures: dict[str, bytes]


def estimate(dataset: Dataset, job: Job, timeout: float) -> Plan | Record:
    """Return the slide's plan once it is stored, or its record if there is nothing to apply."""
    with watchdog(timeout):
        require_shared(dataset)
        earlier, plan = dataset.record(job.slide.id), dataset.plan(job.slide.id)
        if earlier and earlier.source != job.slide.url:
            raise UnreadableError(taken(earlier.source, job.slide.url))
        if plan and not earlier and _was_cut_short(dataset, plan.record, job):
            return Plan(record=plan.record.model_copy(update=job.particulars()), kept=plan.kept)
        if earlier and "overruled" in earlier.flags:  # a new version must not undo the user's decision
            job = replace(job, accept=True)
        had_output = earlier and earlier.status == "done"
        try:
            slide = _open(job, timeout)
            drafted = draft(dataset, job, slide)
        except RejectedError as rejection:
            removed = "; the output of its earlier version is removed" if had_output else ""
            record = _record(job, status="rejected", reason=f"{rejection}{removed}")
            record.unchanged_source([file.location for file in job.slide.files])
            dataset.erase(job.slide.id)
            dataset.write_record(record)
            return record
        if had_output:
            _read_through(drafted, timeout)
            drafted.plan.record.unchanged_source([file.location for file in job.slide.files])
        dataset.erase(job.slide.id)
        ledger = dataset.ledger(drafted.plan.record.key)
        ledger.each(lambda item: (ledger / item[0]).write(item[1]), drafted.pictures.items())
        dataset.write_plan(drafted.plan)
        return drafted.plan


def draft(dataset: Dataset, job: Job, slide: Slide) -> Draft:
    """Fit the slide and choose the chunks to write. Writes nothing."""
    recipe = dataset.manifest.settings
    downsample = _downsample(slide, recipe.mpp)
    width, height = scaled_size(slide, downsample)
    assessment = assess(slide, recipe, dataset.manifest.prior, accept=job.accept)
    outcome = measure(assessment, dataset.manifest.reference)
    record = _record(
        job,
        status="done",
        flags=(*assessment.flags, *outcome.flags),
        outputs=recipe.outputs,
        format=slide.format,
        icc=slide.icc,
        width=width,
        height=height,
        mpp=slide.mpp and slide.mpp * downsample,
        downsample=downsample,
        profile=assessment.profile,
        before=outcome.before,
        after=outcome.after,
    )
    survey = assessment.survey
    kept = chunks_touching(survey.content, survey.downsample / downsample, width, height)
    pictures = previews.pictures(assessment, width, dataset.colour_map(assessment.profile).normalize)
    return Draft(slide, Plan.of(record, kept), pictures)


def candidate(
    job: Job, recipe: Recipe, prior: StainProfile | None, timeout: float
) -> tuple[StainProfile, bool]:
    """A candidate for the cohort's reference, and whether it is free of doubts."""
    with watchdog(timeout):
        assessment = assess(_open(job, timeout), recipe, prior)
        return assessment.profile, not assessment.flags


def _record(job: Job, **outcome: Any) -> Record:
    made = {
        "source_digest": sampled_digest(job.slide.files),
        "software": _software(),
        "format_version": FORMAT_VERSION,
    }
    return Record(slide_id=job.slide.id, **job.particulars() | made | outcome)


def _open(job: Job, timeout: float) -> Slide:
    slide = open_slide(job.slide.files, job.description.table_mpp)
    allow(timeout * (1 + slide.levels[-1].width * slide.levels[-1].height / _PIXELS_PER_TIMEOUT))
    return slide


def _was_cut_short(dataset: Dataset, planned: Record, job: Job) -> bool:
    """Whether some blocks are finished, and are what this run would write."""
    then = planned.source, planned.source_version, planned.table_mpp, planned.software
    now = job.slide.url, job.slide.version, job.description.table_mpp, _software()
    return then == now and any(dataset.receipts(job.slide.id).entries())


def _downsample(slide: Slide, mpp: float | None) -> float:
    if mpp is None:
        return 1.0
    if slide.mpp is None:
        raise UnreadableError(
            "its resolution is unknown, so --mpp cannot resample it; give its mpp in --table"
        )
    if slide.mpp > MAX_ENLARGEMENT * mpp:
        raise UnreadableError(
            f"its resolution of {slide.mpp:.3g} µm is over {MAX_ENLARGEMENT} times coarser than --mpp {mpp:g}"
        )
    return mpp / slide.mpp


def _read_through(drafted: Draft, timeout: float) -> None:
    """A replacement must prove readable to its last tile before the output it replaces is given up."""
    layout = drafted.plan.layout()
    for block in layout.blocks(0):
        allow(timeout)
        boxes = [layout.box(0, cell) for cell in layout.chunks(block, 0)]
        for _ in read_scaled(drafted.slide, drafted.plan.record.downsample, boxes):
            pass


def _software() -> str:
    return f"stainops {version('stainops')}"
