"""What both engines do: lead a bounded number of items through their steps, each in a thread of its own.

A thread only waits for the actors and graphs that it calls on, so an item's steps read as a plain function.

The engine that works in this process, on one item at a time. It never imports Ray.
"""

import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from dask.callbacks import Callback, normalize_callback
from dask.local import get_sync

from stainops.errors import StainopsError

if TYPE_CHECKING:
    from dask.task_spec import Task

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
Graph = Mapping[str, "Task"]

TICK = 1.0  # seconds between looks at the cluster
_GRACE = 5.0  # seconds for the steps under way to end, once the engine is closed

rank: ContextVar[int] = ContextVar("rank", default=0)
"""The place of this thread's item among all that were started. The oldest is served first."""


@dataclass(frozen=True)
class Failure:
    reason: str


class Engine(ABC):
    def __init__(self) -> None:
        self._ranks = itertools.count()
        self._under_way: set[Future[Any]] = set()
        self._closed: Future[None] = Future()

    @abstractmethod
    def actors(self, factory: Callable[..., Callable[[T], R]], *arguments: Any) -> Callable[[T], R]:
        """A function that calls a free actor. Each actor builds `factory(*arguments)` once, and keeps it.

        The arguments travel with every call, so they should be small: a model's name, not the model.
        """

    @abstractmethod
    def compute(self, graph: Graph, key: str, on_task: Callable[[], None] = lambda: None) -> Any:
        """The value of `key` in a Dask graph. `on_task` is called whenever a task has succeeded."""

    @abstractmethod
    def _load(self, function: Callable[[T], Any], item: T) -> Any:
        """Call `function` in a task, and return what an actor will take for its result."""

    @abstractmethod
    def _capacity(self) -> int:
        """How many items may now be under way. Raises if the engine can work no more."""

    def map(self, steps: Callable[[T], R], items: Iterable[T]) -> Iterator[list[tuple[T, R | Failure]]]:
        """Yield the items that have just ended, with their results, at least once a second."""
        waiting, running = iter(items), dict[Future[R | Failure], T]()
        capacity = self._capacity()
        while True:
            for item in itertools.islice(waiting, max(capacity - len(running), 0)):
                running[self._start(partial(steps, item))] = item
            if not running:
                return
            ended, _ = wait(running, TICK, FIRST_COMPLETED)
            capacity = self._capacity()  # first, lest an item be blamed for the loss of the cluster
            yield [(running.pop(future), future.result()) for future in ended]

    def feed(
        self, actors: Callable[[Any], R], load: Callable[[T], Any], items: Iterable[T]
    ) -> Iterator[tuple[T, R | Failure]]:
        """Yield each item with `actors(load(item))`, in order.

        `load` runs in tasks, a bounded way ahead, and what it returns goes straight to an actor.
        """

        def steps(item: T) -> R:
            return actors(self._load(load, item))

        waiting, running = iter(items), deque[tuple[T, Future[R | Failure]]]()
        capacity = self._capacity()
        while True:
            for item in itertools.islice(waiting, max(capacity - len(running), 0)):
                running.append((item, self._start(partial(steps, item))))
            if not running:
                return
            ended, _ = wait([running[0][1]], TICK)
            capacity = self._capacity()
            if ended:
                item, future = running.popleft()
                yield item, future.result()

    def close(self) -> None:
        """Abandon the items under way."""
        self._closed.set_result(None)
        wait(self._under_way.copy(), _GRACE)

    def _require_open(self) -> None:
        if self._closed.done():
            raise StainopsError("the engine was closed")

    def _start(self, steps: Callable[[], R]) -> Future[R | Failure]:
        future: Future[R | Failure] = Future()

        def lead(place: int) -> None:
            rank.set(place)
            try:
                future.set_result(_attempt(steps))
            except BaseException as error:  # noqa: BLE001 - an exit, which the caller's thread must make
                future.set_exception(error)

        self._under_way.add(future)
        future.add_done_callback(self._under_way.discard)
        # A daemon, unlike a thread of an executor, cannot keep the process alive by hanging.
        threading.Thread(target=lead, args=[next(self._ranks)], daemon=True).start()
        return future


def _attempt(steps: Callable[[], R]) -> R | Failure:
    try:
        return steps()
    except StainopsError as error:
        return Failure(str(error))
    except Exception as error:
        log.exception("Unexpected error in a worker")
        return Failure(f"unexpected {type(error).__name__}: {error}")


class InlineEngine(Engine):
    def actors(self, factory: Callable[..., Callable[[T], R]], *arguments: Any) -> Callable[[T], R]:
        actor = cache(partial(factory, *arguments))
        return lambda item: actor()(item)

    def compute(self, graph: Graph, key: str, on_task: Callable[[], None] = lambda: None) -> Any:
        hooks = Callback(pretask=lambda *_: self._require_open(), posttask=lambda *_: on_task())
        return get_sync(graph, key, callbacks=[normalize_callback(hooks)])

    def _load(self, function: Callable[[T], Any], item: T) -> Any:
        return function(item)

    def _capacity(self) -> int:
        return 1
