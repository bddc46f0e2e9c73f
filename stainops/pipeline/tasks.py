"""Run estimate and apply on the engine: an actor plans each slide, and a Dask graph writes its blocks."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from dask.task_spec import Task, TaskRef

from stainops.engine import Failure, open_engine
from stainops.engine.watchdog import block_done
from stainops.pipeline.apply import SlideWork, apply_block, finish_slide
from stainops.pipeline.backlog import Job, Progress
from stainops.pipeline.estimate import estimate
from stainops.pipeline.restore import add_fingerprint, restore_ledger
from stainops.settings import Settings
from stainops.store.dataset import Dataset
from stainops.store.images.reading import Chunks
from stainops.store.layout import Block, Layout
from stainops.store.records import Plan, Record

_Outcomes = Generator[list[tuple[Job, Record | Failure | None]]]
_LAST_TASK = "slide"


def process(dataset: Dataset, jobs: Sequence[Job], settings: Settings, progress: Progress) -> _Outcomes:
    """Estimate and write every slide, and yield those that have just ended, at least once a second.

    The result is None for a slide that shows forgotten tissue.
    """

    async def process_slide(job: Job) -> Record | None:
        try:
            plan, blocks = await estimators.ask(job)
        finally:
            progress.estimated += 1
        if not isinstance(plan, Plan):
            return plan
        target = dataset.for_replacement(job.slide.id) if plan.replaces else dataset
        cut = partial(slide_graph, SlideWork(target, job.slide, plan), blocks)
        with progress.writing(blocks) as on_blocks:
            await engine.compute(cut, _LAST_TASK, blocks, on_blocks)
        return plan.record

    is_local = dataset.root.is_local and jobs[0].slide.location.is_local
    with open_engine(settings, remote=not is_local) as engine:
        estimators = engine.actors(Estimator, dataset, settings.task_timeout)
        yield from engine.map(process_slide, jobs, weight=lambda job: max(job.slide.size, 1))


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

    def __call__(self, job: Job) -> tuple[Plan | Record | None, int]:
        """Return the result of `estimate`, and the number of blocks to write, at least the top one."""
        plan = estimate(self._dataset, job, self._timeout)
        if not (isinstance(plan, Plan) and plan.missing):
            return plan, 1
        layout = plan.layout()
        return plan, _tree_size(layout, layout.top)


def slide_graph(work: SlideWork, blocks: int, length: int) -> dict[str, Task]:
    """Return the Dask graph of a slide of `blocks` blocks, in which no task writes more than `length`.

    The blocks form a tree. A task takes a run of siblings with all that is under them. A block that has too
    much under it gets a task of its own, which is fed the coarse chunks of its children.
    """
    if blocks <= length:
        return {_LAST_TASK: Task(_LAST_TASK, _write_slide, work)}
    layout, graph = work.plan.layout(), dict[str, Task]()

    def add(task: Task) -> TaskRef:
        graph[str(task.key)] = task
        return TaskRef(task.key)

    def add_children(parent: Block) -> Iterator[TaskRef]:
        for run, size in _runs(layout, layout.children(parent), length):
            key = f"block-{run[0].name}"
            if size > length:
                yield add(Task(key, _merge, work, run[0], *add_children(run[0])))
            else:
                yield add(Task(key, _write_run, work, tuple(run)))

    add(Task(_LAST_TASK, _write_slide, work, *add_children(layout.top)))
    return graph


def _runs(layout: Layout, siblings: Iterable[Block], length: int) -> Iterator[tuple[list[Block], int]]:
    """Yield consecutive siblings with the size of their trees, which exceeds `length` only for a lone one."""
    run, total = list[Block](), 0
    for block in siblings:
        size = _tree_size(layout, block)
        if run and total + size > length:
            yield run, total
            run, total = [], 0
        run.append(block)
        total += size
    if run:
        yield run, total


def _tree_size(layout: Layout, block: Block) -> int:
    return 1 + sum(_tree_size(layout, child) for child in layout.children(block))


def _write_trees(work: SlideWork, layout: Layout, blocks: Iterable[Block]) -> Iterator[Chunks]:
    """Write each block and all that is under it, and yield its coarse chunks before the next is begun."""
    for block in blocks:
        coarse = apply_block(work, block, _write_trees(work, layout, layout.children(block)))
        block_done()
        yield coarse


def _write_run(work: SlideWork, blocks: Sequence[Block]) -> list[Chunks]:
    return list(_write_trees(work, work.plan.layout(), blocks))


def _merge(work: SlideWork, block: Block, *runs: list[Chunks]) -> list[Chunks]:
    coarse = apply_block(work, block, chain.from_iterable(runs))
    block_done()
    return [coarse]


def _write_slide(work: SlideWork, *runs: list[Chunks]) -> None:
    """Finish a slide from the results of its other tasks or, if it has none, write all of it."""
    layout = work.plan.layout()
    own = layout.children(layout.top) if work.plan.missing and not runs else []
    finish_slide(work, chain(*runs, _write_trees(work, layout, own)))
