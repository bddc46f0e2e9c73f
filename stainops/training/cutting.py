"""Choose and score one slide's tiles. The index and the `Preprocessor` both do it here."""

import numpy as np
import pyarrow as pa

from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store.shares import Shares
from stainops.training.focus import tile_sharpness
from stainops.training.grid import Grid
from stainops.training.options import Tiling
from stainops.training.reading import SourcePixels
from stainops.training.table import within

_DECIMALS = 3  # of a score: more would only make the file larger


def cut(
    slide: SourcePixels, shares: Shares, tiling: Tiling, focus_file: Location | None = None
) -> tuple[pa.Table, int]:
    """The x, y and scores of the tiles, row by row, and their span."""
    grid = Grid.of(slide.layout, slide.record.mpp, tiling)
    tissue, excluded = (grid.means(plane).round(_DECIMALS) for plane in (shares.section, shares.excluded))
    rows, columns = chosen = np.nonzero((tissue.clip(0) >= np.float32(tiling.min_tissue)) & (excluded <= 0))
    planes = {
        "tissue": shares.section,
        "pen": shares.ink,
        "folds": shares.folds,
        "artefacts": shares.artefacts,
        "fat": shares.fat,
        "faint": (shares.section - shares.tissue - shares.fat - (shares.artefacts - shares.ink)).clip(0),
    }
    scores = {name: score(grid.means(plane)[chosen]) for name, plane in planes.items()}
    samples = tiling.focus_samples if len(rows) else 0
    scores["sharpness"] = score(tile_sharpness(slide, shares.section, grid, samples, focus_file)[chosen])
    return pa.table({"x": grid.xs[columns], "y": grid.ys[rows], **scores}).filter(within(tiling)), grid.span


def score(values: Floats) -> pa.Array:
    """NaN becomes null."""
    return pa.array(values.clip(0, 1).round(_DECIMALS), from_pandas=True)
