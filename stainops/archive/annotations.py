"""Polygons as QuPath (GeoJSON) and ASAP (XML) save them."""

import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely.affinity import translate

from stainops.archive.matching import match_names
from stainops.errors import SetupError
from stainops.storage import Entry, Location

MAX_BYTES = 256 << 20
MAX_VERTICES = 2_000_000  # of a file's annotations; its detections do not count
UNCLASSIFIED = "unclassified"
IGNORE = "Ignore*"  # QuPath's class for what is to be left out

_SUFFIXES = (".geojson", ".json", ".xml")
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


def find_files(folder: Location, slide_ids: Sequence[str]) -> tuple[dict[str, Entry], list[str]]:
    """The annotation file of each slide that has one, and the files that name no slide."""
    single = folder.entry()
    entries = [single] if single else folder.entries()
    files = {
        unicodedata.normalize("NFC", entry.location.key_under(folder) or entry.location.name): entry
        for entry in entries
        if entry.location.name.lower().endswith(_SUFFIXES) and not entry.location.name.startswith(".")
    }
    matches = match_names({key.rpartition(".")[0] for key in files}, slide_ids)
    claims, strays = defaultdict(list), []
    for key in sorted(files):
        if not (match := matches.get(key.rpartition(".")[0])):
            strays.append(key)
        elif len(match.slide_ids) > 1:
            first, second = match.slide_ids[:2]
            raise SetupError(f"{key} fits both {first} and {second}; name it by its slide's whole ID")
        else:
            claims[match.slide_ids[0]].append(key)
    if not claims:
        raise SetupError(f"{folder} has no .geojson, .json or .xml file that is named after a slide")
    for slide_id, keys in claims.items():
        if len(keys) > 1:
            raise SetupError(f"{keys[0]} and {keys[1]} both annotate {slide_id}; keep one in {folder}")
    return {slide_id: files[key] for slide_id, (key,) in claims.items()}, strays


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
