"""Reading of slides that are stored as grids of compressed tiles: TIFF, DICOM, PNG and JPEG.

A reader describes each stored image as a `TileGrid`, in which a strip, or a whole PNG, is one wide tile.
`TiledSlide` fetches, decodes and assembles the tiles. `ChannelSlide` combines three slides into one, for
brightfield that a converter has stored as grey channels.

Decoded tiles are kept in one cache of bounded size for the whole process, so that neighbouring reads share
them, and an open slide costs no memory for pixels.
"""

import copy
import hashlib
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stainops.errors import StainopsError, UnreadableError
from stainops.formats import faults
from stainops.formats.codecs import ColourSpace, Decoder, Samples, at_half_size, is_brightfield
from stainops.formats.header_file import read_whole_ranges
from stainops.formats.slide import ICC_TREATMENT, Box, Level, Slide, cells_under, paste
from stainops.stains.density import RGB
from stainops.storage import Entry

_SAMPLED_TILES, _SAMPLED_BYTES = 16, 24 << 20
_SAMPLED_SIDE = 256

_FETCH_BYTES = 24 << 20
"""The most compressed bytes to fetch in one round trip."""
_AHEAD_BYTES = 64 << 20
"""The room for tiles that reach beyond their last box. It holds a row of 340 tiles of 256 px."""
_BEHIND_BYTES = 16 << 20
"""The room for other tiles, which only a box that overlaps an earlier one needs again."""
_MIN_ENTRY_BYTES = 16 << 10  # A tile counts as at least this large, which bounds the number of entries.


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
    decode: Decoder
    colours: ColourSpace
    x: int = 0
    """The left edge of the image in its level, in pixels."""
    y: int = 0
    """The top edge of the image in its level, in pixels."""
    token: Hashable = field(default_factory=object, init=False)
    """The grid's name in the cache. A file that is opened again gets a new one, as it may have changed."""

    def __post_init__(self) -> None:
        if min(self.offsets.min(), self.sizes.min()) < 0:
            raise faults.damaged("its table of tiles is invalid")
        if (self.sizes > np.maximum(self.file.size - self.offsets, 0)).any():
            raise faults.truncated()

    def halved(self) -> "TileGrid | None":
        """Return this image as its codec decodes it at half size, or None if it cannot.

        An odd last row or column is left out, because the codec would average it with the tile's padding.
        """
        decode = at_half_size(self.decode)
        is_even = not any(length % 2 for length in (self.x, self.y, self.tile_width, self.tile_height))
        # A palette's indices cannot be averaged, and neither can colours that have an alpha.
        can_average = self.colours.model != "palette" and not self.colours.alpha
        if not (decode and is_even and can_average and min(self.width, self.height) > 1):
            return None
        lengths = ("x", "y", "width", "height", "tile_width", "tile_height")
        return replace(self, decode=decode, **{name: getattr(self, name) // 2 for name in lengths})

    def window(self, box: Box) -> tuple[range, range]:
        """Return the rows and the columns of the tiles that a box of the level touches."""
        rows = cells_under(box.y - self.y, box.height, self.tile_height, self.height)
        columns = cells_under(box.x - self.x, box.width, self.tile_width, self.width)
        return rows, columns

    def fetch(self, tiles: Sequence[tuple[int, int]]) -> list[list[memoryview]]:
        """Return the compressed planes of each tile, given as (row, column)."""
        index = tuple(np.array(tiles).T)
        starts = self.offsets[index].ravel()
        stops = starts + self.sizes[index].ravel()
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

    @cached_property
    def with_half_levels(self) -> Slide:
        pyramid: Pyramid = list(zip(self.levels, self.grids, strict=True))
        for level, grids in pyramid.copy():
            half = Level(level.width // 2, level.height // 2, 2 * level.downsample)
            halves = [halved for grid in grids if (halved := grid.halved())]
            is_stored = any(abs(other.downsample / half.downsample - 1) < 0.1 for other in self.levels)
            if len(halves) == len(grids) and not is_stored:
                pyramid.append((half, halves))
        pyramid.sort(key=lambda level: level[0].downsample)
        slide = copy.copy(self)
        slide.levels, slide.grids = zip(*pyramid, strict=True)
        return slide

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

    @property
    def key(self) -> Hashable:
        """The tile's key in the cache, which must not keep the grid's table of offsets in memory."""
        return self.grid.token, self.row, self.column


class _Shelf:
    """Decoded tiles by key, of which the oldest are dropped beyond `room` bytes. The newest always stays."""

    def __init__(self, room: int) -> None:
        self.tiles: OrderedDict[Hashable, RGB] = OrderedDict()
        self._free = room

    def add(self, key: Hashable, rgb: RGB) -> None:
        self.make_room(cost := self._cost(rgb))
        self.tiles[key] = rgb
        self._free -= cost

    def make_room(self, size: int) -> None:
        while self._free < size and self.tiles:
            self.remove(next(iter(self.tiles)))

    def remove(self, key: Hashable) -> None:
        if (rgb := self.tiles.pop(key, None)) is not None:
            self._free += self._cost(rgb)

    @staticmethod
    def _cost(rgb: RGB) -> int:
        # A tile at the image's edge is a view, which keeps the whole decoded tile in memory.
        return max(rgb.nbytes, getattr(rgb.base, "nbytes", 0), _MIN_ENTRY_BYTES)


class _TileCache:
    """The decoded tiles of all slides in this process.

    Reading goes from left to right and from top to bottom. So a tile that reaches beyond its box to the right
    or below is still ahead of the reader, and has a shelf of its own. It lasts there until the next row,
    however many other tiles are decoded meanwhile.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Start empty with a new lock. A forked child must, because another thread may hold the old one."""
        self._lock, self._ahead, self._behind = threading.Lock(), _Shelf(_AHEAD_BYTES), _Shelf(_BEHIND_BYTES)

    def get(self, key: Hashable) -> RGB | None:
        with self._lock:
            return self._ahead.tiles.get(key, self._behind.tiles.get(key))

    def make_room(self, size: int) -> None:
        """Drop tiles before one of `size` bytes is decoded, so that two huge ones are never held at once."""
        with self._lock:
            self._ahead.make_room(size)
            self._behind.make_room(size)

    def put(self, key: Hashable, rgb: RGB, is_ahead: bool) -> None:
        with self._lock:
            self._ahead.remove(key)
            self._behind.remove(key)
            (self._ahead if is_ahead else self._behind).add(key, rgb)


_cache = _TileCache()
os.register_at_fork(after_in_child=_cache.clear)


class _BoxReader:
    """An iterable over the pixels of boxes, which fetches ahead the tiles that are not in the cache."""

    def __init__(self, grids: Sequence[TileGrid], boxes: Sequence[Box]) -> None:
        self.grids, self.boxes = grids, boxes
        self.fetched: dict[_GridTile, list[memoryview]] = {}

    def __iter__(self) -> Iterator[RGB]:
        tiles_by_box: deque[list[_GridTile]] = deque()
        for number, box in enumerate(self.boxes):
            tiles_by_box = tiles_by_box or self._fetch_from(number)
            tiles = tiles_by_box.popleft()
            pixels = np.empty((box.height, box.width, 3), np.uint8)
            if not self._is_covered(box, len(tiles)):
                pixels.fill(255)
            for tile in tiles:
                self._paste(tile, box, pixels)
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
        self._fetch([tile for tile in needed if _cache.get(tile.key) is None])
        return tiles_by_box

    def _fetch(self, tiles: Sequence[_GridTile]) -> None:
        for grid in self.grids:
            if missing := [tile for tile in tiles if tile.grid is grid and tile not in self.fetched]:
                self.fetched.update(zip(missing, grid.fetch([tile[1:] for tile in missing]), strict=True))

    def _paste(self, tile: _GridTile, box: Box, pixels: RGB) -> None:
        """Copy a tile into the `pixels` of a box, decoding it unless it is in the cache."""
        grid, row, column = tile
        if (rgb := _cache.get(tile.key)) is None:
            self._fetch([tile])  # It may have left the cache since the others were fetched.
            _cache.make_room(grid.tile_width * grid.tile_height * 3)
            rgb = grid.colours.to_rgb(grid.samples(row, column, self.fetched[tile]))
        x, y = grid.x + column * grid.tile_width - box.x, grid.y + row * grid.tile_height - box.y
        paste(rgb, x, y, pixels)
        _cache.put(tile.key, rgb, is_ahead=x + rgb.shape[1] > box.width or y + len(rgb) > box.height)
