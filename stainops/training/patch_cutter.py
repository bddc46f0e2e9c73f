"""The tiles of a dataset of patches: one for each patch, with what the table of patches says of it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stainops.archive.patch_list import OTHER
from stainops.errors import DamagedError, MissingError, SetupError, some
from stainops.settings import COARSEST_MPP, FINEST_MPP
from stainops.slides.masks import tissue_mask
from stainops.slides.verdict import sharpness
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.sources import patches_of
from stainops.store.tables import SlideRow
from stainops.training.cutting import score
from stainops.training.focus import focus_file
from stainops.training.grid import common_scale
from stainops.training.options import MIN_SIZE, TileOptions
from stainops.training.patch_labels import PatchLabels
from stainops.training.reading import SlidePixels
from stainops.training.table import SCHEMA, schema_with, within
from stainops.training.targets import Target

_NEED_A_WHOLE_SLIDE = {"stride", "mpp", "annotations", "max_pen", "max_folds",
                       "max_artefacts", "max_fat", "max_faint"}  # fmt: skip
_EXAMPLES = 100  # of a column's values on one slide, from which its kind is told


class PatchCutter:
    """Whoever cut the patches chose them, so no limit applies unless it is asked for."""

    def __init__(
        self, dataset: Dataset, rows: Sequence[SlideRow], options: TileOptions, notices: list[str]
    ) -> None:
        """`rows` are the usable slides."""
        given = options.model_dump(exclude_unset=True, exclude_none=True)
        if refused := sorted(_NEED_A_WHOLE_SLIDE & options.model_dump(exclude_defaults=True).keys()):
            raise SetupError(
                f"--{refused[0].replace('_', '-')} needs whole slides, and this is a dataset of patches; "
                "leave it out. --size resizes patches, and --min-tissue and --min-sharpness choose among them"
            )
        self._dataset, geometry = dataset, _geometry(rows, given.get("size"), notices)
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
            kept, with_focus = focus_file(self._dataset, record.key), bool(self.options.min_sharpness)
            tiles |= zip(("tissue", "sharpness"), map(score, _scores(slide, kept, with_focus)), strict=False)
        elif self.options.min_tissue:
            raise SetupError("--min-tissue needs the patches to be measured; raise --focus-samples")
        return pa.table(tiles).filter(within(self.options)), span

    def _facts(self, slide_id: str) -> pa.Table:
        patches = patches_of(self._dataset, self._dataset.finished(slide_id).record)
        assert patches
        return patches.facts()


def _geometry(rows: Sequence[SlideRow], size: int | None, notices: list[str]) -> dict[str, Any]:
    """The side of a tile, and the scale at which a `Preprocessor` is to cut a new slide."""
    sizes = {row.slide_id: row.patch_size for row in rows if row.patch_size}
    sides = Counter(map(min, sizes.values()))
    if size is None:
        size = max(sides.most_common(1)[0][0], MIN_SIZE)
        if len(sides) > 1:
            notices.append(
                f"the slides' patches have from {min(sides)} to {max(sides)} pixels a side, so all tiles are "
                f"resized to {size}; give --size for another"
            )
    if oblong := [slide_id for slide_id, (width, height) in sizes.items() if width != height]:
        notices.append(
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
    for band in slide.bands_of_patches("normalized"):
        tissue = tissue_mask(rgb := np.moveaxis(band, 1, -1), 255)
        focus = [list(map(sharpness, rgb, tissue))] if with_focus else []
        measured.append([tissue.mean(axis=(1, 2)), *focus])
    scores = np.concatenate(measured, axis=1, dtype="<f4")
    kept.write(scores.tobytes())
    return scores
