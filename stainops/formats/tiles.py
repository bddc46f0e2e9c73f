"""One stored image, as a grid of compressed tiles. A strip, or a whole PNG, is one wide tile.

Slides whose levels are grids of compressed tiles.

Brightfield that a converter has stored as three grey channels.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stainops.errors import StainopsError, UnreadableError
from stainops.formats import faults
from stainops.formats.codecs import ColourSpace, Samples, is_brightfield
from stainops.formats.header_file import read_whole_ranges
from stainops.formats.slide import Box, Level, Slide, paste
from stainops.stains.density import RGB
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


_FETCH_BYTES = 24 << 20  # compressed, in one round trip
_HELD_BYTES = 64 << 20  # decoded, waiting for a later box
_HELD_WHOLE_TILES = 32  # however small, as patches are


class _GridTile(NamedTuple):
    grid: TileGrid
    row: int
    column: int


class TiledSlide(Slide):
    """Each level is one grid, or several side by side where regions were scanned apart."""

    def __init__(
        self,
        format: str,
        pyramid: Sequence[tuple[Level, Sequence[TileGrid]]],
        mpp: float | None,
        icc: str | None,
    ) -> None:
        self.format, self.mpp, self.icc = format, mpp, icc
        self.levels = tuple(level for level, _ in pyramid)
        self.grids = tuple(grids for _, grids in pyramid)
        self.tile_size = self.grids[0][0].tile_width, self.grids[0][0].tile_height

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        return iter(_Reading(self.grids[level], boxes))

    def tile_digest(self) -> str | None:
        lengths = np.unique(np.concatenate([grid.sizes[grid.sizes > 0] for grid in self.grids[0]]))
        if len(lengths) <= 2:  # one tile, or uncompressed tiles, or such strips and a shorter last one
            return None
        digest = hashlib.blake2b(digest_size=16)
        for grids in self.grids:
            for grid in grids:
                digest.update(np.array([grid.offsets, grid.sizes], "<i8").tobytes())
        return digest.hexdigest()


class _Reading:
    """One pass over some boxes. It fetches ahead, and holds a decoded tile until its last box."""

    def __init__(self, grids: Sequence[TileGrid], boxes: Sequence[Box]) -> None:
        self.grids, self.boxes = grids, boxes
        self.last_box = {grid: np.zeros(grid.sizes.shape[:2], np.int32) for grid in grids}
        for number, box in enumerate(boxes):
            for grid in grids:
                rows, columns = grid.window(box)
                self.last_box[grid][rows.start : rows.stop, columns.start : columns.stop] = number
        self.fetched: dict[_GridTile, list[memoryview]] = {}
        self.decoded: dict[_GridTile, RGB] = {}
        self.held_bytes = 0

    def __iter__(self) -> Iterator[RGB]:
        ahead: deque[list[_GridTile]] = deque()
        for number, box in enumerate(self.boxes):
            ahead = ahead or self._fetch_from(number)
            tiles = ahead.popleft()
            pixels = np.empty((box.height, box.width, 3), np.uint8)
            if not self._is_covered(box, len(tiles)):
                pixels.fill(255)
            for tile in tiles:
                grid, row, column = tile
                x, y = grid.x + column * grid.tile_width, grid.y + row * grid.tile_height
                paste(self._take(tile, number), x - box.x, y - box.y, pixels)
            yield pixels

    def _is_covered(self, box: Box, tiles: int) -> bool:
        grid = self.grids[0]
        rows, columns = grid.window(box)
        return (
            len(self.grids) == 1
            and tiles == len(rows) * len(columns)
            and 0 <= box.x - grid.x <= grid.width - box.width
            and 0 <= box.y - grid.y <= grid.height - box.height
        )

    def _tiles_under(self, box: Box) -> Iterator[tuple[_GridTile, int]]:
        """With their compressed sizes."""
        for grid in self.grids:
            rows, columns = grid.window(box)
            sizes = grid.sizes[rows.start : rows.stop, columns.start : columns.stop].sum(axis=2).tolist()
            for row, sizes_in_row in zip(rows, sizes, strict=True):
                for column, size in zip(columns, sizes_in_row, strict=True):
                    if size:
                        yield _GridTile(grid, row, column), size

    def _fetch_from(self, first: int) -> deque[list[_GridTile]]:
        """Fetch for as many boxes as one round trip allows, and return the tiles of each."""
        ahead: deque[list[_GridTile]] = deque()
        needed: dict[_GridTile, int] = {}
        total = 0
        for box in self.boxes[first:]:
            sizes = dict(self._tiles_under(box))
            total += sum(size for tile, size in sizes.items() if tile not in needed)
            if ahead and total > _FETCH_BYTES:
                break
            ahead.append(list(sizes))
            needed |= sizes
        self.fetched = {tile: self.fetched[tile] for tile in needed if tile in self.fetched}
        self._fetch([tile for tile in needed if tile not in self.decoded and not _is_whole(tile.grid)])
        return ahead

    def _fetch(self, tiles: Sequence[_GridTile]) -> None:
        for grid in self.grids:
            if missing := [tile for tile in tiles if tile.grid is grid and tile not in self.fetched]:
                self.fetched.update(zip(missing, grid.fetch([tile[1:] for tile in missing]), strict=True))

    def _take(self, tile: _GridTile, box_number: int) -> RGB:
        grid, row, column = tile
        if _is_whole(grid):
            return _whole_tile(tile)
        if (rgb := self.decoded.pop(tile, None)) is not None:
            self.held_bytes -= rgb.nbytes
        else:
            self._fetch([tile])
            rgb = grid.colours.to_rgb(grid.samples(row, column, self.fetched[tile]))
        if self.last_box[grid][row, column] > box_number and self.held_bytes < _HELD_BYTES:
            self.decoded[tile] = rgb
            self.held_bytes += rgb.nbytes
        return rgb


def _is_whole(grid: TileGrid) -> bool:
    """Whether the image is one tile, or has tiles so large that every task would need the same."""
    return grid.sizes.shape[:2] == (1, 1) or grid.tile_bytes > _HELD_BYTES // 2


_whole_tiles: dict[_GridTile, RGB] = {}
"""Those decoded last. They belong to the process, so that a slide which is merely open costs no memory."""


def _whole_tile(tile: _GridTile) -> RGB:
    grid, row, column = tile
    if (rgb := _whole_tiles.get(tile)) is None:
        held = grid.tile_bytes
        for other in reversed(list(_whole_tiles)):
            held += max(other.grid.tile_bytes, _HELD_BYTES // _HELD_WHOLE_TILES)
            if held > _HELD_BYTES:
                _whole_tiles.pop(other, None)
        rgb = grid.colours.to_rgb(grid.samples(row, column, *grid.fetch([(row, column)])))
        _whole_tiles[tile] = rgb
    return rgb


T = TypeVar("T")

_SAMPLED_SIDE = 256


def in_rgb_order(channels: Sequence[T], names: Sequence[str]) -> Sequence[T]:
    """By their names if those are colours, and otherwise as they come."""
    initials = [name[:1].lower() for name in names]
    if sorted(initials) != list("bgr"):
        return channels
    return [channels[initials.index(colour)] for colour in "rgb"]


class ChannelSlide(Slide):
    """Red, green and blue, each from a grey slide of its own. Raises `RejectedError` if they are dark."""

    def __init__(self, channels: Sequence[Slide]) -> None:
        self._channels, red = channels, channels[0]
        self.format, self.mpp, self.icc, self.tile_size = red.format, red.mpp, red.icc, red.tile_size
        self.levels = tuple(level for level in red.levels if all(level in one.levels for one in channels))
        if red.levels[0] not in self.levels:
            raise UnreadableError("a colour channel lacks the full resolution; copy all of the slide's files")
        coarsest = self.levels[-1]
        width, height = min(_SAMPLED_SIDE, coarsest.width), min(_SAMPLED_SIDE, coarsest.height)
        corners = np.linspace(0, (coarsest.width - width, coarsest.height - height), 4, dtype=int).tolist()
        samples = self.read_boxes(len(self.levels) - 1, [Box(x, y, width, height) for x, y in corners])
        if not any(map(is_brightfield, samples)):
            raise faults.fluorescence()

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        readings = [one.read_boxes(one.levels.index(self.levels[level]), boxes) for one in self._channels]
        return (np.dstack([grey[..., 0] for grey in greys]) for greys in zip(*readings, strict=True))
