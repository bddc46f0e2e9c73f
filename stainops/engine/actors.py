"""Ray actors that follow the cluster as nodes come and go, and the gates that limit the work in flight."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from stainops.engine.watchdog import call_with_timeout
from stainops.errors import StainopsError

log = logging.getLogger(__name__)

ATTEMPTS = 3
# An idle actor that reserved a whole CPU would block every Dask task, so a gate counts the busy actors
# instead. Reserving a tiny share still keeps actors off a head node that offers no CPU.
_ON_CPU, _ON_GPU = {"num_cpus": 0.001}, {"num_gpus": 1, "num_cpus": 0}
_FIRST_ACTORS = 8


class WorkerLostError(StainopsError):
    """The worker process that ran a call crashed, was killed or timed out."""


async def result_of(reference: Any) -> Any:
    """Return the value of a Ray object, or raise the error of the task that was to make it."""
    try:
        return await reference
    except RayError as error:
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise error.cause from error
        log.debug("A worker was lost: %s", error)
        raise WorkerLostError(f"its worker crashed, ran out of memory or hung, {ATTEMPTS} times") from None


class Gate:
    """A resizable semaphore for coroutines, which admits them in the order of their arrival.

    A caller that enters with `queues=True` submits work that can wait in Ray's own queue. It is admitted
    before the others, and may exceed the gate's size by up to `backlog`.
    """

    def __init__(self) -> None:
        self._size = self._backlog = self._admitted = 0
        self._waiting = {queues: deque[asyncio.Future[None]]() for queues in (True, False)}

    def resize(self, size: int, backlog: int = 0) -> None:
        self._size, self._backlog = size, backlog
        self._admit()

    def enter(self, *, queues: bool = False) -> asyncio.Future[None]:
        """Request a slot, and return a future that completes when the caller is admitted."""
        self._waiting[queues].append(ticket := asyncio.get_running_loop().create_future())
        self._admit()
        return ticket

    def leave(self) -> None:
        self._admitted -= 1
        self._admit()

    @asynccontextmanager
    async def slot(self, *, queues: bool = False) -> AsyncIterator[None]:
        await self.enter(queues=queues)
        try:
            yield
        finally:
            self.leave()

    def _admit(self) -> None:
        for queues, tickets in self._waiting.items():
            while tickets and self._admitted < self._size + queues * self._backlog:
                if not (ticket := tickets.popleft()).cancelled():
                    self._admitted += 1
                    ticket.set_result(None)


@dataclass(eq=False)
class _Member:
    handle: Any
    has_gpu: bool
    node: str | None = None
    """The ID of the actor's node, once it has answered a call."""


class ActorPool:
    """The actors of one factory: one for each GPU or, while there is none, up to one for each CPU."""

    def __init__(self, factory: Callable[..., Any], timeout: float, cpu_gate: Gate) -> None:
        # The class is named after the factory, because `ps` and Ray's dashboard show that name.
        self._class: Any = ray.remote(type(getattr(factory, "__name__", "Actor"), (_Actor,), {}))
        self._factory, self._timeout = factory, timeout
        self._cpu_gate, self._gate = cpu_gate, Gate()
        self._members: set[_Member] = set()
        self._idle: list[_Member] = []
        self._on_gpus = False

    def resize(self, cpus: int, gpus: int, nodes: Collection[str]) -> None:
        """Fit the pool to these resources and live nodes, and end the actors that no longer fit."""
        self._on_gpus = gpus > 0
        # A busy actor finishes its call, unless it is still waiting for a node that may never come.
        spare = [member for member in self._members if not member.node] + self._idle
        for member in spare:
            if member.has_gpu != self._on_gpus or (member.node and member.node not in nodes):
                self._dismiss(member)
        surplus = sum(member.has_gpu == self._on_gpus for member in self._members) - (gpus or cpus)
        for member in [member for member in spare if member in self._members][: max(surplus, 0)]:
            self._dismiss(member)
        # The pool at most doubles at a time, since a few actors often suffice to keep many tasks busy.
        proven = sum(bool(member.node) for member in self._members)
        self._gate.resize(gpus or min(cpus, max(2 * proven, _FIRST_ACTORS)))

    async def call(self, item: Any, *arguments: Any) -> Any:
        """Return an actor's result for an item. If the actor is lost, another one is tried."""
        attempts = 0
        while True:
            async with self._gate.slot(), nullcontext() if self._on_gpus else self._cpu_gate.slot():
                member = self._idle.pop() if self._idle else self._start()
                try:
                    answer = member.handle.call.remote(self._timeout, item, self._factory, *arguments)
                    member.node, result = await result_of(answer)
                except WorkerLostError:
                    attempts += member in self._members  # It is no fault of the item if `resize` ended it.
                    self._dismiss(member)  # It may be unreachable but still running.
                    if attempts == ATTEMPTS:
                        raise
                else:
                    return result
                finally:
                    if member.has_gpu != self._on_gpus:
                        self._dismiss(member)
                    elif member in self._members:
                        self._idle.append(member)
            await asyncio.sleep(attempts)  # If a whole node was lost, `resize` learns of it meanwhile.

    def close(self) -> None:
        for member in list(self._members):
            self._dismiss(member)

    def _start(self) -> _Member:
        needs = _ON_GPU if self._on_gpus else _ON_CPU
        handle = self._class.options(scheduling_strategy="SPREAD", **needs).remote(self._on_gpus)
        self._members.add(member := _Member(handle, self._on_gpus))
        return member

    def _dismiss(self, member: _Member) -> None:
        if member in self._idle:
            self._idle.remove(member)
        if member in self._members:
            self._members.remove(member)
            ray.kill(member.handle)


class _Actor:
    """The body of a Ray actor, which builds its function once and applies it to each item."""

    def __init__(self, has_gpu: bool) -> None:
        self._function: Callable[[Any], Any] | None = None
        self._node = ray.get_runtime_context().get_node_id()
        if not has_gpu:  # Otherwise all such actors on a node with GPUs would use its first one.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def call(
        self, timeout: float, item: Any, factory: Callable[..., Any], *arguments: Any
    ) -> tuple[str, Any]:
        """Return this node's ID and the result for an item. The first call builds `factory(*arguments)`.

        Later calls send the arguments only because unpickling them delivers the driver's latest S3 keys.
        """
        if self._function is None:
            self._function = call_with_timeout(timeout, factory, *arguments)
        return self._node, call_with_timeout(timeout, self._function, item)
