"""Polygons that a person has drawn on a slide, in QuPath (GeoJSON) or ASAP (XML).

`read_annotations` parses either kind of file into labelled areas. `Outlines` holds the areas that correct a
slide's masks, and exports them for QuPath. `fill_area` and `trace_mask` convert between an area and a mask.
"""

import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely import Geometry, affinity

from stainops.errors import SetupError
from stainops.stains.density import Mask
from stainops.storage import Entry

_MAX_BYTES = 256 << 20
_MAX_VERTICES = 2_000_000  # This counts a file's annotations, but not its detections.
_UNCLASSIFIED = "unclassified"
IGNORE = "Ignore*"  # QuPath gives this class to areas that are to be left out.

_MAX_COORDINATE = 1e9
# These are the labels of Camelyon16's groups. None marks an area that is cut out of the others.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": None, "exclusion": None, "none": _UNCLASSIFIED}
_ASAP_AREAS = {"polygon", "rectangle", "spline"}
_ASAP_POINTS_AND_LINES = {"dot", "pointset", "measurement", "none"}
_GEOJSON_POINTS_AND_LINES = {"Point", "MultiPoint", "LineString", "MultiLineString"}
# A very long run of bytes with no braces may be a single list of too many coordinates.
_LONG_LIST = re.compile(rb"(?:^|[{}])[^{}]{%d,}" % _MAX_VERTICES)

# QuPath shows each field of `Outlines` under this class name, in this colour.
_OUTLINE_CLASSES = {
    "tissue": ("Tissue", (0, 135, 90)),
    "pen": ("Pen", (0, 180, 255)),
    "excluded": (IGNORE, (180, 180, 180)),
}
_FIELD_BY_CLASS = {
    "tissue": "tissue",
    "pen": "pen",
    "ignore": "excluded",
    "exclude": "excluded",
    "excluded": "excluded",
}


class Annotation(NamedTuple):
    """A labelled area of a slide, in level-0 pixels."""

    label: str | None
    """The name of the area's class, or None for a hole that is cut out of the other areas."""
    shape: Geometry


@dataclass(frozen=True)
class Outlines:
    """The areas, in level-0 pixels, that correct a slide's masks. An area that was not drawn is None."""

    tissue: Geometry | None = None
    """The area that replaces the detected section. Pen that is detected inside it is ignored."""
    pen: Geometry | None = None
    """The area that counts as pen, in addition to the pen that is detected."""
    excluded: Geometry | None = None
    """The area that is left out of both the fit and the tile index."""

    @classmethod
    def of(cls, regions: Iterable[tuple[str, Geometry]]) -> Self:
        """Merge (class name, shape) pairs into outlines, and raise `SetupError` for an unknown class."""
        shapes = defaultdict(list)
        for name, shape in regions:
            if (kind := _FIELD_BY_CLASS.get(name.casefold().strip(" *"))) is None:
                known = ", ".join(name for name, _ in _OUTLINE_CLASSES.values())
                raise SetupError(f"a region has the class {name!r}; give each one of {known}")
            shapes[kind].append(shape)
        return cls(**{kind: shapely.union_all(parts) for kind, parts in shapes.items()})

    def features(self, origin: tuple[float, float] = (0, 0)) -> list[dict[str, Any]]:
        """Return a GeoJSON feature for each area, measured from the slide's `origin` as QuPath expects."""
        return [
            {
                "type": "Feature",
                "geometry": affinity.translate(area, -origin[0], -origin[1]).__geo_interface__,
                "properties": {"objectType": "annotation", "classification": {"name": name, "color": colour}},
            }
            for kind, (name, colour) in _OUTLINE_CLASSES.items()
            if (area := getattr(self, kind)) is not None
        ]


