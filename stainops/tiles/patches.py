"""The tiles of a dataset of patches, each with its patch's cells from the table of patches.

A patch gives one tile or, in a dataset that has regions, a grid of them. A slide's patches are stored side by
side in one image, its mosaic, so a tile's x and y are places there. `PatchCutter` lists and scores the tiles,
and `_PatchLabels` gives each its own target.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stainops.archive.cohort.table import OTHER_COLUMN_PREFIX
from stainops.archive.patches.source import PatchSource
from stainops.digests import digest
from stainops.errors import DamagedError, MissingError, SetupError, counted
from stainops.formats.slide import Box, Mosaic, PatchPart
from stainops.notices import notify
from stainops.settings import COARSEST_MPP, FINEST_MPP
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.verdict import sharpness
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.store.layout import Planes
from stainops.store.records import Record
from stainops.store.tables import SlideRow
from stainops.tiles.cutting import Cutter, score_column
from stainops.tiles.grid import common_scale
from stainops.tiles.index import SCHEMA, schema_with
from stainops.tiles.options import MIN_SIZE, WHOLE_SLIDE_OPTIONS, TileOptions
from stainops.tiles.targets import Target

_BAND_HEIGHT = 1024  # Patches are read in bands of the mosaic that are about this many pixels high.
_MAX_VARIANTS = 100  # This many of a slide's distinct target values are enough to tell the target's kind.


class PatchCutter(Cutter):
    """The cutter for a dataset of patches. It makes one tile of each patch, unless any is a region.

    The user has already chosen the patches, so no limit on scores applies unless it is given explicitly.
    """

    def __init__(self, dataset: Dataset, usable: Sequence[SlideRow], options: TileOptions) -> None:
        given = options.model_dump(exclude_unset=True, exclude_none=True)
        if refused := sorted(WHOLE_SLIDE_OPTIONS & options.model_dump(exclude_defaults=True).keys()):
            raise SetupError(
                f"--{refused[0].replace('_', '-')} needs whole slides, and this is a dataset of patches; "
                "leave it out. --size, --min-tissue and --min-sharpness do apply"
            )
        self._dataset, self._rows = dataset, {row.slide_id: row for row in usable}
        headings: dict[str, None] = {}
        mosaics: list[Mosaic] = []
        self.target_variants: list[SlideRow] = []
        for row in usable:
            with suppress(DamagedError):  # The damage is reported later, when the slide is cut.
                record = dataset.finished_plan(row.slide_id).record
                mosaics += filter(None, [record.mosaic])
                facts = read_patch_facts(dataset, record)
                headings |= dict.fromkeys(_extra_columns(facts))
                self.target_variants += _PatchLabels(row, facts, options.target).variants(_MAX_VARIANTS)
        self.schema = schema_with(headings)
        self._is_grid = any(mosaic.sizes for mosaic in mosaics)
        if self._is_grid:
            _notify_too_small(mosaics, options.size)
            geometry = {"size": options.size, "mpp": _shared_scale([row.mpp for row in usable if row.mpp])}
        else:
            geometry = _size_and_scale(usable, given.get("size"))
        self.options = options.replace(**geometry, min_tissue=given.get("min_tissue", 0), max_pen=1)

    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        record, mosaic = slide.record, slide.record.mosaic
        facts = read_patch_facts(self._dataset, record)
        assert mosaic
        if self._is_grid:
            span = self.options.size
            (numbers, xs, ys), images = _grid_tiles(mosaic, span), _read_grid_tiles(slide, mosaic, span)
        else:
            span = min(mosaic.width, mosaic.height)
            (numbers, xs, ys), images = _middle_squares(mosaic, span), read_patch_bands(slide)
        cells = {
            "patch": facts["patch"],
            **_PatchLabels(self._rows[record.slide_id], facts, self.options.target).columns(target),
            **_extra_columns(facts),
        }
        tiles = {"x": xs, "y": ys} | {name: column.take(numbers) for name, column in cells.items()}
        if self.options.focus_samples:
            cache = self._dataset.ledger.focus(record.key), digest((self._is_grid, span))
            scores = _measure(images, len(numbers), *cache, with_sharpness=bool(self.options.min_sharpness))
            tiles |= zip(("tissue", "sharpness"), map(score_column, scores), strict=False)
        elif self.options.min_tissue:
            raise SetupError("--min-tissue needs the patches to be measured; raise --focus-samples")
        return pa.table(tiles), span


def read_bands(slide: SlidePixels, box: Box, step: int = 1) -> Iterator[Planes]:
    """Yield the normalised (c, y, x) pixels of a box from the top down, in bands of whole `step`s of rows."""
    height, bottom = max(_BAND_HEIGHT // step, 1) * step, box.y + box.height
    for top in range(box.y, bottom, height):
        yield slide.read("normalized", 0, Box(box.x, top, box.width, min(height, bottom - top)))


def read_patch_bands(slide: SlidePixels) -> Iterator[NDArray[Any]]:
    """Yield all normalised patches of a slide that has no regions, in order, as arrays of (n, c, y, x)."""
    mosaic = slide.record.mosaic
    assert mosaic
    left = mosaic.count
    for band in read_bands(slide, Box(0, 0, slide.layout.width, slide.layout.height), mosaic.height):
        patches = _cut_band(band, mosaic.width, mosaic.height)[:left]
        left -= len(patches)
        yield patches


def read_patch_facts(dataset: Dataset, record: Record) -> pa.Table:
    """Return the path, label and other cells of each patch of a slide."""
    source = dataset.source(record)
    assert isinstance(source, PatchSource)
    return source.facts()


class _PatchLabels:
    """The targets of one slide's patches, where the table of patches gives them patch by patch.

    `Target` reads slide rows. So each distinct combination of the patches' cells is put into a copy of the
    slide's row, a variant, and a patch gets the target of its variant.
    """

    def __init__(self, row: SlideRow, facts: pa.Table, target: str | None) -> None:
        """Find the columns of `facts` that `target`, the text of `--target`, refers to."""
        text = (target or "").casefold()
        named = {OTHER_COLUMN_PREFIX + name.strip() for name in (text, *text.split(",", 2))}
        headings = [heading for heading in facts.column_names if heading.casefold() in named]
        self._row = row
        self._cells = {
            "label": facts["label"],
            **{h.removeprefix(OTHER_COLUMN_PREFIX): facts[h] for h in headings},
        }
        joined = pc.binary_join_element_wise(*self._cells.values(), "\0", null_handling="replace")
        self._combinations = joined.combine_chunks().dictionary_encode()

    def variants(self, limit: int | None = None) -> list[SlideRow]:
        """Return a copy of the slide's row for each distinct combination of cells, up to `limit` of them."""
        return [
            self._variant(combination) for combination in self._combinations.dictionary[:limit].to_pylist()
        ]

    def columns(self, target: Target) -> dict[str, pa.Array]:
        """Return whichever of the columns `label`, `value` and `event` the patches' own cells determine."""
        given = {name for name, cells in self._cells.items() if cells.null_count < len(cells)}
        columns = {"label": self._cells["label"]} if "label" in given and target.kind != "class" else {}
        if given.isdisjoint(target.columns):
            return columns
        targets = [target.cells(variant) for variant in self.variants()]
        keys = {"label": "slide_label"} if target.kind == "class" else {"value": "value", "event": "event"}
        for name, key in keys.items():
            values = pa.array([cells.get(key) for cells in targets], SCHEMA.field(name).type)
            columns[name] = values.take(self._combinations.indices)
        return columns

    def _variant(self, combination: str) -> SlideRow:
        cells = {name: cell for name, cell in zip(self._cells, combination.split("\0"), strict=False) if cell}
        return self._row.replace(label=cells.pop("label", None), columns=self._row.columns | cells)


