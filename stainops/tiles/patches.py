"""The tiles of a dataset of patches: one for each patch, with what the table of patches says of it.

What a model is to predict of each patch, where the table of patches says it patch by patch.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stainops.archive.patches import OTHER, PatchSource
from stainops.errors import DamagedError, MissingError, SetupError, some
from stainops.formats.slide import Box
from stainops.notices import notify
from stainops.settings import COARSEST_MPP, FINEST_MPP
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.verdict import sharpness
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.store.records import Record
from stainops.store.tables import SlideRow
from stainops.tiles.cutting import score
from stainops.tiles.grid import common_scale
from stainops.tiles.index import SCHEMA, schema_with, within
from stainops.tiles.options import MIN_SIZE, TileOptions
from stainops.tiles.targets import Target

_NEED_A_WHOLE_SLIDE = {"stride", "mpp", "annotations", "max_pen", "max_folds",
                       "max_artefacts", "max_fat", "max_faint"}  # fmt: skip
_BAND = 1024  # the height in pixels of the patches that are read at once
_EXAMPLES = 100  # of a column's values on one slide, from which its kind is told


class PatchCutter:
    """Whoever cut the patches chose them, so no limit applies unless it is asked for."""

    def __init__(self, dataset: Dataset, rows: Sequence[SlideRow], options: TileOptions) -> None:
        """`rows` are the usable slides."""
        given = options.model_dump(exclude_unset=True, exclude_none=True)
        if refused := sorted(_NEED_A_WHOLE_SLIDE & options.model_dump(exclude_defaults=True).keys()):
            raise SetupError(
                f"--{refused[0].replace('_', '-')} needs whole slides, and this is a dataset of patches; "
                "leave it out. --size resizes patches, and --min-tissue and --min-sharpness choose among them"
            )
        self._dataset, geometry = dataset, _geometry(rows, given.get("size"))
        self.options = options.replace(**geometry, min_tissue=given.get("min_tissue", 0), max_pen=1)
        self._rows = {row.slide_id: row for row in rows}
        headings: dict[str, None] = {}
        self.examples: list[SlideRow] = []
        """Each slide once for each of some values that its patches have for the target."""
        for row in rows:
            with suppress(DamagedError):  # it fails by name when it is cut
                facts = self._facts(row.slide_id)
                headings |= dict.fromkeys(_others(facts))
                self.examples += PatchLabels(row, facts, options.target).variants(_EXAMPLES)
        self.schema = schema_with(headings)

    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        record, mosaic, facts = slide.record, slide.record.mosaic, self._facts(slide.record.slide_id)
        assert mosaic
        span = min(mosaic.width, mosaic.height)
        rows, columns = np.divmod(np.arange(mosaic.count, dtype=np.int32), mosaic.columns)
        tiles = {
            "patch": facts["patch"],
            "x": columns * mosaic.width + (mosaic.width - span) // 2,
            "y": rows * mosaic.height + (mosaic.height - span) // 2,
            **PatchLabels(self._rows[record.slide_id], facts, self.options.target).columns(target),
            **_others(facts),
        }
        if self.options.focus_samples:
            kept, with_focus = self._dataset.ledger.focus(record.key), bool(self.options.min_sharpness)
            tiles |= zip(("tissue", "sharpness"), map(score, _scores(slide, kept, with_focus)), strict=False)
        elif self.options.min_tissue:
            raise SetupError("--min-tissue needs the patches to be measured; raise --focus-samples")
        return pa.table(tiles).filter(within(self.options)), span

    def _facts(self, slide_id: str) -> pa.Table:
        return patch_facts(self._dataset, self._dataset.finished(slide_id).record)


def _geometry(rows: Sequence[SlideRow], size: int | None) -> dict[str, Any]:
    """The side of a tile, and the scale at which a `Preprocessor` is to cut a new slide."""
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
            f"the patches of {len(oblong)} slides ({some(oblong)}) are not square, so each tile is the "
            "square in the middle of its patch"
        )
    scales = [row.mpp * min(sizes[row.slide_id]) / size for row in rows if row.mpp]
    scale = common_scale(scales) if scales else 0
    return {"size": size, "mpp": scale if FINEST_MPP <= scale <= COARSEST_MPP else None}


def _others(facts: pa.Table) -> dict[str, pa.ChunkedArray]:
    """The table's other columns, under names that the index does not need for its own."""
    columns = {}
    for heading in (name.removeprefix(OTHER) for name in facts.column_names if name.startswith(OTHER)):
        name = heading
        while name in SCHEMA.names or name in columns:
            name = f"table_{name}"
        columns[name] = facts[OTHER + heading]
    return columns


