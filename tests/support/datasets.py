"""Datasets for tests that are not about the cluster: the same stages, called in this process."""

from stainops.errors import StainopsError
from stainops.pipeline.apply import Work, apply_block, finish_slide
from stainops.pipeline.engine import Failure
from stainops.pipeline.estimate import estimate
from stainops.pipeline.run import started
from stainops.settings import Settings
from stainops.store.dataset import Dataset
from stainops.store.records import Plan

TIMEOUT = 3600


def run_here(source, dest, **settings):
    """A whole run, whose summary is returned."""
    with started(str(source), str(dest), Settings(**settings)) as run:
        run.process(run.discover(), engine=_in_turn)
        return run.summarize()


def build_dataset(source, dest, **settings):
    run_here(source, dest, **settings)
    return Dataset.open(dest)


def _in_turn(dataset, jobs, settings, progress):
    for job in jobs:
        try:
            result = estimate(dataset, job, TIMEOUT)
            if isinstance(result, Plan):
                work = Work(dataset, job.slide.files, result)
                finish_slide(work, TIMEOUT, *_pieces(work, result.layout().top))
                result = result.record
        except StainopsError as error:
            result = Failure(str(error))
        yield [(job, result)]


def _pieces(work, block):
    children = work.plan.layout().children(block) if work.dataset.manifest.settings.outputs else []
    return [apply_block(work, child, TIMEOUT, *_pieces(work, child)) for child in children]
