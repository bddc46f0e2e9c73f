"""Read and write Zarr v3 shards directly, as bytes.

zarr's own writer costs more than the compression does, and downloads a shard before it overwrites it. The
format is simple: the chunks, each followed by its CRC-32C, and an index of their offsets and lengths. We add
a *seal* before the index, which shows that the file belongs to this slide and to this position in it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from stainops.digests import digest
from stainops.errors import DamagedError
from stainops.storage import Location
from stainops.store.layout import Cell

SEAL_BYTES, CHECKSUM_BYTES = 16, 4
WRONG_SEAL = "it is cut short, or belongs to another slide or place"
_ABSENT = 2**64 - 1  # the offset and length of a chunk that is not written

Checksummed = tuple[bytes, bytes]  # a compressed chunk and its checksum, kept apart to save a copy


@dataclass
class Shard:
    """A file of compressed chunks with an index.

    Reading raises `MissingError`, or a `DamagedError` that gives only the cause and does not name the file.
    """

    file: Location
    shape: tuple[int, int]
    """The (rows, columns) of chunks in the shard. A chunk's cell in its level is taken modulo this."""
    seal: bytes
    """The bytes between the chunks and the index, where no zarr reader looks.

    A shard whose seal is empty has its index before the chunks.
    """
    _index: NDArray[np.uint64] | None = field(default=None, init=False, repr=False)

    def assemble(self, chunks: Mapping[Cell, Checksummed]) -> list[bytes]:
        """Return the content of a shard with these chunks, as pieces to concatenate."""
        *parts, seal, index, checksum = self.stream(chunks.items())
        return [*parts, seal, index, checksum] if seal else [index, checksum, *parts]

    def stream(self, chunks: Iterable[tuple[Cell, Checksummed]]) -> Iterator[bytes]:
        """Yield the content of a sealed shard in pieces, with no more than one chunk in memory."""
        index = np.full((*self.shape, 2), _ABSENT, "<u8")
        offset = 0 if self.seal else self._frame_bytes
        for cell, encoded in chunks:
            length = sum(map(len, encoded))
            index[self._slot(cell)] = offset, length
            offset += length
            yield from encoded
        yield from (self.seal, *with_checksum(index.tobytes()))

    @property
    def length(self) -> int:
        """The length in bytes that the file should have, according to its index."""
        lengths = self.index[..., 1]
        return self._frame_bytes + int(lengths[lengths != _ABSENT].sum())

    @property
    def index(self) -> NDArray[np.uint64]:
        """The (rows, columns, 2) offsets and lengths of the chunks in bytes. It is fetched once."""
        if self._index is None:
            size = self._frame_bytes
            frame = self.file.read_tail(size) if self.seal else self.file.read_range(0, size)
            self._index = self._parse_index(frame)
        return self._index

    def holds(self, cell: Cell) -> bool:
        return self.index[self._slot(cell)][0] != _ABSENT

    def read(self, cells: Iterable[Cell]) -> Iterator[bytes]:
        """Return the compressed chunks at `cells`, with their checksums verified."""
        return map(_verify_checksum, self.file.read_ranges([self._range(self.index, cell) for cell in cells]))

    def read_whole(self, cells: Iterable[Cell]) -> Iterator[bytes]:
        """Fetch the file in one request, and return its compressed chunks. `cells` must name all of them."""
        content, size = memoryview(self.file.read()), self._frame_bytes
        index = self._parse_index(content[-size:] if self.seal else content[:size])
        ranges = [self._range(index, cell) for cell in cells]
        if len(content) != size + sum(stop - start for start, stop in ranges):
            raise DamagedError("its length is wrong")
        return (_verify_checksum(content[start:stop]) for start, stop in ranges)

    @property
    def _frame_bytes(self) -> int:
        """The length in bytes of the seal, the index and the index's checksum."""
        return len(self.seal) + 16 * math.prod(self.shape) + CHECKSUM_BYTES

    def _parse_index(self, frame: bytes | memoryview) -> NDArray[np.uint64]:
        if len(frame) < self._frame_bytes:
            raise DamagedError("it is cut short")
        if frame[: len(self.seal)] != self.seal:
            raise DamagedError(WRONG_SEAL)
        return np.frombuffer(_verify_checksum(frame[len(self.seal) :]), "<u8").reshape(*self.shape, 2)

    def _slot(self, cell: Cell) -> Cell:
        return cell[0] % self.shape[0], cell[1] % self.shape[1]

    def _range(self, index: NDArray[np.uint64], cell: Cell) -> tuple[int, int]:
        offset, length = index[self._slot(cell)].tolist()
        if offset == _ABSENT:
            raise DamagedError("it lacks a chunk")
        return offset, offset + length


def seal_of(key: str, label: str) -> bytes:
    """Return the 16 bytes that tie a file to the slide with this key, and to its `label` among its files."""
    return bytes.fromhex(digest(f"{key}\0{label}", "sha256"))[:SEAL_BYTES]


def with_checksum(content: bytes) -> Checksummed:
    return content, google_crc32c.value(content).to_bytes(CHECKSUM_BYTES, "little")


def _verify_checksum(stored: bytes | memoryview) -> bytes:
    """Return stored bytes without their trailing checksum. Raises `DamagedError` if it does not match."""
    content, checksum = with_checksum(bytes(stored[:-CHECKSUM_BYTES]))
    if checksum != stored[-CHECKSUM_BYTES:]:
        raise DamagedError("its checksum is wrong")
    return content
