"""Rebuild what the ledger held of a finished slide, without writing any of its pixels again."""

from operator import itemgetter

import numpy as np

from stainops.errors import DamagedError
from stainops.slides.morphology import enlarge
from stainops.stains.density import Mask
from stainops.store import previews
from stainops.store.dataset import Dataset
from stainops.store.drawn import read_drawn
from stainops.store.layout import Layout, chunk_grid
from stainops.store.outputs import writers_of
from stainops.store.planning import chunks_to_write, plan_slide
from stainops.store.records import Plan, Record
from stainops.store.shares import MASKS
from stainops.store.sources import open_source


def restore_ledger(dataset: Dataset, slide_id: str) -> None:
    """The plan comes from the outputs, if it can, and so is restored even when the source is gone."""
    if (record := dataset.record(slide_id)) is None:
        raise DamagedError("its record is lost too")
    ledger = dataset.ledger(record.key)
    has_plan = dataset.plan(record.key) is not None
    if not has_plan and (kept := _kept_by_outputs(dataset, record)).any():
        dataset.fence()
        dataset.write_plan(Plan.of(record, kept))
        has_plan = True
    if has_plan and (ledger / MASKS).entry():
        return

    outlines = read_drawn(dataset, record.fitted_outlines)
    slide = open_source(dataset, record)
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
