"""How much of each tile the annotations cover, and the labels that follow from that.

Polygons and label masks both give a `Coverage`, and `Coverage.labels` is the only rule that labels a tile.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from stainops.slides.annotations.drawing import IGNORE, REGION, Drawing, areas_by_class, is_class
from stainops.stains.density import Floats, Mask

_TOLERANCE = 1e-6  # Shares of a tile that differ by less than this are taken as equal.
_TOUCH = 1e-9  # A smaller share is only the rounding of an edge that runs along the tile's.
_TILES_AT_ONCE = 100_000


class Squares(NamedTuple):
    """The left edges, top edges and common side of tiles in reading order, in level-0 source pixels."""

    xs: Floats
    ys: Floats
    side: float

    def where(self, chosen: Mask) -> "Squares":
        return Squares(self.xs[chosen], self.ys[chosen], self.side)

    def shares_in(self, area: shapely.Geometry) -> Floats:
        """Return the share of each tile that `area` covers.

        The area is first clipped to each row of tiles, so that a tile is intersected with few vertices.
        """
        xs, ys, side = self
        covered = np.zeros(len(xs))
        parts = shapely.STRtree(shapely.get_parts(area))
        rows = np.split(np.arange(len(xs)), np.flatnonzero(np.diff(ys)) + 1)
        for row in rows if len(xs) and len(parts) else []:
            top = ys[row[0]]
            strip = shapely.box(xs[row].min(), top, xs[row].max() + side, top + side)
            pieces = shapely.get_parts(shapely.intersection(parts.geometries[parts.query(strip)], strip))
            tiles = shapely.box(xs[row], top, xs[row] + side, top + side)
            piece, tile = shapely.STRtree(tiles).query(pieces, predicate="intersects")
            np.add.at(covered, row[tile], shapely.area(shapely.intersection(pieces[piece], tiles[tile])))
        return covered / side**2

    def contacts(self, shapes: Sequence[shapely.Geometry]) -> tuple[Mask, Mask]:
        """Return whether each tile touches any of the shapes, and whether each shape touches any tile."""
        of_tiles, of_shapes = np.zeros(len(self.xs), bool), np.zeros(len(shapes), bool)
        for start in range(0, len(self.xs) if shapes else 0, _TILES_AT_ONCE):
            xs, ys = self.xs[start : start + _TILES_AT_ONCE], self.ys[start : start + _TILES_AT_ONCE]
            tree = shapely.STRtree(shapely.box(xs, ys, xs + self.side, ys + self.side))
            shape, tile = tree.query(shapes, predicate="intersects")
            of_tiles[start + tile] = of_shapes[shape] = True
        return of_tiles, of_shapes


class Labels(NamedTuple):
    """The labels of a slide's tiles."""

    names: list[str | None]
    """The possible labels."""
    codes: NDArray[np.int64]
    """Each tile's index into `names`."""
    shares: Floats
    """The share of each tile that its label covers, which is NaN for no label."""
    borderline: Mask
    """Whether each tile has no label although something other than the background touches it."""


@dataclass(frozen=True)
class Coverage:
    """What the annotations of a slide say about each of its tiles."""

    shares: Mapping[str, Floats]
    """The share of each tile that each class covers. No two classes overlap."""
    drawn: Floats
    """The share of each tile that lies in any class or in a `Region*`."""
    ignored: Mask
    """Whether each tile touches an `Ignore*` area."""
    marked: Mask
    """Whether each tile touches a point or an open line, other than one of the background."""

    @classmethod
    def of_drawing(cls, drawing: Drawing, tiles: Squares, background: str | None) -> Self:
        """Measure a drawing, which must be in level-0 pixels."""
        areas = areas_by_class([area for area in drawing.areas if area.label is None or is_class(area.label)])
        shares = {label: tiles.shares_in(area) for label, area in areas.items()}
        ignored, regions = (
            [area.shape for area in drawing.areas if _is_named(area.label, name)] for name in (IGNORE, REGION)
        )
        marks = [mark.shape for mark in drawing.marks if is_class(mark.label) and mark.label != background]
        return cls(
            shares,
            drawn=(
                tiles.shares_in(shapely.union_all([*regions, *areas.values()]))
                if regions
                else sum(shares.values(), np.zeros(len(tiles.xs)))
            ),
            ignored=tiles.shares_in(shapely.union_all(ignored)) > _TOLERANCE,
            marked=tiles.contacts(marks)[0],
        )

    @classmethod
    def of_shares(cls, shares: Mapping[str, Floats], count: int) -> Self:
        """Return the coverage of `count` tiles from the shares of names that do not overlap."""
        nothing = np.zeros(count)
        drawn = (share for name, share in shares.items() if is_class(name) or _is_named(name, REGION))
        return cls(
            {name: shares[name] for name in sorted(shares) if is_class(name)},
            drawn=sum(drawn, nothing),
            ignored=sum((share for name, share in shares.items() if _is_named(name, IGNORE)), nothing)
            > _TOUCH,
            marked=np.zeros(count, bool),
        )

    def is_annotated(self, min_share: float) -> Mask:
        """Return whether at least `min_share` of each tile lies in a drawn area."""
        return _reaches(self.drawn, min_share)

    def labels(self, background: str | None, min_share: float) -> Labels:
        """Give each tile the class that covers most of it, if that covers at least `min_share`.

        A tile that no other class and no mark touches takes `background`. The rest have no label.
        """
        classes = [label for label in self.shares if label != background]
        codes, shares = np.zeros(len(self.drawn), np.int64), np.zeros(len(self.drawn))
        for number, label in enumerate(classes):
            codes[self.shares[label] > shares] = number
            shares = np.maximum(shares, self.shares[label])
        is_clear = (shares < _TOUCH) & ~self.marked
        borderline = ~is_clear & ~_reaches(shares, min_share)
        codes[is_clear], shares[is_clear] = len(classes), 1 if background else np.nan
        codes[borderline], shares[borderline] = len(classes) + 1, np.nan
        return Labels([*classes, background, None], codes, shares, borderline)


def idle_polygons(drawing: Drawing, tiles: Squares, labels: Labels) -> Counter[str]:
    """Count the polygons of each class that touch no tile of that class. The background's do not count."""
    counts: Counter[str] = Counter()
    for code, name in enumerate(labels.names[:-2]):
        shapes = [area.shape for area in drawing.areas if area.label == name]
        counts[str(name)] = int((~tiles.where(labels.codes == code).contacts(shapes)[1]).sum())
    return +counts


def _reaches(shares: Floats, min_share: float) -> Mask:
    return shares >= max(min_share - _TOLERANCE, _TOUCH)


def _is_named(label: str | None, name: str) -> bool:
    return label is not None and label.casefold() == name.casefold()
