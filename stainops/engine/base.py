"""The interface and scheduling that both engines share, and the inline engine, which never imports Ray.

An engine works on a bounded number of items at once. The steps for one item are a coroutine, which only waits
for actors and graphs. All coroutines run in one thread, however large the cluster is.
"""

import asyncio
import inspect
import itertools
import logging
import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from dask.local import get_sync

from stainops.engine.watchdog import on_each_block
from stainops.engine.workload import Item, Workload
from stainops.errors import StainopsError

if TYPE_CHECKING:
    from dask.task_spec import Task

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
Graph = Mapping[str, "Task"]

POLL_SECONDS = 1.0
"""The number of seconds between checks of the cluster's health and size."""
_CLOSE_SECONDS = 5.0
"""The number of seconds that closing an engine waits for the running items to stop."""

_current_item: ContextVar[Item] = ContextVar("current_item")


@dataclass(frozen=True)
class Failure:
    """The result of an item whose processing raised an exception, with a message for the user."""

    reason: str


@dataclass
class Actors(Generic[T, R]):
    """A pool of actors. Calling it passes an item to an idle one, and waits for the result."""

    _engine: "Engine"
    _call: Callable[..., Awaitable[R]]
    arguments: tuple[Any, ...]
    """The arguments of the factory. A change affects only the actors that start afterwards."""

    def __call__(self, item: T) -> R:
        return self._engine.run(self.ask(item))

    async def ask(self, item: T) -> R:
        """Return an actor's result for an item. This is the form for the steps of `Engine.map`."""
        return await self._call(item, *self.arguments)


