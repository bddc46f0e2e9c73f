"""A file in storage, as the parsers of headers want it."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from stainops.errors import StainopsError, StorageError
from stainops.formats import faults, limits
from stainops.storage import Entry

_BLOCK = 8 << 10
_NEAR = 256 << 10  # a miss this soon after the last one is part of a scan through the file
_MOST_AHEAD = 8 << 20


class HeaderFile(io.RawIOBase):
    """A seekable file with a block cache. It holds no handle: each miss is one range request."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.size = entry.size
        self._position = 0
        self._blocks: dict[int, memoryview] = {}
        self._ahead = self._fetched_to = 0
        self._ran_out = False
        self._failure: StainopsError | None = None

    def close(self) -> None:
        self._blocks.clear()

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
        self._ran_out |= len(content) < size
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
            self._fetch_ahead(start, start + size)
        return b"".join(self._blocks[block] for block in blocks)[start % _BLOCK :][:size]

    def exactly(self, start: int, size: int) -> bytes:
        if start + size > self.size:
            raise faults.truncated()
        return self.at(start, size)

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Bring (start, stop) ranges into the cache, all in one round trip."""
        spans = [self._blocks_of(start, stop) for start, stop in ranges]
        try:
            limits.check_header(sum(map(len, spans)) * _BLOCK)
            missing = {block for span in spans for block in span if block not in self._blocks}
            wanted = [(block * _BLOCK, min((block + 1) * _BLOCK, self.size)) for block in missing]
            self._blocks.update(zip(missing, read_whole_ranges(self.entry, wanted), strict=True))
        except StainopsError as error:
            self._failure = error
            raise

    def _fetch_ahead(self, start: int, stop: int) -> None:
        """A scan, as for the frames of a DICOM file that lacks their table, gets ever larger requests."""
        is_scan = start - _NEAR < self._fetched_to <= stop + _BLOCK
        self._ahead = min(max(2 * self._ahead * is_scan, _BLOCK), _MOST_AHEAD)
        if self._ahead == _MOST_AHEAD:
            self._blocks.clear()
        self._fetched_to = stop + self._ahead
        self.fetch([(start, self._fetched_to)])

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Around a parser, which may swallow a failed read and carry on with half a header."""
        try:
            yield
        except (StainopsError, MemoryError, ImportError):
            raise
        except Exception:  # noqa: BLE001 - a parser's own message may quote patient data from the file
            raise (
                faults.truncated() if self._ran_out else faults.damaged("its header makes no sense")
            ) from None
        finally:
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
