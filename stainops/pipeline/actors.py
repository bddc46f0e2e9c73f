"""The pool of Ray actors that estimate, and what to make of work that went wrong."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from stainops.errors import StainopsError
from stainops.pipeline.engine import Failure

log = logging.getLogger(__name__)

Ref = Any  # ray.ObjectRef, which is generic only to type checkers

TRIES = 3
# An idle actor that held a whole CPU would block every Dask task. The scheduler counts the busy ones
# instead. A sliver still keeps actors off a head node that offers no CPU.
ACTOR_CPUS = 0.001


@ray.remote(num_cpus=ACTOR_CPUS, scheduling_strategy="SPREAD")
class Estimator:
    """A process that keeps its imports, compiled code and connections from slide to slide."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


@dataclass(frozen=True)
class _Call:
    tag: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    tries: int = 1


class ActorPool:
    """Grows on demand. An actor that dies is replaced, and its call is tried again."""

    def __init__(self) -> None:
        self._idle: list[Any] = []
        self.busy: dict[Ref, tuple[Any, _Call]] = {}

    def submit(self, tag: Any, function: Callable[..., Any], *arguments: Any) -> None:
        self._start(_Call(tag, function, arguments), self._idle.pop() if self._idle else None)

    def collect(self, ref: Ref) -> tuple[Any, Any] | None:
        """The tag of a call that has ended, and its result or `Failure`. None if it has been restarted."""
        actor, call = self.busy.pop(ref)
        try:
            result: Any = ray.get(ref)
        except RayTaskError as error:
            result = failure(error)
        except RayError as error:
            if call.tries == TRIES:
                return call.tag, failure(error)
            self._start(_Call(call.tag, call.function, call.arguments, call.tries + 1), None)
            return None
        self._idle.append(actor)
        return call.tag, result

    def map(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The result or `Failure` of each call, in order."""
        waiting, results = list(enumerate(calls)), {}
        while waiting or self.busy:
            while waiting and len(self.busy) < cluster_cpus():
                number, arguments = waiting.pop()
                self.submit(number, function, *arguments)
            for ref in ray.wait(list(self.busy), timeout=1)[0]:
                if ended := self.collect(ref):
                    results[ended[0]] = ended[1]
        return [results[number] for number in range(len(calls))]

    def _start(self, call: _Call, actor: Any) -> None:
        actor = actor or Estimator.remote()  # type: ignore[attr-defined]
        self.busy[actor.call.remote(call.function, *call.arguments)] = actor, call


def cluster_cpus() -> int:
    """At least 1, so that a cluster scaled to nothing sees a demand."""
    return max(int(ray.cluster_resources().get("CPU", 0)), 1)


def failure(error: RayError) -> Failure:
    if not isinstance(error, RayTaskError):
        log.debug("A worker was lost: %s", error)
        return Failure(f"its worker crashed, ran out of memory or hung, {TRIES} times")
    if isinstance(error.cause, StainopsError):
        return Failure(str(error.cause))
    log.error("Unexpected error in a worker:\n%s", error)
    return Failure(f"unexpected {type(error.cause).__name__}: {error.cause}")
