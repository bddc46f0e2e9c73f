"""The tiles of one slide, as images. The dataset, the `Preprocessor` and the encoders all get them here."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image

from stainops.digests import digest
from stainops.errors import SetupError
from stainops.formats.slide import Box
from stainops.stains.colour_map import Jitter
from stainops.store.images.reading import Readable, SourcePixels
from stainops.store.layout import Planes
from stainops.store.tables import SlideRow
from stainops.tiles.grid import level_for
from stainops.tiles.index import STAMPED, CurrentSlides, IndexReader
from stainops.training.selection import UNLABELLED

TileOutput = Literal["normalized", "concentrations", "scaled", "raw"]

# Pillow widens a filter as it shrinks, so nothing aliases.
_FILTERS = {"area": Image.Resampling.BILINEAR, "lanczos": Image.Resampling.LANCZOS}


class Tile(NamedTuple):
    """Where a tile lies, in pixels of the stored level 0."""

    slide_id: str
    patient: str | None
    centre: str
    x: int
    y: int
    span: int
    label: str | None


@dataclass(frozen=True, eq=False)
class Positions:
    xy: NDArray[np.int32]
    """(n, 2) top left corners, in pixels of the stored level 0."""
    span: int
    size: int

    @classmethod
    def of(cls, tiles: pa.Table, span: int, size: int) -> Self:
        return cls(np.column_stack([tiles["x"], tiles["y"]]).astype(np.int32), span, size)

    def digest(self, key: str) -> str:
        """Equal for the same tiles of the same pixels, whatever the slide's name, label or split."""
        return digest(f"{key}/{self.span}/{self.size}/".encode() + self.xy.tobytes(), "sha256")[:32]


def indexed_slides(
    present: CurrentSlides, index: IndexReader, outdated: dict[str, str]
) -> Iterator[tuple[SlideRow, Positions]]:
    """Each slide of an index that is still usable, in turn. No slide is opened, and no label matters.

    A slide that has been replaced or deleted since is put in `outdated`, with a message.
    """
    rows = {}
    for cells in index.distinct(STAMPED):
        try:
            rows[cells["slide_id"]] = present.slide(cells | {"stamp": None} if cells["key"] else cells)
        except SetupError as error:
            outdated[cells["slide_id"]] = str(error)
    for slide_id, runs in itertools.groupby(_runs_of_slides(index), lambda run: run["slide_id"][0].as_py()):
        if row := rows.get(slide_id):
            tiles = pa.concat_tables(runs)
            yield row, Positions.of(tiles, tiles["span"][0].as_py(), tiles["size"][0].as_py())


def _runs_of_slides(index: IndexReader) -> Iterator[pa.Table]:
    for batch in index.batches(["slide_id", "x", "y", "span", "size"]):
        ends = pc.run_end_encode(batch["slide_id"].combine_chunks()).run_ends.to_pylist()
        yield from (batch[start:end] for start, end in itertools.pairwise([0, *ends]))


def readable(output: TileOutput) -> Readable:
    """The image that such tiles are made from."""
    if output not in get_args(TileOutput):
        raise SetupError(f"the output must be one of {', '.join(get_args(TileOutput))}, not {output!r}")
    return "concentrations" if output == "scaled" else output


class SlideTiles:
    """One slide's tiles in order, each as (image, -100), like those of a `TileDataset` without labels."""

    def __init__(self, slide: SourcePixels, positions: Positions, output: TileOutput = "normalized") -> None:
        self.record, self.positions = slide.record, positions
        self._slide, self._output, self._image = slide, output, readable(output)

    def __len__(self) -> int:
        return len(self.positions.xy)

    def __getitem__(self, index: int) -> tuple[Planes, int]:
        return self.images([index])[0], UNLABELLED

    def tile(self, index: int) -> Tile:
        slide, (x, y) = self.record, self.positions.xy[index].tolist()
        return Tile(slide.slide_id, slide.patient, slide.centre, x, y, self.positions.span, None)

    def batches(self, size: int = 64) -> Iterator[NDArray[np.generic]]:
        """All images, as arrays of (up to `size`, c, y, x)."""
        for start in range(0, len(self), size):
            yield np.stack(self.images(range(start, min(start + size, len(self)))))

    def images(self, indices: Sequence[int], jitter: Jitter | None = None) -> list[Planes]:
        """Tiles that follow one another along a row are read as one box."""
        runs: list[tuple[list[int], int]] = []
        for x, y in (self.positions.xy[index].tolist() for index in indices):
            if not runs or y != runs[-1][1] or not 0 <= x - runs[-1][0][-1] <= self.positions.span:
                runs.append(([], y))
            runs[-1][0].append(x)
        read = self._slide.each(self._image, lambda run: self._read(*run), runs)
        return [self._finished(planes, jitter) for run in read for planes in run]

    def _read(self, xs: Sequence[int], y: int) -> list[Planes]:
        layout, span = self._slide.layout, self.positions.span
        if not (span > 0 and 0 <= xs[0] <= xs[-1] <= layout.width - span and 0 <= y <= layout.height - span):
            raise SetupError(f"the tile at x={xs[-1]}, y={y} does not lie within {self.record.slide_id}")
        level = level_for(span / self.positions.size, layout)
        left, side = xs[0] >> level, span >> level
        strip = self._slide.read(
            self._image, level, Box(left, y >> level, (xs[-1] >> level) - left + side, side)
        )
        return [strip[..., (x >> level) - left :][..., :side] for x in xs]

    def _finished(self, planes: Planes, jitter: Jitter | None) -> Planes:
        colours, size = self._slide.colour_map, self.positions.size
        if jitter is not None:
            jittered = {"raw": colours.jitter_raw, "normalized": colours.jitter_normalized}
            planes = jittered.get(self._image, colours.jitter_concentrations)(planes, jitter)
        if self._output == "scaled":
            planes = colours.scale(planes)
        planes = np.ascontiguousarray(planes, np.float32 if self._image == "concentrations" else np.uint8)
        if planes.shape[1] == size:
            return planes
        return np.array(
            [
                Image.fromarray(p).resize((size, size), _FILTERS[self.record.conventions.filter])
                for p in planes
            ]
        )
