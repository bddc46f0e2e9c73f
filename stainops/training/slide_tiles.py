"""Read the tiles of one slide as images.

`TileDataset`, `Preprocessor` and the encoders all read through `SlideTiles`, so they get identical pixels.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from stainops.archive.cohort.naming_rules import UNKNOWN_CENTRE
from stainops.errors import SetupError
from stainops.formats.slide import Box
from stainops.stains.colour_map import Jitter
from stainops.store.images.reading import ReadableImage, SourcePixels
from stainops.store.layout import Planes
from stainops.tiles.grid import TilePositions, level_for
from stainops.training.resizing import resize
from stainops.training.selection import UNLABELLED

TileOutput = Literal["normalized", "concentrations", "scaled", "raw", "tiff"]


class Tile(NamedTuple):
    """The slide, position and label of one tile. `x`, `y` and `span` are in pixels of the stored level 0."""

    slide_id: str
    patient: str | None
    centre: str
    x: int
    y: int
    span: int
    label: str | None


class SlideTiles:
    """The tiles of one slide, as a sequence of (image, -100) like a `TileDataset` without labels."""

    def __init__(
        self, slide: SourcePixels, positions: TilePositions, output: TileOutput = "normalized"
    ) -> None:
        self.record, self.positions = slide.record, positions
        self._slide, self._output, self._image = slide, output, image_for_output(output)

    def __len__(self) -> int:
        return len(self.positions.xy)

    def __getitem__(self, index: int) -> tuple[Planes, int]:
        return self.images([index])[0], UNLABELLED

    def tile(self, index: int) -> Tile:
        """Return the slide and position of the tile at `index`."""
        slide, (x, y) = self.record, self.positions.xy[index].tolist()
        return Tile(slide.slide_id, None, UNKNOWN_CENTRE, x, y, self.positions.span, None)

    def batches(self, size: int = 64) -> Iterator[NDArray[np.generic]]:
        """Yield all images in order, as (n, c, y, x) arrays of at most `size` images."""
        for start in range(0, len(self), size):
            yield np.stack(self.images(range(start, min(start + size, len(self)))))

    def images(self, indices: Sequence[int], jitters: Sequence[Jitter | None] = ()) -> list[Planes]:
        """Return the (c, y, x) images of these tiles, each with its (2, 2) map of `jitters` applied, if any.

        Tiles that follow one another along a row are fetched in one read.
        """
        runs: list[tuple[list[int], int]] = []  # Each run is the x of some adjacent tiles, and their y.
        for x, y in (self.positions.xy[index].tolist() for index in indices):
            if not runs or y != runs[-1][1] or not 0 <= x - runs[-1][0][-1] <= self.positions.span:
                runs.append(([], y))
            runs[-1][0].append(x)
        read = self._slide.each(self._image, lambda run: self._read_run(*run), runs)
        return [self._postprocess(*pair) for pair in zip_longest(chain.from_iterable(read), jitters)]

    def _read_run(self, xs: Sequence[int], y: int) -> list[Planes]:
        """Read adjacent tiles of one row, at the coarsest pyramid level that is fine enough for them."""
        layout, span = self._slide.layout, self.positions.span
        if not (span > 0 and 0 <= xs[0] <= xs[-1] <= layout.width - span and 0 <= y <= layout.height - span):
            raise SetupError(f"the tile at x={xs[-1]}, y={y} does not lie within {self.record.slide_id}")
        level = level_for(span / self.positions.size, layout)
        left, side = xs[0] >> level, span >> level
        strip = self._slide.read(
            self._image, level, Box(left, y >> level, (xs[-1] >> level) - left + side, side)
        )
        return [strip[..., (x >> level) - left :][..., :side] for x in xs]

    def _postprocess(self, planes: Planes, jitter: Jitter | None) -> Planes:
        """Jitter, scale and resize a tile's pixels into the image that is served."""
        colours, size = self._slide.colour_map, self.positions.size
        if jitter is not None:
            jitter_functions = {"raw": colours.jitter_raw, "concentrations": colours.jitter_concentrations}
            planes = jitter_functions.get(self._image, colours.jitter_normalized)(planes, jitter)
        if self._output == "scaled":
            planes = colours.scale(planes)
        planes = planes.astype(np.float32 if self._image == "concentrations" else np.uint8, order="C")
        return planes if planes.shape[1] == size else resize(planes, size, self.record.conventions.filter)


def image_for_output(output: TileOutput) -> ReadableImage:
    """Return the name of the slide's image that tiles of this `output` are read from, or raise if unknown."""
    if output not in get_args(TileOutput):
        raise SetupError(f"the output must be one of {', '.join(get_args(TileOutput))}, not {output!r}")
    return "concentrations" if output == "scaled" else output
