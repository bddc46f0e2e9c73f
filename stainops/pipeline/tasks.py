"""Run estimate and apply on the engine: an actor plans each slide, and a Dask graph writes its blocks."""

from collections.abc import Generator, Sequence
from functools import partial
from itertools import chain

from dask.task_spec import Task, TaskRef

from stainops.engine import Failure, open_engine
from stainops.pipeline.apply import SlideWork, apply_block, finish_slide
from stainops.pipeline.backlog import Job, Progress
from stainops.pipeline.estimate import estimate
from stainops.pipeline.restore import add_fingerprint, restore_ledger
from stainops.settings import Settings
from stainops.store.dataset import Dataset
from stainops.store.layout import Block
from stainops.store.records import Plan, Record

_Outcomes = Generator[list[tuple[Job, Record | Failure | None]]]


def process(dataset: Dataset, jobs: Sequence[Job], settings: Settings, progress: Progress) -> _Outcomes:
    """Estimate and write every slide, and yield those that have just ended, at least once a second.

    The result is None for a slide that shows forgotten tissue.
    """

    def process_slide(job: Job) -> Record | None:
        try:
            plan = estimators(job)
        finally:
            progress.estimated += 1
        if not isinstance(plan, Plan):
            return plan
        target = dataset.for_replacement(job.slide.id) if plan.replaces else dataset
        graph = _slide_graph(SlideWork(target, job.slide, plan))
        with progress.writing(len(graph)) as on_block:
            engine.compute(graph, _key(plan.layout().top), on_block)
        return plan.record

    is_local = dataset.root.is_local and jobs[0].slide.location.is_local
    with open_engine(settings, remote=not is_local) as engine:
        estimators = engine.actors(Estimator, dataset, settings.task_timeout)
        yield from engine.map(process_slide, jobs)


def restore_ledgers(dataset: Dataset, slide_ids: Sequence[str], settings: Settings) -> dict[str, str]:
    """Rebuild the ledger files of these slides, and return the reason for each failure, by ID."""
    with open_engine(settings, remote=not dataset.root.is_local) as engine:
        ended = chain.from_iterable(engine.map(engine.actors(partial, restore_ledger, dataset), slide_ids))
        return {slide_id: result.reason for slide_id, result in ended if isinstance(result, Failure)}


def add_fingerprints(dataset: Dataset, slide_ids: Sequence[str], settings: Settings) -> None:
    """Give a fingerprint to each of these finished slides. One that fails is tried again by the next run."""
    with open_engine(settings, remote=not dataset.root.is_local) as engine:
        list(engine.map(engine.actors(partial, add_fingerprint, dataset), slide_ids))


class Estimator:
    """The actor that estimates slides. It keeps the dataset's manifest and connection between them.

    Its process also keeps the compiled kernels, and shows under this name in `ps` and Ray's dashboard.
    """

    def __init__(self, dataset: Dataset, timeout: float) -> None:
        self._dataset = dataset
        self._timeout = timeout

    def __call__(self, job: Job) -> Plan | Record | None:
        return estimate(self._dataset, job, self._timeout)


def _slide_graph(work: SlideWork) -> dict[str, Task]:
    """Return a slide's Dask graph: a tree with a task for each block, fed by its children's coarse chunks."""
    layout = work.plan.layout()
    graph = {}

    def add_children(block: Block) -> list[TaskRef]:
        children = layout.children(block) if work.plan.missing else []
        for child in children:
            graph[_key(child)] = Task(_key(child), apply_block, work, child, *add_children(child))
        return [TaskRef(_key(child)) for child in children]

    graph[_key(layout.top)] = Task(_key(layout.top), finish_slide, work, *add_children(layout.top))
    return graph


def _key(block: Block) -> str:
    return f"block-{block.name}"
