"""One Dask graph on Ray: submitting it, following its progress, and stopping it.

A task may run for minutes. It posts its count of finished blocks in Ray's key-value store every few seconds,
and looks there whether it should stop. The driver collects all posts at once, so blocks cost it nothing.
"""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from dask.task_spec import Task, TaskRef
from ray.util.dask import ray_dask_get
from ray.util.dask.callbacks import RayCallback
from ray.util.dask.scheduler import MultipleReturnFunc

from stainops.engine import ray_internals
from stainops.engine.actors import Gate, result_of
from stainops.engine.base import Graph
from stainops.engine.watchdog import call_with_timeout, on_each_block, restart_timeout

# Submitting a task takes no time, so Dask gets a "thread pool" that calls each function at once.
_NO_POOL = SimpleNamespace(
    _pool=[None], apply_async=lambda function, args, kwds, callback: callback(function(*args, **kwds))
)
# Temporary S3 keys travel with a task, and the driver renews its own 15 minutes before they expire.
_LONGEST_SECONDS = 600


class StoppedError(Exception):
    """The engine has stopped a graph before its end."""


@dataclass(frozen=True)
class Board:
    """The part of Ray's key-value store through which one engine and its tasks talk."""

    prefix: str
    timeout: float
    interval: float = 1
    """The number of seconds between a task's posts."""

    def post(self, graph: str, task: str, done: int) -> None:
        ray_internals.put_key(f"{self.prefix}/done/{graph}/{done}/{task}")

    def collect(self) -> Iterator[tuple[str, str, int]]:
        """Remove the posts, and yield the graph, task and count of each."""
        for key in ray_internals.take_keys(f"{self.prefix}/done/"):
            graph, done, task = key.split("/", 2)
            yield graph, task, int(done)

    def stop(self, graph: str, timeout: float | None) -> None:
        ray_internals.put_key(f"{self.prefix}/stop/{graph}", timeout)

    def is_stopped(self, graph: str) -> bool:
        return ray_internals.has_key(f"{self.prefix}/stop/{graph}")

    def clear(self, graph: str) -> None:
        ray_internals.take_keys(f"{self.prefix}/stop/{graph}")


class GraphRun:
    """One attempt at a graph. `submit` runs in a thread of its own, and all else in the engine's."""

    def __init__(
        self, graph: Graph, board: Board, gate: Gate, earlier_blocks: int, advance: Callable[[int], None]
    ) -> None:
        self.name = uuid.uuid4().hex
        self.unfinished = sum(not task.dependencies for task in graph.values())
        """The number of tasks without inputs that have not ended."""
        self._graph, self._board, self._gate, self._advance = graph, board, gate, advance
        self._loop = asyncio.get_running_loop()
        self._followers: list[asyncio.Task[None]] = []
        self._done, self._total = dict.fromkeys(graph, 0), 0
        self._error: Exception | None = None
        self._is_stopping = False
        self._earlier_blocks, self._began = earlier_blocks, time.monotonic()

    @property
    def is_stale(self) -> bool:
        """Whether the tasks should be submitted anew. That is never so before they have made progress."""
        return self._total > self._earlier_blocks and time.monotonic() - self._began > _LONGEST_SECONDS

    def submit(self, key: str, options: dict[str, Any], wait: Callable[[Future[None]], None]) -> Any:
        """Hand the graph to Dask, and return the reference to the value of `key`.

        The caller holds one slot of the gate. Each further task without inputs waits for its own. A task with
        inputs is submitted at once, because it takes no CPU while it waits for them.
        """
        has_slot = True

        def before_submit(task: Task, name: str, inputs: dict[str, Any]) -> None:
            nonlocal has_slot
            if not inputs:
                if not has_slot:
                    wait(asyncio.run_coroutine_threadsafe(self._enter(), self._loop))
                has_slot = False

        def after_submit(task: Task, name: str, inputs: dict[str, Any], references: list[Any]) -> None:
            self._loop.call_soon_threadsafe(self._begin_following, name, not inputs, *references)

        tasks = {name: self._wrapped(name, task) for name, task in self._graph.items()}
        hooks = RayCallback(before_submit, after_submit, None, None, None, None)  # type: ignore[call-arg]
        try:
            [(_, value)] = ray_dask_get(
                tasks, [key], pool=_NO_POOL, ray_callbacks=[hooks], ray_remote_args=options, ray_persist=True
            )
        finally:
            if has_slot:
                self._loop.call_soon_threadsafe(self._gate.leave)
        return value

    async def finish(self) -> None:
        """Wait for every submitted task, so that nothing writes afterwards, and raise the first error."""
        for follower in self._followers:
            await follower
        if self._is_stopping:
            self._board.clear(self.name)
        if self._error:
            raise self._error

    def count(self, task: str, done: int) -> None:
        """Record how many blocks a task has finished."""
        self._total += max(done - self._done[task], 0)
        self._done[task] = max(done, self._done[task])
        self._advance(self._total)

    def stop(self, timeout: float | None = None) -> None:
        """Submit no more tasks, and make those that run stop after a block. The graph may still succeed."""
        if not self._is_stopping:
            self._is_stopping = True
            self._board.stop(self.name, timeout)

    def fail(self, error: Exception) -> None:
        """Stop the graph, and keep the error for `finish`, unless there is an earlier real one."""
        self.stop()
        if not self._error or isinstance(self._error, StoppedError):
            self._error = error

    async def _enter(self) -> None:
        await self._gate.enter(queues=True)
        if self._is_stopping:
            self._gate.leave()
            raise StoppedError

    def _begin_following(self, *arguments: Any) -> None:
        self._followers.append(self._loop.create_task(self._follow(*arguments)))

    async def _follow(self, task: str, holds_slot: bool, blocks: Any, value: Any) -> None:
        try:
            self.count(task, await result_of(blocks))
        except Exception as error:  # noqa: BLE001 - `finish` raises it
            value.future()  # Otherwise Ray prints the error again, as unhandled.
            self.fail(error)
        if holds_slot:
            self.unfinished -= 1
            self._gate.leave()

    def _wrapped(self, name: str, task: Task) -> Task:
        """Return a task that gives two Ray objects, so that the driver need not fetch its value."""
        inputs = [argument for argument in task.args if isinstance(argument, TaskRef)]
        arguments = task.args[: len(task.args) - len(inputs)]
        call = _Call(self._board, self.name, name, task.func, arguments)
        return Task(name, MultipleReturnFunc(call, 2), *inputs)


@dataclass(frozen=True)
class _Call:
    """The body of a Dask task on a worker. It returns the number of its blocks, and its value."""

    board: Board
    graph: str
    task: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, *inputs: tuple[int, Any]) -> tuple[int, Any]:
        done, posted_at = 0, time.monotonic()

        def count_block() -> None:
            nonlocal done, posted_at
            done += 1
            restart_timeout(self.board.timeout)
            if time.monotonic() - posted_at >= self.board.interval:
                self.board.post(self.graph, self.task, done)
                posted_at = time.monotonic()
                if self.board.is_stopped(self.graph):
                    raise StoppedError

        with on_each_block(count_block):
            values = [value for _, value in inputs]
            value = call_with_timeout(self.board.timeout, self.function, *self.arguments, *values)
        return done, value
