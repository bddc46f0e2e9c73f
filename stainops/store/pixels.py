"""What a slide's two images are made of, and how a chunk of either is compressed without loss."""

from dataclasses import dataclass
from typing import Any, Final, Literal, Self, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from stainops.store.layout import CHUNK

Planes = NDArray[Any]  # (c, y, x): float16 concentrations or uint8 RGB
ImageName = Literal["concentrations", "normalized"]

# lz4 takes half the time and an eighth more bytes, which cost more within a day of storage.
COMPRESSOR: Final = "zstd"
EFFORT = 1
BLOCK_BYTES = 4 * CHUNK**2  # all of a chunk at once: each plane of bits is then one long run


@dataclass(frozen=True)
class Pixels:
    name: ImageName
    channels: int
    dtype: str
    glass: int
    """The value of whatever is not written."""

    @classmethod
    def of(cls, name: ImageName, stains: int) -> Self:
        return cls(name, stains, "float16", 0) if name == "concentrations" else cls(name, 3, "uint8", 255)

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

    def decompress(self, compressed: bytes) -> Planes:
        chunk = np.empty((self.channels, CHUNK, CHUNK), self.dtype)
        imagecodecs.blosc_decode(compressed, numthreads=1, out=chunk.reshape(-1).view(np.uint8).data)
        return chunk
