"""Estimate and apply on the engine: an actor makes each slide's plan, and a Dask graph writes its blocks."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain

from dask.task_spec import Task, TaskRef

from stainops.engine import Engine, Failure, open_engine
from stainops.pipeline.apply import Work, apply_block, finish_slide
from stainops.pipeline.backlog import Job
from stainops.pipeline.estimate import estimate
from stainops.pipeline.progress import Progress
from stainops.pipeline.restoring import restore_ledger
from stainops.settings import Computing, Settings
from stainops.store.dataset import Dataset
from stainops.store.layout import Block
from stainops.store.records import Plan, Record

Steps = Generator[list[tuple[Job, Record | Failure]]]


def engine_for(
    settings: Computing, *, remote: bool = False, gpus: bool = False
) -> AbstractContextManager[Engine]:
    """Engines that are opened inside this one share its cluster."""
    return open_engine(
        settings.engine,
        address=settings.address,
        workers=settings.workers,
        timeout=settings.task_timeout,
        remote=remote,
        gpus=gpus,
    )


def process(dataset: Dataset, jobs: Sequence[Job], settings: Settings, progress: Progress) -> Steps:
    """Yield the slides that have just ended, at least once a second."""

    def steps(job: Job) -> Record:
        try:
            plan = estimators(job)
        finally:
            progress.estimated += 1
        if not isinstance(plan, Plan):
            return plan
        target = dataset.aside(job.slide.id) if plan.replaces else dataset
        graph = slide_graph(Work(target, job.slide.files, plan, job.slide.patches))
        with progress.writing(len(graph)) as on_block:
            engine.compute(graph, _key(plan.layout().top), on_block)
        return plan.record

    is_local = dataset.root.is_local and jobs[0].slide.location.is_local
    with engine_for(settings, remote=not is_local) as engine:
        estimators = engine.actors(Estimator, dataset, settings.task_timeout)
        yield from engine.map(steps, jobs)


def restore_ledgers(dataset: Dataset, slide_ids: Sequence[str], settings: Settings) -> dict[str, str]:
    """Returns why it failed, for each slide that it did."""
    with engine_for(settings, remote=not dataset.root.is_local) as engine:
        ended = chain.from_iterable(engine.map(engine.actors(partial, restore_ledger, dataset), slide_ids))
        return {slide_id: result.reason for slide_id, result in ended if isinstance(result, Failure)}


class Estimator:
    """An actor. It keeps the dataset's reference, prior and connection, and the compiled kernels."""

    def __init__(self, dataset: Dataset, timeout: float) -> None:
        self._dataset = dataset
        self._timeout = timeout

    def __call__(self, job: Job) -> Plan | Record:
        return estimate(self._dataset, job, self._timeout)


def slide_graph(work: Work) -> dict[str, Task]:
    """A tree: a task for each block, which takes the coarse chunks of the blocks that it merges."""
    layout = work.plan.layout()
    graph = {}

    def merged(block: Block) -> list[TaskRef]:
        children = layout.children(block) if work.plan.missing else []
        for child in children:
            graph[_key(child)] = Task(_key(child), apply_block, work, child, *merged(child))
        return [TaskRef(_key(child)) for child in children]

    graph[_key(layout.top)] = Task(_key(layout.top), finish_slide, work, *merged(layout.top))
    return graph


def _key(block: Block) -> str:
    return f"block-{block.name}"
