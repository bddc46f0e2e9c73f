"""Reading of slides that are stored as grids of compressed tiles: TIFF, DICOM, PNG and JPEG.

A reader describes each stored image as a `TileGrid`, in which a strip, or a whole PNG, is one wide tile.
`TiledSlide` fetches, decodes and assembles the tiles. `ChannelSlide` combines three slides into one, for
brightfield that a converter has stored as grey channels.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops.errors import StainopsError, UnreadableError
from stainops.formats import faults
from stainops.formats.codecs import ColourSpace, Samples, is_brightfield
from stainops.formats.header_file import read_whole_ranges
from stainops.formats.slide import ICC_TREATMENT, Box, Level, Slide, cells_under, paste
from stainops.stains.density import RGB
from stainops.storage import Entry

_SAMPLED_TILES, _SAMPLED_BYTES = 16, 24 << 20
_SAMPLED_SIDE = 256

_FETCH_BYTES = 24 << 20
"""The most compressed bytes to fetch in one round trip."""
_CACHE_BYTES = 64 << 20
"""The most bytes of decoded tiles to keep for later boxes."""
_MAX_SHARED_TILES = 32
"""The most tiles in the process-wide cache, which matters for small images such as patches."""


@dataclass(frozen=True, eq=False)
class TileGrid:
    """One stored image: the positions of its compressed tiles in a file, and how to decode them."""

    file: Entry
    width: int
    height: int
    tile_width: int
    tile_height: int
    offsets: NDArray[np.int64]
    """The byte offset of each tile, as (row, column, plane). Planar files have a plane per sample."""
    sizes: NDArray[np.int64]
    """The byte length of each tile, shaped like `offsets`. It is 0 where nothing was scanned."""
    decode: Callable[[memoryview], Samples]
    colours: ColourSpace
    x: int = 0
    """The left edge of the image in its level, in pixels."""
    y: int = 0
    """The top edge of the image in its level, in pixels."""

    def __post_init__(self) -> None:
        if min(self.offsets.min(), self.sizes.min()) < 0:
            raise faults.damaged("its table of tiles is invalid")
        if (self.sizes > np.maximum(self.file.size - self.offsets, 0)).any():
            raise faults.truncated()

    @property
    def tile_bytes(self) -> int:
        return self.tile_width * self.tile_height * 3

    def window(self, box: Box) -> tuple[range, range]:
        """Return the rows and the columns of the tiles that a box of the level touches."""
        rows = cells_under(box.y - self.y, box.height, self.tile_height, self.height)
        columns = cells_under(box.x - self.x, box.width, self.tile_width, self.width)
        return rows, columns

    def fetch(self, tiles: Sequence[tuple[int, int]]) -> list[list[memoryview]]:
        """Return the compressed planes of each tile, given as (row, column)."""
        index = tuple(np.transpose(tiles))
        starts, stops = self.offsets[index].ravel(), (self.offsets[index] + self.sizes[index]).ravel()
        parts = read_whole_ranges(self.file, list(zip(starts.tolist(), stops.tolist(), strict=True)))
        planes = self.offsets.shape[2]
        return [parts[first : first + planes] for first in range(0, len(parts), planes)]

    def samples(self, row: int, column: int, planes: Sequence[memoryview]) -> Samples:
        """Decode a tile from its compressed planes, and trim the padding beyond the image's edge."""
        left, top = column * self.tile_width, row * self.tile_height
        width, height = min(self.tile_width, self.width - left), min(self.tile_height, self.height - top)
        try:
            decoded = [self.decode(plane)[:height, :width] for plane in planes]
            samples = decoded[0] if len(decoded) == 1 else np.concatenate(decoded, axis=2)
            if samples.shape[:2] != (height, width) or not self.colours.matches(samples):
                raise ValueError("not the tile that the header describes")
        except (StainopsError, MemoryError):
            raise
        except Exception:  # noqa: BLE001 - each codec has exceptions of its own
            raise faults.damaged(f"the pixels at x={left}, y={top} cannot be decoded") from None
        return samples

    def sample_tiles(self) -> Iterator[Samples]:
        """Yield a few decoded tiles from all over the image. The choice is the same every time."""
        present = np.argwhere(self.sizes.any(axis=2))
        count = min(len(present), _SAMPLED_TILES, max(_SAMPLED_BYTES // max(int(self.sizes.max()), 1), 1))
        tiles = [(row, column) for row, column in np.random.default_rng(0).permutation(present)[:count]]
        for tile, planes in zip(tiles, self.fetch(tiles) if tiles else [], strict=True):
            yield self.samples(*tile, planes)


Pyramid = list[tuple[Level, Sequence[TileGrid]]]
"""The levels of a slide, finest first, each with the grids that hold its tiles."""


class TiledSlide(Slide):
    """A slide whose levels each consist of one `TileGrid`, or of several for separate regions or files."""

    def __init__(self, format: str, pyramid: Pyramid, mpp: float | None, has_icc: bool) -> None:
        self.format, self.mpp, self.icc = format, mpp, ICC_TREATMENT if has_icc else None
        self.levels = tuple(level for level, _ in pyramid)
        self.grids = tuple(grids for _, grids in pyramid)
        self.tile_size = self.grids[0][0].tile_width, self.grids[0][0].tile_height

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        return iter(_BoxReader(self.grids[level], boxes))

    def tile_digest(self) -> str | None:
        lengths = np.unique(np.concatenate([grid.sizes[grid.sizes > 0] for grid in self.grids[0]]))
        # So few lengths mean a single tile, or uncompressed tiles or strips, of which the last may be short.
        if len(lengths) <= 2:
            return None
        digest = hashlib.blake2b(digest_size=16)
        for grids in self.grids:
            for grid in grids:
                digest.update(np.array([grid.offsets, grid.sizes], "<i8").tobytes())
        return digest.hexdigest()


class ChannelSlide(Slide):
    """A slide whose red, green and blue each come from a separate grey slide.

    Raises `RejectedError` if the channels are dark, as those of fluorescence are.
    """

    def __init__(self, channels: Sequence[Slide]) -> None:
        self._channels = red, green, blue = channels
        self.format, self.mpp, self.icc, self.tile_size = red.format, red.mpp, red.icc, red.tile_size
        self.levels = tuple(level for level in red.levels if level in green.levels and level in blue.levels)
        if red.levels[0] not in self.levels:
            raise UnreadableError("a colour channel lacks the full resolution; copy all of the slide's files")
        coarsest = self.levels[-1]
        width, height = min(_SAMPLED_SIDE, coarsest.width), min(_SAMPLED_SIDE, coarsest.height)
        corners = np.linspace(0, (coarsest.width - width, coarsest.height - height), 4, dtype=int).tolist()
        samples = self.read_boxes(len(self.levels) - 1, [Box(x, y, width, height) for x, y in corners])
        if not any(map(is_brightfield, samples)):
            raise faults.fluorescence()

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        shared = self.levels[level]
        reads = [channel.read_boxes(channel.levels.index(shared), boxes) for channel in self._channels]
        return (np.dstack([grey[..., 0] for grey in greys]) for greys in zip(*reads, strict=True))


class _GridTile(NamedTuple):
    grid: TileGrid
    row: int
    column: int


class _BoxReader:
    """An iterable over the pixels of boxes, which fetches ahead and caches a tile until its last box."""

    def __init__(self, grids: Sequence[TileGrid], boxes: Sequence[Box]) -> None:
        self.grids, self.boxes = grids, boxes
        self.last_box = {grid: np.zeros(grid.sizes.shape[:2], np.int32) for grid in grids}
        for number, box in enumerate(boxes):
            for grid in grids:
                rows, columns = grid.window(box)
                self.last_box[grid][rows.start : rows.stop, columns.start : columns.stop] = number
        self.fetched: dict[_GridTile, list[memoryview]] = {}
        self.decoded: dict[_GridTile, RGB] = {}
        self.cached_bytes = 0

    def __iter__(self) -> Iterator[RGB]:
        tiles_by_box: deque[list[_GridTile]] = deque()
        for number, box in enumerate(self.boxes):
            tiles_by_box = tiles_by_box or self._fetch_from(number)
            tiles = tiles_by_box.popleft()
            pixels = np.empty((box.height, box.width, 3), np.uint8)
            if not self._is_covered(box, len(tiles)):
                pixels.fill(255)
            for tile in tiles:
                grid, row, column = tile
                x, y = grid.x + column * grid.tile_width, grid.y + row * grid.tile_height
                paste(self._pixels_of(tile, number), x - box.x, y - box.y, pixels)
            yield pixels

    def _is_covered(self, box: Box, tile_count: int) -> bool:
        """Return whether tiles fill the whole box, so that it needs no white background."""
        grid = self.grids[0]
        rows, columns = grid.window(box)
        return (
            len(self.grids) == 1
            and tile_count == len(rows) * len(columns)
            and 0 <= box.x - grid.x <= grid.width - box.width
            and 0 <= box.y - grid.y <= grid.height - box.height
        )

    def _tiles_under(self, box: Box) -> Iterator[tuple[_GridTile, int]]:
        """Yield each stored tile that a box touches, with its compressed size in bytes."""
        for grid in self.grids:
            rows, columns = grid.window(box)
            sizes = grid.sizes[rows.start : rows.stop, columns.start : columns.stop].sum(axis=2).tolist()
            for row, sizes_in_row in zip(rows, sizes, strict=True):
                for column, size in zip(columns, sizes_in_row, strict=True):
                    if size:
                        yield _GridTile(grid, row, column), size

    def _fetch_from(self, first: int) -> deque[list[_GridTile]]:
        """Fetch the tiles of as many boxes from `first` on as fit one round trip, and list them by box."""
        tiles_by_box: deque[list[_GridTile]] = deque()
        needed: dict[_GridTile, int] = {}
        total = 0
        for box in self.boxes[first:]:
            sizes = dict(self._tiles_under(box))
            total += sum(size for tile, size in sizes.items() if tile not in needed)
            if tiles_by_box and total > _FETCH_BYTES:
                break
            tiles_by_box.append(list(sizes))
            needed |= sizes
        self.fetched = {tile: self.fetched[tile] for tile in needed if tile in self.fetched}
        self._fetch([tile for tile in needed if tile not in self.decoded and not _is_shared(tile.grid)])
        return tiles_by_box

    def _fetch(self, tiles: Sequence[_GridTile]) -> None:
        for grid in self.grids:
            if missing := [tile for tile in tiles if tile.grid is grid and tile not in self.fetched]:
                self.fetched.update(zip(missing, grid.fetch([tile[1:] for tile in missing]), strict=True))

    def _pixels_of(self, tile: _GridTile, box_number: int) -> RGB:
        """Return a tile's pixels, and cache them if a later box needs them and there is room."""
        grid, row, column = tile
        if _is_shared(grid):
            return _shared_tile(tile)
        if (rgb := self.decoded.pop(tile, None)) is not None:
            self.cached_bytes -= rgb.nbytes
        else:
            self._fetch([tile])
            rgb = grid.colours.to_rgb(grid.samples(row, column, self.fetched[tile]))
        if self.last_box[grid][row, column] > box_number and self.cached_bytes < _CACHE_BYTES:
            self.decoded[tile] = rgb
            self.cached_bytes += rgb.nbytes
        return rgb


def _is_shared(grid: TileGrid) -> bool:
    """Return whether a grid's tiles belong in the process-wide cache.

    They do if the image is a single tile, or if its tiles are so large that every task needs the same ones.
    """
    return grid.sizes.shape[:2] == (1, 1) or grid.tile_bytes > _CACHE_BYTES // 2


_shared_tiles: dict[_GridTile, RGB] = {}
"""The most recently decoded shared tiles. The cache is per process, so an open slide costs no memory."""


def _shared_tile(tile: _GridTile) -> RGB:
    """Return a tile's pixels from the process-wide cache, evicting the oldest tiles to make room for it."""
    grid, row, column = tile
    if (rgb := _shared_tiles.get(tile)) is None:
        cached_bytes = grid.tile_bytes
        for other in reversed(list(_shared_tiles)):
            cached_bytes += max(other.grid.tile_bytes, _CACHE_BYTES // _MAX_SHARED_TILES)
            if cached_bytes > _CACHE_BYTES:
                _shared_tiles.pop(other, None)
        rgb = grid.colours.to_rgb(grid.samples(row, column, *grid.fetch([(row, column)])))
        _shared_tiles[tile] = rgb
    return rgb
