"""Cut whole slides into tiles, and score each tile.

`Cutter` is the interface that the indexer uses, and `SlideCutter` implements it for whole slides. The work is
done by `cut_slide`, which the `Preprocessor` calls too, so a new slide gets the tiles that it would have had
in the index.

All scores but sharpness come from the slide's masks. Sharpness needs pixels, and comes from a `FocusMap`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stainops.errors import counted
from stainops.formats.resampling import SCALE_TOLERANCE
from stainops.notices import notify
from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store.dataset import Dataset, Manifest
from stainops.store.images.reading import SlidePixels, SourcePixels
from stainops.store.masks import MaskFractions, read_masks
from stainops.store.tables import SlideRow
from stainops.tiles.focus import FocusMap
from stainops.tiles.grid import Grid, common_scale
from stainops.tiles.index import SCHEMA
from stainops.tiles.options import TileOptions, Tiling
from stainops.tiles.targets import Target

_DECIMALS = 3  # Scores are rounded, because more digits would only make the file larger.


class Cutter(ABC):
    """The interface through which the indexer gets each slide's tiles, whatever the kind of dataset.

    A cutter is built from the dataset, its usable slides and the user's options.
    """

    options: TileOptions
    """The options in effect, including the size and scale that the cutter chose."""
    schema: pa.Schema = SCHEMA
    """The columns of the index."""
    target_variants: Sequence[SlideRow] = ()
    """Copies of a slide's row, one for each target value that its tiles have independently of the slide.

    They help to tell the kind of the target and to balance the splits.
    """

    @abstractmethod
    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        """Return a slide's tiles, and their side in level-0 pixels. Several threads may call this at once.

        The table has only those columns of the index that vary from tile to tile. The indexer applies
        the limits on their scores.
        """


class SlideCutter(Cutter):
    """The cutter for a dataset of whole slides. It lays a grid over each slide, at one scale for all."""

    def __init__(self, dataset: Dataset, usable: Sequence[SlideRow], options: TileOptions) -> None:
        self._ledger, self._requested = dataset.ledger, options
        self.options = options.replace(mpp=options.mpp or _choose_scale(dataset.manifest, usable))

    def cut(self, slide: SlidePixels, target: Target) -> tuple[pa.Table, int]:
        # A slide of unknown scale is cut at its stored resolution, unless the user asked for a scale.
        tiling = self.options if slide.record.mpp else self._requested
        key = slide.record.key
        return cut_slide(slide, read_masks(self._ledger.slide(key)), tiling, self._ledger.focus(key))


def cut_slide(
    slide: SourcePixels, masks: MaskFractions, tiling: Tiling, focus_cache: Location | None = None
) -> tuple[pa.Table, int]:
    """Return a slide's tiles that have enough tissue for `tiling`, and their side in level-0 pixels.

    The table has each tile's x, y and scores, in reading order. Tiles that touch a region excluded in review
    are left out, and the caller applies the other limits. `focus_cache` is a file that keeps the measured
    sharpness for the next call.
    """
    grid = Grid.over(slide.layout, slide.record.mpp, tiling)
    tissue, excluded = (grid.means(plane).round(_DECIMALS) for plane in (masks.section, masks.excluded))
    rows, columns = chosen = np.nonzero((tissue.clip(0) >= np.float32(tiling.min_tissue)) & (excluded <= 0))
    planes = {
        "tissue": masks.section,
        "pen": masks.ink,
        "folds": masks.folds,
        "artefacts": masks.artefacts,
        "fat": masks.fat,
        "faint": (masks.section - masks.tissue - masks.fat - (masks.artefacts - masks.ink)).clip(0),
    }
    scores = {name: score_column(grid.means(plane)[chosen]) for name, plane in planes.items()}
    sampling = tiling if len(rows) else tiling.replace(focus_samples=0)
    focus = FocusMap(slide, masks.section, sampling, focus_cache).under(grid)
    scores["sharpness"] = score_column(focus[chosen])
    tiles = pa.table({"x": grid.xs[columns], "y": grid.ys[rows], **scores})
    return tiles, grid.span


def score_column(values: Floats) -> pa.Array:
    """Return scores as a column of the index: clipped to [0, 1] and rounded, with null for NaN."""
    return pa.array(values.clip(0, 1).round(_DECIMALS), from_pandas=True)


def _choose_scale(manifest: Manifest, rows: Sequence[SlideRow]) -> float | None:
    """Return the µm per pixel at which to cut all slides, or None if no slide's scale is known."""
    # A dataset that was begun before format 3 has no half levels, and keeps the scale of its earlier tiles.
    if manifest.settings.mpp and manifest.half_levels:
        return manifest.settings.mpp
    if not (scales := [row.mpp for row in rows if row.mpp]):
        return None
    scale = common_scale(scales)
    if any(abs(mpp / scale - 1) > SCALE_TOLERANCE for mpp in scales):
        notify(
            f"the slides range from {min(scales):.3g} to {max(scales):.3g} µm a pixel, so all tiles are cut "
            f"at {scale:.3g}; give --mpp for another scale"
        )
    if unknown := [row.slide_id for row in rows if not row.mpp]:
        notify(
            f"{counted(unknown, 'slides', '[is|are] of unknown scale, and [is|are] not rescaled')}; "
            "give the mpp in the table of `stainops run`"
        )
    return scale
