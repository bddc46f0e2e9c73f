"""Label masks: images of a slide in which each pixel's value is a class, and 0 is nothing.

A `LabelMask` names the values, and measures the share of each under tiles. It reads one block at a time, so
its memory does not depend on the size of the mask.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from stainops.errors import RejectedError, SetupError, UnreadableError
from stainops.formats.slide import Box
from stainops.slides.annotations.coverage import Coverage, Squares
from stainops.stains.density import Floats, Mask
from stainops.storage import Entry

_MAX_VALUES = 32
_TILE_SIDE = 60  # A level is fine enough if a tile's side has about 64 of its pixels.
_BLOCK = 1024
_SURVEYED_BLOCKS = 16
_VISIBLE_RED = 128  # From here on, a pixel that has only red is meant as a colour and not as a number.

_PANDA_NAME = re.compile(r"[0-9a-f]{32}_mask\.\w+", re.IGNORECASE)
_PANDA_CLASSES = {
    "radboud": {
        "1": "stroma",
        "2": "benign epithelium",
        "3": "Gleason 3",
        "4": "Gleason 4",
        "5": "Gleason 5",
    },
    "karolinska": {"1": "benign", "2": "cancer"},
}


class LabelMask:
    """The label mask of a slide from the given centre. Every fault in it raises `SetupError`."""

    def __init__(self, file: Entry, centre: str) -> None:
        # The TIFF libraries are slow to load, and most indexes have no masks.
        from stainops.slides.annotations.label_images import open_label_image

        self._location = file.location
        self._names: Mapping[str, str] = {}
        self._seen: set[int] = set()
        if _PANDA_NAME.fullmatch(file.location.name):
            if centre.casefold() not in _PANDA_CLASSES:
                raise SetupError(
                    f"{file.location} is a mask of PANDA, whose values mean one thing at radboud and another "
                    f"at karolinska, but its slide's centre is {centre!r}; give PANDA's train.csv as --table"
                )
            self._names = _PANDA_CLASSES[centre.casefold()]
        with self._naming_the_file():
            self._image = open_label_image(file)

    @property
    def classes(self) -> set[str]:
        """The names of the values that have been read so far."""
        return set(map(self._name, self._seen))

    def survey(self) -> None:
        """Read the coarsest level, or an even sample of it if it is large, to find the `classes`."""
        coarsest = self._image.levels[-1]
        corners = list(itertools.product(range(0, coarsest.height, _BLOCK), range(0, coarsest.width, _BLOCK)))
        chosen = np.unique(np.linspace(0, len(corners) - 1, _SURVEYED_BLOCKS).round().astype(int))
        boxes = [
            Box(x, y, min(_BLOCK, coarsest.width - x), min(_BLOCK, coarsest.height - y))
            for y, x in (corners[number] for number in chosen)
        ]
        with self._naming_the_file():
            for block in self._image.read_boxes(len(self._image.levels) - 1, boxes):
                self._values_in(block)

    def coverage(
        self, tiles: Squares, size: tuple[float, float], pixel: float, rename: Mapping[str, str]
    ) -> Coverage:
        """Measure the share of each class under each tile.

        Args:
            tiles: The tiles.
            size: The slide's width and height in level-0 pixels. The mask is stretched to this size.
            pixel: The error that `size` may have, in the same pixels.
            rename: New names for classes. A class whose new name is empty counts as nothing.
        """
        (width, height), levels = size, self._image.levels
        full = levels[0]
        rounding = width + height + (full.width + full.height) * pixel
        if abs(full.width * height - full.height * width) > rounding:
            raise SetupError(
                f"{self._location} has {full.width:,} x {full.height:,} pixels, which is not the shape of "
                f"the slide's {width:,.0f} x {height:,.0f}; give a mask of the whole slide"
            )
        sides = [tiles.side * full.width / width / level.downsample for level in levels]
        level = max((number for number, side in enumerate(sides) if side >= _TILE_SIDE), default=0)
        across, down = np.array([full.width / width, full.height / height]) / levels[level].downsample
        columns, rows = (
            _Spans(tiles.xs * across, tiles.side * across),
            _Spans(tiles.ys * down, tiles.side * down),
        )

        blocks = list(_blocks_under(columns, rows))
        shares: dict[str, Floats] = defaultdict(lambda: np.zeros(len(tiles.xs)))
        with self._naming_the_file():
            pixels = self._image.read_boxes(level, [box for box, _ in blocks])
            for (box, members), block in zip(blocks, pixels, strict=True):
                x_weights, column = columns.weights(members, box.x, box.width)
                y_weights, row = rows.weights(members, box.y, box.height)
                for value in self._values_in(block):
                    if name := rename.get(self._name(value), self._name(value)):
                        shares[name][members] += (y_weights @ (block == value) @ x_weights.T)[row, column]
        return Coverage.of_shares(shares, len(tiles.xs))

    def _values_in(self, block: NDArray[np.uint32]) -> set[int]:
        """Return a block's values other than 0, and raise if the mask has too many to be classes."""
        flat = block.ravel()
        values = {int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()} - {0}
        self._seen |= values
        if len(self._seen) > _MAX_VALUES:
            raise UnreadableError(
                f"it has over {_MAX_VALUES} different values, as a photograph has, or a mask after JPEG or "
                "smoothing; save all its levels without either, or take it out of the folder"
            )
        return values

    def _name(self, value: int) -> str:
        """Return a value's class: a number such as "2", a colour such as "#00ff00", or PANDA's name."""
        if self._image.is_colour:
            red, green, blue = value.to_bytes(3, "little")
            if not (red == green == blue or value < _VISIBLE_RED):
                return f"#{red:02x}{green:02x}{blue:02x}"
            value = red
        return self._names.get(str(value), str(value))

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (RejectedError, UnreadableError) as error:
            raise SetupError(f"cannot read {self._location} as a label mask: {error}") from None


class _Spans:
    """The extents of tiles along one axis, in pixels of a mask. They need not be whole numbers."""

    def __init__(self, starts: Floats, length: float) -> None:
        self.starts, self.length = starts, length

    def by_block(self, members: NDArray[np.intp]) -> Iterator[tuple[int, int, NDArray[np.intp]]]:
        """Yield the start and length of what these tiles touch in each block, and the tiles that do."""
        first = np.floor(self.starts[members]).astype(int)
        last = np.ceil(self.starts[members] + self.length).astype(int)
        for edge in range(0, last.max(initial=0), _BLOCK):
            inside: Mask = (first < edge + _BLOCK) & (last > edge)
            if inside.any():
                start, stop = max(first[inside].min(), edge), min(last[inside].max(), edge + _BLOCK)
                yield int(start), int(stop - start), members[inside]

    def weights(self, members: NDArray[np.intp], start: int, count: int) -> tuple[Floats, NDArray[np.intp]]:
        """Return the share of each distinct span that each of `count` pixels covers, and each tile's span."""
        starts, span = np.unique(self.starts[members], return_inverse=True)
        edges = np.arange(start, start + count + 1)
        return np.diff((edges - starts[:, None]).clip(0, self.length)) / self.length, span


def _blocks_under(columns: _Spans, rows: _Spans) -> Iterator[tuple[Box, NDArray[np.intp]]]:
    """Yield the parts of a mask that lie under tiles, each with the numbers of its tiles."""
    for y, height, in_row in rows.by_block(np.arange(len(rows.starts))):
        for x, width, members in columns.by_block(in_row):
            yield Box(x, y, width, height), members
