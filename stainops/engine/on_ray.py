"""The bound on work in flight.

The engine that works on a Ray cluster: Ray's actors, and Dask on Ray.
"""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import ray
from dask.task_spec import Task
from ray.exceptions import RayError, RayTaskError
from ray.util.dask import ray_dask_get
from ray.util.dask.callbacks import RayCallback

from stainops.engine.base import TICK, Engine, Graph, R, T, rank
from stainops.engine.cluster import Cluster
from stainops.engine.watchdog import watched
from stainops.errors import StainopsError
from stainops.storage.s3.access import Access
from stainops.storage.s3.connection import borrow, lend


class Gate:
    """A semaphore that can be resized, and that lets the lowest rank in first.

    Work that *queues*, as a task does inside Ray, may go `backlog` beyond the size, and goes before the rest.
    """

    def __init__(self) -> None:
        self._size = self._backlog = self._inside = 0
        self._waiting: list[tuple[bool, int, int, Future[None]]] = []
        self._arrivals = itertools.count()
        self._lock = threading.RLock()

    def resize(self, size: int, backlog: int = 0) -> None:
        with self._lock:
            self._size, self._backlog = size, backlog
            self._admit()

    def enter(self, rank: int, *, queues: bool = False) -> Future[None]:
        """A future that is done once the caller is inside."""
        ticket: Future[None] = Future()
        with self._lock:
            heapq.heappush(self._waiting, (not queues, rank, next(self._arrivals), ticket))
            self._admit()
        return ticket

    def leave(self) -> None:
        with self._lock:
            self._inside -= 1
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._inside < self._size + (0 if self._waiting[0][0] else self._backlog):
            self._inside += 1
            heapq.heappop(self._waiting)[-1].set_result(None)


log = logging.getLogger(__name__)

TRIES = 3
# An idle actor that held a whole CPU would block every Dask task. The gate counts the busy ones
# instead. A sliver still keeps actors off a head node that offers no CPU.
_ACTOR_SHARE, _TASK_SHARE = 0.001, 0.98
_PROCESS_BYTES = 550 << 20  # on average, of the actors and the tasks' workers


class WorkerLostError(StainopsError):
    """A call ended with the process that ran it."""