def _middle_squares(mosaic: Mosaic, span: int) -> NDArray[np.int32]:
    """Return the patch number, x and y of the square in the middle of each patch, as a (3, tiles) array."""
    numbers = np.arange(mosaic.count, dtype=np.int32)
    rows, columns = np.divmod(numbers, mosaic.columns)
    xs = columns * mosaic.width + (mosaic.width - span) // 2
    return np.stack([numbers, xs, rows * mosaic.height + (mosaic.height - span) // 2])


def _grid_tiles(mosaic: Mosaic, size: int) -> NDArray[np.int32]:
    """Return the patch number, x and y of every whole tile in each patch, as a (3, tiles) array."""
    tiles = [
        (number, x, y)
        for number, box in _tiled_boxes(mosaic, size)
        for y in range(box.y, box.y + box.height, size)
        for x in range(box.x, box.x + box.width, size)
    ]
    return np.array(tiles, np.int32).reshape(-1, 3).T


def _read_grid_tiles(slide: SlidePixels, mosaic: Mosaic, size: int) -> Iterator[NDArray[Any]]:
    """Yield the normalised pixels of the `_grid_tiles`, in order, as arrays of (n, c, y, x)."""
    for _, box in _tiled_boxes(mosaic, size):
        yield from (_cut_band(band, size, size) for band in read_bands(slide, box, size))


def _tiled_boxes(mosaic: Mosaic, size: int) -> Iterator[PatchPart]:
    """Yield the part of each patch that whole tiles cover, unless it is too small for one."""
    for number in range(mosaic.count):
        x, y, width, height = mosaic.box(number)
        if min(width, height) >= size:
            yield number, Box(x, y, width - width % size, height - height % size)


def _cut_band(band: Planes, width: int, height: int) -> NDArray[Any]:
    """Cut (c, y, x) pixels into (n, c, height, width) pieces, in reading order."""
    grid = band.reshape(len(band), -1, height, band.shape[2] // width, width).transpose(1, 3, 0, 2, 4)
    return grid.reshape(-1, *grid.shape[2:])


def _notify_too_small(mosaics: Sequence[Mosaic], size: int) -> None:
    total = sum(mosaic.count for mosaic in mosaics)
    if too_small := total - sum(1 for mosaic in mosaics for _ in _tiled_boxes(mosaic, size)):
        notify(
            f"{counted(too_small, 'regions', f'of {total:,} [is|are]')} too small for a tile of {size} px, "
            "and left out; a smaller --size keeps more"
        )


def _size_and_scale(rows: Sequence[SlideRow], size: int | None) -> dict[str, Any]:
    """Return the options `size` and `mpp` for a dataset of patches.

    Unless given, the size is the patches' commonest. The scale is the one at which a `Preprocessor` must cut
    a new slide for its tiles to match the patches.
    """
    sizes = {row.slide_id: row.patch_size for row in rows if row.patch_size}
    sides = Counter(map(min, sizes.values()))
    if size is None:
        size = max(sides.most_common(1)[0][0], MIN_SIZE)
        if len(sides) > 1:
            notify(
                f"the slides' patches have from {min(sides)} to {max(sides)} pixels a side, so all tiles are "
                f"resized to {size}; give --size for another"
            )
    if oblong := [slide_id for slide_id, (width, height) in sizes.items() if width != height]:
        notify(
            f"the patches of {counted(oblong, 'slides')} are not square, so each tile is the "
            "square in the middle of its patch"
        )
    scales = [row.mpp * min(sizes[row.slide_id]) / size for row in rows if row.mpp]
    return {"size": size, "mpp": _shared_scale(scales)}


def _shared_scale(scales: Sequence[float]) -> float | None:
    """Return the µm per pixel that stands for these scales in the index, or None if there is no valid one."""
    scale = common_scale(scales) if scales else 0
    return scale if FINEST_MPP <= scale <= COARSEST_MPP else None


def _extra_columns(facts: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Return the user's own columns of a table of patches, prefixing "table_" to names that are taken."""
    columns = {}
    for heading in (
        name.removeprefix(OTHER_COLUMN_PREFIX)
        for name in facts.column_names
        if name.startswith(OTHER_COLUMN_PREFIX)
    ):
        name = heading
        while name in SCHEMA.names or name in columns:
            name = f"table_{name}"
        columns[name] = facts[OTHER_COLUMN_PREFIX + heading]
    return columns


def _measure(
    images: Iterable[NDArray[Any]], count: int, cache_file: Location, cache_key: str, *, with_sharpness: bool
) -> NDArray[np.float32]:
    """Return each tile's share of tissue and, if asked, its sharpness, as a (1 or 2, count) array.

    `images` are the tiles, as arrays of (n, c, y, x). They are not read if `cache_file` already has their
    scores under `cache_key`.
    """
    if not count:
        return np.empty((1 + with_sharpness, 0), np.float32)
    with suppress(MissingError, ValueError):
        key, _, content = cache_file.read().partition(b"\n")
        scores = np.frombuffer(content, "<f4").reshape(-1, count)
        if key == cache_key.encode() and len(scores) > with_sharpness:
            return scores[: 1 + with_sharpness]
    measured = []
    for batch in images:
        tissue = tissue_mask(rgb := np.moveaxis(batch, 1, -1), 255)
        focus = [list(map(sharpness, rgb, tissue))] if with_sharpness else []
        measured.append([tissue.mean(axis=(1, 2)), *focus])
    scores = np.concatenate(measured, axis=1, dtype="<f4")
    cache_file.write(f"{cache_key}\n".encode(), scores.tobytes())
    return scores
