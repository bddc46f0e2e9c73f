"""The annotation files of `stainops tiles`: which slides have one, and what they do to their tiles.

From a slide's polygons to a label for each of its tiles.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from stainops.archive.names import find_annotation_files
from stainops.errors import SetupError, StorageError, UnreadableError, some
from stainops.notices import notify
from stainops.slides.annotations import IGNORE, Annotation, read_annotations
from stainops.slides.opening import open_slide
from stainops.stains.density import Floats
from stainops.storage import Entry, Location
from stainops.store.records import Record
from stainops.tiles.cutting import score
from stainops.tiles.grid import Integers
from stainops.tiles.options import TileOptions


class AnnotationFiles:
    """All files are read at once, so that a bad one stops the work before it starts, and none is kept."""

    def __init__(self, slide_ids: Sequence[str], options: TileOptions) -> None:
        self._options = options
        self._files: dict[str, Entry] = {}
        self.classes: dict[str, set[str]] = {}
        """Of each slide whose polygons label its tiles."""
        if options.annotations is None:
            return
        self._files, strays = find_annotation_files(Location.parse(options.annotations), slide_ids)
        met, ignored = set(), 0
        for slide_id, file in self._files.items():
            drawn, others = read_annotations(file)
            met |= {area.label for area in drawn if area.label}
            labels = {area.label for area in self._renamed(drawn) if area.label}
            if not labels or any(map(_is_class, labels)):
                self.classes[slide_id] = set(filter(_is_class, labels))
            ignored += others
        if unmet := sorted(options.rename.keys() - met):
            raise SetupError(
                f"--rename: no polygon is of class {some(unmet)}; there are {', '.join(sorted(met))}"
            )
        classes = set(filter(None, [options.background])).union(*self.classes.values())
        spellings = Counter(name.casefold() for name in classes)
        if alike := sorted(name for name in classes if spellings[name.casefold()] > 1):
            notify(f"the classes {some(alike)} differ only in case; if they are one, give --rename")
        if strays:
            notify(f"{len(strays)} annotation files ({some(strays)}) are named after no slide")
        if ignored:
            notify(f"{ignored} points, lines and detections among the annotations label nothing")

    def whole_slide_label(self, label: str | None) -> str | None:
        """Beside polygons, "tumour" on a whole slide says only that some tile is; "normal" holds for all."""
        return label if not self.classes or label == self._options.background else None

    def applied(self, tiles: pa.Table, span: int, record: Record) -> pa.Table:
        """A slide's tiles without those that touch an ignored region, and with any labels of its polygons."""
        if (file := self._files.get(record.slide_id)) is None:
            return tiles
        drawn, scale = self._renamed(read_annotations(file, self._origin(record))[0]), record.downsample
        frame = shapely.box(0, 0, record.width * scale, record.height * scale)
        if drawn and not any(frame.intersects(area.shape) for area in drawn):
            raise SetupError(
                f"all polygons of {file.location} lie outside it; they must be in its level-0 pixels"
            )
        xs, ys = (tiles[axis].to_numpy() * scale for axis in "xy")
        if ignored := [area.shape for area in drawn if str(area.label).casefold() == IGNORE.casefold()]:
            clear = covered_shares(shapely.union_all(ignored), xs, ys, span * scale) < 1e-6
            tiles, xs, ys = tiles.filter(clear), xs[clear], ys[clear]
        if record.slide_id not in self.classes:
            return tiles
        areas = areas_by_class([area for area in drawn if area.label is None or _is_class(area.label)])
        background, least = self._options.background, self._options.min_label
        names, codes, shares = tile_labels(areas, xs, ys, span * scale, background=background, least=least)
        labels = pa.array(names, pa.string()).take(codes)
        return tiles.append_column("label", labels).append_column("label_share", score(shares))

    def _origin(self, record: Record) -> tuple[int, int]:
        """Format 1 did not record it, and its datasets are indexed with or without their sources."""
        if record.conventions.has_origin:
            return record.origin
        try:
            return open_slide(record.unchanged_source()).origin
        except (StorageError, UnreadableError) as error:
            notify(f"the polygons of {record.slide_id} are placed as if it had no bounds: {error}")
            return 0, 0

    def _renamed(self, drawn: Sequence[Annotation]) -> list[Annotation]:
        """A class that is renamed to nothing is left out."""
        named = [
            Annotation(label and self._options.rename.get(label, label), shape) for label, shape in drawn
        ]
        return [area for area in named if area.label != ""]


def _is_class(label: str) -> bool:
    """QuPath ends in a star the names of those that label nothing."""
    return not label.endswith("*")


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
