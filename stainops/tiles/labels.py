"""Label tiles from the polygons in a folder of annotation files.

`AnnotationFiles` matches the files to slides and applies them. The geometry is in two steps: `areas_by_class`
resolves overlaps and holes, and `tile_labels` gives each tile the class that covers most of it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from stainops.archive.names import find_annotation_files
from stainops.errors import SetupError, StorageError, UnreadableError, counted, quote_first
from stainops.notices import notify
from stainops.slides.annotations import IGNORE, Annotation, read_annotations
from stainops.slides.opening import open_slide
from stainops.stains.density import Floats
from stainops.storage import Entry, Location
from stainops.store.records import Record
from stainops.store.tables import SlideRow
from stainops.tiles.cutting import score_column
from stainops.tiles.grid import Integers
from stainops.tiles.options import TileOptions

_TOLERANCE = 1e-6  # Shares of a tile that differ by less than this are taken as equal.


class AnnotationFiles:
    """The annotation files of a dataset's slides. There are none unless `options.annotations` is given.

    Every file is parsed at the start, so that a bad one stops the command before any slide is cut. The
    polygons can be large, so they are not kept: a file is parsed again when its slide is labelled.
    """

    def __init__(self, rows: Sequence[SlideRow], options: TileOptions) -> None:
        self._options = options
        self._files: dict[str, Entry] = {}
        self._unannotated: list[str] = []
        self.classes: dict[str, set[str]] = {}
        """The classes drawn on each slide whose tiles are labelled by polygons, by slide ID."""
        if options.annotations is None:
            return
        slide_ids = [row.slide_id for row in rows]
        self._files, unmatched = find_annotation_files(Location.parse(options.annotations), slide_ids)
        found, ignored = set(), 0
        for slide_id, file in self._files.items():
            polygons, non_polygons = read_annotations(file)
            found |= {area.label for area in polygons if area.label}
            labels = {area.label for area in self._rename_classes(polygons) if area.label}
            if not labels or any(map(_is_class, labels)):
                self.classes[slide_id] = set(filter(_is_class, labels))
            ignored += non_polygons
        if unknown := sorted(options.rename.keys() - found):
            raise SetupError(
                f"--rename: no polygon is of class {quote_first(unknown)}; "
                f"there are {', '.join(sorted(found))}"
            )
        classes = set(filter(None, [options.background])).union(*self.classes.values())
        spellings = Counter(name.casefold() for name in classes)
        if alike := sorted(name for name in classes if spellings[name.casefold()] > 1):
            notify(f"the classes {quote_first(alike)} differ only in case; if they are one, give --rename")
        if unmatched:
            notify(f"{counted(unmatched, 'annotation files')} are named after no slide")
        if ignored:
            notify(f"{ignored} points, lines and detections among the annotations are ignored")

    def label_tiles(self, tiles: pa.Table, span: int, record: Record, slide_label: str | None) -> pa.Table:
        """Return a slide's tiles with their `label`, from its polygons or else from `slide_label`.

        When polygons are in use, only the background label is inherited from the slide: "normal" holds for
        every tile of a slide, whereas "tumour" says only that some tile is tumour.
        """
        tiles = self._label_by_polygons(tiles, span, record)
        if "label" in tiles.column_names:
            return tiles
        if self.classes and slide_label != self._options.background:
            slide_label = None
        if self.classes and len(tiles) and not slide_label:
            self._unannotated.append(record.slide_id)
        return tiles.append_column("label", pa.repeat(pa.scalar(slide_label, pa.string()), len(tiles)))

    def give_notices(self) -> None:
        """Tell the user what the annotations have left unlabelled. Call this after the last slide."""
        if self._unannotated:
            notify(
                f"{counted(self._unannotated, 'slides')} have no annotation file, so their tiles have "
                "no label; if one is all background, give it that label in the cohort table"
            )

    def _label_by_polygons(self, tiles: pa.Table, span: int, record: Record) -> pa.Table:
        """Return a slide's tiles with the `label` and `label_share` that its polygons give them, if any.

        Tiles that touch a region of class `Ignore*` are left out.
        """
        if (file := self._files.get(record.slide_id)) is None:
            return tiles
        polygons = self._rename_classes(read_annotations(file, self._origin(record))[0])
        scale = record.downsample
        frame = shapely.box(0, 0, record.width * scale, record.height * scale)
        if polygons and not any(frame.intersects(area.shape) for area in polygons):
            raise SetupError(
                f"all polygons of {file.location} are outside the slide; give them in its level-0 pixels"
            )
        xs, ys = (tiles[axis].to_numpy() * scale for axis in "xy")
        if ignored := [area.shape for area in polygons if str(area.label).casefold() == IGNORE.casefold()]:
            clear = _covered_shares(shapely.union_all(ignored), xs, ys, span * scale) < _TOLERANCE
            tiles, xs, ys = tiles.filter(clear), xs[clear], ys[clear]
        if record.slide_id not in self.classes:
            return tiles
        areas = areas_by_class([area for area in polygons if area.label is None or _is_class(area.label)])
        background, min_share = self._options.background, self._options.min_label
        names, codes, shares = tile_labels(
            areas, xs, ys, span * scale, background=background, min_share=min_share
        )
        labels = pa.array(names, pa.string()).take(codes)
        return tiles.append_column("label", labels).append_column("label_share", score_column(shares))

    def _origin(self, record: Record) -> tuple[int, int]:
        """Return the corner of the slide's bounds, from which QuPath measures its coordinates.

        If the record does not hold it, it is read from the source. Such a dataset must remain indexable
        without its sources, so the fallback is (0, 0).
        """
        if record.conventions.has_origin:
            return record.origin
        try:
            return open_slide(record.unchanged_source()).origin
        except (StorageError, UnreadableError) as error:
            notify(f"the polygons of {record.slide_id} are placed as if it had no bounds: {error}")
            return 0, 0

    def _rename_classes(self, polygons: Sequence[Annotation]) -> list[Annotation]:
        """Return the polygons with `--rename` applied, without those whose class is renamed to nothing."""
        named = [
            Annotation(label and self._options.rename.get(label, label), shape) for label, shape in polygons
        ]
        return [area for area in named if area.label != ""]


def areas_by_class(annotations: Sequence[Annotation]) -> dict[str, shapely.Geometry]:
    """Return the area that each class covers, such that no two classes overlap.

    Where polygons overlap, the smaller one wins, because it was drawn inside the larger. A polygon with no
    label is a hole: it is cut out of every other polygon, except for islands that are wholly inside it.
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
    min_share: float,
) -> tuple[list[str | None], Integers, NDArray[np.float32]]:
    """Give each tile the class that covers most of it.

    Args:
        areas: The area of each class. They must not overlap.
        xs: The tiles' left edges, in reading order and in the polygons' coordinates.
        ys: The tiles' top edges, likewise.
        span: The side of a tile, in the same coordinates.
        background: The label of what no class covers, if it has one.
        min_share: The share of a tile that a class must cover. If none does, the tile takes
            `background` if that covers as much, and otherwise has no label.

    Returns:
        The possible labels, of which the last is None; each tile's index into them; and the share of
        each tile that its label covers, which is NaN for no label.
    """
    classes = [label for label in areas if label != background]
    best, share, covered = np.zeros(len(xs), np.int64), np.zeros(len(xs)), np.zeros(len(xs))
    for number, label in enumerate(classes):
        class_share = _covered_shares(areas[label], xs, ys, span)
        best[class_share > share] = number
        share = np.maximum(share, class_share)
        covered += class_share
    outside = share < max(min_share - _TOLERANCE, _TOLERANCE)
    best[outside], share[outside] = len(classes), 1 - covered[outside]
    unlabelled = outside & ((share < min_share - _TOLERANCE) | (background is None))
    best[unlabelled], share[unlabelled] = len(classes) + 1, np.nan
    return [*classes, background, None], best, share.astype(np.float32)


def _covered_shares(area: shapely.Geometry, xs: Floats, ys: Floats, span: float) -> Floats:
    """Return the share of each tile that `area` covers. The tiles must be in reading order.

    The area is first clipped to each row of tiles, so that a tile is intersected with few vertices.
    """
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


def _is_class(label: str) -> bool:
    """Return whether a name is a real class. In QuPath, names that end in a star label nothing."""
    return not label.endswith("*")