def _scores(slide: SlidePixels, kept: Location, with_focus: bool) -> NDArray[np.float32]:
    """Each patch's share of tissue and, if asked, its sharpness. They are measured once, and kept."""
    assert slide.record.mosaic
    with suppress(MissingError, ValueError):
        scores = np.frombuffer(kept.read(), "<f4").reshape(-1, slide.record.mosaic.count)
        if len(scores) > with_focus:
            return scores[: 1 + with_focus]
    measured = []
    for band in bands_of_patches(slide):
        tissue = tissue_mask(rgb := np.moveaxis(band, 1, -1), 255)
        focus = [list(map(sharpness, rgb, tissue))] if with_focus else []
        measured.append([tissue.mean(axis=(1, 2)), *focus])
    scores = np.concatenate(measured, axis=1, dtype="<f4")
    kept.write(scores.tobytes())
    return scores


class PatchLabels:
    """Of one slide. A patch is judged as its slide would be, if the slide had the patch's cells."""

    def __init__(self, row: SlideRow, facts: pa.Table, target: str | None) -> None:
        """`target` is as the user typed it."""
        text = (target or "").casefold()
        named = {OTHER + name.strip() for name in (text, *text.split(",", 1))}
        headings = [heading for heading in facts.column_names if heading.casefold() in named]
        self._row = row
        self._cells = {"label": facts["label"], **{h.removeprefix(OTHER): facts[h] for h in headings}}
        joined = pc.binary_join_element_wise(*self._cells.values(), "\0", null_handling="replace")
        self._lines = joined.combine_chunks().dictionary_encode()

    def variants(self, limit: int | None = None) -> list[SlideRow]:
        """The slide once for each different set of cells that its patches have."""
        return [self._variant(line) for line in self._lines.dictionary[:limit].to_pylist()]

    def columns(self, target: Target) -> dict[str, pa.Array]:
        """The index's columns that the patches' own cells decide. The slide's decide the others."""
        given = {name for name, cells in self._cells.items() if cells.null_count < len(cells)}
        labels = {"label": self._cells["label"]} if "label" in given and target.kind != "class" else {}
        if given.isdisjoint(target.columns):
            return labels
        cells = [target.cells(variant) for variant in self.variants()]
        keys = {"label": "slide_label"} if target.kind == "class" else {"value": "value", "event": "event"}
        return labels | {
            name: pa.array([one.get(key) for one in cells], SCHEMA.field(name).type).take(self._lines.indices)
            for name, key in keys.items()
        }

    def _variant(self, line: str) -> SlideRow:
        own = {name: cell for name, cell in zip(self._cells, line.split("\0"), strict=False) if cell}
        return self._row.replace(label=own.pop("label", None), columns=self._row.columns | own)


def bands_of_patches(slide: SlidePixels) -> Iterator[NDArray[Any]]:
    """Yield all normalised patches of a slide, in order, as arrays of (n, c, y, x)."""
    mosaic = slide.record.mosaic
    assert mosaic
    step = max(_BAND // mosaic.height, 1)
    for top in range(0, mosaic.rows, step):
        rows = min(step, mosaic.rows - top)
        band = slide.read(
            "normalized", 0, Box(0, top * mosaic.height, slide.layout.width, rows * mosaic.height)
        )
        grid = band.reshape(-1, rows, mosaic.height, mosaic.columns, mosaic.width)
        grid = grid.transpose(1, 3, 0, 2, 4)
        yield grid.reshape(-1, *grid.shape[2:])[: mosaic.count - top * mosaic.columns]


def patch_facts(dataset: Dataset, record: Record) -> pa.Table:
    """Return the path, label and other cells of each patch of a slide."""
    source = dataset.source(record)
    assert isinstance(source, PatchSource)
    return source.facts()
