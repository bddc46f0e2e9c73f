"""The interface and scheduling that both engines share, and the inline engine, which never imports Ray.

An engine works on a bounded number of items at once, each in its own thread. That thread only waits for the
actors and graphs that it calls, so the steps for one item can be written as a plain function.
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

POLL_SECONDS = 1.0
"""The number of seconds between checks of the cluster's health and size."""
_CLOSE_SECONDS = 5.0
"""The number of seconds that closing an engine waits for the running items to stop."""

rank: ContextVar[int] = ContextVar("rank", default=0)
"""The position of the current thread's item in the order of starting. Lower ranks get workers first."""


@dataclass(frozen=True)
class Failure:
    """The result of an item whose processing raised an exception, with a message for the user."""

    reason: str


class Engine(ABC):
    """A scheduler that processes many items at once, where the failure of one does not affect the others."""

    def __init__(self) -> None:
        self._ranks = itertools.count()
        self._running: set[Future[Any]] = set()
        self._closed: Future[None] = Future()

    @abstractmethod
    def actors(self, factory: Callable[..., Callable[[T], R]], *arguments: Any) -> Callable[[T], R]:
        """Return a function that passes its argument to an idle actor and waits for the result.

        Each actor calls `factory(*arguments)` once, and uses the resulting function for all its calls. The
        arguments are sent with every call, so they should be small: a model's name, not the model.
        """

    @abstractmethod
    def compute(self, graph: Graph, key: str, on_task: Callable[[], None] = lambda: None) -> Any:
        """Return the value of `key` in a Dask graph. `on_task` is called after each task that succeeds."""

    @abstractmethod
    def _load(self, function: Callable[[T], Any], item: T) -> Any:
        """Call `function(item)` in a task, and return its result or a reference that an actor can resolve."""

    @abstractmethod
    def _capacity(self) -> int:
        """Return how many items may be running now. Raise if the engine can no longer work."""

    def map(self, steps: Callable[[T], R], items: Iterable[T]) -> Iterator[list[tuple[T, R | Failure]]]:
        """Call `steps` on each item, and yield lists of (item, result) as the items finish.

        A list is yielded at least once a second, even if it is empty.
        """
        waiting, running = iter(items), dict[Future[R | Failure], T]()
        capacity = self._capacity()
        while True:
            for item in itertools.islice(waiting, max(capacity - len(running), 0)):
                running[self._start(partial(steps, item))] = item
            if not running:
                return
            ended, _ = wait(running, POLL_SECONDS, FIRST_COMPLETED)
            # This raises if the cluster is lost, before any item is reported as failed because of that.
            capacity = self._capacity()
            yield [(running.pop(future), future.result()) for future in ended]

    def feed(
        self, actors: Callable[[Any], R], load: Callable[[T], Any], items: Iterable[T]
    ) -> Iterator[tuple[T, R | Failure]]:
        """Yield each item with `actors(load(item))`, in order.

        `load` runs in tasks, a bounded number of items ahead. Its result goes straight to an actor, without
        passing through this process.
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
            ended, _ = wait([running[0][1]], POLL_SECONDS)
            capacity = self._capacity()
            if ended:
                item, future = running.popleft()
                yield item, future.result()

    def close(self) -> None:
        """Abandon the running items, and wait briefly for their threads to stop."""
        self._closed.set_result(None)
        wait(self._running.copy(), _CLOSE_SECONDS)

    def _require_open(self) -> None:
        if self._closed.done():
            raise StainopsError("the engine was closed")

    def _start(self, steps: Callable[[], R]) -> Future[R | Failure]:
        """Run one item's steps in a new thread, and return the future of their result."""
        future: Future[R | Failure] = Future()

        def run_item(item_rank: int) -> None:
            rank.set(item_rank)
            try:
                future.set_result(_result_or_failure(steps))
            except BaseException as error:  # noqa: BLE001 - the caller's thread must raise an exit
                future.set_exception(error)

        self._running.add(future)
        future.add_done_callback(self._running.discard)
        # Unlike an executor's thread, a daemon thread that hangs cannot keep the process alive.
        threading.Thread(target=run_item, args=[next(self._ranks)], daemon=True).start()
        return future


class InlineEngine(Engine):
    """The engine that works in this process, on one item at a time."""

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


def _result_or_failure(steps: Callable[[], R]) -> R | Failure:
    try:
        return steps()
    except StainopsError as error:
        return Failure(str(error))
    except Exception as error:
        log.exception("Unexpected error in a worker")
        return Failure(f"unexpected {type(error).__name__}: {error}")
