"""The layout of a slide's stored images: their chunks, shards and blocks, and the format of their pixels.

Pyramid levels are grouped in *tiers* of four. A *block* is 4096 pixels square at the first level of its tier,
and is written by one task. It owns one shard at each of the four levels: 4096, 2048, 1024 and 512 pixels
square. Halved once more, it is a single *coarse chunk* of the next tier, so one task merges the coarse chunks
of 256 blocks into four shards.

`Layout` does this arithmetic for one slide. `PixelFormat` describes one image, and compresses its chunks.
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

CHUNK = 256  # the side of a chunk, in pixels
TIER = 4  # levels in a tier
BLOCK_CHUNKS = 2**TIER  # the side of a block, in chunks
_LAST_LEVEL_SIDE = 2 * CHUNK  # The last level is at most this many pixels wide and high.

# lz4 would take half the time but an eighth more bytes, which cost more than that within a day of storage.
COMPRESSOR: Final = "zstd"
COMPRESSION_LEVEL = 1
BLOSC_BLOCK_BYTES = 4 * CHUNK**2  # Blosc shuffles a whole chunk at once, so each bit plane is one long run.

Cell = tuple[int, int]  # (row, column) in a level's grid of chunks or shards
Planes = NDArray[Any]  # (c, y, x): float16 concentrations or uint8 RGB
ImageName = Literal["concentrations", "normalized"]


@dataclass(frozen=True, order=True)
class Block:
    """The square of a slide that one task writes, by its tier (a group of four levels), row and column."""

    tier: int
    row: int
    column: int

    @property
    def name(self) -> str:
        return f"{self.tier}-{self.row}-{self.column}"

    def shard_key(self, level: int) -> str:
        """Return the path of this block's shard at `level`, relative to the image's folder."""
        return f"{level}/c/0/{self.row}/{self.column}"


@dataclass(frozen=True, eq=False)
class Layout:
    """The pyramid of a slide of `width` x `height` pixels at level 0, and which chunks are written."""

    width: int
    height: int
    kept: Mask
    """A (rows, columns) mask of the level-0 chunks that are written. The others hold only glass."""
    _kept_at: dict[int, Mask] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def levels(self) -> int:
        return level_count(self.width, self.height)

    @property
    def top(self) -> Block:
        """The single block that holds the coarsest pyramid levels, which is written last."""
        return Block((self.levels - 1) // TIER, 0, 0)

    def size(self, level: int) -> tuple[int, int]:
        """Return the (width, height) of a level in pixels."""
        return math.ceil(self.width / 2**level), math.ceil(self.height / 2**level)

    def kept_at(self, level: int) -> Mask:
        """Return a (rows, columns) mask of the chunks that are written at `level`."""
        if level not in self._kept_at:
            self._kept_at[level] = _halve_mask(self.kept_at(level - 1)) if level else self.kept
        return self._kept_at[level]

    def shard_shape(self, level: int) -> tuple[int, int]:
        """Return the (rows, columns) of chunks in a shard of `level`."""
        side = BLOCK_CHUNKS >> level % TIER
        width, height = self.size(level)
        return min(side, math.ceil(height / CHUNK)), min(side, math.ceil(width / CHUNK))

    def block_of(self, level: int, chunk: Cell) -> Block:
        """Return the block whose shard holds a chunk of `level`."""
        side = BLOCK_CHUNKS >> level % TIER
        return Block(level // TIER, chunk[0] // side, chunk[1] // side)

    def blocks(self, tier: int) -> list[Block]:
        """Return the blocks of a tier (a group of four levels) that have any written chunk, row by row."""
        return [
            Block(tier, row, column) for row, column in np.argwhere(self.kept_at(TIER * (tier + 1))).tolist()
        ]

    def levels_of(self, block: Block) -> range:
        return range(TIER * block.tier, min(TIER * (block.tier + 1), self.levels))

    def chunks(self, block: Block, level: int) -> list[Cell]:
        """Return the written chunks of a block's shard at `level`, in row-major order."""
        side = BLOCK_CHUNKS >> level % TIER
        top, left = block.row * side, block.column * side
        inside = np.argwhere(self.kept_at(level)[top : top + side, left : left + side])
        return [(top + row, left + column) for row, column in inside.tolist()]

    def children(self, block: Block) -> list[Block]:
        """Return the blocks of the four next finer levels, each of which shrinks to one chunk of `block`."""
        cells = self.chunks(block, TIER * block.tier) if block.tier else []
        return [Block(block.tier - 1, *cell) for cell in cells]

    def all_blocks(self) -> list[Block]:
        """Return all blocks that have any written chunk, each after its children."""
        return [block for tier in range(self.top.tier + 1) for block in self.blocks(tier)]

    def shards(self) -> list[tuple[Block, int]]:
        """Return the (block, level) of every shard that is written, the blocks of finer levels first."""
        return [(block, level) for block in self.all_blocks() for level in self.levels_of(block)]

    def box(self, level: int, chunk: Cell, chunks: int = 1) -> Box:
        """Return the box in pixels of `chunks` chunks in a row, starting at `chunk`, clipped to the image."""
        width, height = self.size(level)
        y, x = chunk[0] * CHUNK, chunk[1] * CHUNK
        return Box(x, y, min(chunks * CHUNK, width - x), min(CHUNK, height - y))


