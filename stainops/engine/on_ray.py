"""The engine that runs on a Ray cluster, with Ray's actors and Dask on Ray.

A gate counts the busy CPUs, and follows the size of the cluster. If a worker is lost, its work is retried.
"""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from stainops.engine.actors import ATTEMPTS, ActorPool, Gate, result_of
from stainops.engine.autoscaler import Demand
from stainops.engine.base import POLL_SECONDS, Engine, Graph, R, T
from stainops.engine.cluster import Cluster
from stainops.engine.graphs import Board, GraphRun, StoppedError
from stainops.engine.watchdog import call_with_timeout
from stainops.engine.workload import PROCESS_BYTES, Item
from stainops.storage.s3.access import Access
from stainops.storage.s3.connection import deserialize_access, serialize_access

log = logging.getLogger(__name__)

_TASK_SHARE = 0.98  # The rest of each CPU is left for the actors to reserve.
_STOP_SECONDS = 3
_POSTS_PER_SECOND = 200  # All tasks together report their progress at most this often.


class RayEngine(Engine):
    """The engine that runs actors and tasks on a Ray cluster.

    `workers` limits the number of CPUs in use, and `timeout` the seconds that one call or block may take. See
    `open_engine` for `remote` and `gpus`.
    """

    def __init__(
        self, cluster: Cluster, workers: int | None, timeout: float, *, remote: bool, gpus: bool
    ) -> None:
        resources, _ = cluster.survey()
        super().__init__()
        ray.util.register_serializer(Access, serializer=serialize_access, deserializer=deserialize_access)
        self._cluster, self._timeout, self._wants_gpus = cluster, timeout, gpus
        self._tasks_per_cpu = 2 if remote else 1
        self._task_options = {"num_cpus": _TASK_SHARE / self._tasks_per_cpu, "max_retries": ATTEMPTS - 1}
        if not resources["CPU"]:
            log.warning("The Ray cluster has no CPU yet; waiting for a worker node")
        if cluster.is_embedded and not workers:  # A laptop may lack the memory to use all its cores.
            workers = max(int(resources["memory"] / PROCESS_BYTES / (self._tasks_per_cpu + 1)), 1)
        self._workers, self._demand = workers, Demand(workers)
        self._gate, self._pools = Gate(), list[ActorPool]()
        self._board = Board(uuid.uuid4().hex, timeout)
        self._runs: dict[str, tuple[GraphRun, Item]] = {}
        # Dask blocks while its tasks wait at the gate. One thread suffices, as graphs take their turns.
        self._dask_thread, self._dask_turn = ThreadPoolExecutor(1, "stainops-dask"), asyncio.Lock()
        self._slots = self._max_items = 0
        self._next_poll = 0.0

    def close(self) -> None:
        super().close()
        self._dask_thread.shutdown()  # No thread may be inside a call to Ray when Ray shuts down.
        ray.util.deregister_serializer(Access)
        self._demand.withdraw()
        # The signal that is stopping this process may be stopping Ray too, which then never answers.
        with suppress(RayError):
            for run, _ in self._runs.values():
                run.stop(timeout=_STOP_SECONDS)
        for pool in self._pools:
            pool.close()

    def _pool(self, factory: Callable[..., Callable[[T], R]]) -> Callable[..., Awaitable[R]]:
        self._pools.append(pool := ActorPool(factory, self._timeout, self._gate))
        self._next_poll = 0  # The pool admits no call until it has been given its size.
        return pool.call

    async def _compute(
        self, cut: Callable[[int], Graph], key: str, item: Item, advance: Callable[[int], None]
    ) -> Any:
        while True:
            async with self._dask_turn:
                await self._gate.enter(queues=True)  # The graph is cut as late as possible.
                try:
                    graph = cut(self._workload.run_length(item, self._slots))
                except Exception:
                    self._gate.leave()
                    raise
                run = GraphRun(graph, self._board, self._gate, item.done, advance)
                self._runs[run.name] = run, item
                submission = self._dask_thread.submit(run.submit, key, self._task_options, self._wait)
                try:
                    value = await asyncio.wrap_future(submission)
                except Exception as error:  # noqa: BLE001 - `finish` raises it
                    run.fail(error)
            try:
                await run.finish()
            except StoppedError:
                continue
            finally:
                if not self._closed.done():  # Otherwise `close` has yet to stop its tasks.
                    del self._runs[run.name]
            return await result_of(value)

    async def _load(self, function: Callable[[T], Any], item: T) -> Any:
        async with self._gate.slot(queues=True):
            task: Any = _load_task.options(**self._task_options)
            done, value = task.remote(self._timeout, function, item)
            try:
                await result_of(done)
            except Exception:
                value.future()  # Otherwise Ray prints the error again, as unhandled.
                raise
        return value

    def _capacity(self) -> int:
        self._cluster.require_alive()
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            resources, nodes = self._cluster.survey()
            if not self._cluster.is_embedded:
                wanted = max(self._workload.useful_cpus, self._expected, 1)
                self._demand.update(wanted, resources, gpus=self._wants_gpus)
            self._wait(self._start(self._adjust(resources, nodes, list(self._board.collect()))))
        return self._max_items

    async def _adjust(
        self, resources: Counter[str], nodes: Collection[str], posts: list[tuple[str, str, int]]
    ) -> None:
        """Fit the work in flight to the cluster's resources, and to the progress that tasks have posted."""
        offered, gpus = int(resources["CPU"]), int(resources["GPU"]) if self._wants_gpus else 0
        cpus = min(offered, self._workers or offered)
        self._slots = slots = cpus * self._tasks_per_cpu
        self._max_items = 2 * max(slots, gpus, 1)
        self._board = replace(self._board, interval=max(slots / _POSTS_PER_SECOND, POLL_SECONDS))
        # Tasks that queue in Ray hide the driver's latency.
        self._gate.resize(slots, backlog=slots if cpus == offered else 0)
        for pool in self._pools:
            pool.resize(cpus, gpus, nodes)

        for graph, task, done in posts:
            if graph in self._runs:
                self._runs[graph][0].count(task, done)
        for run, item in self._runs.values():
            if run.unfinished and (run.is_stale or self._workload.is_late(item, run.unfinished, slots)):
                run.stop()

    def _wait(self, future: Future[None]) -> None:
        """Wait for a future in another thread than the engine's. Raise if the engine is closed meanwhile."""
        wait([future, self._closed], return_when=FIRST_COMPLETED)
        self._require_open()
        future.result()


@ray.remote(num_returns=2)
def _load_task(timeout: float, function: Callable[[T], R], item: T) -> tuple[None, R]:
    """Return None and `function(item)` as two Ray objects.

    The driver waits only for the first, so that the large result is never sent to it.
    """
    return None, call_with_timeout(timeout, function, item)
