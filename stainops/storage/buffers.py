"""Content that comes in parts, sent on without joining them: that copy costs as much as the sending."""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from stainops.storage.backend import Buffer


class Joined(io.RawIOBase):
    """The parts as one file to read. A read stops at the end of a part."""

    def __init__(self, parts: Sequence[Buffer]) -> None:
        self._parts = [memoryview(part) for part in parts]
        self._starts = [0, *accumulate(map(len, parts))]
        self._position = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int = -1) -> memoryview | bytes:
        if size < 0:
            return self.readall()
        if self._position >= len(self):
            return b""
        index = bisect_right(self._starts, self._position) - 1
        view = self._parts[index][self._position - self._starts[index] :][:size]
        self._position += len(view)
        return view

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(len(self)), b""))


def regrouped(chunks: Iterable[Buffer], size: int) -> Iterator[list[memoryview]]:
    """The same bytes in groups of exactly `size`, and a last group that is smaller, or empty."""
    group: list[memoryview] = []
    room = size
    for chunk in chunks:
        rest = memoryview(bytes(chunk))  # a copy only if its maker could go on to change it
        while len(rest) >= room:
            yield [*group, rest[:room]]
            group, rest, room = [], rest[room:], size
        group.append(rest)
        room -= len(rest)
    yield group