class FlatLayout(Layout):
    """The layout of a slide of patches: one level in one shard, which the first block's task assembles."""

    levels = 1

    def shard_shape(self, level: int) -> tuple[int, int]:
        return self.kept.shape[0], self.kept.shape[1]

    def block_of(self, level: int, chunk: Cell) -> Block:
        return self.top

    def children(self, block: Block) -> list[Block]:
        return self.blocks(0)[1:] if block == self.top else []


def level_count(width: int, height: int) -> int:
    """Return the number of pyramid levels for an image of this size in pixels."""
    return 1 + max(math.ceil(math.log2(max(width, height) / _LAST_LEVEL_SIDE)), 0)


def chunk_grid(width: int, height: int) -> tuple[int, int]:
    """Return the (rows, columns) of chunks that cover an image of this size in pixels."""
    return math.ceil(height / CHUNK), math.ceil(width / CHUNK)


def chunks_touching(content: Mask, scale: float, width: int, height: int) -> Mask:
    """Return a (rows, columns) mask of the chunks of a `width` x `height` image that touch `content`.

    One pixel of the mask `content` is `scale` pixels of the image wide.
    """

    def any_per_chunk(mask: Mask, length: int) -> Mask:
        starts = range(0, length, CHUNK)
        # The mask's size is rounded, so it may end a little short of the image.
        first = [min(int(start / scale), len(mask) - 1) for start in starts]
        last = [math.ceil((start + CHUNK) / scale) for start in starts]
        return np.array([mask[a:b].any(axis=0) for a, b in zip(first, last, strict=True)])

    return any_per_chunk(any_per_chunk(content, height).T, width).T


def _halve_mask(mask: Mask) -> Mask:
    """Return a mask of half the size, which is true wherever any of the 2 x 2 cells was."""
    even = np.pad(mask, [(0, length % 2) for length in mask.shape])
    return even[::2, ::2] | even[1::2, ::2] | even[::2, 1::2] | even[1::2, 1::2]


@dataclass(frozen=True)
class PixelFormat:
    """The pixel format of one of a slide's images, and the lossless compression of its chunks."""

    name: ImageName
    channels: int
    dtype: str
    glass: int
    """The fill value, which is what unwritten chunks read as."""

    @classmethod
    def of(cls, name: ImageName, stains: int) -> Self:
        """Return the format of the image `name`, for a slide that is separated into `stains` channels."""
        return cls(name, stains, "float16", 0) if name == "concentrations" else cls(name, 3, "uint8", 255)

    def blank(self, width: int = CHUNK, height: int = CHUNK) -> Planes:
        """Return a (c, height, width) array of glass."""
        return np.full((self.channels, height, width), self.glass, self.dtype)

    def compress(self, chunk: Planes) -> bytes:
        # Use one thread, because tasks already run in parallel and Blosc's thread pool hangs after a fork.
        compressed = imagecodecs.blosc_encode(
            cast(bytes, chunk),
            COMPRESSION_LEVEL,
            compressor=COMPRESSOR,
            shuffle="bitshuffle",
            blocksize=BLOSC_BLOCK_BYTES,
            numthreads=1,
        )
        return bytes(compressed)

    def decompress(self, compressed: bytes) -> Planes:
        chunk = np.empty((self.channels, CHUNK, CHUNK), self.dtype)
        imagecodecs.blosc_decode(compressed, numthreads=1, out=chunk.reshape(-1).view(np.uint8).data)
        return chunk
