"""A file object over local or remote storage, for the libraries that parse slide headers."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from stainops.errors import StainopsError, StorageError
from stainops.formats import faults, limits
from stainops.storage import Entry

_BLOCK_BYTES = 8 << 10
_SEQUENTIAL_GAP = 256 << 10  # A cache miss this close after the last fetch counts as sequential reading.
_MAX_READ_AHEAD = 8 << 20


class HeaderFile(io.RawIOBase):
    """A seekable, read-only file with a block cache.

    It holds no open handle: each cache miss is one range request.
    """

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.size = entry.size
        self._position = 0
        self._blocks: dict[int, memoryview] = {}
        self._read_ahead = self._fetched_to = 0
        self._hit_end = False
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
        content = self.read_at(self._position, self.size if size < 0 else int(size))
        self._position += len(content)
        self._hit_end |= len(content) < size
        return content

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def read_at(self, start: int, size: int) -> bytes:
        """Return `size` bytes from `start`, or fewer if the file ends first. The position does not move."""
        blocks = self._blocks_of(start, start + size)
        if not all(block in self._blocks for block in blocks):
            self._fetch_ahead(start, start + size)
        return b"".join(self._blocks[block] for block in blocks)[start % _BLOCK_BYTES :][:size]

    def read_exactly(self, start: int, size: int) -> bytes:
        """Return `size` bytes from `start`, or raise `UnreadableError` if the file ends first."""
        if start + size > self.size:
            raise faults.truncated()
        return self.read_at(start, size)

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch (start, stop) byte ranges of the file in one round trip, and keep them for later reads."""
        spans = [self._blocks_of(start, stop) for start, stop in ranges]
        try:
            limits.check_header(sum(map(len, spans)) * _BLOCK_BYTES)
            missing = {block for span in spans for block in span if block not in self._blocks}
            wanted = [(block * _BLOCK_BYTES, min((block + 1) * _BLOCK_BYTES, self.size)) for block in missing]
            self._blocks.update(zip(missing, read_whole_ranges(self.entry, wanted), strict=True))
        except StainopsError as error:
            self._failure = error
            raise

    def _fetch_ahead(self, start: int, stop: int) -> None:
        """Fetch a byte range and some more, doubling the read-ahead while reading is sequential.

        This saves requests when a parser walks the whole file, as for DICOM without a table of frames.
        """
        is_sequential = start - _SEQUENTIAL_GAP < self._fetched_to <= stop + _BLOCK_BYTES
        self._read_ahead = min(max(2 * self._read_ahead * is_sequential, _BLOCK_BYTES), _MAX_READ_AHEAD)
        if self._read_ahead == _MAX_READ_AHEAD:
            self._blocks.clear()
        self._fetched_to = stop + self._read_ahead
        self.fetch([(start, self._fetched_to)])

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn the exceptions of a third-party parser into `UnreadableError`.

        A failed fetch is raised again at the end of the block, since a parser may swallow it and carry on
        with half a header.
        """
        try:
            yield
        except (StainopsError, MemoryError, ImportError):
            raise
        except Exception:  # noqa: BLE001 - a parser's own message may quote patient data from the file
            raise (faults.truncated() if self._hit_end else faults.damaged("its header is invalid")) from None
        finally:
            if self._failure:
                raise self._failure from None

    def _blocks_of(self, start: int, stop: int) -> range:
        stop = min(stop, self.size)
        return range(max(start, 0) // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)) if start < stop else range(0)


def read_whole_ranges(entry: Entry, ranges: list[tuple[int, int]]) -> list[memoryview]:
    """Return the content of (start, stop) byte ranges that were inside the file when it was listed.

    Raises `StorageError` if the file has become shorter since.
    """
    parts = entry.location.read_ranges(ranges)
    if any(len(part) != stop - start for part, (start, stop) in zip(parts, ranges, strict=True)):
        raise StorageError(f"cannot read {entry.location}: it has become shorter since it was listed")
    return parts
