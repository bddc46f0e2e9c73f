"""Reading of annotation files: QuPath's GeoJSON, ASAP's and Aperio ImageScope's XML, and Hamamatsu's NDPA.

`read_drawing` picks a parser by the file's suffix and, for XML, by its root. A parser yields an `Annotation`
for each shape, and None for each object that it skips.
"""

import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, ParseError, iterparse

import shapely

from stainops.errors import SetupError
from stainops.slides.annotations.drawing import (
    Annotation,
    Drawing,
    Frame,
    Points,
    dots,
    ellipse,
    line,
    polygon,
    without_holes,
)
from stainops.storage import Entry

_MAX_BYTES = 256 << 20
_MAX_VERTICES = 2_000_000  # This counts a file's annotations, but not its detections.
_UNCLASSIFIED = "unclassified"

# These are the labels of Camelyon16's groups. None marks an area that is cut out of the others.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": None, "exclusion": None, "none": _UNCLASSIFIED}
_ASAP_SHAPES: dict[str, Callable[[str | None, Points], Annotation]] = {
    "polygon": polygon,
    "rectangle": polygon,
    "spline": polygon,
    "none": line,
    "dot": dots,
    "pointset": dots,
}
_ASAP_LESIONS = {"tumor", "tumour", "metastases"}
_ASAP_HOLES = {_UNCLASSIFIED, "normal"}  # Camelyon also draws holes in these groups.
_APERIO_PEN, _APERIO_RECTANGLE, _APERIO_ELLIPSE, _APERIO_ARROW, _APERIO_RULER, _APERIO_COUNTER = "012345"
_NDPA_RULERS_AND_ARROWS = {"linearmeasure", "linear", "pointer", "arrow"}
# A very long run of bytes with no braces may be a single list of too many coordinates.
_LONG_LIST = re.compile(rb"(?:^|[{}])[^{}]{%d,}" % _MAX_VERTICES)


