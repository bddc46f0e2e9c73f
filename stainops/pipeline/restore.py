"""Make the small files that a finished slide lacks, from its source or its images. No image is written."""

from contextlib import suppress
from operator import itemgetter

import numpy as np

from stainops.errors import DamagedError, StainopsError
from stainops.formats.slide import ArraySlide, Box, Slide
from stainops.pipeline.estimate import draw_pictures, write_pictures
from stainops.slides.fingerprint import fingerprint
from stainops.slides.masks.morphology import enlarge
from stainops.slides.survey import survey
from stainops.stains.density import Mask
from stainops.store.dataset import Dataset
from stainops.store.images.outputs import writers_of
from stainops.store.images.reading import SlidePixels
from stainops.store.layout import Layout, chunk_grid
from stainops.store.ledger import MASKS
from stainops.store.masks import read_outlines
from stainops.store.planning import chunks_to_write, plan_slide
from stainops.store.records import Plan, Record

_MAX_OVERVIEW_PIXELS = 16e6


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
    pictures = draw_pictures(dataset, plan, assessment)
    dataset.require_lease()
    write_pictures(dataset, record, pictures)
    if not has_plan:
        dataset.write_plan(plan)


def add_fingerprint(dataset: Dataset, slide_id: str) -> None:
    """Store the fingerprint of a finished slide that has none, or "" if its tissue gives none."""
    if record := dataset.record(slide_id):
        glass = fingerprint(survey(_source_or_stored_image(dataset, record)))
        dataset.require_lease()
        dataset.write_record(record.replace(glass=glass or ""))


def _source_or_stored_image(dataset: Dataset, record: Record) -> Slide:
    """Open a slide's source or, if that is gone or has changed, a coarse level of its normalised image."""
    with suppress(StainopsError):
        return dataset.open_source(record)
    pixels = SlidePixels(dataset, record.slide_id)
    level = next(n for n in range(record.levels) if np.prod(pixels.layout.size(n)) <= _MAX_OVERVIEW_PIXELS)
    planes = pixels.read("normalized", level, Box(0, 0, *pixels.layout.size(level)))
    return ArraySlide(np.ascontiguousarray(planes.transpose(1, 2, 0)), record.mpp and record.mpp * 2**level)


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
