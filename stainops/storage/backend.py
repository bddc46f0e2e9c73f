"""What a kind of storage must be able to do. `Location` adds retries and messages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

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
