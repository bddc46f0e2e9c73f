"""The bound on work in flight."""

import heapq
import itertools
import threading
from concurrent.futures import Future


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
