"""Zarr v3 shards as bytes.

zarr's own writer costs more than the compression does, and downloads a shard before it overwrites it.
The format is simple: the chunks, each followed by its CRC-32C, and an index of their offsets and lengths.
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
FOREIGN = "it is cut short, or belongs to another slide or place"
_ABSENT = 2**64 - 1

Checksummed = tuple[bytes, bytes]  # a compressed chunk and its checksum, kept apart to save a copy


def seal_of(key: str, place: str) -> bytes:
    """Ties a file to the slide with this key, and to its place among that slide's files."""
    return bytes.fromhex(digest(f"{key}\0{place}", "sha256"))[:SEAL_BYTES]


def with_checksum(content: bytes) -> Checksummed:
    return content, google_crc32c.value(content).to_bytes(CHECKSUM_BYTES, "little")


@dataclass
class Shard:
    """A file of chunks. Its methods raise `DamagedError` with the bare cause, or `MissingError`."""

    file: Location
    shape: tuple[int, int]
    """(rows, columns) of chunks. A chunk's cell counts modulo this."""
    seal: bytes
    """Lies between the chunks and the index, where no zarr reader looks.

    Format 1 has none, and has its index before the chunks.
    """
    _index: NDArray[np.uint64] | None = field(default=None, init=False, repr=False)

    def assemble(self, chunks: Mapping[Cell, Checksummed]) -> list[bytes]:
        """The content, in parts to be written end to end."""
        *parts, seal, index, checksum = self.streamed(chunks.items())
        return [*parts, seal, index, checksum] if seal else [index, checksum, *parts]

    def streamed(self, chunks: Iterable[tuple[Cell, Checksummed]]) -> Iterator[bytes]:
        """The same for a sealed shard, with no more than one chunk in memory."""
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
        """Of the file, going by its index."""
        lengths = self.index[..., 1]
        return self._frame_bytes + int(lengths[lengths != _ABSENT].sum())

    @property
    def index(self) -> NDArray[np.uint64]:
        """(rows, columns, 2) offsets and lengths, fetched once."""
        if self._index is None:
            size = self._frame_bytes
            frame = self.file.read_tail(size) if self.seal else self.file.read_range(0, size)
            self._index = self._parsed(frame)
        return self._index

    def holds(self, cell: Cell) -> bool:
        return self.index[self._slot(cell)][0] != _ABSENT

    def read(self, cells: Iterable[Cell]) -> Iterator[bytes]:
        """Some of the compressed chunks."""
        return map(_checked, self.file.read_ranges([self._range(self.index, cell) for cell in cells]))

    def read_whole(self, cells: Iterable[Cell]) -> Iterator[bytes]:
        """The compressed chunks in one request, for one who knows that `cells` are all of them."""
        content, size = memoryview(self.file.read()), self._frame_bytes
        index = self._parsed(content[-size:] if self.seal else content[:size])
        ranges = [self._range(index, cell) for cell in cells]
        if len(content) != size + sum(stop - start for start, stop in ranges):
            raise DamagedError("its length is wrong")
        return (_checked(content[start:stop]) for start, stop in ranges)

    @property
    def _frame_bytes(self) -> int:
        return len(self.seal) + 16 * math.prod(self.shape) + CHECKSUM_BYTES

    def _parsed(self, frame: bytes | memoryview) -> NDArray[np.uint64]:
        if len(frame) < self._frame_bytes:
            raise DamagedError("it is cut short")
        if frame[: len(self.seal)] != self.seal:
            raise DamagedError(FOREIGN)
        return np.frombuffer(_checked(frame[len(self.seal) :]), "<u8").reshape(*self.shape, 2)

    def _slot(self, cell: Cell) -> Cell:
        return cell[0] % self.shape[0], cell[1] % self.shape[1]

    def _range(self, index: NDArray[np.uint64], cell: Cell) -> tuple[int, int]:
        offset, length = index[self._slot(cell)].tolist()
        if offset == _ABSENT:
            raise DamagedError("it lacks a chunk")
        return offset, offset + length


def _checked(stored: bytes | memoryview) -> bytes:
    content, checksum = with_checksum(bytes(stored[:-CHECKSUM_BYTES]))
    if checksum != stored[-CHECKSUM_BYTES:]:
        raise DamagedError("its checksum is wrong")
    return content
