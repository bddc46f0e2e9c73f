"""Stage 2, in an actor: fit a slide, and store either the plan for writing it or its rejection.

If the slide's file has replaced another, this is also where their fingerprints are compared. A rescan takes
the earlier slide's place. Other tissue gets only its name, and the earlier output moves to a new one.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from stainops.digests import digest
from stainops.engine.watchdog import restart_timeout
from stainops.errors import RejectedError
from stainops.formats.slide import Slide
from stainops.pipeline.backlog import Job, unused_key
from stainops.slides.fingerprint import fingerprint, is_same_tissue
from stainops.slides.fitting import Assessment
from stainops.slides.stain_check import is_he
from stainops.slides.verdict import RejectedWithSurveyError
from stainops.store import previews
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.images.moves import Move, abandon, finish_commit, move
from stainops.store.masks import read_outlines
from stainops.store.planning import plan_slide
from stainops.store.records import OVERRULED, SOFTWARE, Plan, Record, SourceFile
from stainops.store.tables import SlideRow

# A slide without a pyramid is read whole, as is a file that needs a checksum, so timeouts grow with size.
_PIXELS_PER_TIMEOUT = 2e9
_BYTES_PER_TIMEOUT = 2e9


class _Fit(NamedTuple):
    """The record and pictures of a slide that was fitted or rejected, and its plan if it was fitted."""

    record: Record
    pictures: dict[str, bytes]
    plan: Plan | None = None


def estimate(dataset: Dataset, job: Job, timeout: float) -> Plan | Record | None:
    """Fit a slide, and return its stored plan, or its stored record if it is rejected.

    A finished slide that only lacks some outputs keeps its fit. Nothing is stored of a slide that shows
    forgotten tissue, and None is returned. `timeout` is in seconds, for a small slide.

    Raises:
        RejectedError: The slide is rejected, and has an earlier output, which is kept.
    """
    if job.predecessor:  # An earlier try may have died while it moved that slide's output.
        dataset.require_lease()
        finish_commit(dataset, job.predecessor)
    earlier = dataset.record(job.slide.id)
    if earlier and earlier.key == job.identity.key:
        plan = dataset.finished_plan(job.slide.id)
        plan = plan.replace(record=earlier.replace(outputs=job.outputs), present=earlier.outputs)
        return _begin_attempt(dataset, plan)

    restart_timeout(timeout * (1 + job.slide.size / _BYTES_PER_TIMEOUT))
    if not job.identity.covers_whole_file:
        job = replace(job, identity=job.identity.replace(job.slide.content()))
    output = earlier if earlier and earlier.status == "done" else None
    if job.predecessor:
        fit, is_rescan = _fit_replacement(dataset, job, job.predecessor, output, timeout)
    else:
        fit, is_rescan = _fit(dataset, job, timeout), True
    if any(is_same_tissue(fit.record.glass, forgotten) for forgotten in job.forgotten_tissue):
        return None
    if output and not fit.plan:
        raise RejectedError(fit.record.reason)

    fit.record.unchanged_source([file.location for file in job.slide.files])
    dataset.require_lease()
    if not fit.plan:
        abandon(dataset, job.slide.id)
        write_pictures(dataset, fit.record, fit.pictures)
        move(dataset, [Move(record=fit.record, origin=None)])
        return fit.record
    plan = fit.plan.replace(record=fit.record, replaces=bool(output and is_rescan))
    if output and not is_rescan:
        doubt = job.identity.source_key if is_rescan is None else None
        superseded = output.as_superseded().replace(may_be_rescanned_as=doubt)
        move(dataset, [Move(record=superseded, origin=job.slide.id)])
    elif output and _gives_same_pixels(output, plan.record):  # Indexes and features then stay valid.
        plan = plan.replace(record=plan.record.replace(key=output.key, fitted_version=output.fitted_version))
    elif earlier and not output:  # Only the pictures of a rejection are lost.
        dataset.ledger.slide(earlier.key).delete_tree()
    plan = _begin_attempt(dataset, plan)
    write_pictures(dataset, plan.record, fit.pictures)
    dataset.write_file_list(plan.record.key, job.slide)
    dataset.write_plan(plan)
    return plan


def _fit(dataset: Dataset, job: Job, timeout: float) -> _Fit:
    """Fit a slide, without storing anything."""
    record = initial_record(job)
    try:
        slide, outlines = open_with_timeout(job, timeout), read_outlines(dataset, job.outlines)
        plan, assessment = plan_slide(
            slide, record, dataset.manifest, accept=job.accept, known_he=job.known_he, outlines=outlines
        )
    except RejectedError as rejection:
        glass = None
        if isinstance(rejection, RejectedWithSurveyError) and not job.patch_facts:
            glass = fingerprint(rejection.survey)
        record = record.replace(reason=str(rejection), flags=[OVERRULED] if job.accept else [], glass=glass)
        return _Fit(record, previews.rejected_pictures(rejection))
    return _Fit(plan.record, draw_pictures(dataset, plan, assessment), plan)


def _fit_replacement(
    dataset: Dataset, job: Job, predecessor: SlideRow, output: Record | None, timeout: float
) -> tuple[_Fit, bool | None]:
    """Fit a file that has taken a slide's name, and return whether it is a rescan, or None if unsure.

    `output` is the record of that slide, if it has output. A rescan is fitted with what was said of it.
    """
    earlier_mpp = predecessor.table_mpp or predecessor.outdated_mpp
    inherited_mpp = None
    if output and earlier_mpp and job.table_mpp in (None, earlier_mpp):
        with suppress(RejectedError):
            slide = job.slide.open()
            has_same_size = abs(slide.width - output.width * output.downsample) <= output.downsample
            if job.patch_facts or (has_same_size and predecessor.table_mpp):
                inherited_mpp = predecessor.table_mpp
            elif slide.mpp:
                job = replace(job, table_mpp=None, outdated_mpp=earlier_mpp)

    fit = _fit(dataset, job, timeout)
    is_rescan = is_same_tissue((output or predecessor).glass, fit.record.glass)
    # Patches have no fingerprint, and are one slide's because their table says so. A file that gave no
    # tissue to recognise, such as a blank scan, is known only by its name.
    if (
        job.patch_facts
        or predecessor.has_content_of(fit.record)
        or (is_rescan is None and predecessor.status != "done")
    ):
        is_rescan = True
    if not is_rescan:
        return fit, is_rescan

    accept = job.accept or OVERRULED in predecessor.flags or predecessor.decision == "keep"
    known_he, table_mpp = job.known_he or is_he(predecessor.stain), job.table_mpp or inherited_mpp
    heir = replace(job, accept=accept, known_he=known_he, table_mpp=table_mpp)
    if table_mpp != job.table_mpp or (not fit.plan and heir != job):
        fit = _fit(dataset, heir, timeout)
    rescanned = (*predecessor.rescanned, predecessor.source_key)
    record = fit.record.replace(rescanned=rescanned, former_ids=predecessor.former_ids)
    return fit._replace(record=record), True


def _gives_same_pixels(earlier: Record, record: Record) -> bool:
    """Return whether a slide that is redone from the same file will have the images that it has now."""
    inputs = attrgetter("source_key", "table_mpp", "fitted_outlines", "profile", "downsample", "conventions")
    return inputs(earlier) == inputs(record)


def initial_record(job: Job) -> Record:
    """Return a slide's record before its pixels are read, with the status "rejected" until it is fitted."""
    identity = job.identity
    pixels = identity.source_size, identity.source_digest, identity.source_tiles or identity.source_checksum
    key = unused_key(digest((job.slide.id, pixels, job.table_mpp, job.outlines)), job.used_keys)
    return Record(
        **dict(identity.replace(key=key)),
        status="rejected",
        arrival=job.arrival,
        table_mpp=job.table_mpp,
        outdated_mpp=job.outdated_mpp,
        patch_facts=job.patch_facts,
        fitted_version=job.slide.version,
        fitted_outlines=job.outlines,
        source_files=tuple(map(SourceFile.of, job.slide.files)),
        software=SOFTWARE,
        format_version=FORMAT_VERSION,
    )


def open_with_timeout(job: Job, timeout: float) -> Slide:
    """Open a slide, and extend the task's timeout in proportion to the size of its coarsest level."""
    slide = job.slide.open(job.table_mpp)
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


def draw_pictures(dataset: Dataset, plan: Plan, assessment: Assessment) -> dict[str, bytes]:
    colour_map = dataset.manifest.colour_map(plan.profile)
    return previews.pictures(assessment, plan.record.width, colour_map.normalize)


def write_pictures(dataset: Dataset, record: Record, pictures: Mapping[str, bytes]) -> None:
    ledger = dataset.ledger.slide(record.key)
    ledger.each(lambda name: (ledger / name).write(pictures[name]), pictures)
