"""The engine that works in this process, on one item at a time. It never imports Ray."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from dask.callbacks import Callback, normalize_callback
from dask.local import get_sync

from stainops.engine.base import Engine, Graph, R, T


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
