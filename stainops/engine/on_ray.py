"""The engine that runs on a Ray cluster, with Ray's actors and Dask on Ray.

Two gates limit the work in flight: one counts busy CPUs and the other busy actors. Both follow the size of
the cluster. Work whose worker crashes or hangs is retried.
"""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import ray
from dask.task_spec import Task
from ray.exceptions import RayError, RayTaskError
from ray.util.dask import ray_dask_get
from ray.util.dask.callbacks import RayCallback

from stainops.engine.base import POLL_SECONDS, Engine, Graph, R, T, rank
from stainops.engine.cluster import Cluster
from stainops.engine.watchdog import call_with_timeout
from stainops.errors import StainopsError
from stainops.storage.s3.access import Access
from stainops.storage.s3.connection import deserialize_access, serialize_access

log = logging.getLogger(__name__)

_ATTEMPTS = 3
# An idle actor that reserved a whole CPU would block every Dask task, so the gate counts the busy actors
# instead. Reserving a tiny share still keeps actors off a head node that offers no CPU.
_ACTOR_SHARE, _TASK_SHARE = 0.001, 0.98
_PROCESS_BYTES = 550 << 20  # This is the average memory use of an actor or a task's worker.


class _WorkerLostError(StainopsError):
    """The worker process that ran a call crashed, was killed or timed out."""


