"""What a kind of storage must be able to do. `Location` adds retries and messages.

Many requests at once, and many byte ranges in few requests.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

Buffer = bytes | bytearray | memoryview
OnError = Callable[[str, OSError], None]

CONNECTIONS = 16


class Stat(NamedTuple):
    path: str
    size: int
    version: str
    checksum: str | None = None  # if it comes at no cost
    ctime: int = 0


class Backend(ABC):
    """Paths come without their protocol. What is not there raises `FileNotFoundError`."""

    @property
    @abstractmethod
    def endpoint(self) -> str | None: ...

    @abstractmethod
    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """As `content[start:stop]`. A negative start comes with no stop."""

    @abstractmethod
    def write(self, path: str, parts: Sequence[Buffer], *, exclusive: bool) -> None:
        """Atomic. If `exclusive`, a file that is there already raises `FileExistsError`."""

    @abstractmethod
    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        """Atomic. The chunks come only once, so this retries its own requests."""

    @abstractmethod
    def copy(self, path: str, target: str, size: int) -> None:
        """Atomic, and within this store."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """None for a folder."""

    @abstractmethod
    def checksum(self, path: str) -> str | None: ...

    @abstractmethod
    def files(self, folder: str, *, deep: bool, on_error: OnError | None) -> Iterator[Stat]: ...


T = TypeVar("T")
R = TypeVar("R")

_GAP = 16 << 10  # bytes between two ranges that cost less to fetch than a second request
_LIMIT = 16 << 20


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that mostly waits on storage, keeping the order."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, items))


def merged(ranges: Sequence[tuple[int, int]]) -> tuple[list[list[int]], list[tuple[int, slice]]]:
    """The [start, stop] spans to fetch, and for each range, which span holds it and where."""
    spans: list[list[int]] = []
    cuts = {}
    for start, stop in sorted(set(ranges)):
        if not spans or start - spans[-1][1] > _GAP or stop - spans[-1][0] > _LIMIT:
            spans.append([start, stop])
        spans[-1][1] = max(spans[-1][1], stop)
        cuts[start, stop] = len(spans) - 1, slice(start - spans[-1][0], stop - spans[-1][0])
    return spans, [cuts[wanted] for wanted in ranges]