class RayEngine(Engine):
    def __init__(
        self, cluster: Cluster, workers: int | None, timeout: float, *, remote: bool, gpus: bool
    ) -> None:
        super().__init__()
        ray.util.register_serializer(Access, serializer=lend, deserializer=borrow)
        self._cluster, self._timeout = cluster, timeout
        self._tasks_per_cpu = 2 if remote else 1
        self._task_options = {"num_cpus": _TASK_SHARE / self._tasks_per_cpu, "max_retries": TRIES - 1}
        resources = cluster.resources()
        if not resources["CPU"]:
            log.warning("The Ray cluster has no CPU yet; waiting for a worker node")
        if cluster.is_embedded and not workers:  # a laptop may have more cores than memory
            workers = max(int(resources["memory"] / _PROCESS_BYTES / (self._tasks_per_cpu + 1)), 1)
        self._workers = workers
        self._on_gpus = gpus and resources["GPU"] >= 1
        self._cpu_gate, self._actor_gate = Gate(), Gate()
        self._actors: set[Any] = set()
        self._resize()

    def actors(self, factory: Callable[..., Callable[[T], R]], *arguments: Any) -> Callable[[T], R]:
        # Under the factory's name, which `ps` and Ray's dashboard show.
        kind: Any = ray.remote(type(getattr(factory, "__name__", "Actor"), (_Actor,), {}))
        needs = {"num_gpus": 1, "num_cpus": 0} if self._on_gpus else {"num_cpus": _ACTOR_SHARE}
        start = kind.options(scheduling_strategy="SPREAD", **needs).remote
        idle: list[Any] = []

        def attempt(item: T) -> R:
            try:
                actor = idle.pop()
            except IndexError:
                self._actors.add(actor := start())
            try:
                return self._result(actor.call.remote(self._timeout, item, factory, *arguments).future())
            except WorkerLostError:
                self._actors.discard(actor)
                ray.kill(actor)  # it may only be out of reach
                raise
            finally:
                if actor in self._actors:
                    idle.append(actor)

        def call(item: T) -> R:
            on_cpu = nullcontext() if self._on_gpus else self._inside(self._cpu_gate)
            with self._inside(self._actor_gate), on_cpu:
                for _ in range(TRIES - 1):
                    try:
                        return attempt(item)
                    except WorkerLostError:
                        continue
                return attempt(item)

        return call

    def compute(self, graph: Graph, key: str, on_task: Callable[[], None] = lambda: None) -> Any:
        """Dask walks the whole graph and submits it to Ray. We only hold it back at the gate.

        A task that has inputs passes freely: it takes no CPU while it waits for them.
        """
        place, ended, failed = rank.get(), list[Future[None]](), list[Future[Any]]()

        def before(task: Task, key: str, inputs: dict[str, Any]) -> None:
            if not inputs:
                self._result(self._cpu_gate.enter(place, queues=True))
                if failed:
                    self._cpu_gate.leave()
                    raise _AbandonedError

        def after(task: Task, key: str, inputs: dict[str, Any], ref: Any) -> None:
            ended.append(Future())
            ref.future().add_done_callback(partial(settle, not inputs, ended[-1]))

        def settle(is_inside: bool, end: Future[None], outcome: Future[Any]) -> None:
            if outcome.exception():
                failed.append(outcome)
            else:
                on_task()
            if is_inside:
                self._cpu_gate.leave()
            end.set_result(None)

        tasks = {k: Task(k, watched, self._timeout, t.func, *t.args, **t.kwargs) for k, t in graph.items()}
        hooks = RayCallback(before, after, None, None, None, None)  # type: ignore[call-arg]
        options = {"ray_callbacks": [hooks], "ray_remote_args": self._task_options, "ray_persist": True}
        try:
            with ThreadPool(1) as submitter:
                [result] = ray_dask_get(tasks, [key], pool=submitter, **options)
        except _AbandonedError:
            pass
        for end in ended:  # even after a failure, so that nothing writes once an item has ended
            self._result(end)
        return self._result(failed[0] if failed else result.future())

    def close(self) -> None:
        super().close()
        ray.util.deregister_serializer(Access)
        while self._actors:
            ray.kill(self._actors.pop())

    def _load(self, function: Callable[[T], Any], item: T) -> Any:
        with self._inside(self._cpu_gate, queues=True):
            task: Any = _load.options(**self._task_options)
            done, value = task.remote(self._timeout, function, item)
            try:
                self._result(done.future())
            except Exception:
                value.future()  # or Ray prints the error again, as one that nobody has seen
                raise
        return value

    def _capacity(self) -> int:
        self._cluster.require_alive()
        if time.monotonic() - self._resized >= TICK:
            self._resize()
        return self._items

    def _resize(self) -> None:
        resources = self._cluster.resources()
        offered = max(int(resources["CPU"]), 1)  # so that a cluster scaled to nothing sees a demand
        cpus = min(offered, self._workers or offered)
        slots, actors = cpus * self._tasks_per_cpu, max(int(resources["GPU"]), 1) if self._on_gpus else cpus
        # Tasks that queue in Ray hide the driver's latency, and show an autoscaler the demand.
        self._cpu_gate.resize(slots, backlog=slots if cpus == offered else 0)
        self._actor_gate.resize(actors)
        self._items, self._resized = 2 * max(slots, actors), time.monotonic()

    @contextmanager
    def _inside(self, gate: Gate, *, queues: bool = False) -> Iterator[None]:
        self._result(gate.enter(rank.get(), queues=queues))
        try:
            yield
        finally:
            gate.leave()

    def _result(self, future: Future[R]) -> R:
        """Wait outside Ray, which must have no thread in it when it shuts down."""
        wait([future, self._closed], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        self._require_open()
        try:
            return future.result()
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                raise error.cause from error
            log.debug("A worker was lost: %s", error)
            raise WorkerLostError(f"its worker crashed, ran out of memory or hung, {TRIES} times") from None


class _AbandonedError(Exception):
    """Stops Dask from submitting the rest of a graph."""


class _Actor:
    _state: Callable[[Any], Any] | None = None

    def call(self, timeout: float, item: Any, factory: Callable[..., Any], *arguments: Any) -> Any:
        """The first call builds the state. Later arguments serve only to bring the driver's latest keys."""
        if self._state is None:
            self._state = watched(timeout, factory, *arguments)
        return watched(timeout, self._state, item)


@ray.remote(num_returns=2)
def _load(timeout: float, function: Callable[[T], R], item: T) -> tuple[None, R]:
    """The driver waits for the first value, so that the second never travels to it."""
    return None, watched(timeout, function, item)
