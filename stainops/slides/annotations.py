"""Polygons as QuPath (GeoJSON) and ASAP (XML) save them.

What a person has drawn on a slide, as masks; and masks as polygons for QuPath to edit.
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
from shapely.affinity import translate

from stainops.errors import SetupError
from stainops.stains.density import Mask
from stainops.storage import Entry

MAX_BYTES = 256 << 20
MAX_VERTICES = 2_000_000  # of a file's annotations; its detections do not count
UNCLASSIFIED = "unclassified"
IGNORE = "Ignore*"  # QuPath's class for what is to be left out

_MAX_COORDINATE = 1e9
# Camelyon16's groups. None marks an area that is cut out of the others.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": None, "exclusion": None, "none": UNCLASSIFIED}
_ASAP_AREAS = {"polygon", "rectangle", "spline"}
_ASAP_MARKS = {"dot", "pointset", "measurement", "none"}
_GEOJSON_MARKS = {"Point", "MultiPoint", "LineString", "MultiLineString"}
_LONG_LIST = re.compile(rb"(?:^|[{}])[^{}]{%d,}" % MAX_VERTICES)


class Annotation(NamedTuple):
    label: str | None
    """None for a hole."""
    shape: shapely.Geometry


def read_annotations(file: Entry, origin: tuple[float, float] = (0, 0)) -> tuple[list[Annotation], int]:
    """A file's areas in pixels of the source's level 0, and the number of its points, lines and detections.

    QuPath counts from the slide's `origin`, the corner of its bounds. ASAP counts from level 0's own.
    """
    is_xml = file.location.name.lower().endswith(".xml")
    try:
        if file.size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB; export the annotations without detections")
        found = list((_asap if is_xml else _qupath)(file.location.read()))
    except (ValueError, LookupError, TypeError, AttributeError, ElementTree.ParseError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "ASAP XML" if is_xml else "QuPath GeoJSON"
        raise SetupError(f"cannot read {file.location} as {kind}: {cause}") from None
    except (RecursionError, OverflowError):
        raise SetupError(f"cannot read {file.location}: its nesting or its numbers are absurd") from None
    areas = [area for area in found if area and area.shape.area > 0]
    if any(origin) and not is_xml:
        areas = [Annotation(label, translate(shape, *origin)) for label, shape in areas]
    return areas, len(found) - len(areas)


def _require_few(vertices: int) -> None:
    if vertices > MAX_VERTICES:
        raise ValueError(f"its annotations have over {MAX_VERTICES:,} vertices; simplify their shapes")


def _asap(content: bytes) -> Iterator[Annotation | None]:
    events = ElementTree.iterparse(io.BytesIO(content), ("start", "end"))
    if (root := next(events)[1].tag) != "ASAP_Annotations":
        raise ValueError(f"its root is <{root}>, not <ASAP_Annotations>")
    points, vertices = [], 0
    for element in (element for event, element in events if event == "end"):
        if element.tag == "Coordinate":
            # ASAP writes decimal commas where the machine's locale has them.
            x, y = (float(element.attrib[axis].replace(",", ".")) for axis in "XY")
            points.append((int(element.get("Order", 0)), x, y))
            _require_few(vertices := vertices + 1)
        elif element.tag == "Annotation":
            yield _asap_area(element, [point[1:] for point in sorted(points, key=lambda point: point[0])])
            points.clear()
        element.clear()


def _asap_area(element: ElementTree.Element, ring: Sequence[Sequence[float]]) -> Annotation | None:
    kind = element.attrib["Type"].strip().lower()
    if kind in _ASAP_MARKS:
        return None
    if kind not in _ASAP_AREAS:
        raise ValueError(f"it has an annotation of the unknown type {kind!r}")
    group = _tidy(element.attrib["PartOfGroup"]) or UNCLASSIFIED
    return Annotation(_ASAP_GROUPS.get(group.lower(), group), _area(ring))


def _qupath(content: bytes) -> Iterator[Annotation | None]:
    """Parsed JSON takes ten times its size, so each detection is dropped as soon as it is parsed."""
    vertices = 0

    def pruned(node: dict[str, Any]) -> Any:
        nonlocal vertices
        if node.get("type") != "Feature":
            return node
        if node["geometry"] is None or not _is_annotation(node):
            return ()
        areas = tuple(_geojson(node["geometry"], _class_of(node.get("properties") or {})))
        _require_few(vertices := vertices + shapely.count_coordinates([a.shape for a in areas if a]))
        return areas

    for stretch in _LONG_LIST.finditer(content):  # one shape that would not even fit while it is parsed
        _require_few(content.count(b",", *stretch.span()) // 2)
    return _geojson(json.loads(content, object_hook=pruned))


def _geojson(node: Any, label: str = UNCLASSIFIED) -> Iterator[Annotation | None]:
    if isinstance(node, tuple):  # a feature, already read
        yield from node or [None]
    elif isinstance(node, list):
        for child in node:
            yield from _geojson(child, label)
    elif not isinstance(node, dict):
        raise ValueError(f"{node!r:.40} is no GeoJSON object")
    elif (kind := node["type"]) == "FeatureCollection":
        yield from _geojson(node["features"])
    elif kind == "GeometryCollection":
        yield from _geojson(node["geometries"], label)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [node["coordinates"]] if kind == "Polygon" else node["coordinates"]:
            outline, *holes = map(_area, rings or [[]])
            yield Annotation(label, outline.difference(shapely.union_all(holes)) if holes else outline)
    elif kind in _GEOJSON_MARKS:
        yield None
    else:
        raise ValueError(f"it has an object of the unknown type {kind!r}")


def _is_annotation(feature: dict[str, Any]) -> bool:
    """QuPath has named an object's kind in three ways, from version 0.2 on."""
    properties = feature.get("properties") or {}
    kind = str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).lower()
    return not any(word in kind for word in ("detection", "cell", "tile", "tma", "root"))


