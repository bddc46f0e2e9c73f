"""From a slide's polygons to a label for each of its tiles."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from stainops.archive.annotations import Annotation
from stainops.stains.density import Floats
from stainops.training.grid import Integers

_ROUNDING = 1e-6


def areas_by_class(annotations: Sequence[Annotation]) -> dict[str, shapely.Geometry]:
    """Areas that do not overlap. A smaller one lies on top of a larger one, as it was drawn inside it.

    A hole is cut out of every area but the islands that lie wholly within it.
    """
    stack = sorted(annotations, key=lambda area: -area.shape.area)
    tree = shapely.STRtree([area.shape for area in stack])
    parts = defaultdict(list)
    for depth, (label, shape) in enumerate(stack):
        if label is None:
            continue
        above = [
            other.shape
            for i in tree.query(shape)
            if (other := stack[i]).label != label
            and (i > depth if other.label else not other.shape.contains_properly(shape))
        ]
        parts[label].append(shape.difference(shapely.union_all(above)) if above else shape)
    return {label: shapely.union_all(shapes) for label, shapes in sorted(parts.items())}


def tile_labels(
    areas: Mapping[str, shapely.Geometry],
    xs: Floats,
    ys: Floats,
    span: float,
    *,
    background: str | None,
    least: float,
) -> tuple[list[str | None], Integers, NDArray[np.float32]]:
    """The possible labels, and each tile's index into them and the share of the tile that its label covers.

    Tiles come row by row, in the polygons' pixels. A tile takes the class that covers most of it, if that
    is at least `least`, and otherwise `background`, if that covers as much.
    """
    drawn = [label for label in areas if label != background]
    best, share, covered = np.zeros(len(xs), np.int64), np.zeros(len(xs)), np.zeros(len(xs))
    for number, label in enumerate(drawn):
        own = covered_shares(areas[label], xs, ys, span)
        best[own > share] = number
        share = np.maximum(share, own)
        covered += own
    outside = share < max(least - _ROUNDING, _ROUNDING)
    best[outside], share[outside] = len(drawn), 1 - covered[outside]
    unlabelled = outside & ((share < least - _ROUNDING) | (background is None))
    best[unlabelled], share[unlabelled] = len(drawn) + 1, np.nan
    return [*drawn, background, None], best, share.astype(np.float32)


def covered_shares(area: shapely.Geometry, xs: Floats, ys: Floats, span: float) -> Floats:
    """How much of each tile lies in `area`. It is cut into rows first, so a tile meets few vertices."""
    shares = np.zeros(len(xs))
    parts = shapely.STRtree(shapely.get_parts(area))
    for row in np.split(np.arange(len(xs)), np.flatnonzero(np.diff(ys)) + 1) if len(xs) else []:
        top = ys[row[0]]
        strip = shapely.box(xs[row].min(), top, xs[row].max() + span, top + span)
        pieces = shapely.get_parts(shapely.intersection(parts.geometries[parts.query(strip)], strip))
        tiles = shapely.box(xs[row], top, xs[row] + span, top + span)
        piece, tile = shapely.STRtree(tiles).query(pieces, predicate="intersects")
        np.add.at(shares, row[tile], shapely.area(shapely.intersection(pieces[piece], tiles[tile])) / span**2)
    return shares
