"""Zarr v3 shards as bytes.

zarr's own writer costs more than the compression does, and downloads a shard before it overwrites it.
The format is simple: an index of offsets and lengths, then the chunks, each followed by its CRC-32C.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import google_crc32c
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from stainops.errors import DamagedError
from stainops.settings import Output
from stainops.store.halving import Planes
from stainops.store.layout import CHUNK, Cell

# lz4 takes half the time and an eighth more bytes, which cost more within a day of storage.
COMPRESSOR, EFFORT = "zstd", 1
BLOCK_BYTES = 4 * CHUNK**2  # all of a chunk at once: each plane of bits is then one long run
_ABSENT = 2**64 - 1
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKSUM = {"name": "crc32c"}

Encoded = tuple[bytes, bytes]  # compressed pixels and their checksum, kept apart to save a copy


@dataclass(frozen=True)
class Pixels:
    """What one of a slide's images is made of."""

    name: Output
    channels: int
    dtype: str
    glass: int
    """The value of whatever is not written."""

    @classmethod
    def of(cls, output: Output, stains: int) -> "Pixels":
        if output == "concentrations":
            return cls(output, stains, "float16", 0)
        return cls(output, 3, "uint8", 255)

    def blank(self, width: int = CHUNK, height: int = CHUNK) -> Planes:
        return np.full((self.channels, height, width), self.glass, self.dtype)

    def compress(self, chunk: Planes) -> bytes:
        # One thread: parallelism is between tasks, and a thread pool hangs after a fork.
        compressed = imagecodecs.blosc_encode(
            cast(bytes, chunk),
            EFFORT,
            compressor=COMPRESSOR,
            shuffle="bitshuffle",
            blocksize=BLOCK_BYTES,
            numthreads=1,
        )
        return bytes(compressed)

    def encode(self, chunk: Planes) -> Encoded:
        compressed = self.compress(chunk)
        return compressed, _checksum(compressed)

    def decode(self, stored: memoryview) -> Planes:
        chunk = np.empty((self.channels, CHUNK, CHUNK), self.dtype)
        imagecodecs.blosc_decode(checked(stored), numthreads=1, out=chunk.reshape(-1).view(np.uint8).data)
        return chunk

    def codecs(self) -> list[dict[str, Any]]:
        """The above, as zarr.json declares it."""
        compression = {
            "cname": COMPRESSOR,
            "clevel": EFFORT,
            "shuffle": "bitshuffle",
            "typesize": np.dtype(self.dtype).itemsize,
            "blocksize": BLOCK_BYTES,
        }
        sharding = {
            "chunk_shape": [self.channels, CHUNK, CHUNK],
            "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": compression}, _CHECKSUM],
            "index_codecs": [_LITTLE_ENDIAN, _CHECKSUM],
            "index_location": "start",
        }
        return [{"name": "sharding_indexed", "configuration": sharding}]


def assemble(chunks: Mapping[Cell, Encoded], shape: tuple[int, int]) -> list[bytes]:
    """The parts of a shard of (rows, columns) chunks, ready to be written end to end."""
    index = np.full((*shape, 2), _ABSENT, "<u8")
    offset = index_size(shape)
    parts: list[bytes] = []
    for (row, column), encoded in chunks.items():
        length = sum(map(len, encoded))
        index[row % shape[0], column % shape[1]] = offset, length
        offset += length
        parts += encoded
    return [index.tobytes(), _checksum(index.tobytes()), *parts]


def index_size(shape: tuple[int, int]) -> int:
    return 16 * shape[0] * shape[1] + 4


def read_index(shard: bytes, shape: tuple[int, int]) -> NDArray[np.uint64]:
    """(rows, columns, 2) offsets and lengths, from the first bytes of a shard."""
    if len(shard) < index_size(shape):
        raise DamagedError("it is cut short")
    return np.frombuffer(checked(memoryview(shard)[: index_size(shape)]), "<u8").reshape(*shape, 2)


def byte_range(index: NDArray[np.uint64], chunk: Cell) -> tuple[int, int]:
    offset, length = index[chunk[0] % index.shape[0], chunk[1] % index.shape[1]].tolist()
    if offset == _ABSENT:
        raise DamagedError("it lacks a chunk")
    return offset, offset + length


def checked(stored: memoryview) -> bytes:
    content = bytes(stored[:-4])
    if _checksum(content) != stored[-4:]:
        raise DamagedError("its checksum is wrong")
    return content


def _checksum(content: bytes) -> bytes:
    return google_crc32c.value(content).to_bytes(4, "little")