def read_annotations(file: Entry, origin: tuple[float, float] = (0, 0)) -> tuple[list[Annotation], int]:
    """Return a file's areas in level-0 pixels, and the number of its objects that were skipped.

    Points, lines, empty shapes and detections are skipped. QuPath measures from the corner of the slide's
    bounds, so its areas are shifted by that (x, y) `origin`. ASAP measures from the corner of level 0.

    Raises:
        SetupError: If the file is malformed or too large.
    """
    is_xml = file.location.name.lower().endswith(".xml")
    try:
        if file.size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB; export the annotations without detections")
        objects = list((_parse_asap if is_xml else _parse_qupath)(file.location.read()))
    except (ValueError, LookupError, TypeError, AttributeError, ElementTree.ParseError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "ASAP XML" if is_xml else "QuPath GeoJSON"
        raise SetupError(f"cannot read {file.location} as {kind}: {cause}") from None
    except (RecursionError, OverflowError):
        raise SetupError(f"cannot read {file.location}: its nesting or a number is too large") from None
    areas = [area for area in objects if area and area.shape.area > 0]
    if any(origin) and not is_xml:
        areas = [Annotation(label, affinity.translate(shape, *origin)) for label, shape in areas]
    return areas, len(objects) - len(areas)


def fill_area(area: Geometry | None, shape: tuple[int, ...], downsample: float) -> Mask:
    """Return a mask of the pixels whose centres lie in `area`.

    The mask's height and width are the first two values of `shape`. Each of its pixels is `downsample`
    level-0 pixels wide.
    """
    height, width = shape[:2]
    if area is None:
        return np.zeros((height, width), bool)
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(area)))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = points / downsample - 0.5
    is_edge = ring[:-1] == ring[1:]
    (x0, y0), (x1, y1) = points[:-1][is_edge].T, points[1:][is_edge].T

    # A pixel is inside if an odd number of edges cross its row to its left.
    first, last = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(np.intp)
    counts = last - first
    edge = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edge)) - (counts.cumsum() - last)[edge]
    xs = x0[edge] + (rows - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(xs).clip(0, width).astype(np.intp)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def trace_mask(mask: Mask, width: float, height: float) -> Geometry | None:
    """Return the area that a mask covers when stretched to `width` by `height`, or None if it is empty.

    The outline follows the edges of the pixels, so `fill_area` recovers the mask exactly.
    """
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    if not rows.size:
        return None
    runs = shapely.union_all(shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1))
    return affinity.scale(runs.simplify(0), width / mask.shape[1], height / mask.shape[0], origin=(0, 0))


def _parse_asap(content: bytes) -> Iterator[Annotation | None]:
    """Yield the annotations of an ASAP XML file, with None for each one that is not an area."""
    events = ElementTree.iterparse(io.BytesIO(content), ("start", "end"))
    if (root := next(events)[1].tag) != "ASAP_Annotations":
        raise ValueError(f"its root is <{root}>, not <ASAP_Annotations>")
    points, vertices = [], 0
    for element in (element for event, element in events if event == "end"):
        if element.tag == "Coordinate":
            # ASAP writes decimal commas where the machine's locale has them.
            x, y = (float(element.attrib[axis].replace(",", ".")) for axis in "XY")
            points.append((int(element.get("Order", 0)), x, y))
            _check_vertex_count(vertices := vertices + 1)
        elif element.tag == "Annotation":
            points.sort(key=lambda point: point[0])
            yield _asap_annotation(element, [point[1:] for point in points])
            points.clear()
        element.clear()


def _asap_annotation(element: ElementTree.Element, ring: Sequence[Sequence[float]]) -> Annotation | None:
    kind = element.attrib["Type"].strip().lower()
    if kind in _ASAP_POINTS_AND_LINES:
        return None
    if kind not in _ASAP_AREAS:
        raise ValueError(f"it has an annotation of the unknown type {kind!r}")
    group = _clean_class_name(element.attrib["PartOfGroup"]) or _UNCLASSIFIED
    return Annotation(_ASAP_GROUPS.get(group.lower(), group), _enclosed_area(ring))