class Engine(ABC):
    """A scheduler that processes many items at once, where the failure of one does not affect the others."""

    def __init__(self) -> None:
        self._workload = Workload()
        self._expected = 0
        self._closed: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        # Unlike an executor's thread, a daemon thread that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._serve, name="stainops-engine", daemon=True)
        self._thread.start()

    def actors(self, factory: Callable[..., Callable[[T], R]], *arguments: Any) -> Actors[T, R]:
        """Return a pool of actors, which start as they are needed.

        Each actor calls `factory(*arguments)` once, and uses the resulting function for all its calls. The
        arguments are sent with every call, so they should be small: a model's name, not the model.
        """
        return Actors(self, self._pool(factory), arguments)

    @overload
    def map(
        self, steps: Callable[[T], Awaitable[R]], items: Iterable[T], weight: Callable[[T], float] = ...
    ) -> Iterator[list[tuple[T, R | Failure]]]: ...

    @overload
    def map(self, steps: Callable[[T], R], items: Iterable[T]) -> Iterator[list[tuple[T, R | Failure]]]: ...

    def map(
        self, steps: Callable[[T], Any], items: Iterable[T], weight: Callable[[T], float] = lambda _: 1
    ) -> Iterator[list[tuple[T, R | Failure]]]:
        """Call `steps` on each item, and yield lists of (item, result) as the items finish.

        `steps` is a coroutine function or a pool of actors. A plain function works too, but on only a few
        items at once, because each takes a thread. `weight` guesses how much work an item is, as a positive
        number. A list is yielded at least once a second, even if it is empty.
        """
        weighed = [(item, weight(item)) for item in items]
        self._workload = workload = Workload([size for _, size in weighed])
        start = _as_coroutine_function(steps)

        async def process(item: T, size: float) -> tuple[T, R | Failure]:
            _current_item.set(progress := Item(size))
            result = await _result_or_failure(start(item))
            workload.end(progress)
            return item, result

        waiting, running, finished = iter(weighed), 0, queue.SimpleQueue[Future[tuple[T, R | Failure]]]()
        capacity = self._capacity()
        while True:
            for item, size in itertools.islice(waiting, max(capacity - running, 0)):
                self._start(process(item, size)).add_done_callback(finished.put)
                running += 1
            if not running:
                return
            ended = []
            with suppress(queue.Empty):
                ended.append(finished.get(timeout=POLL_SECONDS))
            ended += [finished.get() for _ in range(finished.qsize())]
            running -= len(ended)
            # This raises if the cluster is lost, before any item is reported as failed because of that.
            capacity = self._capacity()
            yield [future.result() for future in ended]

    async def compute(
        self,
        cut: Callable[[int], Graph],
        key: str,
        blocks: int,
        on_blocks: Callable[[int], None] = lambda _: None,
    ) -> Any:
        """Return the value of `key` in the Dask graph of the item that `map` is processing.

        Args:
            cut: Returns the graph in which no task has more than the given number of blocks. A task calls
                `block_done` after each, and takes the values of other tasks as its last arguments. The engine
                may stop a graph and cut it again, so a task should skip the blocks that are saved.
            key: The task whose value is wanted.
            blocks: The number of blocks in the whole graph.
            on_blocks: Is called with the number of blocks that have been finished since its last call.
        """
        item = _current_item.get()
        self._workload.plan(item, blocks)

        def advance(done: int) -> None:
            if (new := min(done, blocks) - item.done) > 0:
                self._workload.advance(item, item.done + new)
                on_blocks(new)

        value = await self._compute(cut, key, item, advance)
        advance(blocks)
        return value

    def feed(
        self, actors: Actors[Any, R], load: Callable[[T], Any], items: Iterable[T]
    ) -> Iterator[tuple[T, R | Failure]]:
        """Yield each item with `actors(load(item))`, in order.

        `load` runs in tasks, a bounded number of items ahead. Its result goes straight to an actor, without
        passing through this process. The items are not counted beforehand, so see `expect`.
        """

        async def steps(item: T) -> R:
            return await actors.ask(await self._load(load, item))

        waiting, running = iter(items), deque[tuple[T, Future[R | Failure]]]()
        capacity = self._capacity()
        while True:
            for item in itertools.islice(waiting, max(capacity - len(running), 0)):
                running.append((item, self._start(_result_or_failure(steps(item)))))
            if not running:
                return
            ended, _ = wait([running[0][1]], POLL_SECONDS)
            capacity = self._capacity()
            if ended:
                item, future = running.popleft()
                yield item, future.result()

    def expect(self, actors: int) -> None:
        """Say how many actors the rest of a `feed` could keep busy, so that a cluster can grow to that."""
        self._expected = actors

    def run(self, steps: Awaitable[R]) -> R:
        """Run a coroutine in the engine's thread, and wait for its result."""
        future = self._start(steps)
        while not future.done():
            self._require_open()
            self._capacity()
            wait([future], POLL_SECONDS)
        return future.result()

    def close(self) -> None:
        """Abandon the running items, and wait briefly for the engine's thread to stop."""
        self._closed.set_result(None)
        self._thread.join(_CLOSE_SECONDS)

    @abstractmethod
    def _pool(self, factory: Callable[..., Callable[[T], R]]) -> Callable[..., Awaitable[R]]:
        """Return a coroutine function that takes an item and the factory's arguments, and calls an actor."""

    @abstractmethod
    async def _compute(
        self, cut: Callable[[int], Graph], key: str, item: Item, advance: Callable[[int], None]
    ) -> Any:
        """Do the work of `compute`. `advance` takes the total number of finished blocks."""

    @abstractmethod
    async def _load(self, function: Callable[[T], Any], item: T) -> Any:
        """Call `function(item)` in a task, and return its result or a reference that an actor can resolve."""

    @abstractmethod
    def _capacity(self) -> int:
        """Return how many items may be running now. Raise if the engine can no longer work."""

    def _require_open(self) -> None:
        if self._closed.done():
            raise StainopsError("the engine was closed")

    def _start(self, steps: Awaitable[R]) -> Future[R]:
        """Start a coroutine in the engine's thread, and return the future of its result."""
        future: Future[R] = Future()

        async def run_steps() -> None:
            try:
                future.set_result(await steps)
            except BaseException as error:  # noqa: BLE001 - the caller's thread must raise an exit
                future.set_exception(error)

        def create_task() -> None:
            self._tasks.add(task := self._loop.create_task(run_steps()))
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(create_task)
        return future

    def _serve(self) -> None:
        """Run the coroutines until the engine is closed, and then cancel those that are left."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([asyncio.wrap_future(self._closed, loop=self._loop)]))


class InlineEngine(Engine):
    """The engine that works in this process, on one item at a time."""

    def _pool(self, factory: Callable[..., Callable[[T], R]]) -> Callable[..., Awaitable[R]]:
        actor: Callable[[T], R] | None = None

        async def call(item: T, *arguments: Any) -> R:
            nonlocal actor
            self._require_open()
            actor = actor or factory(*arguments)
            return actor(item)

        return call

    async def _compute(
        self, cut: Callable[[int], Graph], key: str, item: Item, advance: Callable[[int], None]
    ) -> Any:
        def count_block() -> None:
            advance(item.done + 1)
            self._require_open()

        self._require_open()
        with on_each_block(count_block):
            return get_sync(cut(item.blocks), key)

    async def _load(self, function: Callable[[T], Any], item: T) -> Any:
        return function(item)

    def _capacity(self) -> int:
        return 1


def _as_coroutine_function(steps: Callable[[T], Any]) -> Callable[[T], Awaitable[Any]]:
    if isinstance(steps, Actors):
        return steps.ask
    return steps if inspect.iscoroutinefunction(steps) else lambda item: asyncio.to_thread(steps, item)


async def _result_or_failure(steps: Awaitable[R]) -> R | Failure:
    try:
        return await steps
    except StainopsError as error:
        return Failure(str(error))
    except Exception as error:
        log.exception("Unexpected error in a worker")
        return Failure(f"unexpected {type(error).__name__}: {error}")
