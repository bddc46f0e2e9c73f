"""The tiles of a dataset of whole slides: a grid over each, at one scale for all."""

from collections.abc import Sequence

import pyarrow as pa

from stainops.errors import some
from stainops.formats.resampling import NEAR_ENOUGH
from stainops.store.dataset import Dataset
from stainops.store.shares import read_shares
from stainops.store.tables import SlideRow
from stainops.training.cutting import cut
from stainops.training.focus import focus_file
from stainops.training.grid import common_scale
from stainops.training.options import TileOptions
from stainops.training.reading import SlidePixels
from stainops.training.table import SCHEMA
from stainops.training.targets import Target


class SlideCutter:
    schema = SCHEMA
    examples: Sequence[SlideRow] = ()

    def __init__(
        self, dataset: Dataset, rows: Sequence[SlideRow], options: TileOptions, notices: list[str]
    ) -> None:
        """`rows` are the usable slides."""
        self._dataset, self._asked = dataset, options
        self.options = options.replace(mpp=options.mpp or _scale(rows, notices))
        """As they apply."""

    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        """The columns that differ between a slide's tiles, and their span."""
        key, tiling = slide.record.key, self.options if slide.record.mpp else self._asked
        return cut(slide, read_shares(self._dataset.ledger(key)), tiling, focus_file(self._dataset, key))


def _scale(rows: Sequence[SlideRow], notices: list[str]) -> float | None:
    if not (scales := [row.mpp for row in rows if row.mpp]):
        return None
    scale = common_scale(scales)
    if any(abs(own / scale - 1) > NEAR_ENOUGH for own in scales):
        notices.append(
            f"the slides range from {min(scales):.3g} to {max(scales):.3g} µm a pixel, so all tiles are cut "
            f"at {scale:.3g}; give --mpp for another scale"
        )
    if unknown := [row.slide_id for row in rows if not row.mpp]:
        notices.append(
            f"{len(unknown)} slides ({some(unknown)}) are of unknown scale, and are cut as they are; "
            "give their mpp in the table of `stainops run`"
        )
    return scale