def _parse_qupath(content: bytes) -> Iterator[Annotation | None]:
    """Return the annotations of a QuPath GeoJSON file, with None for each object that is skipped.

    Parsed JSON takes ten times the file's size, so each detection is dropped as soon as it is parsed.
    """
    vertices = 0

    def convert_feature(node: dict[str, Any]) -> Any:
        nonlocal vertices
        if node.get("type") != "Feature":
            return node
        if node["geometry"] is None or not _is_annotation(node):
            return ()
        areas = tuple(_geojson_annotations(node["geometry"], _class_name(node.get("properties") or {})))
        _check_vertex_count(vertices := vertices + shapely.count_coordinates([a.shape for a in areas if a]))
        return areas

    # A single huge shape could exhaust memory during parsing, so its vertices are counted beforehand.
    for stretch in _LONG_LIST.finditer(content):
        _check_vertex_count(content.count(b",", *stretch.span()) // 2)
    return _geojson_annotations(json.loads(content, object_hook=convert_feature))


def _geojson_annotations(node: Any, label: str = _UNCLASSIFIED) -> Iterator[Annotation | None]:
    """Yield the areas under a GeoJSON node, with None for each point, line or skipped feature."""
    if isinstance(node, tuple):  # `_parse_qupath` has already converted this feature.
        yield from node or [None]
    elif isinstance(node, list):
        for child in node:
            yield from _geojson_annotations(child, label)
    elif not isinstance(node, dict):
        raise ValueError(f"{node!r:.40} is no GeoJSON object")
    elif (kind := node["type"]) == "FeatureCollection":
        yield from _geojson_annotations(node["features"])
    elif kind == "GeometryCollection":
        yield from _geojson_annotations(node["geometries"], label)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [node["coordinates"]] if kind == "Polygon" else node["coordinates"]:
            outline, *holes = map(_enclosed_area, rings or [[]])
            yield Annotation(label, outline.difference(shapely.union_all(holes)) if holes else outline)
    elif kind in _GEOJSON_POINTS_AND_LINES:
        yield None
    else:
        raise ValueError(f"it has an object of the unknown type {kind!r}")


def _is_annotation(feature: dict[str, Any]) -> bool:
    """Return whether a QuPath feature is an annotation, rather than a detection or another kind of object.

    QuPath's versions since 0.2 store the kind of an object in three different places.
    """
    properties = feature.get("properties") or {}
    kind = str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).lower()
    return not any(word in kind for word in ("detection", "cell", "tile", "tma", "root"))


def _class_name(properties: dict[str, Any]) -> str:
    """Return a QuPath feature's class, falling back on its name and then on `_UNCLASSIFIED`."""
    name = properties.get("classification")
    if isinstance(name, dict):
        name = name["names"] if "names" in name else name["name"]
    if isinstance(name, list):
        name = ": ".join(name)
    if name is None:
        name = properties.get("name")
    return _UNCLASSIFIED if name is None else _clean_class_name(str(name)) or _UNCLASSIFIED


def _clean_class_name(name: str) -> str:
    """Normalise the Unicode and whitespace of a class name, and raise if it has unprintable characters."""
    cleaned = " ".join(unicodedata.normalize("NFC", name).split())
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in cleaned):
        raise ValueError(f"the class {cleaned!r:.60} holds a character that is not text")
    return cleaned


def _enclosed_area(ring: Sequence[Sequence[Any]]) -> Geometry:
    """Return the area inside a ring of points, with any loops where a freehand line crosses itself."""
    points = np.array([(x, y) for x, y, *_ in ring], np.float64)
    if not (abs(points) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


def _check_vertex_count(vertices: int) -> None:
    if vertices > _MAX_VERTICES:
        raise ValueError(f"its annotations have over {_MAX_VERTICES:,} vertices; simplify their shapes")