def read_drawing(file: Entry) -> Drawing:
    """Return the shapes of an annotation file, or raise `SetupError` if it is malformed or too large."""
    is_xml = file.location.name.lower().endswith((".xml", ".ndpa"))
    try:
        if file.size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB; export the annotations without detections")
        content = file.location.read()
        parsed, frame = _parse_xml(content) if is_xml else (_parse_qupath(content), "bounds")
        objects = list(parsed)
    except (ValueError, LookupError, TypeError, AttributeError, ParseError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "ASAP, Aperio or NDPA XML" if is_xml else "QuPath GeoJSON"
        raise SetupError(f"cannot read {file.location} as {kind}: {cause}") from None
    except (RecursionError, OverflowError):
        raise SetupError(f"cannot read {file.location}: its nesting or a number is too large") from None
    annotations = [found for found in objects if found and not found.shape.is_empty]
    return Drawing(annotations, len(objects) - len(annotations), frame)


def _parse_xml(content: bytes) -> tuple[Iterable[Annotation | None], Frame]:
    """Return the annotations of an XML file, and what their coordinates measure.

    A parser gets each element as it ends, and clears what it has used, so the whole tree is never held.
    """
    events = iterparse(io.BytesIO(content), ("start", "end"))
    root = next(events)[1].tag

    def elements() -> Iterator[Element]:
        vertices = 0
        for event, element in events:
            if event == "end":
                _check_vertex_count(vertices := vertices + (element.tag in ("Coordinate", "Vertex", "point")))
                yield element

    if root == "ASAP_Annotations":
        return _with_camelyon_holes(list(_parse_asap(elements()))), "pixels"
    if root == "Annotations":
        return _parse_aperio(elements()), "pixels"
    if root == "annotations":
        return _parse_ndpa(elements()), "glass"
    raise ValueError(f"its root is <{root}>, not <ASAP_Annotations>, <Annotations> or <annotations>")


def _parse_asap(elements: Iterable[Element]) -> Iterator[Annotation | None]:
    points = []
    for element in elements:
        if element.tag == "Coordinate":
            points.append((int(element.get("Order", 0)), _vertex(element)))
        elif element.tag == "Annotation":
            kind = element.attrib["Type"].strip().lower()
            if kind == "measurement":
                yield None
            elif kind in _ASAP_SHAPES:
                group = _first_name(element.attrib["PartOfGroup"], _UNCLASSIFIED)
                points.sort(key=lambda point: point[0])
                yield _ASAP_SHAPES[kind](_ASAP_GROUPS.get(group.lower(), group), [xy for _, xy in points])
            else:
                raise ValueError(f"it has an annotation of the unknown type {kind!r}")
            points.clear()
        element.clear()


def _with_camelyon_holes(objects: Sequence[Annotation | None]) -> Sequence[Annotation | None]:
    """Return ASAP's annotations with the groups None and normal reinterpreted, if all others are lesions.

    Such a polygon is a hole if it lies mostly inside larger lesions. Elsewhere, one of no group may be a
    lesion that was never filed, so it becomes a mark.
    """

    def group(found: Annotation | None) -> str | None:
        return found.label.casefold() if found and found.label and not found.is_mark else None

    groups = set(filter(None, map(group, objects))) - _ASAP_HOLES
    if not groups or groups - _ASAP_LESIONS:
        return objects
    lesions = shapely.STRtree([found.shape for found in objects if found and group(found) in groups])

    def reinterpret(area: Annotation) -> Annotation:
        near = lesions.geometries[lesions.query(area.shape)]
        around = shapely.union_all(near[shapely.area(near) > area.shape.area])
        if area.shape.intersection(around).area > area.shape.area / 2:
            return area._replace(label=None)
        return area._replace(is_mark=area.label == _UNCLASSIFIED)

    return [reinterpret(found) if found and group(found) in _ASAP_HOLES else found for found in objects]


def _parse_aperio(elements: Iterable[Element]) -> Iterator[Annotation | None]:
    """Yield the annotations of ImageScope's XML, in which an <Annotation> is a layer of <Region>s."""
    points: list[tuple[float, float]] = []
    regions: list[Annotation] = []
    holes = []
    for element in elements:
        if element.tag == "Vertex":
            points.append(_vertex(element))
        elif element.tag == "Region":
            values = (item.get("Value") for item in element.iterfind("Attributes/Attribute"))
            region = _aperio_shape(_first_name(*values, element.get("Text")), element.get("Type"), points)
            if region and element.get("NegativeROA", "").strip() != "1":
                regions.append(region)
            elif region and not region.is_mark:
                holes.append(region.shape)
            else:
                yield None
            points.clear()
        elif element.tag == "Annotation":
            names = (_first_name(item.get("Name")) for item in element.iterfind("Attributes/Attribute"))
            others = [*(name for name in names if name != "Description"), f"layer {element.get('Id', 1)}"]
            for own_name, shape, is_mark in regions:
                label = _first_name(element.get("Name"), own_name, *others)
                yield Annotation(label, shape if is_mark else without_holes(shape, holes), is_mark)
            if not regions:
                yield from [None] * len(holes)
            regions, holes = [], []
        else:
            continue
        element.clear()


def _aperio_shape(label: str, kind: str | None, points: Points) -> Annotation | None:
    """Return the shape of one of ImageScope's regions, or None for a ruler or an arrow."""
    kind = (kind or _APERIO_PEN).strip()
    if kind in (_APERIO_ARROW, _APERIO_RULER):
        return None
    if kind == _APERIO_COUNTER:
        return dots(label, points)
    if kind not in (_APERIO_PEN, _APERIO_RECTANGLE, _APERIO_ELLIPSE):
        raise ValueError(f"it has a region of the unknown type {kind!r}")
    if len(points) == 2 and kind == _APERIO_ELLIPSE:
        return ellipse(label, points)
    if len(points) == 2 and kind == _APERIO_RECTANGLE:
        (left, top), (right, bottom) = points
        return polygon(label, [(left, top), (right, top), (right, bottom), (left, bottom)])
    # The file does not say whether a stroke is closed. It is if the gap is like any other of its edges.
    edges = list(itertools.starmap(math.dist, itertools.pairwise(points)))
    is_closed = edges and math.dist(points[0], points[-1]) <= 2 * max(edges)
    return polygon(label, points) if is_closed else line(label, points)


def _parse_ndpa(elements: Iterable[Element]) -> Iterator[Annotation | None]:
    """Yield the annotations of NDP.view's XML, in which each is part of a saved view with a title."""
    points = []
    for element in elements:
        if element.tag == "point":
            points.append(_ndpa_numbers(element, "x", "y"))
        elif element.tag == "ndpviewstate":
            if (unit := element.findtext("coordformat", "nanometers").strip()) != "nanometers":
                raise ValueError(f"its coordinates are in {unit!r}, not in nanometers")
            shape, title = element.find("annotation"), _first_name(element.findtext("title"), _UNCLASSIFIED)
            yield None if shape is None else _ndpa_shape(title, shape, points)
            points.clear()
        else:
            continue
        element.clear()


def _ndpa_shape(label: str, element: Element, points: Points) -> Annotation | None:
    kind = element.attrib["type"].strip().lower()
    if kind == "freehand":
        return (line if element.findtext("closed", "1").strip() == "0" else polygon)(label, points)
    if kind == "circle":
        x, y, radius = _ndpa_numbers(element, "x", "y", "radius")
        return ellipse(label, [(x - radius, y - radius), (x + radius, y + radius)])
    if kind == "pin":
        return dots(label, [_ndpa_numbers(element, "x", "y")])
    if kind in _NDPA_RULERS_AND_ARROWS:
        return None
    raise ValueError(f"it has an annotation of the unknown type {kind!r}")


def _ndpa_numbers(element: Element, *names: str) -> list[float]:
    texts = {child.tag: child.text or "" for child in element}
    return [_number(texts[name]) for name in names]


def _vertex(element: Element) -> tuple[float, float]:
    return _number(element.attrib["X"]), _number(element.attrib["Y"])


def _number(text: str) -> float:
    """Return a number from XML, which has a decimal comma if the writer's locale has one."""
    return float(text.replace(",", "."))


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
    """Yield the annotations under a GeoJSON node, with None for each feature that is skipped."""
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
            yield polygon(label, rings[0], rings[1:]) if rings else None
    elif kind in ("LineString", "MultiLineString"):
        for path in [node["coordinates"]] if kind == "LineString" else node["coordinates"]:
            yield line(label, path)
    elif kind in ("Point", "MultiPoint"):
        yield dots(label, [node["coordinates"]] if kind == "Point" else node["coordinates"])
    else:
        raise ValueError(f"it has an object of the unknown type {kind!r}")


def _is_annotation(feature: dict[str, Any]) -> bool:
    """Return whether a QuPath feature is an annotation, rather than an arrow, a detection or the like.

    QuPath's versions since 0.2 store the kind of an object in three different places.
    """
    properties = feature.get("properties") or {}
    if "arrowhead" in (properties.get("metadata") or {}):
        return False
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
    return _UNCLASSIFIED if name is None else _first_name(str(name), _UNCLASSIFIED)


def _clean_class_name(name: str) -> str:
    """Normalise the Unicode and whitespace of a class name, and raise if it has unprintable characters."""
    cleaned = " ".join(unicodedata.normalize("NFC", name).split())
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in cleaned):
        raise ValueError(f"the class {cleaned!r:.60} holds a character that is not text")
    return cleaned


def _first_name(*names: str | None) -> str:
    """Return the first of these class names that is not blank, cleaned, or "" if there is none."""
    return next(filter(None, map(_clean_class_name, filter(None, names))), "")


def _check_vertex_count(vertices: int) -> None:
    if vertices > _MAX_VERTICES:
        raise ValueError(f"its annotations have over {_MAX_VERTICES:,} vertices; simplify their shapes")
