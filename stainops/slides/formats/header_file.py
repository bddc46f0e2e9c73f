"""A file in storage, as the parsers of headers want it."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from stainops.errors import StainopsError, StorageError, UnreadableError
from stainops.slides.formats import faults
from stainops.slides.formats.limits import MAX_HEADER_BYTES
from stainops.storage import Entry

_BLOCK = 8 << 10


class HeaderFile(io.RawIOBase):
    """A seekable file with a block cache. It holds no handle: each miss is one range request."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.size = entry.size
        self._position = 0
        self._blocks: dict[int, memoryview] = {}
        self._failure: StainopsError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(int(offset) + (0, self._position, self.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = self.at(self._position, self.size if size < 0 else int(size))
        self._position += len(content)
        return content

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def at(self, start: int, size: int) -> bytes:
        """The bytes from `start` on; fewer than `size` if the file ends first."""
        blocks = self._blocks_of(start, start + size)
        if not all(block in self._blocks for block in blocks):
            self.fetch([(start, start + size + _BLOCK)])
        return b"".join(self._blocks[block] for block in blocks)[start % _BLOCK :][:size]

    def exactly(self, start: int, size: int) -> bytes:
        if start + size > self.size:
            raise faults.truncated()
        return self.at(start, size)

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Bring (start, stop) ranges into the cache, all in one round trip."""
        try:
            missing: set[int] = set()
            for start, stop in ranges:
                blocks = self._blocks_of(start, stop)[: MAX_HEADER_BYTES // _BLOCK + 1]
                missing.update(block for block in blocks if block not in self._blocks)
                if (len(missing) + len(self._blocks)) * _BLOCK > MAX_HEADER_BYTES:
                    raise UnreadableError(
                        f"the header is over the limit of {MAX_HEADER_BYTES // 10**6} MB; "
                        "the file is probably damaged"
                    )
            wanted = [(block * _BLOCK, min((block + 1) * _BLOCK, self.size)) for block in missing]
            self._blocks.update(zip(missing, read_whole_ranges(self.entry, wanted), strict=True))
        except StainopsError as error:
            self._failure = error
            raise

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Around a parser, which may swallow a failed read and carry on with half a header."""
        try:
            with faults.as_damage("its header makes no sense"):
                yield
        finally:
            self._blocks.clear()
            if self._failure:
                raise self._failure from None

    def _blocks_of(self, start: int, stop: int) -> range:
        stop = min(stop, self.size)
        return range(max(start, 0) // _BLOCK, -(-stop // _BLOCK)) if start < stop else range(0)


def read_whole_ranges(entry: Entry, ranges: list[tuple[int, int]]) -> list[memoryview]:
    """Ranges that lay inside the file when it was listed."""
    parts = entry.location.read_ranges(ranges)
    if any(len(part) != stop - start for part, (start, stop) in zip(parts, ranges, strict=True)):
        raise StorageError(f"cannot read {entry.location}: it has become shorter since it was listed")
    return parts
