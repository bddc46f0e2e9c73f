"""The interface that each kind of storage implements, and two ways to make many requests cheap.

A backend only makes requests. `Location` adds the retries and the error messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Buffer = bytes | bytearray | memoryview
OnError = Callable[[str, OSError], None]

CONNECTIONS = 16
"""The number of requests that a process sends to a remote store at once."""

_MAX_GAP = 16 << 10  # Fetching this many unwanted bytes costs less than a second request.
_MAX_SPAN = 16 << 20  # Ranges are not merged into a request for more bytes than this.
_MAX_UNASKED = 64 << 20  # A larger file is not downloaded whole for the sake of its first bytes.


class Stat(NamedTuple):
    """The metadata of one file, as a backend reports it. `Entry` describes the fields."""

    path: str
    size: int
    version: str
    checksum: str | None = None
    ctime: int = 0


class Backend(ABC):
    """The operations on one kind of storage.

    Paths are given without their protocol. A missing file raises `FileNotFoundError`.
    """

    @property
    def endpoint(self) -> str | None:
        """The name of the server or account, or None if a URL alone identifies the store."""
        return None

    @abstractmethod
    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """Return `content[start:stop]` of a file. If `start` is negative, `stop` must be None."""

    @abstractmethod
    def write(self, path: str, parts: Sequence[Buffer], *, exclusive: bool) -> None:
        """Write the parts as one file, atomically. With `exclusive`, raise `FileExistsError` if it exists."""

    @abstractmethod
    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        """Write the chunks as one file, atomically.

        The chunks can be iterated only once, so this method must retry its own requests.
        """

    @abstractmethod
    def copy(self, path: str, target: str, size: int) -> None:
        """Copy a file of `size` bytes to another path in the same store, atomically."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Return a file's metadata, or None if the path is a folder."""

    @abstractmethod
    def checksum(self, path: str) -> str | None:
        """Return a file's checksum as "kind:value", or None if the store cannot give one."""

    @abstractmethod
    def files(self, folder: str, *, deep: bool, on_error: OnError | None) -> Iterator[Stat]:
        """Yield the metadata of the files in a folder, and with `deep` those in its subfolders too."""


def require_usable_whole(start: int, size: int | None) -> None:
    """Raise unless a whole file of `size` bytes can stand in for the range from `start` that was asked for.

    A server may ignore the Range header. Its answer must then not be mistaken for a part of the file.
    """
    if size is None or size > _MAX_UNASKED or slice(start, None).indices(size)[0]:
        raise OSError(
            "its server ignores the Range header, and sends the whole file when asked for a part; "
            "download the file first, or use a server that supports range requests"
        )


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply an I/O-bound function to the items in threads, and return the results in order."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, items))


def merge_ranges(ranges: Sequence[tuple[int, int]]) -> tuple[list[list[int]], list[tuple[int, slice]]]:
    """Merge nearby (start, stop) byte ranges, so that fewer requests fetch them.

    Return the [start, stop] spans to fetch and, for each range, the index of its span and its slice within
    that span.
    """
    spans: list[list[int]] = []
    cuts = {}
    for start, stop in sorted(set(ranges)):
        if not spans or start - spans[-1][1] > _MAX_GAP or stop - spans[-1][0] > _MAX_SPAN:
            spans.append([start, stop])
        spans[-1][1] = max(spans[-1][1], stop)
        cuts[start, stop] = len(spans) - 1, slice(start - spans[-1][0], stop - spans[-1][0])
    return spans, [cuts[wanted] for wanted in ranges]
