"""How a slide's pyramid is cut into chunks and shards, and which task owns each shard.

Levels come in tiers of four. A *block* is 4096 pixels square at the first level of its tier, and owns
one shard at each of the four: 4096, 2048, 1024 and 512 pixels square. Halved once more, it is a single
*coarse chunk* of the next tier, so one task merges the coarse levels of 256 blocks into four shards.

What a slide's two images are made of, and how a chunk of either is compressed without loss.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final, Literal, Self, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from stainops.formats.slide import Box
from stainops.stains.density import Mask

CHUNK = 256
TIER = 4
BLOCK_CHUNKS = 2**TIER
LAST_LEVEL_SIDE = 2 * CHUNK  # the last level is no larger than this

Cell = tuple[int, int]  # (row, column) in a level's grid of chunks or shards


@dataclass(frozen=True, order=True)
class Block:
    tier: int
    row: int
    column: int

    @property
    def name(self) -> str:
        return f"{self.tier}-{self.row}-{self.column}"

    @property
    def parent(self) -> "Block":
        return Block(self.tier + 1, self.row // BLOCK_CHUNKS, self.column // BLOCK_CHUNKS)

    def shard_key(self, level: int) -> str:
        return f"{level}/c/0/{self.row}/{self.column}"


@dataclass(frozen=True, eq=False)
class Layout:
    width: int
    height: int
    kept: Mask
    """Which chunks of level 0 are written. The others are surely glass."""
    _kept_at: dict[int, Mask] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def levels(self) -> int:
        return level_count(self.width, self.height)

    @property
    def top(self) -> Block:
        """The one block of the last tier."""
        return Block((self.levels - 1) // TIER, 0, 0)

    def size(self, level: int) -> tuple[int, int]:
        """(width, height) in pixels."""
        return math.ceil(self.width / 2**level), math.ceil(self.height / 2**level)

    def kept_at(self, level: int) -> Mask:
        if level not in self._kept_at:
            self._kept_at[level] = _pooled(self.kept_at(level - 1)) if level else self.kept
        return self._kept_at[level]

    def shard_shape(self, level: int) -> tuple[int, int]:
        """(rows, columns) of chunks in a shard."""
        side = BLOCK_CHUNKS >> level % TIER
        width, height = self.size(level)
        return min(side, math.ceil(height / CHUNK)), min(side, math.ceil(width / CHUNK))

    def block_of(self, level: int, chunk: Cell) -> Block:
        side = BLOCK_CHUNKS >> level % TIER
        return Block(level // TIER, chunk[0] // side, chunk[1] // side)

    def blocks(self, tier: int) -> list[Block]:
        """The blocks of a tier that hold anything, in reading order."""
        return [
            Block(tier, row, column) for row, column in np.argwhere(self.kept_at(TIER * (tier + 1))).tolist()
        ]

    def levels_of(self, block: Block) -> range:
        return range(TIER * block.tier, min(TIER * (block.tier + 1), self.levels))

    def chunks(self, block: Block, level: int) -> list[Cell]:
        """The written chunks of a block's shard at `level`, in reading order."""
        side = BLOCK_CHUNKS >> level % TIER
        top, left = block.row * side, block.column * side
        inside = np.argwhere(self.kept_at(level)[top : top + side, left : left + side])
        return [(top + row, left + column) for row, column in inside.tolist()]

    def children(self, block: Block) -> list[Block]:
        """The blocks that each give one chunk to `block`."""
        cells = self.chunks(block, TIER * block.tier) if block.tier else []
        return [Block(block.tier - 1, *cell) for cell in cells]

    def all_blocks(self) -> list[Block]:
        """The blocks that hold anything, each after its children."""
        return [block for tier in range(self.top.tier + 1) for block in self.blocks(tier)]

    def shards(self) -> list[tuple[Block, int]]:
        """Every shard that is written, as its block and level, finest tier first."""
        return [(block, level) for block in self.all_blocks() for level in self.levels_of(block)]

    def box(self, level: int, chunk: Cell, chunks: int = 1) -> Box:
        """The pixels of a run of chunks along a row, clipped to the image."""
        width, height = self.size(level)
        y, x = chunk[0] * CHUNK, chunk[1] * CHUNK
        return Box(x, y, min(chunks * CHUNK, width - x), min(CHUNK, height - y))


class FlatLayout(Layout):
    """For patches side by side: one level in one shard, which the first block's task puts together."""

    levels = 1

    def shard_shape(self, level: int) -> tuple[int, int]:
        return self.kept.shape[0], self.kept.shape[1]

    def block_of(self, level: int, chunk: Cell) -> Block:
        return self.top

    def children(self, block: Block) -> list[Block]:
        return self.blocks(0)[1:] if block == self.top else []


def level_count(width: int, height: int) -> int:
    return 1 + max(math.ceil(math.log2(max(width, height) / LAST_LEVEL_SIDE)), 0)


def chunk_grid(width: int, height: int) -> tuple[int, int]:
    """(rows, columns) of chunks."""
    return math.ceil(height / CHUNK), math.ceil(width / CHUNK)


def chunks_touching(content: Mask, scale: float, width: int, height: int) -> Mask:
    """Which chunks of a `width` x `height` image touch `content`, whose pixels are `scale` times as wide."""

    def any_per_chunk(mask: Mask, length: int) -> Mask:
        starts = range(0, length, CHUNK)
        # The mask's size is rounded, so it may end a little short of the image.
        first = [min(int(start / scale), len(mask) - 1) for start in starts]
        last = [math.ceil((start + CHUNK) / scale) for start in starts]
        return np.array([mask[a:b].any(axis=0) for a, b in zip(first, last, strict=True)])

    return any_per_chunk(any_per_chunk(content, height).T, width).T


def _pooled(mask: Mask) -> Mask:
    even = np.pad(mask, [(0, length % 2) for length in mask.shape])
    return even[::2, ::2] | even[1::2, ::2] | even[::2, 1::2] | even[1::2, 1::2]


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
