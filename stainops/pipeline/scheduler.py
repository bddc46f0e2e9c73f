"""Keep every CPU busy with estimates and blocks, with little in flight and the oldest slide first."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ray
from ray.exceptions import RayError

from stainops.pipeline.actors import TRIES, ActorPool, Ref, cluster_cpus, failure
from stainops.pipeline.apply import Work
from stainops.pipeline.discover import Job
from stainops.pipeline.engine import Failure, Outcome
from stainops.pipeline.estimate import estimate
from stainops.pipeline.graph import SlideGraph
from stainops.pipeline.progress import Progress
from stainops.settings import Settings
from stainops.store.dataset import Dataset
from stainops.store.layout import Block
from stainops.store.records import Plan

log = logging.getLogger(__name__)

_PROCESS_BYTES = 550 << 20  # on average, of the actors and the tasks' workers
_TICK = 1.0  # seconds between looks at the cluster's size
_TASK_SHARE = 0.98  # of a CPU; the rest is the actors' slivers


@dataclass(eq=False)
class _Active:
    job: Job
    graph: SlideGraph
    running: int = 0
    failure: Failure | None = None


class Scheduler:
    def __init__(self, dataset: Dataset, jobs: Sequence[Job], settings: Settings, progress: Progress) -> None:
        self._dataset = dataset
        self._settings = settings
        self._progress = progress
        self._waiting = deque(jobs)
        self._pool = ActorPool()
        self._active: list[_Active] = []
        self._tasks: dict[Ref, tuple[_Active, Block]] = {}
        # On object storage two tasks share a CPU: one computes while the other waits for the network.
        remote = not (dataset.root.is_local and jobs[0].slide.files[0].location.is_local)
        self._tasks_per_cpu = 2 if remote else 1
        self._cpus, self._counted = 1, -_TICK
        self._limit = settings.workers
        resources = ray.cluster_resources()
        if not settings.workers and not settings.address:  # a laptop may have more cores than memory
            self._limit = max(int(resources["memory"] / _PROCESS_BYTES / (self._tasks_per_cpu + 1)), 1)
        if not resources.get("CPU"):
            log.warning("The Ray cluster has no CPU yet; waiting for a worker node")

    def steps(self) -> Iterator[list[Outcome]]:
        while self._waiting or self._active or self._pool.busy:
            self._fill()
            running = [*self._pool.busy, *self._tasks]
            ray.wait(running, timeout=_TICK, fetch_local=False)
            ready, _ = ray.wait(running, num_returns=len(running), timeout=0, fetch_local=False)
            ended = (self._applied(ref) if ref in self._tasks else self._estimated(ref) for ref in ready)
            yield [outcome for outcome in ended if outcome]

    def _fill(self) -> None:
        if time.monotonic() - self._counted >= _TICK:
            self._cpus, self._counted = cluster_cpus(), time.monotonic()
        cpus = min(self._cpus, self._limit or self._cpus)
        slots = cpus * self._tasks_per_cpu
        # Tasks that wait in Ray hide the driver's latency, and show an autoscaler the demand.
        window = 2 * slots if cpus == self._cpus else slots
        options = {"num_cpus": _TASK_SHARE / self._tasks_per_cpu, "max_retries": TRIES - 1}
        for active in self._active:
            if active.graph.ready and len(self._tasks) < window:
                for ref, block in active.graph.submit(window - len(self._tasks), options).items():
                    self._tasks[ref] = active, block
                    active.running += 1
        while self._waiting and len(self._pool.busy) < min(cpus, slots - len(self._tasks)):
            job = self._waiting.popleft()
            self._pool.submit(job, estimate, self._dataset, job, self._settings.task_timeout)

    def _estimated(self, ref: Ref) -> Outcome | None:
        if not (ended := self._pool.collect(ref)):
            return None
        job, result = ended
        self._progress.estimated += 1
        if not isinstance(result, Plan):
            return job, result
        graph = SlideGraph(Work(self._dataset, job.slide.files, result), self._settings.task_timeout)
        self._active.append(_Active(job, graph))
        self._progress.blocks += graph.size
        return None

    def _applied(self, ref: Ref) -> Outcome | None:
        active, block = self._tasks.pop(ref)
        graph = active.graph
        active.running -= 1
        try:
            ray.get(ref)
        except RayError as error:
            active.failure = active.failure or failure(error)
        else:
            graph.complete(block, ref)
            self._progress.blocks_written += 1
        if active.failure:
            graph.ready.clear()
        if active.running or graph.ready:
            return None
        self._active.remove(active)
        self._progress.blocks -= graph.size - graph.finished
        return active.job, active.failure or graph.work.plan.record