class RayEngine(Engine):
    """The engine that runs actors and tasks on a Ray cluster.

    `workers` limits the number of CPUs in use, and `timeout` the seconds that one call may take. See
    `open_engine` for `remote` and `gpus`.
    """

    def __init__(
        self, cluster: Cluster, workers: int | None, timeout: float, *, remote: bool, gpus: bool
    ) -> None:
        super().__init__()
        ray.util.register_serializer(Access, serializer=serialize_access, deserializer=deserialize_access)
        self._cluster, self._timeout = cluster, timeout
        self._tasks_per_cpu = 2 if remote else 1
        self._task_options = {"num_cpus": _TASK_SHARE / self._tasks_per_cpu, "max_retries": _ATTEMPTS - 1}
        resources = cluster.resources()
        if not resources["CPU"]:
            log.warning("The Ray cluster has no CPU yet; waiting for a worker node")
        if cluster.is_embedded and not workers:  # A laptop may lack the memory to use all its cores.
            workers = max(int(resources["memory"] / _PROCESS_BYTES / (self._tasks_per_cpu + 1)), 1)
        self._workers = workers
        self._on_gpus = gpus and resources["GPU"] >= 1
        self._cpu_gate, self._actor_gate = Gate(), Gate()
        self._actors: set[Any] = set()
        self._resize()

    def actors(self, factory: Callable[..., Callable[[T], R]], *arguments: Any) -> Callable[[T], R]:
        # The class is named after the factory, because `ps` and Ray's dashboard show that name.
        actor_class: Any = ray.remote(type(getattr(factory, "__name__", "Actor"), (_Actor,), {}))
        needs = {"num_gpus": 1, "num_cpus": 0} if self._on_gpus else {"num_cpus": _ACTOR_SHARE}
        start = actor_class.options(scheduling_strategy="SPREAD", **needs).remote
        idle: list[Any] = []

        def attempt(item: T) -> R:
            try:
                actor = idle.pop()
            except IndexError:
                self._actors.add(actor := start())
            try:
                return self._result(actor.call.remote(self._timeout, item, factory, *arguments).future())
            except _WorkerLostError:
                self._actors.discard(actor)
                ray.kill(actor)  # It may be unreachable but still running.
                raise
            finally:
                if actor in self._actors:
                    idle.append(actor)

        def call(item: T) -> R:
            on_cpu = nullcontext() if self._on_gpus else self._slot(self._cpu_gate)
            with self._slot(self._actor_gate), on_cpu:
                for _ in range(_ATTEMPTS - 1):
                    with suppress(_WorkerLostError):
                        return attempt(item)
                return attempt(item)

        return call

    def compute(self, graph: Graph, key: str, on_task: Callable[[], None] = lambda: None) -> Any:
        """Return the value of `key` in a graph, which Dask submits to Ray task by task.

        A task without inputs waits at the CPU gate before it is submitted. A task with inputs is submitted at
        once, because it takes no CPU while it waits for them.
        """
        item_rank, ended, failed = rank.get(), list[Future[None]](), list[Future[Any]]()

        def before_submit(task: Task, key: str, inputs: dict[str, Any]) -> None:
            if not inputs:
                self._result(self._cpu_gate.enter(item_rank, queues=True))
                if failed:
                    self._cpu_gate.leave()
                    raise _AbandonedError

        def after_submit(task: Task, key: str, inputs: dict[str, Any], ref: Any) -> None:
            ended.append(Future())
            ref.future().add_done_callback(partial(on_done, not inputs, ended[-1]))

        def on_done(holds_slot: bool, end: Future[None], outcome: Future[Any]) -> None:
            if outcome.exception():
                failed.append(outcome)
            else:
                on_task()
            if holds_slot:
                self._cpu_gate.leave()
            end.set_result(None)

        timed = (call_with_timeout, self._timeout)
        tasks = {name: Task(name, *timed, t.func, *t.args, **t.kwargs) for name, t in graph.items()}
        hooks = RayCallback(before_submit, after_submit, None, None, None, None)  # type: ignore[call-arg]
        options = {"ray_callbacks": [hooks], "ray_remote_args": self._task_options, "ray_persist": True}
        with suppress(_AbandonedError), ThreadPool(1) as submitter:
            [result] = ray_dask_get(tasks, [key], pool=submitter, **options)
        # Wait for every task even after a failure, so that nothing writes once the item has ended.
        for end in ended:
            self._result(end)
        return self._result(failed[0] if failed else result.future())

    def close(self) -> None:
        super().close()
        ray.util.deregister_serializer(Access)
        while self._actors:
            ray.kill(self._actors.pop())

    def _load(self, function: Callable[[T], Any], item: T) -> Any:
        with self._slot(self._cpu_gate, queues=True):
            task: Any = _load_task.options(**self._task_options)
            done, value = task.remote(self._timeout, function, item)
            try:
                self._result(done.future())
            except Exception:
                value.future()  # Otherwise Ray prints the error again, as unhandled.
                raise
        return value

    def _capacity(self) -> int:
        self._cluster.require_alive()
        if time.monotonic() - self._resized_at >= POLL_SECONDS:
            self._resize()
        return self._max_items

    def _resize(self) -> None:
        """Fit the gates and the number of running items to the cluster's current resources."""
        resources = self._cluster.resources()
        offered = max(int(resources["CPU"]), 1)  # A cluster that has scaled to zero must still see demand.
        cpus = min(offered, self._workers or offered)
        slots, actors = cpus * self._tasks_per_cpu, max(int(resources["GPU"]), 1) if self._on_gpus else cpus
        # Tasks that queue in Ray hide the driver's latency, and show an autoscaler the demand.
        self._cpu_gate.resize(slots, backlog=slots if cpus == offered else 0)
        self._actor_gate.resize(actors)
        self._max_items, self._resized_at = 2 * max(slots, actors), time.monotonic()

    @contextmanager
    def _slot(self, gate: "Gate", *, queues: bool = False) -> Iterator[None]:
        """Wait for a slot at the gate, and hold it for the duration of the block."""
        self._result(gate.enter(rank.get(), queues=queues))
        try:
            yield
        finally:
            gate.leave()

    def _result(self, future: Future[R]) -> R:
        """Return a future's result or raise its task's error. Stop waiting if the engine is closed.

        The wait is on a Python future, because no thread may be inside a call to Ray when Ray shuts down.
        """
        wait([future, self._closed], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        self._require_open()
        try:
            return future.result()
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                raise error.cause from error
            log.debug("A worker was lost: %s", error)
            reason = f"its worker crashed, ran out of memory or hung, {_ATTEMPTS} times"
            raise _WorkerLostError(reason) from None


class Gate:
    """A resizable semaphore that admits the caller with the lowest rank first.

    A caller that enters with `queues=True` submits work that can wait in Ray's own queue. It is admitted
    before the others, and may exceed the gate's size by up to `backlog`.
    """

    def __init__(self) -> None:
        self._size = self._backlog = self._admitted = 0
        self._waiting: list[tuple[bool, int, int, Future[None]]] = []
        self._arrivals = itertools.count()
        self._lock = threading.RLock()

    def resize(self, size: int, backlog: int = 0) -> None:
        with self._lock:
            self._size, self._backlog = size, backlog
            self._admit()

    def enter(self, rank: int, *, queues: bool = False) -> Future[None]:
        """Request a slot, and return a future that completes when the caller is admitted."""
        ticket: Future[None] = Future()
        with self._lock:
            heapq.heappush(self._waiting, (not queues, rank, next(self._arrivals), ticket))
            self._admit()
        return ticket

    def leave(self) -> None:
        with self._lock:
            self._admitted -= 1
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._admitted < self._size + (0 if self._waiting[0][0] else self._backlog):
            self._admitted += 1
            heapq.heappop(self._waiting)[-1].set_result(None)


class _AbandonedError(Exception):
    """The signal that stops Dask from submitting the rest of a graph after a task has failed."""


class _Actor:
    """The body of a Ray actor, which builds its function once and applies it to each item."""

    _function: Callable[[Any], Any] | None = None

    def call(self, timeout: float, item: Any, factory: Callable[..., Any], *arguments: Any) -> Any:
        """Apply the actor's function to an item, building it from `factory(*arguments)` on the first call.

        Later calls send the arguments only because unpickling them delivers the driver's latest S3 keys.
        """
        if self._function is None:
            self._function = call_with_timeout(timeout, factory, *arguments)
        return call_with_timeout(timeout, self._function, item)


@ray.remote(num_returns=2)
def _load_task(timeout: float, function: Callable[[T], R], item: T) -> tuple[None, R]:
    """Return None and `function(item)` as two Ray objects.

    The driver waits only for the first, so that the large result is never sent to it.
    """
    return None, call_with_timeout(timeout, function, item)
