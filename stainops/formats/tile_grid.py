"""One stored image, as a grid of compressed tiles. A strip, or a whole PNG, is one wide tile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainops.errors import StainopsError
from stainops.formats import faults
from stainops.formats.header_file import read_whole_ranges
from stainops.formats.samples import ColourSpace, Samples
from stainops.formats.slide import Box
from stainops.storage import Entry

_SAMPLED_TILES, _SAMPLED_BYTES = 16, 24 << 20


@dataclass(frozen=True, eq=False)
class TileGrid:
    """One stored image: where its tiles lie in a file, and how to decode them."""

    file: Entry
    width: int
    height: int
    tile_width: int
    tile_height: int
    offsets: NDArray[np.int64]
    """(row, column, plane). There is one plane, unless each sample is stored apart."""
    sizes: NDArray[np.int64]
    """Like `offsets`; 0 where nothing was scanned."""
    decode: Callable[[memoryview], Samples]
    colours: ColourSpace
    x: int = 0
    y: int = 0
    """Where the image lies in its level."""

    def __post_init__(self) -> None:
        if min(self.offsets.min(), self.sizes.min()) < 0:
            raise faults.damaged("its table of tiles makes no sense")
        if (self.sizes > np.maximum(self.file.size - self.offsets, 0)).any():
            raise faults.truncated()

    @property
    def tile_bytes(self) -> int:
        return self.tile_width * self.tile_height * 3

    def window(self, box: Box) -> tuple[range, range]:
        """The rows and columns of the tiles under a box of the level."""

        def span(start: int, length: int, limit: int, tile: int) -> range:
            start, stop = max(start, 0), min(start + length, limit)
            return range(start // tile, -(-stop // tile)) if start < stop else range(0)

        return (
            span(box.y - self.y, box.height, self.height, self.tile_height),
            span(box.x - self.x, box.width, self.width, self.tile_width),
        )

    def fetch(self, tiles: Sequence[tuple[int, int]]) -> list[list[memoryview]]:
        """The compressed planes of each (row, column)."""
        index = tuple(np.transpose(tiles))
        starts, stops = self.offsets[index].ravel(), (self.offsets[index] + self.sizes[index]).ravel()
        parts = read_whole_ranges(self.file, list(zip(starts.tolist(), stops.tolist(), strict=True)))
        planes = self.offsets.shape[2]
        return [parts[first : first + planes] for first in range(0, len(parts), planes)]

    def samples(self, row: int, column: int, planes: Sequence[memoryview]) -> Samples:
        """Decode a tile, and cut off what it holds beyond the image."""
        left, top = column * self.tile_width, row * self.tile_height
        width, height = min(self.tile_width, self.width - left), min(self.tile_height, self.height - top)
        try:
            decoded = [self.decode(plane)[:height, :width] for plane in planes]
            samples = decoded[0] if len(decoded) == 1 else np.concatenate(decoded, axis=2)
            if samples.shape[:2] != (height, width) or not self.colours.describes(samples):
                raise ValueError("not the tile that the header describes")
        except (StainopsError, MemoryError):
            raise
        except Exception:  # noqa: BLE001 - each codec has exceptions of its own
            raise faults.damaged(f"the pixels at x={left}, y={top} cannot be decoded") from None
        return samples

    def spread_of_samples(self) -> Iterator[Samples]:
        """A few tiles from all over the image, always the same."""
        present = np.argwhere(self.sizes.any(axis=2))
        count = min(len(present), _SAMPLED_TILES, max(_SAMPLED_BYTES // max(int(self.sizes.max()), 1), 1))
        tiles = [(row, column) for row, column in np.random.default_rng(0).permutation(present)[:count]]
        for tile, planes in zip(tiles, self.fetch(tiles) if tiles else [], strict=True):
            yield self.samples(*tile, planes)
