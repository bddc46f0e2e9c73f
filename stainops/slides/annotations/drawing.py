"""The shapes of one annotation file, whichever program drew them.

A `Drawing` is a list of `Annotation`s in that program's coordinates, and can place itself on its slide. The
functions build annotations from lists of points, and resolve their holes and overlaps.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import shapely
from shapely import Geometry, affinity

from stainops.errors import SetupError
from stainops.formats.slide import Slide
from stainops.stains.density import Floats

IGNORE = "Ignore*"  # QuPath gives this class to areas that are to be left out.
REGION = "Region*"  # QuPath gives this class to areas that are to be analysed.

Points = Sequence[Sequence[Any]]
Frame = Literal["pixels", "bounds", "glass"]
"""What coordinates measure: level-0 pixels from the corner of level 0, the same from the corner of the
slide's bounds, or nanometres from the centre of the glass slide."""

_MAX_COORDINATE = 1e9
_MAX_GAP = 0.1  # A line is an outline if its ends are within this share of its length of each other.


class Annotation(NamedTuple):
    """A shape with a class."""

    label: str | None
    """The name of the class, or None for a hole that is cut out of the other areas."""
    shape: Geometry
    is_mark: bool = False
    """Whether the shape only shows that something is there, as a point does, and outlines no area."""


@dataclass(frozen=True)
class Drawing:
    """The annotations of one file."""

    annotations: Sequence[Annotation]
    skipped: int
    """The number of objects that say nothing about a class, such as detections, rulers and arrows."""
    frame: Frame

    @property
    def areas(self) -> list[Annotation]:
        return [annotation for annotation in self.annotations if not annotation.is_mark]

    @property
    def marks(self) -> list[Annotation]:
        return [annotation for annotation in self.annotations if annotation.is_mark]

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return the drawing with its classes renamed, and without those whose new name is empty."""
        named = (a._replace(label=a.label and names.get(a.label, a.label)) for a in self.annotations)
        return replace(self, annotations=[a for a in named if a.label != ""])

    def in_pixels(self, origin: Callable[[], tuple[int, int]], slide: Callable[[], Slide]) -> Self:
        """Return the drawing in pixels from the corner of level 0.

        `origin` gives the corner of the slide's bounds, and `slide` opens the slide's source. Each is called
        only if the frame needs it.
        """
        if self.frame == "pixels":
            return self
        if self.frame == "bounds":
            scale, shift = np.ones(2), np.array(origin(), np.float64)
        elif glass := slide().glass_frame:
            scale, shift = np.array(glass.pixels_per_nanometre), np.array(glass.centre)
        else:
            raise SetupError(
                "its NDPA file measures from the centre of the glass slide, which only the scanner's own "
                "NDPI file locates; use that file as the source, or draw on this one in QuPath"
            )
        placed = [
            a._replace(shape=shapely.transform(a.shape, lambda points: points * scale + shift))
            for a in self.annotations
        ]
        return replace(self, annotations=placed, frame="pixels")


def qupath_origin(slide: Slide) -> tuple[int, int]:
    """Return the (x, y) in level 0 that QuPath measures from, or raise `SetupError` if there are several."""
    if slide.has_scenes:
        raise SetupError(
            "it has several scenes, and QuPath measures from the corner of each without saying "
            "which, so GeoJSON cannot be placed on it; save each scene as a file of its own"
        )
    return slide.origin


def is_class(label: str | None) -> bool:
    """Return whether a label is a real class. Holes are not, nor are QuPath's names that end in a star."""
    return label is not None and not label.endswith("*")


def polygon(label: str | None, ring: Points, holes: Sequence[Points] = ()) -> Annotation:
    """Return the area inside a ring of points. A ring that encloses nothing gives a mark."""
    area = _enclosed_area(ring)
    if area.is_empty:
        return _hull(label, ring)
    return Annotation(label, area - shapely.union_all([*map(_enclosed_area, holes)]) if holes else area)


def line(label: str | None, path: Points) -> Annotation:
    """Return the area inside a line that is nearly closed, or else a mark of the line's convex hull."""
    xy = _coordinates(path)
    is_closed = len(xy) > 2 and np.hypot(*(xy[0] - xy[-1])) <= _MAX_GAP * shapely.LineString(xy).length
    return polygon(label, path) if is_closed else _hull(label, path)


def dots(label: str | None, points: Points) -> Annotation:
    return Annotation(label, shapely.MultiPoint(_coordinates(points)), is_mark=True)


def ellipse(label: str | None, corners: Points) -> Annotation:
    """Return the upright ellipse that fills the box between two opposite corners."""
    first, second = _coordinates(corners)
    circle = shapely.Point((first + second) / 2).buffer(1, quad_segs=32)
    return polygon(label, shapely.get_coordinates(affinity.scale(circle, *abs(second - first) / 2)).tolist())


def without_holes(shape: Geometry, holes: Sequence[Geometry]) -> Geometry:
    """Return a shape with the holes cut out. An island that lies wholly inside a hole is not cut by it."""
    cutting = [hole for hole in holes if hole.intersects(shape) and not hole.contains_properly(shape)]
    return shape - shapely.union_all(cutting) if cutting else shape


def areas_by_class(areas: Sequence[Annotation]) -> dict[str, Geometry]:
    """Return the area that each class covers, such that no two classes overlap.

    Where polygons overlap, the smaller one wins, because it was drawn inside the larger. A polygon with no
    label is a hole in all the others.
    """
    stack = sorted(areas, key=lambda area: -area.shape.area)
    tree = shapely.STRtree([area.shape for area in stack])
    parts = defaultdict(list)
    for depth, (label, shape, _) in enumerate(stack):
        if label is None:
            continue
        near = tree.query(shape)
        above = [stack[i].shape for i in near if i > depth and stack[i].label not in (label, None)]
        rest = without_holes(shape, [stack[i].shape for i in near if stack[i].label is None])
        parts[label].append(rest - shapely.union_all(above) if above else rest)
    return {label: shapely.union_all(shapes) for label, shapes in sorted(parts.items())}


def _coordinates(points: Points) -> Floats:
    """Return points as an (n, 2) array, or raise ValueError if one is not a plausible pair of numbers."""
    xy = np.array([(x, y) for x, y, *_ in points], np.float64).reshape(-1, 2)
    if not (abs(xy) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is too large, or is not a number")
    return xy


def _enclosed_area(ring: Points) -> Geometry:
    """Return the area inside a ring of points, with any loops where a freehand line crosses itself."""
    if len(xy := _coordinates(ring)) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(xy), method="structure", keep_collapsed=False)


def _hull(label: str | None, points: Points) -> Annotation:
    return Annotation(label, dots(label, points).shape.convex_hull, is_mark=True)