def _class_of(properties: dict[str, Any]) -> str:
    named = properties.get("classification")
    if isinstance(named, dict):
        named = named["names"] if "names" in named else named["name"]
    if isinstance(named, list):
        named = ": ".join(named)
    if named is None:
        named = properties.get("name")
    return UNCLASSIFIED if named is None else _tidy(str(named)) or UNCLASSIFIED


def _tidy(name: str) -> str:
    tidy = " ".join(unicodedata.normalize("NFC", name).split())
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in tidy):
        raise ValueError(f"the class {tidy!r:.60} holds a character that is not text")
    return tidy


def _area(ring: Sequence[Sequence[Any]]) -> shapely.Geometry:
    """What a line encloses. One drawn by hand often crosses itself, and then its loops count too."""
    points = np.array([(x, y) for x, y, *_ in ring], np.float64)
    if not (abs(points) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


# The class of each outline in QuPath, and its colour there.
CLASSES = {
    "tissue": ("Tissue", (0, 135, 90)),
    "pen": ("Pen", (0, 180, 255)),
    "excluded": ("Ignore*", (180, 180, 180)),
}
_SPELLINGS = {
    "tissue": "tissue",
    "pen": "pen",
    "ignore": "excluded",
    "exclude": "excluded",
    "excluded": "excluded",
}


@dataclass(frozen=True)
class Outlines:
    """Areas in pixels of a slide's level 0. None is an area that was not drawn."""

    tissue: Geometry | None = None
    """Takes the place of the section that was found. No pen is found within it."""
    pen: Geometry | None = None
    """Pen, besides what is found."""
    excluded: Geometry | None = None
    """Neither fitted nor tiled."""

    @classmethod
    def of(cls, regions: Iterable[tuple[str, Geometry]]) -> Self:
        """From shapes and the names of their classes."""
        shapes = defaultdict(list)
        for name, shape in regions:
            if (kind := _SPELLINGS.get(name.casefold().strip(" *"))) is None:
                known = ", ".join(name for name, _ in CLASSES.values())
                raise SetupError(f"a region has the class {name!r}; give each one of {known}")
            shapes[kind].append(shape)
        return cls(**{kind: shapely.union_all(parts) for kind, parts in shapes.items()})

    def features(self, origin: tuple[float, float] = (0, 0)) -> list[dict[str, Any]]:
        """GeoJSON features, one for each area. QuPath counts from the `origin` of the slide's bounds."""
        return [
            {
                "type": "Feature",
                "geometry": affinity.translate(area, -origin[0], -origin[1]).__geo_interface__,
                "properties": {"objectType": "annotation", "classification": {"name": name, "color": colour}},
            }
            for kind, (name, colour) in CLASSES.items()
            if (area := getattr(self, kind)) is not None
        ]


def filled(area: Geometry | None, shape: tuple[int, ...], downsample: float) -> Mask:
    """The pixels whose centres lie in `area`, each of them `downsample` level-0 pixels wide."""
    height, width = shape[:2]
    if area is None:
        return np.zeros((height, width), bool)
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(area)))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = points / downsample - 0.5
    joined = ring[:-1] == ring[1:]
    (x0, y0), (x1, y1) = points[:-1][joined].T, points[1:][joined].T

    # A pixel is inside if an odd number of edges cross its row to its left.
    first, last = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(np.intp)
    counts = last - first
    edge = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edge)) - (counts.cumsum() - last)[edge]
    xs = x0[edge] + (rows - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(xs).clip(0, width).astype(np.intp)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def traced(mask: Mask, width: float, height: float) -> Geometry | None:
    """The area of a mask that spans `width` by `height`. `filled` gives the mask back."""
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    if not rows.size:
        return None
    runs = shapely.union_all(shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1))
    area = runs.simplify(0)
    return affinity.scale(area, width / mask.shape[1], height / mask.shape[0], origin=(0, 0))
